"""`trivet doctor`."""

import logging
import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from trivet.cli import display, options
from trivet.errors import UsageError

_BACKENDS = ("cuda", "rocm", "vulkan")

_log = logging.getLogger(__name__)

Require = Annotated[
    list[str] | None,
    Option("--require", metavar="cuda|rocm|vulkan", help="Make it a fault if no such GPU works. Repeatable."),
]
Python = Annotated[
    str | None, Option("--python", metavar="PATH", help="Test PyTorch, JAX and ONNX Runtime in this interpreter.")
]
Binary = Annotated[
    str | None, Option("--binary", metavar="PATH", help="Check a program or a library, without running it.")
]
Stress = Annotated[float, Option("--stress", metavar="SECONDS", help="Also load each GPU for this long.")]
Save = Annotated[
    Path | None,
    Option("--save", metavar="FILE", readable=False, help="Save the facts, without names or serial numbers."),
]
From = Annotated[Path | None, Option("--from", metavar="FILE", help="Judge saved facts, and not this machine.")]
Markdown = Annotated[bool, Option("--markdown", help="Print the result as a sign-off in Markdown.")]


def doctor(
    require: Require = None,
    python: Python = None,
    binary: Binary = None,
    stress: Stress = 0,
    save: Save = None,
    source: From = None,
    as_json: options.Json = False,
    markdown: Markdown = False,
) -> None:
    """Prove that this machine can run GPU work, or name what is broken. It changes nothing."""
    from trivet.cli import checklist
    from trivet.diagnosis.rules import judge
    from trivet.tools.doctor import saved
    from trivet.tools.doctor.collectors import collect
    from trivet.tools.doctor.machine import Machine
    from trivet.tools.doctor.probes.runner import run_probes

    required = _backends(require or [])
    if as_json and markdown:
        raise UsageError("--json and --markdown both say how to print. Give only one of them.")
    if source and (python is not None or binary is not None or stress):
        raise UsageError("--python, --binary and --stress test this machine. Give them with --save, not with --from.")
    if not 0 <= stress < math.inf:
        raise UsageError(f"--stress takes a number of seconds, 0 or more, not {stress:g}. Try --stress 60.")
    if save and (save.is_dir() or not save.parent.is_dir()):
        problem = "it is a folder" if save.is_dir() else f"there is no folder {save.parent}"
        raise UsageError(f"Can't write {save}: {problem}. Give --save a file, such as facts.json.")

    machine = Machine()
    facts = saved.load(source) if source else run_probes(collect(machine), python=python, binary=binary, stress=stress)
    if stress and not any(device.stress for device in facts.results.devices):
        _log.warning("--stress has no result, as no device could take the load.")
    report = judge(facts, required)
    if as_json:
        display.print_json(asdict(report))
    elif markdown:
        checklist.print_markdown(facts, report)
    else:
        checklist.print_terminal(facts, report)
    if save:  # Last, so that a full disk does not cost the result of a long run.
        saved.save(facts, save, machine)
        _log.info("Saved the facts in %s.", display.plain(save))
    if not report.healthy:
        raise typer.Exit(1)


def _backends(given: list[str]) -> list[str]:
    names = [name.strip().lower() for each in given for name in each.split(",")]
    for name in names:
        if name not in _BACKENDS:
            raise UsageError(f"--require takes cuda, rocm or vulkan, not {name!r}.")
    return list(dict.fromkeys(names))
