"""The results as Markdown and as JSON."""

import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.harness.results import Entry, Result
from benchmarks.harness.timing import Latency
from benchmarks.models.cases import Case
from benchmarks.reports.summary import Figures, Summary, mean_speedup
from trivet.support.files import atomic_write

_ENTRIES = (
    *("Case", "Device", "Run by", "Precision", "Error"),
    *("On the device, ms (range)", "Host to host, ms (range)", "Launches", "Arena / live MiB"),
)
_NETWORKS = (
    *("Trivet, ms", "Peer, ms", "Speed-up", "Untuned / tuned", "Tuning, s"),
    *("Host to host, ms", "Pinned copy, ms", "The trip over the copy"),
    *("Trivet, MiB", "Peer, MiB", "Peer"),
)
_KERNELS = ("Case", "Trivet", "Peer's rate", "Share of the peer's", "Untuned / tuned", "Tuning, s", "Peer")


def write_json(
    path: Path,
    machine: Mapping[str, str],
    results: Sequence[Result],
    summaries: Sequence[Summary],
    stages: Mapping[str, float],
) -> None:
    report = {
        "machine": machine,
        "stage_seconds": stages,
        "summaries": [summary.as_json() for summary in summaries],
        "results": [{"name": r.case.name} | dataclasses.asdict(r) | {"ratios": ratios(r)} for r in results],
    }
    with atomic_write(path) as file:
        file.write(json.dumps(report, indent=2).encode())


def markdown(
    machine: Mapping[str, str], results: Sequence[Result], summaries: Sequence[Summary], stages: Mapping[str, float]
) -> str:
    """The details come first, so that the end of a terminal has what matters most."""
    rows = [
        (result.case.name + ", pretrained" * result.case.pretrained, *_entry_cells(entry))
        for result in results
        for entry in sorted(result.entries, key=lambda e: (e.device, e.target is None, e.name, e.precision))
    ]
    repeats = [entry.repeats for result in results for entry in result.entries if entry.repeats is not None]
    closing = [
        f"{sum(repeats)} of Trivet's {len(repeats)} plans gave the same bits in two runs.",
        "Elapsed: " + "; ".join(f"{stage} {seconds:.0f} s" for stage, seconds in stages.items()) + ".",
        *(f"**Failed:** {result.case.name}, {failure}" for result in results for failure in result.failures),
    ]
    blocks = [
        ", ".join(f"{name} {value}" for name, value in machine.items()),
        _table(_ENTRIES, rows),
        _list(f"{result.case.name}: {note}" for result in results for note in _notes(result)),
        *(block for summary in summaries for block in _summary_blocks(summary)),
        _list(closing),
    ]
    return "\n\n".join(filter(None, blocks))


def ratios(result: Result) -> dict[str, float]:
    """Vulkan's latencies, host array to host array: against ncnn's fastest setting, and Trivet's fastest on CUDA."""
    timed = sorted((entry for entry in result.entries if entry.host_ms), key=lambda entry: entry.host_ms.median)
    cuda = [entry for entry in timed if entry.target and entry.device.startswith("cuda")]
    pairs = []
    for ours in (entry for entry in timed if entry.target and entry.device.startswith("vulkan")):
        ncnn = [entry for entry in timed if entry.device == ours.device and entry.name.startswith("ncnn")]
        pairs += [(peer, ours) for peer in ncnn[:1]] + [(ours, twin) for twin in cuda[:1]]
    return {f"{a.name} on {a.device} / {b.name} on {b.device}": a.host_ms.median / b.host_ms.median for a, b in pairs}


def _summary_blocks(summary: Summary) -> Iterator[str]:
    if not any(figures.ms for figures in summary.cases.values()):
        return
    yield f"## {summary.card}, {summary.backend}"
    for title, items in summary.groups().items():
        yield _table((title, *_NETWORKS), [_network_cells(*item) for item in items])
        yield _mean(title, items)
    yield _table(_KERNELS, [_kernel_cells(*item) for item in summary.items() if not item[0].is_network])


def _mean(title: str, items: Sequence[tuple[Case, Figures]]) -> str:
    if not (compared := {case.name: figures for case, figures in items if figures.speedup}):
        return ""
    least = min(compared, key=lambda name: compared[name].speedup)
    return (
        f"{title}: geometric mean **{mean_speedup(compared.values()):.2f}** over {len(compared)} of {len(items)} "
        f"cases; the least is {compared[least].speedup:.2f}, for {least}."
    )


def _network_cells(case: Case, figures: Figures) -> tuple[str, ...]:
    trip = figures.host_ms and figures.copy_ms and (figures.host_ms - figures.ms) / figures.copy_ms
    return (
        case.name,
        *(_number(ms, ".3f") for ms in (figures.ms, figures.peer_ms)),
        _number(figures.speedup, ".2f"),
        *_tuning_cells(figures),
        *(_number(ms, ".3f") for ms in (figures.host_ms, figures.copy_ms)),
        _number(trip, ".2f"),
        *(_number(nbytes and nbytes / 2**20, ".1f") for nbytes in (figures.memory_bytes, figures.peer_bytes)),
        figures.peer or "",
    )


def _kernel_cells(case: Case, figures: Figures) -> tuple[str, ...]:
    """Bandwidth counts each fp16 element twice, as it is read and as it is written."""
    is_matmul = len(case.size) == 1
    work, unit = (2 * case.size[0] ** 3, "TFLOP/s") if is_matmul else (4 * math.prod(case.size), "TB/s")
    rates = (f"{work / ms / 1e9:.4g} {unit}" if ms else "" for ms in (figures.ms, figures.peer_ms))
    return case.name, *rates, _number(figures.speedup, ".1%"), *_tuning_cells(figures), figures.peer or ""


def _tuning_cells(figures: Figures) -> tuple[str, str]:
    gain = figures.untuned_ms and figures.tuned_ms and figures.untuned_ms / figures.tuned_ms
    return _number(gain, ".2f"), _number(figures.tuning_seconds, ".0f")


def _entry_cells(entry: Entry) -> tuple[str, ...]:
    cells = entry.device, entry.name, entry.precision, _errors(entry.errors), _ms(entry.device_ms), _ms(entry.host_ms)
    if entry.launches is None:
        return *cells, "", ""
    return *cells, str(entry.launches), f"{entry.arena_bytes / 2**20:.2f} / {entry.live_bytes / 2**20:.2f}"


def _notes(result: Result) -> Iterator[str]:
    for pair, ratio in ratios(result).items():
        yield f"host to host, {pair} = {ratio:.2f}"
    if result.between_devices:
        yield f"one artifact, with no compiler imported: the devices differ by {_errors(result.between_devices)}"
    if result.startup_seconds:
        yield "ready in: " + ", ".join(f"{how} {seconds:.2f} s" for how, seconds in result.startup_seconds.items())


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ("---",) * len(header), *rows)) if rows else ""


def _list(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _errors(errors: Mapping[str, float]) -> str:
    return ", ".join(f"{error:.1e}" for error in errors.values())


def _ms(latency: Latency | None) -> str:
    return f"{latency.median:.3f} ({latency.low:.3f}-{latency.high:.3f})" if latency else ""
