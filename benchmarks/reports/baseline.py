"""Records a run's figures as the baseline of their back end and card, or checks a run against that baseline.

The exit status is 1 after a regression, and 2 if there was nothing to record or to compare with.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.reports.summary import Summary, read_summaries
from trivet.support.files import atomic_write

ACTIONS = ("record", "check")
FOLDER = Path(__file__).with_name("baselines")


@dataclass(frozen=True)
class Comparison:
    case: str
    figure: str
    before: float
    now: float | None  # None if the case failed.

    def regressed(self, margin: float) -> bool:
        return self.now is None or self.now > self.before * (1 + margin / 100)

    def __str__(self) -> str:
        now = "no result" if self.now is None else f"{self.now} ({self.now / self.before - 1:+.1%})"
        return f"{self.case}, {self.figure}: {self.before}, and now {now}"


def compare(baseline: Summary, run: Summary) -> Iterator[Comparison]:
    """Like with like. Times from host to host are left out, since they move too much from run to run."""
    for name, now in run.cases.items():
        if not (before := baseline.cases.get(name)):
            continue
        if now.ms is None:
            yield Comparison(name, "ms", before.ms, None)
        elif now.precision == before.precision:
            both_alike = bool(now.tuned_ms) == bool(before.tuned_ms)  # Tuning changes the arena.
            for figure in ("untuned_ms", "tuned_ms", *["memory_bytes"] * both_alike):
                if getattr(before, figure) and getattr(now, figure):
                    yield Comparison(name, figure, getattr(before, figure), getattr(now, figure))


def record(run: Summary, folder: Path) -> int:
    """It replaces the whole file, so that a baseline never mixes old figures with new."""
    timed = replace(run, cases={name: figures for name, figures in run.cases.items() if figures.ms})
    if not timed.cases:
        print(f"Nothing was timed on {run.card} under {run.backend}, so no baseline is recorded.")
        return 2
    folder.mkdir(parents=True, exist_ok=True)
    with atomic_write(path := _path(run, folder)) as file:
        file.write(json.dumps({"summaries": [timed.as_json()]}, indent=1).encode() + b"\n")
    print(f"Recorded {', '.join(timed.cases)} in {path}.")
    return 0


def check(run: Summary, folder: Path, margin: float) -> int:
    path, where = _path(run, folder), f"{run.card} under {run.backend}"
    comparisons = list(compare(read_summaries(path)[0], run)) if path.exists() else []
    if not comparisons:
        print(f"There is no baseline for these cases on {where}, so nothing was checked. `record` writes {path}.")
        return 2
    regressions = [comparison for comparison in comparisons if comparison.regressed(margin)]
    for regression in regressions:
        print(f"Regression: {regression}")
    if unchecked := run.cases.keys() - {comparison.case for comparison in comparisons}:
        print(f"Not checked, for want of a baseline: {', '.join(sorted(unchecked))}.")
    print(f"{where}: {len(regressions)} of {len(comparisons)} figures are over {margin:g}% worse than the baseline.")
    return 1 if regressions else 0


def act(action: str, runs: Sequence[Summary], margin: float, folder: Path = FOLDER) -> int:
    """The exit status."""
    try:
        statuses = [record(run, folder) if action == "record" else check(run, folder, margin) for run in runs]
    except (ValueError, OSError) as error:
        print(error, file=sys.stderr)
        return 2
    return 1 if 1 in statuses else max(statuses)


def add_margin(parser: argparse.ArgumentParser) -> None:
    def percent(text: str) -> float:
        if not float(text) >= 0:  # NaN would pass every check.
            raise ValueError
        return float(text)

    parser.add_argument(
        "--margin", type=percent, default=10, help="how many percent worse is no regression; default: 10"
    )


def _path(run: Summary, folder: Path) -> Path:
    return folder / ("-".join(re.findall("[a-z0-9]+", f"{run.backend} {run.card}".lower())) + ".json")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reports.baseline", description=__doc__)
    parser.add_argument("action", choices=ACTIONS)
    parser.add_argument(
        "results", type=Path, nargs="+", help="what `benchmarks.run --json` wrote, in one run or several"
    )
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where baselines are; default: %(default)s")
    add_margin(parser)
    given = parser.parse_args(arguments)
    try:
        runs = read_summaries(*given.results)
    except ValueError as error:
        parser.error(str(error))
    return act(given.action, runs, given.margin, given.folder)


if __name__ == "__main__":
    sys.exit(main())
