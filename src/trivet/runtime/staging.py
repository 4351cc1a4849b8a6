"""Copies between arrays and a GPU, which reaches only pinned memory.

An array in pinned memory is copied directly. The others go through a staging buffer, in pieces, so that some cross the
link while the host copies others. If they don't fit, the buffer is a ring of two windows.
"""

import bisect
import ctypes
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from numpy.typing import NDArray

from trivet.runtime import copies
from trivet.runtime.artifact import ALIGNMENT
from trivet.runtime.device import Span

STAGING_BYTES = 16 << 20
MAX_STAGING_BYTES = 64 << 20
"""It grows to this for large inputs, since the host's threads stop at the end of each window."""

T = TypeVar("T")


class PinnedRanges(Generic[T]):
    """Disjoint ranges of the host's addresses, each with a value. Any thread may remove one at any moment."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._ranges: dict[int, tuple[int, T]] = {}

    def add(self, start: int, nbytes: int, value: T) -> None:
        self._ranges[start] = start + nbytes, value
        bisect.insort(self._starts, start)

    def remove(self, start: int) -> None:
        if self._ranges.pop(start, None):
            self._starts.remove(start)

    def find(self, address: int, nbytes: int) -> T | None:
        """The value of the range that holds all these bytes."""
        index = bisect.bisect(self._starts, address)
        for start in self._starts[index - 1 : index]:
            if (found := self._ranges.get(start)) and start <= address and address + nbytes <= found[0]:
                return found[1]
        return None


class CopyQueue(Protocol):
    """Copies between a device and pinned memory, which run in order with the device's kernels."""

    @property
    def pinned(self) -> PinnedRanges[Any]: ...

    def allocate(self, nbytes: int) -> int:
        """The address of a staging buffer, which replaces any earlier one."""

    def upload(self, span: Span, offset: int, address: int, nbytes: int, /) -> None: ...

    def download(self, span: Span, offset: int, address: int, nbytes: int, /) -> None: ...

    def record(self, event: int) -> None:
        """Queue event 0 or event 1."""

    def wait(self, event: int) -> None: ...

    def synchronize(self) -> None: ...


class Staging:
    """It serves one thread at a time."""

    def __init__(self, queue: CopyQueue) -> None:
        self._queue = queue
        self._address = self._capacity = 0
        self._used = 0  # The bytes at the start of the buffer that queued copies may still touch.

    def grow(self, nbytes: int) -> None:
        """Make room for uploads of this many bytes, within the limits."""
        capacity = min(max(1 << (nbytes - 1).bit_length(), STAGING_BYTES), MAX_STAGING_BYTES)
        if capacity > self._capacity:
            if self._used:
                self.synchronize()
            self._capacity = 0
            self._address, self._capacity = self._queue.allocate(capacity), capacity

    def upload(self, spans: Sequence[Span], arrays: Sequence[NDArray[Any]], *, borrow: bool = False) -> None:
        """With `borrow`, pinned arrays are not staged, so they must not change until the queue has copied them."""
        queue = self._queue
        addresses, sizes = self._route(spans, arrays, queue.upload if borrow else None)
        windows, nbytes = _windows(sizes, self._capacity, copies.cut)
        if self._used + nbytes > self._capacity:
            self.synchronize()
        staged, self._used = self._address + self._used, self._used + nbytes
        if nbytes < copies.PARALLEL_BYTES:
            for tensor, offset, position, size in windows[0]:
                ctypes.memmove(staged + position, addresses[tensor] + offset, size)
                queue.upload(spans[tensor], offset, staged + position, size)
            return

        def send(pieces: Sequence[_Piece], index: int) -> None:
            tensor, offset, position, size = pieces[index]
            queue.upload(spans[tensor], offset, staged + position, size)

        for index, pieces in enumerate(windows):
            if index >= 2:
                queue.wait(index % 2)
            moves = [(staged + position, addresses[tensor] + offset, size) for tensor, offset, position, size in pieces]
            copies.run(moves, nbytes, functools.partial(send, pieces))
            if index + 2 < len(windows):
                queue.record(index % 2)

    def download(
        self, spans: Sequence[Span], arrays: Sequence[NDArray[Any]], wait: Callable[[], None] | None = None
    ) -> None:
        """It ends by synchronising, or with `wait`, which may queue more work but must wait for the copies."""
        queue = self._queue
        addresses, sizes = self._route(spans, arrays, queue.download)
        windows, nbytes = _windows(sizes, self._capacity, _whole)
        staged, last = self._address, len(windows) - 1
        self._used = max(self._used, nbytes)  # All the buffer is free to write, since queued uploads run first.
        wait = wait or self.synchronize
        if nbytes < copies.PARALLEL_BYTES:
            for tensor, offset, position, size in windows[0]:
                queue.download(spans[tensor], offset, staged + position, size)
            wait()
            for tensor, offset, position, size in windows[0]:
                ctypes.memmove(addresses[tensor] + offset, staged + position, size)
            return

        def request(index: int) -> None:
            for tensor, offset, position, size in windows[index]:
                queue.download(spans[tensor], offset, staged + position, size)
            if index < last:
                queue.record(index % 2)

        request(0)
        for index, pieces in enumerate(windows):
            if index < last:
                request(index + 1)
                queue.wait(index % 2)
            else:
                wait()
            moves = [(addresses[tensor] + offset, staged + position, size) for tensor, offset, position, size in pieces]
            copies.run(moves, nbytes)

    def synchronize(self) -> None:
        """Wait for the queue, which frees the buffer."""
        self._queue.synchronize()
        self._used = 0

    def _route(
        self,
        spans: Sequence[Span],
        arrays: Sequence[NDArray[Any]],
        direct: Callable[[Span, int, int, int], None] | None,
    ) -> tuple[list[int], tuple[int, ...]]:
        """Give the pinned arrays to `direct`. Return the address of each array, and how much of it is left to stage."""
        if not self._capacity:
            self.grow(0)
        addresses, sizes = [], []
        for span, array in zip(spans, arrays, strict=True):
            address, nbytes = span.host_address(array), array.nbytes
            if direct and nbytes and self._queue.pinned.find(address, nbytes):
                direct(span, 0, address, nbytes)
                nbytes = 0
            addresses.append(address)
            sizes.append(nbytes)
        return addresses, tuple(sizes)


class _Piece(NamedTuple):
    tensor: int
    offset: int  # In the tensor.
    position: int  # In the ring.
    nbytes: int


def _whole(start: int, stop: int) -> list[tuple[int, int]]:
    return [(start, stop - start)] if start < stop else []


@functools.lru_cache(256)
def _windows(
    sizes: tuple[int, ...], ring_bytes: int, cut: Callable[[int, int], Iterable[tuple[int, int]]]
) -> tuple[list[list[_Piece]], int]:
    """Lay tensors end to end around a ring. Return the pieces of each window in turn, and the bytes of it in use."""
    total = sum(nbytes + -nbytes % ALIGNMENT for nbytes in sizes)
    window_bytes = ring_bytes if total <= ring_bytes else ring_bytes // 2
    windows: list[list[_Piece]] = [[] for _ in range(0, max(total, 1), window_bytes)]
    start = 0
    for tensor, nbytes in enumerate(sizes):
        for index in range(start // window_bytes, -(-(start + nbytes) // window_bytes)):
            part = max(start, index * window_bytes), min(start + nbytes, (index + 1) * window_bytes)
            windows[index] += [_Piece(tensor, at - start, at % ring_bytes, size) for at, size in cut(*part)]
        start += nbytes + -nbytes % ALIGNMENT
    return windows, min(total, ring_bytes)
