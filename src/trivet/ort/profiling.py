"""A session's profile, in Chrome's trace-event format. `trivet bench --trace` has the kernels."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Profile:
    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._path = Path(f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.start_ns // 10**6 % 1000:03}.json")
        self._events: list[dict[str, object]] = []

    @contextmanager
    def event(self, name: str) -> Iterator[None]:
        start = time.time_ns()
        yield
        times = {"ts": (start - self.start_ns) // 1000, "dur": (time.time_ns() - start) // 1000}
        place = {"pid": os.getpid(), "tid": threading.get_native_id()}
        self._events.append({"cat": "Session", "name": name, "ph": "X", **times, **place, "args": {}})

    def write(self) -> str:
        self._path.write_text(json.dumps(self._events))
        return str(self._path)
