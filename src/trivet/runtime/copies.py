"""Copies within host memory. One core moves a fifth of what a GPU's link carries, so large ones take several."""

import contextlib
import ctypes
import functools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from trivet.runtime import host, workers

PARALLEL_BYTES = 1 << 20
"""A smaller copy ends before another thread could wake."""

_FIRST_PIECE, _GROWTH, _LARGEST_PIECE = 768 << 10, 32, 2 << 20
_MAX_HELPERS = 12
_ENOUGH_HELPERS = 5  # With fewer, the caller copies too. With more, it stays free to pass the pieces on.
_PAGE_BYTES = 4096

Copy = tuple[int, int, int]
"""The arguments of `memmove`: a target, a source and a size."""


def cut(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """The start and size of each piece of some bytes, which come after `start` others.

    The first pieces are small, so that the link starts early. Later ones grow, since each costs some microseconds.
    """
    while start < stop:
        size = min(_FIRST_PIECE + start // _GROWTH // _PAGE_BYTES * _PAGE_BYTES, _LARGEST_PIECE)
        size = size if 4 * (stop - start) >= 5 * size else stop - start
        yield start, size
        start += size


def move(target: int, source: int, nbytes: int) -> None:
    if nbytes < PARALLEL_BYTES:
        ctypes.memmove(target, source, nbytes)
    else:
        run([(target + start, source + start, size) for start, size in cut(0, nbytes)], nbytes)


def run(copies: Sequence[Copy], nbytes: int, done: Callable[[int], None] = lambda index: None) -> None:
    """Make copies of `nbytes` in all. As each ends, the calling thread gives its index to `done`."""
    helpers = min(len(copies) - 1, _cores() - 1, _MAX_HELPERS) if nbytes >= PARALLEL_BYTES else 0
    if not helpers:
        for index, copy in enumerate(copies):
            ctypes.memmove(*copy)
            done(index)
        return
    waiting, ended = deque(range(1, len(copies))), queue.SimpleQueue[int]()
    locks = [threading.Lock() for _ in range(helpers)]

    def copy_next() -> None:
        index = waiting.popleft()
        ctypes.memmove(*copies[index])
        ended.put(index)

    def assist(lock: threading.Lock) -> None:
        with lock, contextlib.suppress(IndexError):
            while True:
                copy_next()

    try:
        workers.offer([functools.partial(assist, lock) for lock in locks])
        ctypes.memmove(*copies[0])
        done(0)
        for passed_on in range(1, len(copies)):
            unassisted = passed_on + len(waiting) == len(copies)
            if ended.empty() and (unassisted or helpers < _ENOUGH_HELPERS):
                with contextlib.suppress(IndexError):
                    copy_next()
            done(ended.get())
    finally:  # Even after an interrupt, no helper may touch the memory once this returns.
        waiting.clear()
        for lock in locks:
            with lock:
                pass


_cores = functools.cache(host.cores)
