"""A few figures for each case on one device: what the report's tables, the baselines and the chart are made from."""

import json
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.harness.results import PINNED_COPY, Entry, Result
from benchmarks.harness.timing import clock_of
from benchmarks.models.cases import Case, parse_case
from trivet.runtime import DeviceInfo


@dataclass(frozen=True)
class Figures:
    """Times are with the data on the device. All are None if Trivet was not timed."""

    precision: str | None = None
    untuned_ms: float | None = None
    tuned_ms: float | None = None
    tuning_seconds: float | None = None
    host_ms: float | None = None  # Host array to host array.
    copy_ms: float | None = None  # Of the same bytes to and from pinned memory, under CUDA.
    error: float | None = None
    memory_bytes: int | None = None
    peer: str | None = None  # The fastest that passed its check.
    peer_ms: float | None = None
    peer_error: float | None = None
    peer_bytes: int | None = None

    @property
    def ms(self) -> float | None:
        return self.tuned_ms or self.untuned_ms

    @property
    def speedup(self) -> float | None:
        return self.peer_ms / self.ms if self.peer_ms and self.ms else None


@dataclass(frozen=True)
class Summary:
    backend: str
    card: str
    machine: Mapping[str, str]
    cases: Mapping[str, Figures]

    def items(self) -> list[tuple[Case, Figures]]:
        return [(parse_case(name), figures) for name, figures in self.cases.items()]

    def groups(self) -> dict[str, list[tuple[Case, Figures]]]:
        """The networks, by the title of their group."""
        networks = [item for item in self.items() if item[0].is_network]
        return {case.group: [item for item in networks if item[0].group == case.group] for case, _ in networks}

    def as_json(self) -> dict[str, Any]:
        cases = {name: {k: v for k, v in asdict(f).items() if v is not None} for name, f in self.cases.items()}
        return asdict(self) | {"cases": cases}


def summarize(device: DeviceInfo, machine: Mapping[str, str], results: Sequence[Result]) -> Summary:
    return Summary(device.backend, device.description, machine, {r.case.name: _figures(r, device) for r in results})


def mean_speedup(figures: Iterable[Figures]) -> float:
    return statistics.geometric_mean(each.speedup for each in figures)


def read_summaries(*paths: Path) -> list[Summary]:
    """One for each back end and card of these results or baselines. A case's figures are from the last that has it.

    `ValueError` says what is wrong with any other file.
    """
    joined: dict[tuple[str, str], Summary] = {}
    for summary in (each for path in paths for each in _read(path)):
        earlier = joined.get(key := (summary.backend, summary.card), summary)
        joined[key] = replace(summary, cases={**earlier.cases, **summary.cases})
    return list(joined.values())


def _read(path: Path) -> list[Summary]:
    try:
        first, *others = json.loads(path.read_bytes())["summaries"]
        return [
            Summary(**stored | {"cases": {parse_case(n).name: Figures(**f) for n, f in stored["cases"].items()}})
            for stored in (first, *others)
        ]
    except OSError as error:
        raise ValueError(f"Can't read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is no baseline, and not what `benchmarks.run --json` writes ({error!r}).") from error


def _figures(result: Result, device: DeviceInfo) -> Figures:
    clock = clock_of(result.case, device)

    def ms(entry: Entry | None, clock: str = clock) -> float | None:
        latency = entry and getattr(entry, clock)
        return latency and float(f"{latency.median:.4g}")

    def error(entry: Entry) -> float:
        return float(f"{max(entry.errors.values()):.2g}")

    timed = [entry for entry in result.entries if entry.device == device.name and ms(entry)]
    untuned = next((entry for entry in timed if entry.target and not entry.tuned_seconds), None)
    tuned = next((entry for entry in timed if entry.tuned_seconds), None)
    if not (ours := tuned or untuned):
        return Figures()
    peer = min((entry for entry in timed if not entry.target), key=ms, default=None)
    copy = next((entry for entry in result.entries if entry.name == PINNED_COPY), None)
    return Figures(
        precision=ours.precision,
        untuned_ms=ms(untuned),
        tuned_ms=ms(tuned),
        tuning_seconds=tuned and round(tuned.tuned_seconds, 1),
        host_ms=ms(ours, "host_ms") if clock == "device_ms" else None,
        copy_ms=ms(copy, "host_ms") if clock == "device_ms" else None,
        error=error(ours),
        memory_bytes=ours.memory_bytes,
        peer=peer and peer.name,
        peer_ms=ms(peer),
        peer_error=peer and error(peer),
        peer_bytes=peer and peer.memory_bytes,
    )
