"""Runs whose inputs and outputs stay on the GPU, and are ordered with the caller's streams through DLPack."""

import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from trivet.runtime import dlpack
from trivet.runtime.backends.gpu.allocator import CachedBuffer, CachingAllocator
from trivet.runtime.backends.gpu.capture import CAPTURING
from trivet.runtime.backends.gpu.context import Context, Handle, address
from trivet.runtime.backends.gpu.driver import Driver
from trivet.runtime.backends.gpu.recording import GpuRecording
from trivet.runtime.device import Resource, Span
from trivet.runtime.faults import FaultWords
from trivet.runtime.staging import Staging

Tensor = dlpack.BorrowedTensor | NDArray[Any]


class DeviceTensor:
    """A result on a GPU. Take it without a copy through DLPack, as `torch.from_dlpack` does."""

    def __init__(
        self, allocator: CachingAllocator, buffer: CachedBuffer, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self._allocator, self._buffer = allocator, buffer
        self.shape, self.dtype, self.device = shape, dtype, dlpack.describe(allocator.device)
        weakref.finalize(self, allocator.retire, buffer).atexit = False

    def __dlpack_device__(self) -> dlpack.DLDevice:
        return self._allocator.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: dlpack.DLDevice | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A capsule whose data is ready in the order of `stream`: None for the default one, or -1 for no wait."""
        device = self._allocator.device
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError(f"This tensor is only lent where it lies, on {self.device}. Take it there, then copy it.")
        if stream != -1:
            self._allocator.make_wait(stream or 0, self._buffer)
        return dlpack.lend(self, self._buffer.memory.value, self.shape, self.dtype, device, max_version)

    def __repr__(self) -> str:
        return f"DeviceTensor({self.dtype.name} {list(self.shape)} on {self.device})"


class DlpackInterop:
    """Copies GPU inputs into a plan's memory, and its outputs into new tensors. It serves one thread at a time."""

    def __init__(self, driver: Driver, context: Context, staging: Staging, allocator: CachingAllocator) -> None:
        self.device, self.stream = allocator.device, cast(int, context.stream)
        self._call, self._context, self._staging, self._allocator = driver.call, context, staging, allocator
        self._allocating = threading.Lock()  # Tensors that belong to no session are made by any thread.
        with context:
            self._inputs_read = context.create_event().value

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> dlpack.BorrowedTensor:
        with self._allocating:
            buffer = self._allocator.allocate(math.prod(shape) * dtype.itemsize)
        owner = DeviceTensor(self._allocator, buffer, shape, dtype)
        return dlpack.BorrowedTensor(buffer.memory.value, shape, dtype.name, owner)

    def transfer(self, target: Tensor, source: Tensor) -> None:
        """Copy a tensor to, from or within the GPU, after the work on the default stream, and wait for that."""
        self.wait_for(0)
        if isinstance(source, dlpack.BorrowedTensor):
            self.exchange([], None, [(self._span(source), target)])
        else:
            self.exchange([(self._span(cast(dlpack.BorrowedTensor, target)), source)], None, [])

    def exchange(
        self, inputs: Sequence[tuple[Span, Tensor]], recording: Resource | None, outputs: Sequence[tuple[Span, Tensor]]
    ) -> None:
        """Copy tensors in, replay, copy tensors out, and wait for it all."""

        def run() -> None:
            for span, source in inputs:
                self._copy_in(span, source)
            if recording:
                cast(GpuRecording, recording).replay()
            spans, arrays = [], []
            for span, target in outputs:
                if isinstance(target, np.ndarray):
                    spans.append(span)
                    arrays.append(target)
                elif nbytes := target.nbytes:
                    self._call("copy", target.address, address(span), nbytes, self.stream)
            self._staging.download(spans, arrays) if arrays else self._staging.synchronize()

        self._context.run(run)

    def wait_for(self, stream: int) -> None:
        self._context.run(self._call, "stream_synchronize", stream)

    def synchronize(self) -> None:
        """Wait for every stream."""
        with self._context, CAPTURING:
            self._call("context_synchronize")

    def run(
        self,
        inputs: Sequence[tuple[Span, dlpack.BorrowedTensor | NDArray[Any]]],
        recording: Resource,
        outputs: Sequence[tuple[Span, tuple[int, ...], np.dtype[Any]]],
        pending: FaultWords | None,
    ) -> list[DeviceTensor]:
        """Queue the run, and return once the inputs have been read.

        DLPack can't make the producer's stream wait, so the host waits, or that stream could overwrite an input.
        The previous run has then ended too, so its fault words, `pending`, are downloaded at no further cost.
        """
        call, stream, tensors, copies = self._call, self.stream, [], []
        for span, shape, dtype in outputs:
            buffer = self._allocator.allocate(nbytes := math.prod(shape) * dtype.itemsize)
            tensors.append(DeviceTensor(self._allocator, buffer, shape, dtype))
            copies.append((buffer, address(span), nbytes))

        def launch() -> None:
            call("event_record", self._inputs_read, stream)
            cast(GpuRecording, recording).replay()
            for buffer, output, nbytes in copies:
                if nbytes:
                    call("copy", buffer.memory.value, output, nbytes, stream)
                call("event_record", buffer.ready.value, stream)
            call("event_synchronize", self._inputs_read)

        with self._context:
            for span, source in inputs:
                self._copy_in(span, source)
            if pending:
                self._staging.download([pending.span], [pending.host_copy()], launch)
            else:
                launch()
        return tensors

    def _copy_in(self, span: Span, source: Tensor) -> None:
        if not isinstance(source, dlpack.BorrowedTensor):
            self._staging.upload([span], [source])
        elif nbytes := source.nbytes:
            self._call("copy", address(span), source.address, nbytes, self.stream)

    def _span(self, tensor: dlpack.BorrowedTensor) -> Span:
        return Span(Handle(self._context, tensor.address, destroy=""), 0, tensor.nbytes)
