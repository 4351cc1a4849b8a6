"""A pool of helper threads. A caller never waits for one to start: it does any work that they have not taken."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence

from trivet.runtime import host

_PART_BYTES = 512 << 10  # A smaller copy ends before another thread could wake.
_MAX_COPY_THREADS = 4


def offer(tasks: Sequence[Callable[[], None]]) -> None:
    """Queue tasks for the helpers. Each may run late, or never."""
    _pool().offer(tasks)


def copy(target: int, source: int, nbytes: int) -> None:
    """A parallel `memmove`. One core can't saturate the memory bus, especially while it takes page faults."""
    threads = min(nbytes // _PART_BYTES, _MAX_COPY_THREADS, _cores())
    if threads < 2:
        ctypes.memmove(target, source, nbytes)
        return
    step = -(-nbytes // threads)
    starts = deque(range(0, nbytes, step))
    own, *others = locks = [threading.Lock() for _ in range(threads)]

    def work(lock: threading.Lock) -> None:
        with lock, contextlib.suppress(IndexError):
            while True:
                start = starts.popleft()
                ctypes.memmove(target + start, source + start, min(step, nbytes - start))

    try:
        offer([functools.partial(work, lock) for lock in others])
        work(own)
    finally:  # Even after an interrupt, no worker may touch the buffers once this returns.
        starts.clear()
        for lock in locks:
            with lock:
                pass


class _ThreadPool:
    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._count = 0

    def offer(self, tasks: Sequence[Callable[[], None]]) -> None:
        with self._lock:
            while self._count < len(tasks):
                try:
                    threading.Thread(target=self._serve, name="trivet-cpu", daemon=True).start()
                except RuntimeError:  # The interpreter is exiting, or the process may have no more threads.
                    break
                self._count += 1
        for task in tasks[: self._count]:
            self._tasks.put(task)

    def _serve(self) -> None:
        while True:
            self._tasks.get()()


_cores = functools.cache(host.cores)
_pool = functools.cache(_ThreadPool)
os.register_at_fork(after_in_child=_pool.cache_clear)  # Threads don't survive a fork.
