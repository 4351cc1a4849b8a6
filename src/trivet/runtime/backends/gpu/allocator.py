"""The device memory of results that stay on the GPU."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from trivet.runtime import dlpack, host
from trivet.runtime.artifact import ALIGNMENT
from trivet.runtime.backends.gpu.capture import CAPTURING
from trivet.runtime.backends.gpu.context import Context, Handle
from trivet.runtime.backends.gpu.driver import Driver, DriverError
from trivet.runtime.results import size_class

_MAX_RETIRED = 64
_MAX_RETIRED_BYTES = 256 << 20


@dataclass(frozen=True)
class CachedBuffer:
    nbytes: int
    memory: Handle
    ready: Handle  # An event that is recorded after each write.

    def release(self) -> None:
        """The driver waits for the whole GPU before it frees memory."""
        self.memory.release()
        self.ready.release()


class CachingAllocator:
    """Reuses the buffers of dead results. It has its own `Context`, since results may outlive their device.

    A consumer may drop a result while its kernels still read it, on streams that DLPack does not report. So a dropped
    buffer is only *retired*. Once enough are, one synchronisation of the context makes them all safe to reuse.
    """

    def __init__(self, driver: Driver, device: int, dl_device: dlpack.DLDevice) -> None:
        self.device = dl_device
        self._driver, self._context = driver, Context(driver, device)
        weakref.finalize(self, self._context.close).atexit = False
        self._retired: deque[CachedBuffer] = deque()  # Any thread may add to it, at any moment.
        self._idle: dict[int, list[CachedBuffer]] = {}
        self._closed = False

    def allocate(self, nbytes: int) -> CachedBuffer:
        nbytes = size_class(nbytes, ALIGNMENT)
        if not self._idle.get(nbytes):
            retired = self._retired.copy()
            if len(retired) >= _MAX_RETIRED or sum(buffer.nbytes for buffer in retired) >= _MAX_RETIRED_BYTES:
                self._recycle()
        if idle := self._idle.get(nbytes):
            return idle.pop()
        if buffer := self._try_allocate(nbytes):
            return buffer
        self._free()
        if buffer := self._try_allocate(nbytes):
            return buffer
        raise host.out_of_memory(dlpack.describe(self.device), nbytes)

    def retire(self, buffer: CachedBuffer) -> None:
        self._retired.append(buffer)
        if self._closed:
            self._free()

    def make_wait(self, stream: int, buffer: CachedBuffer) -> None:
        """Make a consumer's stream wait until the buffer is written."""
        with self._context:
            self._driver.call("stream_wait", stream, buffer.ready.value, 0)

    def close(self) -> None:
        """Free the spare buffers now, and each of the others when its result dies."""
        self._closed = True
        self._free()

    def _try_allocate(self, nbytes: int) -> CachedBuffer | None:
        with self._context:
            try:
                memory = self._context.create("memory_allocate", nbytes, destroy="memory_free")
            except DriverError as error:
                if error.status == self._driver.vendor.constants.out_of_memory:
                    return None
                raise
            return CachedBuffer(nbytes, memory, self._context.create_event())

    def _recycle(self) -> None:
        """Make the retired buffers idle. Those that are still idle from last time have unused sizes, and are freed."""
        self._free_idle()
        buffers = list(self._drain())
        with self._context, CAPTURING:
            self._driver.call("context_synchronize")
        for buffer in buffers:
            self._idle.setdefault(buffer.nbytes, []).append(buffer)

    def _free(self) -> None:
        self._free_idle()
        for buffer in self._drain():
            buffer.release()

    def _free_idle(self) -> None:
        idle, self._idle = self._idle, {}
        for buffers in idle.values():
            for buffer in buffers:
                buffer.release()

    def _drain(self) -> Iterator[CachedBuffer]:
        with suppress(IndexError):
            while True:
                yield self._retired.popleft()
