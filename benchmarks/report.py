"""The results as Markdown and as JSON."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.results import Entry, Result
from benchmarks.timing import Latency
from trivet.files import atomic_write

_HEADER = (
    *("Model", "Batch", "Device", "Run by", "Precision", "Error"),
    *("On the device, ms (range)", "Host to host, ms (range)", "Launches", "Arena / live MiB"),
)


def write_json(path: Path, machine: Mapping[str, str], results: Sequence[Result]) -> None:
    report = {"machine": machine, "results": [dataclasses.asdict(r) | {"ratios": ratios(r)} for r in results]}
    with atomic_write(path) as file:
        file.write(json.dumps(report, indent=2).encode())


def markdown(machine: Mapping[str, str], results: Sequence[Result]) -> str:
    rows = [
        (f"{result.model}, {result.weights}", str(result.batch), *_cells(entry))
        for result in results
        for entry in sorted(result.entries, key=lambda e: (e.device, e.target is None, e.name, e.precision))
    ]
    table = ["| " + " | ".join(row) + " |" for row in (_HEADER, ("---",) * len(_HEADER), *rows)]
    notes = [f"- {result.model}: {note}" for result in results for note in _notes(result)]
    notes += [f"- **Failed:** {result.model}, {failure}" for result in results for failure in result.failures]
    return "\n".join([", ".join(f"{name} {value}" for name, value in machine.items()), "", *table, "", *notes]).strip()


def ratios(result: Result) -> dict[str, float]:
    """Vulkan's latencies, host array to host array: against ncnn's fastest setting, and Trivet's fastest on CUDA."""
    timed = sorted((entry for entry in result.entries if entry.host_ms), key=lambda entry: entry.host_ms.median)
    cuda = [entry for entry in timed if entry.target and entry.device.startswith("cuda")]
    pairs = []
    for ours in (entry for entry in timed if entry.target and entry.device.startswith("vulkan")):
        ncnn = [entry for entry in timed if entry.device == ours.device and entry.name.startswith("ncnn")]
        pairs += [(peer, ours) for peer in ncnn[:1]] + [(ours, twin) for twin in cuda[:1]]
    return {f"{a.name} on {a.device} / {b.name} on {b.device}": a.host_ms.median / b.host_ms.median for a, b in pairs}


def _notes(result: Result) -> Iterator[str]:
    for entry in result.entries:
        if entry.tflops:
            yield f"{entry.tflops:.4g} TFLOP/s by {entry.name} on {entry.device}"
    for pair, ratio in ratios(result).items():
        yield f"host to host, {pair} = {ratio:.2f}"
    if result.between_devices:
        yield f"one artifact, with no compiler imported: the devices differ by {_errors(result.between_devices)}"
    if result.startup_seconds:
        yield "ready in: " + ", ".join(f"{how} {seconds:.2f} s" for how, seconds in result.startup_seconds.items())


def _cells(entry: Entry) -> tuple[str, ...]:
    name = f"{entry.name} {entry.tuned_seconds:g} s" if entry.tuned_seconds else entry.name
    cells = entry.device, name, entry.precision, _errors(entry.errors), _ms(entry.device_ms), _ms(entry.host_ms)
    if entry.launches is None:
        return *cells, "", ""
    return *cells, str(entry.launches), f"{entry.arena_bytes / 2**20:.2f} / {entry.live_bytes / 2**20:.2f}"


def _errors(errors: Mapping[str, float]) -> str:
    return ", ".join(f"{error:.1e}" for error in errors.values())


def _ms(latency: Latency | None) -> str:
    return f"{latency.median:.3f} ({latency.low:.3f}-{latency.high:.3f})" if latency else ""
