"""What a run found, and its tables."""

import contextlib
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.check import CheckError
from benchmarks.timing import Latency


@dataclass
class Entry:
    """One way of running a network. Only Trivet's have launches and an arena."""

    name: str
    precision: str
    errors: dict[str, float]
    latency_ms: Latency | None = None
    launches: int | None = None
    arena_bytes: int | None = None
    live_bytes: int | None = None


@dataclass
class Result:
    model: str
    weights: str
    batch: int
    entries: list[Entry] = field(default_factory=list)
    startup_seconds: dict[str, float] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def attempt(self, step: str) -> Iterator[None]:
        """Record a step's failure and go on, so that it costs no other step its result."""
        print(f"{self.model}: {step}", file=sys.stderr)
        try:
            yield
        except Exception as error:
            if not isinstance(error, CheckError):
                traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            self.failures.append(f"{step}: {type(error).__name__}: {first_line}")


def markdown(machine: Mapping[str, str], results: Sequence[Result]) -> str:
    header = ("Model", "Batch", "Run by", "Precision", "Error", "ms (range)", "Launches", "Arena / live MiB")
    rows = [
        (f"{result.model}, {result.weights}", str(result.batch), *_cells(entry))
        for result in results
        for entry in result.entries
    ]
    notes = [
        f"- {result.model} is ready in: " + ", ".join(f"{how} {s:.2f} s" for how, s in result.startup_seconds.items())
        for result in results
        if result.startup_seconds
    ]
    notes += [f"- **Failed:** {result.model}, {failure}" for result in results for failure in result.failures]
    table = ["| " + " | ".join(row) + " |" for row in (header, ("---",) * len(header), *rows)]
    return "\n".join([", ".join(f"{name} {value}" for name, value in machine.items()), "", *table, "", *notes]).strip()


def _cells(entry: Entry) -> tuple[str, ...]:
    errors = ", ".join(f"{error:.1e}" for error in entry.errors.values())
    latency = entry.latency_ms
    timing = f"{latency.median:.3f} ({latency.low:.3f}-{latency.high:.3f})" if latency else ""
    if entry.launches is None:
        return entry.name, entry.precision, errors, timing, "", ""
    memory = f"{entry.arena_bytes / 2**20:.2f} / {entry.live_bytes / 2**20:.2f}"
    return entry.name, entry.precision, errors, timing, str(entry.launches), memory
