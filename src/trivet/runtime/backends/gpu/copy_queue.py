"""Copies between a GPU and pinned host memory, on a context's stream."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from trivet.runtime.backends.gpu.context import Context, Handle, address
from trivet.runtime.backends.gpu.driver import Driver, DriverError
from trivet.runtime.device import Span
from trivet.runtime.staging import PinnedRanges


@dataclass
class Registration:
    """An array that is page-locked."""

    ranges: PinnedRanges[Handle]
    handle: Handle | None

    def release(self) -> None:
        if handle := self.handle:
            self.handle = None
            self.ranges.remove(handle.value)
            handle.release()


class StreamCopyQueue:
    """The context must be current for every method."""

    def __init__(self, driver: Driver, context: Context) -> None:
        self.pinned: PinnedRanges[Handle] = PinnedRanges()
        self._call, self._context, self._stream = driver.call, context, context.stream
        self._events = [context.create_event().value for _ in range(2)]
        self._default_stream_reached = context.create_event().value
        self._staging: Handle | None = None

    def allocate(self, nbytes: int) -> int:
        if self._staging:
            self._staging.release()
        self._staging = self._context.create("pinned_allocate", nbytes, 0, destroy="pinned_free")
        return self._staging.value

    def register(self, array: NDArray[Any]) -> Registration:
        """The handle comes first, so that not even an interrupt leaves memory registered after it is freed."""
        handle = self._context.own(array.ctypes.data, "host_unregister")
        handle.keep_alive = array
        try:
            self._call("host_register", handle.value, array.nbytes, 0)
        except DriverError:
            self._context.disown(handle)
            raise
        except BaseException:
            handle.release()
            raise
        self.pinned.add(handle.value, array.nbytes, handle)
        return Registration(self.pinned, handle)

    def upload(self, span: Span, offset: int, source: int, nbytes: int, /) -> None:
        self._call("upload", address(span) + offset, source, nbytes, self._stream)

    def download(self, span: Span, offset: int, target: int, nbytes: int, /) -> None:
        """A pinned target was an earlier result, which a framework may still be uploading on the default stream."""
        if self.pinned.find(target, nbytes):
            self._call("event_record", self._default_stream_reached, None)
            self._call("stream_wait", self._stream, self._default_stream_reached, 0)
        self._call("download", target, address(span) + offset, nbytes, self._stream)

    def record(self, event: int) -> None:
        self._call("event_record", self._events[event], self._stream)

    def wait(self, event: int) -> None:
        self._call("event_synchronize", self._events[event])

    def synchronize(self) -> None:
        self._call("stream_synchronize", self._stream)
