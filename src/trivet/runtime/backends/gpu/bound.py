"""Runs from and to memory that is the caller's. One that recurs becomes a single graph, which includes its copies."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from trivet.runtime.backends.gpu.context import address
from trivet.runtime.backends.gpu.interop import DlpackInterop, Tensor
from trivet.runtime.backends.gpu.recording import GpuRecording
from trivet.runtime.device import Resource, Span, owned
from trivet.runtime.dlpack import BorrowedTensor
from trivet.runtime.faults import FaultWords

Place = Callable[[str, tuple[int, ...], np.dtype[Any]], Tensor | None]
"""From an output's name, shape and type to the tensor that it goes to, or None if it isn't wanted."""

Repeat = Callable[[], bool]
"""Runs again on the same memory. False means that it could not, or met a fault, so the run must be made in full."""

_Copies = Sequence[tuple[Span, BorrowedTensor]]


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

    def repeater(self, loaded: weakref.finalize) -> Repeat | None:  # type: ignore[type-arg]
        """It works for as long as the plan is `loaded`, and keeps none of the caller's tensors alive."""
        if self._spoils_inputs or not all(isinstance(x, BorrowedTensor) for _, x in (*self.inputs, *self.outputs)):
            return None
        inputs, outputs = _addresses(self.inputs), _addresses(self.outputs)
        interop, stream, extents, recording, faults = (
            self.interop,
            self.stream,
            self.extents,
            self.recording,
            self.faults,
        )
        graph: _Graph | None = None

        def repeat() -> bool:
            nonlocal graph
            if not loaded.alive or (faults and faults.stale):
                return False
            if not graph:
                constants = [(span, interop.empty(words.shape, words.dtype)) for span, words in extents]
                for (_, words), (_, constant) in zip(extents, constants, strict=True):
                    interop.transfer(constant, words)
                graph = _Graph(stream, [*inputs, *constants], cast(GpuRecording, recording), outputs, faults)
            return graph.run()

        return repeat if inputs and outputs else None


class _Graph:
    """A run takes three calls of the driver: a wait for the caller's stream, the launch, and a wait for that."""

    def __init__(
        self, stream: int, inputs: _Copies, recording: GpuRecording, outputs: _Copies, faults: FaultWords | None
    ) -> None:
        self._stream, self._inputs, self._faults = stream, inputs, faults
        self._call, self._context = call, context = recording.prepared.driver.call, recording.prepared.context
        weakref.finalize(self, (resources := ExitStack()).close).atexit = False
        self._no_faults = bytes(faults.span.nbytes if faults else 0)
        self._words = (ctypes.c_char * 0)()

        def copy_in() -> None:
            for span, tensor in inputs:
                call("copy", address(span), tensor.address, tensor.nbytes, context.stream)

        def copy_out() -> None:
            for span, tensor in outputs:
                call("copy", tensor.address, address(span), tensor.nbytes, context.stream)
            if faults:
                call("download", ctypes.addressof(self._words), address(faults.span), len(self._words), context.stream)

        with context, recording.prepared.allocating():
            if nbytes := len(self._no_faults):
                owned(pinned := context.create("pinned_allocate", nbytes, 0, destroy="pinned_free"), resources)
                self._words = (ctypes.c_char * nbytes).from_address(pinned.value)
            owned(graph := recording.graph_between(copy_in, copy_out), resources)
        self._graph = graph.value

    def run(self) -> bool:
        return self._context.run(self._launch)

    def _launch(self) -> bool:
        call, stream, faults = self._call, self._context.stream, self._faults
        if faults:
            faults.stale = True
        call("stream_synchronize", self._stream)
        call("graph_launch", self._graph, stream)
        call("stream_synchronize", stream)
        if faults:
            faults.stale = self._words.raw != self._no_faults
        return not (faults and faults.stale)


def _addresses(copies: Sequence[tuple[Span, Tensor]]) -> _Copies:
    return [(span, replace(x, owner=None)) for span, x in copies if isinstance(x, BorrowedTensor) and x.nbytes]
