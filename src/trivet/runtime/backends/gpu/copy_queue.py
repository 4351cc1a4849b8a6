"""Copies between a GPU and pinned host memory, on a context's stream."""

from trivet.runtime.backends.gpu.context import Context, Handle, address
from trivet.runtime.backends.gpu.driver import Driver
from trivet.runtime.device import Span
from trivet.runtime.staging import EVENTS


class StreamCopyQueue:
    """The context must be current for every method."""

    def __init__(self, driver: Driver, context: Context) -> None:
        self._call, self._context, self._stream = driver.call, context, context.stream
        self._events = [context.create_event().value for _ in range(EVENTS)]
        self._staging: Handle | None = None

    def allocate(self, nbytes: int) -> int:
        if self._staging:
            self._staging.release()
        self._staging = self._context.create("pinned_allocate", nbytes, 0, destroy="pinned_free")
        return self._staging.value

    def upload(self, span: Span, offset: int, source: int, nbytes: int, /) -> None:
        self._call("upload", address(span) + offset, source, nbytes, self._stream)

    def download(self, span: Span, offset: int, target: int, nbytes: int, /) -> None:
        self._call("download", target, address(span) + offset, nbytes, self._stream)

    def record(self, event: int) -> None:
        self._call("event_record", self._events[event], self._stream)

    def wait(self, event: int) -> None:
        self._call("event_synchronize", self._events[event])

    def synchronize(self) -> None:
        self._call("stream_synchronize", self._stream)
