"""Copies between arrays and a GPU, which reaches only pinned memory.

Arrays go through a staging buffer, in pieces, so that some cross the link while the host copies others. If they don't
fit, the buffer is a ring of two windows.
"""

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from trivet.runtime import copies
from trivet.runtime.artifact import ALIGNMENT
from trivet.runtime.device import HostLoop, Span

STAGING_BYTES = 16 << 20
MAX_STAGING_BYTES = 64 << 20
"""It grows to this for large inputs or outputs, since the host's threads stop at the end of each window."""

EVENTS = 4
"""How many a queue has, and so how many rounds of a loop a device may be ahead of the host."""


class CopyQueue(Protocol):
    """Copies between a device and pinned memory, which run in order with the device's kernels."""

    def allocate(self, nbytes: int) -> int:
        """The address of a staging buffer, which replaces any earlier one."""

    def upload(self, span: Span, offset: int, address: int, nbytes: int, /) -> None: ...

    def download(self, span: Span, offset: int, address: int, nbytes: int, /) -> None: ...

    def record(self, event: int) -> None:
        """Queue the event of that number."""

    def wait(self, event: int) -> None: ...

    def synchronize(self) -> None: ...


class Staging:
    """It serves one thread at a time."""

    def __init__(self, queue: CopyQueue) -> None:
        self._queue = queue
        self._address = self._capacity = 0
        self._used = 0  # The bytes at the start of the buffer that queued copies may still touch.

    def grow(self, *transfers: Sequence[Span]) -> None:
        """Make room for the largest of these transfers, within the limits."""
        nbytes = max((sum(span.nbytes for span in spans) for spans in transfers), default=0)
        capacity = min(max(1 << (nbytes - 1).bit_length(), STAGING_BYTES), MAX_STAGING_BYTES)
        if capacity > self._capacity:
            if self._used:
                self.synchronize()
            self._capacity = 0
            self._address, self._capacity = self._queue.allocate(capacity), capacity

    def upload(self, spans: Sequence[Span], arrays: Sequence[NDArray[Any]], pinned: Sequence[range] = ()) -> None:
        """An array at `pinned` addresses is not staged, so it must not change until the queue has copied it."""
        queue, addresses, sizes = self._queue, self._addresses(spans, arrays), [array.nbytes for array in arrays]
        for tensor, start in enumerate(addresses if pinned else ()):
            if any(start in each and start + sizes[tensor] - 1 in each for each in pinned) and sizes[tensor]:
                queue.upload(spans[tensor], 0, start, sizes[tensor])
                sizes[tensor] = 0
        windows, nbytes = _windows(tuple(sizes), self._capacity, copies.cut)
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
        queue, addresses, sizes = self._queue, self._addresses(spans, arrays), [array.nbytes for array in arrays]
        ring_bytes = min(self._capacity, MAX_STAGING_BYTES // 2)  # Nothing hides the copy of the last window.
        windows, nbytes = _windows(tuple(sizes), ring_bytes, _whole)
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

    def run_ahead(self, replay: Callable[[], None], loop: HostLoop) -> None:
        """Each round in flight has an event, and a part of the buffer for its results."""
        queue, targets = self._queue, self._addresses(loop.spans, loop.arrays)
        *positions, size = itertools.accumulate((x.nbytes + -x.nbytes % ALIGNMENT for x in loop.arrays), initial=0)
        moves = list(zip(loop.spans, targets, positions, [array.nbytes for array in loop.arrays], strict=True))
        assert EVENTS * size <= self._capacity
        self._used, queued, going = max(self._used, EVENTS * size), 0, True
        for received in itertools.count():
            while queued < received + EVENTS and (going := going and loop.more()):
                replay()
                for span, _, position, nbytes in moves:
                    queue.download(span, 0, self._address + queued % EVENTS * size + position, nbytes)
                queue.record(queued % EVENTS)
                queued += 1
            if received == queued:
                break
            queue.wait(received % EVENTS)
            for _, target, position, nbytes in moves:
                ctypes.memmove(target, self._address + received % EVENTS * size + position, nbytes)
            loop.receive()
        self.synchronize()

    def synchronize(self) -> None:
        """Wait for the queue, which frees the buffer."""
        self._queue.synchronize()
        self._used = 0

    def _addresses(self, spans: Sequence[Span], arrays: Sequence[NDArray[Any]]) -> list[int]:
        if not self._capacity:
            self.grow()
        return [span.host_address(array) for span, array in zip(spans, arrays, strict=True)]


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
