"""Runs from and to memory that is the caller's. One that recurs becomes a single graph, which includes its copies."""

import ctypes
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from trivet.runtime.backends.gpu.context import Handle, address
from trivet.runtime.backends.gpu.interop import DlpackInterop, Tensor
from trivet.runtime.backends.gpu.recording import GpuRecording
from trivet.runtime.device import Resource, Span, owned
from trivet.runtime.dlpack import BorrowedTensor
from trivet.runtime.faults import FaultWords

Addresses = Mapping[str, int]

Repeat = Callable[[], bool]
"""Runs again with the same shapes, at the addresses that its `Place` has now.

False means that it could not, or met a fault, so the run must be made in full.
"""

MAX_GRAPHS = 8
"""For how many recent sets of addresses a repeat counts the runs, and keeps a graph."""

_RUNS_BEFORE_GRAPH = 2  # Making one costs many runs.


class Place(Protocol):
    """Where the caller's tensors are. It keeps the addresses of the inputs and outputs up to date for a `Repeat`."""

    sources: dict[str, int]
    targets: dict[str, int]

    def __call__(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor | None:
        """The tensor that an output goes to, or None if it isn't wanted."""


@dataclass
class BoundRun:
    """The last recording of a run, with the copies around it. It follows the work on the caller's `stream`."""

    interop: DlpackInterop
    stream: int
    inputs: Sequence[tuple[Span, Tensor]]
    extents: Sequence[tuple[Span, NDArray[Any]]]
    recording: Resource
    outputs: Sequence[tuple[Span, Tensor]]
    faults: FaultWords | None

    def __post_init__(self) -> None:
        read = {tensor.address for _, tensor in self.inputs if isinstance(tensor, BorrowedTensor)}
        written = (x.address for _, x in self.outputs if isinstance(x, BorrowedTensor) and x.nbytes)
        self._spoils_inputs = bool(self.faults) and not read.isdisjoint(written)  # A retry would need them.

    def run(self) -> None:
        inputs = [*self.inputs, *self.extents]
        status = [(self.faults.span, self.faults.host_copy())] if self.faults else []
        if self.faults and self._spoils_inputs:
            self.interop.exchange(inputs, self.recording, status)
            self.faults.raise_first()
            self.interop.exchange([], None, self.outputs)
        else:
            self.interop.exchange(inputs, self.recording, [*self.outputs, *status])

    def repeater(
        self, inputs: Iterable[str], outputs: Iterable[str], place: Place, is_loaded: Callable[[], bool]
    ) -> Repeat | None:
        """It takes the tensors' names, and keeps none of them alive."""
        if self._spoils_inputs or not all(isinstance(x, BorrowedTensor) for _, x in (*self.inputs, *self.outputs)):
            return None
        sources, targets = _slots(inputs, self.inputs), _slots(outputs, self.outputs)
        return _Repeater(self, sources, targets, place, is_loaded) if sources and targets else None


class _Slot(NamedTuple):
    """Where an input or an output lies in the plan's memory."""

    name: str
    address: int
    nbytes: int


def _slots(names: Iterable[str], copies: Sequence[tuple[Span, Tensor]]) -> list[_Slot]:
    return [_Slot(name, address(span), x.nbytes) for name, (span, x) in zip(names, copies, strict=True) if x.nbytes]


class _Repeater:
    """With a graph, a run takes three calls of the driver: a wait for the caller's stream, the launch, and a wait."""

    def __init__(
        self, run: BoundRun, sources: list[_Slot], targets: list[_Slot], place: Place, is_loaded: Callable[[], bool]
    ) -> None:
        self._sources, self._targets, self._is_loaded = sources, targets, is_loaded
        self._place, self._stream, self._faults = place, run.stream, run.faults
        self._recording = cast(GpuRecording, run.recording).copy()  # The plan may evict its own.
        self._call, self._context = self._recording.prepared.driver.call, self._recording.prepared.context
        self._recent: dict[tuple[int, ...], int | Handle] = {}  # A count of runs or a graph, the oldest first.
        weakref.finalize(self, (resources := ExitStack()).close).atexit = False
        resources.callback(_evict, self._recent, 0)
        owned(self._recording, resources)
        self._extents = [(span, run.interop.empty(words.shape, words.dtype)) for span, words in run.extents]
        for (_, words), (_, constant) in zip(run.extents, self._extents, strict=True):
            run.interop.transfer(constant, words)
        self._no_faults, self._words = bytes(run.faults.span.nbytes if run.faults else 0), (ctypes.c_char * 0)()
        if nbytes := len(self._no_faults):
            with self._context, self._recording.prepared.allocating():
                owned(pinned := self._context.create("pinned_allocate", nbytes, 0, destroy="pinned_free"), resources)
            self._words = (ctypes.c_char * nbytes).from_address(pinned.value)

    def __call__(self) -> bool:
        if not self._is_loaded() or (self._faults and self._faults.stale):
            return False
        return self._context.run(self._run, self._place.sources, self._place.targets)

    def _run(self, inputs: Addresses, outputs: Addresses) -> bool:
        call, stream, faults = self._call, self._context.stream, self._faults
        graph = self._recent.get(addresses := (*inputs.values(), *outputs.values()), 0)
        if isinstance(graph, int):
            if faults and any({*inputs.values()}.intersection(outputs.values())):
                return False  # After a fault, the full run would need the inputs.
            graph = self._recent[addresses] = (
                graph + 1 if graph < _RUNS_BEFORE_GRAPH else self._capture(inputs, outputs)
            )
            _evict(self._recent, MAX_GRAPHS)
        if faults:
            faults.stale = True
        call("stream_synchronize", self._stream)
        if isinstance(graph, int):
            self._copy_in(inputs)
            self._recording.replay()
            self._copy_out(outputs)
        else:
            call("graph_launch", graph.value, stream)
        call("stream_synchronize", stream)
        if faults:
            faults.stale = self._words.raw != self._no_faults
        return not (faults and faults.stale)

    def _capture(self, inputs: Addresses, outputs: Addresses) -> Handle:
        with self._recording.prepared.allocating():
            return self._recording.graph_between(lambda: self._copy_in(inputs), lambda: self._copy_out(outputs))

    def _copy_in(self, inputs: Addresses) -> None:
        call, stream = self._call, self._context.stream
        for name, slot, nbytes in self._sources:
            call("copy", slot, inputs[name], nbytes, stream)
        for span, constant in self._extents:
            call("copy", address(span), constant.address, span.nbytes, stream)

    def _copy_out(self, outputs: Addresses) -> None:
        call, stream = self._call, self._context.stream
        for name, slot, nbytes in self._targets:
            call("copy", outputs[name], slot, nbytes, stream)
        if self._faults:
            call("download", self._words, address(self._faults.span), len(self._words), stream)


def _evict(recent: dict[tuple[int, ...], int | Handle], room: int) -> None:
    while len(recent) > room:
        if isinstance(graph := recent.pop(next(iter(recent))), Handle):
            graph.release()
