"""Threads for calls that may never return, and telling a long compile from a hang."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

_T = TypeVar("_T")
_compiles: set[object] = set()


def in_daemon_thread(work: Callable[[], _T]) -> Future[_T]:
    """Start `work` in a new thread. Unlike an executor's threads, it does not keep the process from exiting."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@contextmanager
def compiling() -> Iterator[None]:
    """Mark a compile, for `is_compiling`."""
    _compiles.add(token := object())
    try:
        yield
    finally:
        _compiles.remove(token)


def is_compiling() -> bool:
    """Whether a thread of this process is building a plan. Any run may do that, and take minutes without hanging."""
    return bool(_compiles)
