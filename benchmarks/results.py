"""What a run found."""

import contextlib
import sys
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field

from benchmarks.check import CheckError
from benchmarks.timing import Latency
from trivet import TrivetError


@dataclass(frozen=True)
class LaunchTime:
    template: str
    sizes: str
    ops: tuple[str, ...]
    schedule: str
    flops: int
    traffic_bytes: int
    seconds: float


@dataclass
class Entry:
    """One way of running a model. The fields from `target` on are Trivet's alone."""

    device: str
    name: str
    precision: str
    errors: dict[str, float]
    device_ms: Latency | None = None  # With the data on the device.
    host_ms: Latency | None = None  # Host array to host array.
    tflops: float | None = None
    target: str | None = None
    tuned_seconds: float = 0
    launches: int | None = None
    arena_bytes: int | None = None
    live_bytes: int | None = None
    launch_times: list[LaunchTime] = field(default_factory=list)


@dataclass
class Result:
    """All that is known of one case, or one process's part of that."""

    model: str
    weights: str
    batch: int
    entries: list[Entry] = field(default_factory=list)
    startup_seconds: dict[str, float] = field(default_factory=dict)
    between_devices: dict[str, float] = field(default_factory=dict)  # How far one artifact's answers differ.
    failures: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def attempt(self, step: str) -> Iterator[None]:
        """Record a step's failure and go on, so that it costs no other step its result."""
        start = time.monotonic()
        try:
            yield
        except Exception as error:
            if not isinstance(error, CheckError | TrivetError):
                traceback.print_exc()
            self.fail(step, error)
        else:
            print(f"{self.model}: {step}: done in {time.monotonic() - start:.1f} s", file=sys.stderr)

    def fail(self, step: str, error: Exception) -> None:
        message = f"{step}: {type(error).__name__}: {str(error).strip()}"
        print(f"{self.model}: {message}", file=sys.stderr)
        self.failures.append(message.partition("\n")[0])

    def merge(self, part: "Result") -> None:
        """An entry replaces an earlier one for the same thing, as a timed one does the one that was only checked."""
        entries = {(e.device, e.name, e.precision): e for e in (*self.entries, *part.entries)}
        self.entries = list(entries.values())
        self.startup_seconds |= part.startup_seconds
        self.between_devices |= part.between_devices
        self.failures += part.failures
