"""Kernels' times as Chrome trace-event JSON, which Perfetto opens."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trivet.support.files import atomic_write

_TRACK = {"pid": 1, "tid": 1}


def write_trace(path: Path, device: str, kernels: Sequence[Mapping[str, Any]]) -> None:
    """Write the kernels of a `bench` report as consecutive slices on one track."""
    titles = {"process_name": device, "thread_name": "Kernels in launch order, each timed alone"}
    events: list[dict[str, Any]] = [{"ph": "M", "name": key, "args": {"name": text}} for key, text in titles.items()]
    start = 0  # In whole nanoseconds, as Perfetto counts: it drops a slice that rounding has made overlap the last.
    for kernel in kernels:
        duration = round(kernel["time_ms"] * 1e6)
        name, times = f"{kernel['template']} {kernel['summary']}", {"ts": start / 1e3, "dur": duration / 1e3}
        events.append({"ph": "X", "name": name, "cat": kernel["template"], **times, "args": kernel})
        start += duration
    document = {"traceEvents": [event | _TRACK for event in events], "displayTimeUnit": "ns"}
    with atomic_write(path) as file:
        file.write(json.dumps(document, allow_nan=False).encode() + b"\n")
