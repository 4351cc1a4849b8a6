"""What a run found."""

from dataclasses import dataclass, field

from benchmarks.harness.timing import Latency
from benchmarks.models.cases import Case

PINNED_COPY = "Pinned copy"
"""The entry that only moves a network's inputs to the GPU and its outputs back."""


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
    memory_bytes: int | None = None  # On the device: weights, inputs, outputs and all between.
    target: str | None = None
    repeats: bool | None = None  # Whether a second run gave the same bits.
    tuned_seconds: float = 0
    launches: int | None = None
    arena_bytes: int | None = None
    live_bytes: int | None = None
    launch_times: list[LaunchTime] = field(default_factory=list)


@dataclass
class Result:
    """All that is known of one case."""

    case: Case
    entries: list[Entry] = field(default_factory=list)
    startup_seconds: dict[str, float] = field(default_factory=dict)
    between_devices: dict[str, float] = field(default_factory=dict)  # How far one artifact's answers differ.
    failures: list[str] = field(default_factory=list)
