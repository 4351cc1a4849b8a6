"""Prints the doctor's checklist, for a terminal or as a sign-off in Markdown."""

import re
from collections import Counter
from itertools import groupby

from rich.text import Text

from trivet.cli import display
from trivet.cli.display import plain, size
from trivet.diagnosis.checklist import Checklist
from trivet.diagnosis.facts import Facts, Gpu, Toolkit
from trivet.support.version import __version__

_COLOURS = {"pass": "green", "warn": "yellow", "fail": "bold red", "skip": "dim"}
_NARROWEST, _DETAIL_COLUMNS = 30, 44


def print_terminal(facts: Facts, report: Checklist) -> None:
    console = display.console()
    console.width = max(console.width, _NARROWEST)

    def show(head: Text, indent: int, *paragraphs: Text) -> None:
        """Wrap the paragraphs in a column at `indent`. A heading too long for that gets a line of its own."""
        if head.cell_len + 2 > indent:
            console.print(head, soft_wrap=True)
            head = Text()
        for line in (line for each in paragraphs for line in each.wrap(console, console.width - indent)):
            line.rstrip()
            console.print(head + " " * (indent - head.cell_len) + line, soft_wrap=True)
            head = Text()

    for label, value in _configuration(facts):
        show(Text(label), 9, Text(plain(value)))
    longest = max((len(check.id) for check in report.checks), default=0)
    indent = max(min(longest + 10, console.width - _DETAIL_COLUMNS), 8)
    for layer, checks in groupby(report.checks, key=lambda check: check.layer):
        console.print(f"\n{layer.capitalize()}", style="bold")
        for check in checks:
            head = Text.assemble("  ", (check.status, _COLOURS[check.status]), "  ", plain(check.id))
            fix = [Text.assemble(("Fix: ", "bold"), plain(check.fix))] if check.fix else []
            show(head, indent, Text(plain(check.detail)), *fix)
    console.print(f"\n{_verdict(report)}", style="bold green" if report.healthy else "bold red")
    for each in report.diagnoses:
        show(Text(f"  {each.layer.capitalize()}"), 13, Text(plain(each.cause)))


def print_markdown(facts: Facts, report: Checklist) -> None:
    configuration = [
        *_configuration(facts),
        ("Checked", facts.collected or "unknown"),
        ("Judged by", f"Trivet {__version__}"),
    ]
    lines = ["# GPU sign-off", "", f"**{_verdict(report)}**", ""]
    lines += [f"- **{label}:** {_escaped(value)}" for label, value in configuration]
    if report.diagnoses:
        lines += ["", "## Faults", ""]
        lines += [f"1. {_escaped(each.cause)} **Fix:** {_escaped(each.fix)}" for each in report.diagnoses]
    for layer, checks in groupby(report.checks, key=lambda check: check.layer):
        lines += ["", f"## {layer.capitalize()}", "", "| Status | Check | Detail |", "|---|---|---|"]
        for check in checks:
            status = f"**{check.status}**" if check.status in ("warn", "fail") else check.status
            detail = _escaped(check.detail) + (f" **Fix:** {_escaped(check.fix)}" if check.fix else "")
            cells = (cell.replace("|", r"\|") for cell in (status, _escaped(check.id), detail))
            lines.append(f"| {' | '.join(cells)} |")
    print(*lines, "", "Signed off by: " + r"\_" * 30 + " Date: " + r"\_" * 15, sep="\n")


def _escaped(text: str) -> str:
    """Escape text for Markdown. Spans of `code` are left alone, as nothing in them is markup."""
    special = r"(?<!`)`[^`]+`(?!`)|([\\`*_\[\]<>&~$])"
    return re.sub(special, lambda found: f"\\{found[1]}" if found[1] else found[0], plain(text))


def _verdict(report: Checklist) -> str:
    counts = Counter[str](check.status for check in report.checks)
    faults = len(report.diagnoses)
    words = {"pass": "passed", "warn": "warned", "fail": "failed", "skip": "skipped"}
    tally = ", ".join(f"{counts[status]} {word}" for status, word in words.items() if counts[status])
    return f"{faults or 'No'} {'fault' if faults == 1 else 'faults'}. Checks: {tally or 'none'}."


def _configuration(facts: Facts) -> list[tuple[str, str]]:
    """The GPUs, drivers, toolkits and system that were checked, as labels and values."""
    system, nvidia = facts.system, facts.nvidia
    gpus = [_gpu(gpu) for gpu in facts.gpus or ()]
    if facts.soc:
        gpus.append(_listed(facts.soc.model, facts.soc.chip, facts.soc.l4t and f"L4T {facts.soc.l4t}"))
    if not gpus:  # The bus is hidden, as on WSL, but a driver may have answered.
        gpus = list(dict.fromkeys(device.description for device in facts.results.devices if not device.software))

    drivers = sorted(
        {gpu.driver for gpu in facts.gpus or () if gpu.driver} | {*(facts.soc.drivers if facts.soc else ())}
    )
    if version := nvidia.module_version or nvidia.library_version:
        module = {True: "open module", False: "proprietary module", None: None}[nvidia.open_module]
        described = _listed(f"NVIDIA {version}", module, nvidia.cuda_version and f"CUDA {nvidia.cuda_version}")
        drivers = [described, *(driver for driver in drivers if driver != "nvidia")]

    toolkits = [_toolkit("CUDA", each) for each in facts.toolkits or ()]
    toolkits += [_toolkit("ROCm", each) for each in facts.rocm or ()]
    inside = (f"WSL{system.wsl}" if system.wsl else None, system.container and f"in a container ({system.container})")
    none = "unknown" if facts.gpus is None else "none"
    return [
        *(("GPU", gpu) for gpu in gpus or [none]),
        *(("Driver", driver) for driver in drivers or [none]),
        *(("Toolkit", toolkit) for toolkit in toolkits or ["unknown" if facts.toolkits is None else "none"]),
        ("OS", _listed(system.release or system.os, system.machine, *inside)),
        ("Kernel", _listed(system.kernel)),
    ]


def _gpu(gpu: Gpu) -> str:
    return _listed(
        gpu.name or " ".join(filter(None, (gpu.vendor, gpu.pci_id))),
        gpu.address,
        gpu.gfx or (gpu.capability and f"compute capability {gpu.capability}"),
        size(gpu.memory) if gpu.memory else None,
        gpu.vbios and f"VBIOS {gpu.vbios}",
    )


def _toolkit(kind: str, toolkit: Toolkit) -> str:
    return _listed(
        f"{kind} {toolkit.version or 'of unknown version'}", toolkit.path, "on PATH" if toolkit.on_path else None
    )


def _listed(*parts: str | None) -> str:
    return ", ".join(filter(None, parts)) or "unknown"
