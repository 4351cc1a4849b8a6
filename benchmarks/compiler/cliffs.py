"""Sweeps architectures for cliffs: kernels that miss their fast path. It needs no GPU, and builds no binary.

Shares of time are the compiler's rough estimates. The exit status is 1 if a model is refused.
"""

import argparse
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs

import trivet
from benchmarks.models.cases import SUITES, parse_case
from benchmarks.models.files import files_of
from trivet import api
from trivet.compiler.frontend.axes import lower_ranges
from trivet.compiler.kernels.cliffs import LAUNCH_CYCLES, Finding, Roofline
from trivet.compiler.kernels.counters import counters_of
from trivet.compiler.pipeline import tasks_of
from trivet.targets import Target, named


@dataclass(frozen=True)
class Loss:
    """The launches of one template, size and set of ops that have the same steepest cliff."""

    cliff: Finding
    kernel: str
    launches: int
    share: float  # Of the model's time, that the fast path would save.


def rooflines(source: api.Source, target: Target, precision: str | None) -> Iterator[Roofline]:
    """One for each launch of a model whose shapes are fixed, with its default schedule."""
    model, schedules, counters = api.read_onnx(source), {}, {}
    shapes = {spec.name: tuple(size if isinstance(size, int) else 1 for size in spec.shape) for spec in model.inputs}
    (ranged,) = lower_ranges(model.lowerer(None), shapes, (), exhaustive=False)
    for task in tasks_of(ranged.graph, target, precision):
        if (problem := task.problem) not in counters:
            if problem.signature not in schedules:
                schedules[problem.signature] = problem.schedules(target)[0]
            counters[problem] = counters_of(problem.build(target, schedules[problem.signature]), target, ())
        yield Roofline(task, problem, counters[problem], target)


def losses(launches: Sequence[Roofline]) -> list[Loss]:
    """The costliest comes first."""
    groups: dict[tuple[str, str, str], list[tuple[Finding, float]]] = defaultdict(list)
    total = 0.0
    for launch in launches:
        ideal, cliffs = max(launch.cycles, LAUNCH_CYCLES), launch.cliffs()
        total += cliffs[0].cycles if cliffs else ideal
        for cliff in cliffs[:1]:
            problem, ops = launch.problem, " ".join(origin.kind for origin in launch.task.origins[:8])
            kernel = f"{problem.template} {'x'.join(map(str, problem.sizes))} [{ops}]"
            groups[cliff.kind, cliff.reason, kernel].append((cliff, cliff.cycles - ideal))
    found = (Loss(x[0][0], key[2], len(x), sum(loss for _, loss in x) / total) for key, x in groups.items())
    return sorted(found, key=lambda loss: -loss.share)


def _model(name: str, exports: Path) -> Path:
    if name.endswith(".onnx"):
        return Path(name)
    case = parse_case(name)
    files = files_of(case, exports / "alone")
    if not files.folder.exists():
        from benchmarks.models.export import export_model

        files.folder.parent.mkdir(parents=True, exist_ok=True)
        export_model(case, files)
    return files.model


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiler.cliffs", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=["wide", "swept"], help="suites, cases or ONNX files; default: wide swept")
    add("--target", default="sm_90", help="default: %(default)s")
    add("--precision", default="fp16", choices=[*api.PRECISIONS, "fp32"], help="default: %(default)s")
    add("--least", type=float, default=1, metavar="PERCENT", help="leave out smaller shares; default: %(default)s")
    add("--exports", type=Path, default=platformdirs.user_cache_path("trivet-benchmarks"), metavar="DIR")
    given = parser.parse_args(arguments)
    names = [name for word in given.models for name in SUITES.get(word, [word])]
    try:
        target, _ = named(given.target), [parse_case(name) for name in names if not name.endswith(".onnx")]
    except (ValueError, trivet.TrivetError) as error:
        parser.error(str(error))
    precision, causes, refused = None if given.precision == "fp32" else given.precision, Counter[str](), False
    for name in names:
        try:
            launches = list(rooflines(_model(name, given.exports), target, precision))
        except trivet.TrivetError as error:
            print(f"{name}: refused. {error}", flush=True)
            refused = True
            continue
        found = losses(launches)
        print(f"{name}: {len(launches)} launches; cliffs take {sum(x.share for x in found):.0%}", flush=True)
        for x in found:
            causes[x.cliff.kind] += x.share / len(names)
            if 100 * x.share >= given.least:
                print(f"  {x.share:4.0%} {x.launches:3} x {x.kernel}: {x.cliff.kind}: {x.cliff.reason}")
    print("In the mean:", ", ".join(f"{kind} {share:.1%}" for kind, share in causes.most_common()) or "no cliff")
    return int(refused)


if __name__ == "__main__":
    sys.exit(main())
