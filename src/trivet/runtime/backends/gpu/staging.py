"""Copies between arrays and a GPU, through one block of pinned memory."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from numpy.typing import NDArray

from trivet.runtime import workers
from trivet.runtime.artifact import ALIGNMENT
from trivet.runtime.backends.gpu.context import Context, address
from trivet.runtime.backends.gpu.driver import Driver
from trivet.runtime.device import Span

STAGING_BYTES = 16 << 20
_SLOTS = 4
_PIECE_BYTES = STAGING_BYTES // _SLOTS  # One piece crosses the bus while the host copies another.


class Staging:
    """The context must be current for all that it does."""

    def __init__(self, driver: Driver, context: Context) -> None:
        self._call, self._stream = driver.call, context.stream
        self._block = context.create("pinned_allocate", STAGING_BYTES, 0, destroy="pinned_free").value
        untimed = driver.vendor.constants.event_untimed
        self._arrivals = [context.create("event_create", untimed, destroy="event_destroy").value for _ in range(_SLOTS)]
        self._used = 0  # The bytes at the start of the block that queued copies may still touch.

    def upload(self, spans: Sequence[Span], arrays: Sequence[NDArray[Any]], pinned: Collection[range] = ()) -> None:
        """What lies at `pinned` addresses is read in place, so it must not change before the stream gets there."""
        for target, source, nbytes in _pieces(spans, arrays):
            if pinned and any(source in each and source + nbytes <= each.stop for each in pinned):
                self._call("upload", target, source, nbytes, self._stream)
                continue
            staged = self._reserve(nbytes)
            workers.copy(staged, source, nbytes)
            self._call("upload", target, staged, nbytes, self._stream)

    def download_behind(self, span: Span, array: NDArray[Any], wait: Callable[[], None]) -> None:
        """Queue a download, and call `wait`, which may queue more work but must wait for all that came before it."""
        if span.nbytes > STAGING_BYTES:
            self.download([span], [array])
            return wait()
        staged = self._reserve(span.nbytes)
        self._call("download", staged, address(span), span.nbytes, self._stream)
        wait()
        return workers.copy(array.ctypes.data, staged, span.nbytes)

    def download(self, spans: Sequence[Span], arrays: Sequence[NDArray[Any]]) -> None:
        """Pieces take the slots in turn. All are free, since the stream runs these copies after the queued uploads."""
        pieces = _pieces(spans, arrays)
        last = len(pieces) - 1

        def request(index: int) -> None:
            (source, _, nbytes), slot = pieces[index], index % _SLOTS
            self._used = STAGING_BYTES
            self._call("download", self._block + slot * _PIECE_BYTES, source, nbytes, self._stream)
            if index < last:
                self._call("event_record", self._arrivals[slot], self._stream)

        for index in range(min(_SLOTS, len(pieces))):
            request(index)
        for index, (_, target, nbytes) in enumerate(pieces):
            slot = index % _SLOTS
            if index < last:
                self._call("event_synchronize", self._arrivals[slot])
            else:
                self.synchronize()
            workers.copy(target, self._block + slot * _PIECE_BYTES, nbytes)
            if index + _SLOTS <= last:
                request(index + _SLOTS)

    def synchronize(self) -> None:
        """Wait for the stream, which frees the block."""
        self._call("stream_synchronize", self._stream)
        self._used = 0

    def _reserve(self, nbytes: int) -> int:
        if self._used + nbytes > STAGING_BYTES:
            self.synchronize()
        start = self._used
        self._used += nbytes + -nbytes % ALIGNMENT
        return self._block + start


def _pieces(spans: Sequence[Span], arrays: Sequence[NDArray[Any]]) -> list[tuple[int, int, int]]:
    """The device's address, the host's, and the size of each part of the copies."""
    pieces = []
    for span, array in zip(spans, arrays, strict=True):
        if array.nbytes != span.nbytes or not array.flags.c_contiguous:
            raise ValueError(f"Expected a contiguous array of {span.nbytes} bytes.")
        there, here = address(span), array.ctypes.data
        for offset in range(0, span.nbytes, _PIECE_BYTES):
            pieces.append((there + offset, here + offset, min(_PIECE_BYTES, span.nbytes - offset)))
    return pieces
