"""What the runtime needs of a device: allocate, copy, load, record, replay and time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from numpy.typing import NDArray

from trivet.targets import Target, TensorMap


@dataclass(frozen=True)
class DeviceInfo:
    """A device as `trivet.devices()` lists it."""

    name: str  # What `device=` takes: "cuda:0", "cpu".
    backend: str
    description: str
    memory_bytes: int
    targets: tuple[Target, ...]  # Whose binaries it runs, best first.
    problem: str | None = None  # Why it can't be used, with the remedy.
    software: bool = False  # A GPU's API, emulated on the CPU. "auto" never takes it.

    def __str__(self) -> str:
        return self.name


class Resource(Protocol):
    """Memory, a loaded kernel or a recording: opaque to all but the device that made it."""

    def release(self) -> None:
        """Give it back. Doing so twice is harmless."""


@dataclass(frozen=True)
class Span:
    """A range of bytes in one allocation."""

    memory: Resource
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Call:
    """A loaded kernel with its arguments. The fields are those of `Launch`; a device may ignore `depends_on`."""

    kernel: Resource
    grid: int
    threads: int
    shared_bytes: int
    arguments: tuple[Span, ...]
    dependent_launch: bool
    maps: tuple[TensorMap, ...] = ()
    depends_on: tuple[int, ...] | None = None  # None: the call before it.


class Device(Protocol):
    """Work happens in the order that it is asked for. Only `download` and `time` are sure to wait for it."""

    @property
    def info(self) -> DeviceInfo: ...

    def allocate(self, nbytes: int) -> Resource:
        """Aligned memory with undefined contents."""

    def fill(self, span: Span, byte: int) -> None: ...

    def upload(self, span: Span, array: NDArray[Any]) -> None:
        """Copy in a contiguous array, which the caller may change once this returns."""

    def download(self, span: Span, array: NDArray[Any]) -> None:
        """Copy out into a contiguous array."""

    def load(self, binary: bytes, entry: str) -> Resource: ...

    def record(self, calls: Sequence[Call]) -> Resource: ...

    def replay(self, recording: Resource) -> None: ...

    def time(self, recording: Resource) -> float:
        """Replay, and return the seconds that the device took."""

    def close(self) -> None: ...


class RoundTrip(Resource, Protocol):
    def run(self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[Any]]) -> None:
        """Upload each input, replay, and download into each output."""


@runtime_checkable
class RecordsTrips(Protocol):
    """A device on which a whole run is faster as one piece of work than as its steps."""

    def record_trip(self, inputs: Sequence[Span], recording: Resource, outputs: Sequence[Span]) -> RoundTrip: ...


@runtime_checkable
class FinishesKernels(Protocol):
    """A device whose driver compiles a kernel further when it is first recorded, and can do many at once."""

    def finish_kernels(self, kernels: Sequence[Resource]) -> None: ...
