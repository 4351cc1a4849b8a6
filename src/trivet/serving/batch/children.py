"""Fresh interpreters that never outlive their parent, even one that is killed."""

from __future__ import annotations

import os
import pkgutil
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

_START = f"import sys; sys.path[:] = sys.argv[4:]; from {__name__} import live; live(*sys.argv[1:4])"
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # Or each NumPy starts a thread for every core.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),  # Or glibc gives each chunk's memory back, and faults it in again.
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}
_SECONDS_TO_STOP = 5
_running: set[Child] = set()


class Child:
    """Runs `module:function` with its ends of the `lines`, and the numbers of the files that it shares."""

    def __init__(self, function: str, lines: int, shared: Sequence[int] = ()) -> None:
        pairs = [socket.socketpair() for _ in range(lines)]
        theirs = [end.fileno() for _, end in pairs]
        numbers = (",".join(map(str, each)) for each in (theirs, shared))
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, function, *numbers, *map(str, sys.path)],
            stdin=subprocess.PIPE,  # Its end is the child's sign to go.
            stdout=subprocess.DEVNULL,
            env=os.environ | _ENVIRONMENT,
            pass_fds=[*theirs, *shared],
            process_group=0,  # Ctrl-C is the parent's to handle.
        )
        _running.add(self)
        self.lines = [Connection(ours.detach()) for ours, _ in pairs]
        for _, end in pairs:
            end.close()

    @contextmanager
    def watched(self, error: type[Exception], role: str) -> Iterator[None]:
        """Turn a broken line into an `error` that says how the child ended."""
        try:
            yield
        except (EOFError, OSError):
            if (status := self.stop()) is None:
                raise error(f"The process that {role} hangs, and can't be killed.") from None
            how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            raise error(f"The process that {role} {how}.") from None

    def stop(self) -> int | None:
        """End it and its own children at once, and return its status. One that is stuck in a driver has none."""
        assert self._process.stdin
        for end in self._process.stdin.close, self._process.kill:
            end()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_STOP)
        for line in self.lines:  # Whoever waits for it would otherwise wait as long as it lives.
            with suppress(OSError), socket.socket(fileno=os.dup(line.fileno())) as ours:
                ours.shutdown(socket.SHUT_RDWR)
        _running.discard(self)
        return self._process.returncode


def live(function: str, lines: str, shared: str) -> None:
    """A child's life."""
    threading.Thread(target=_follow_parent).start()
    ends: list[Any] = [Connection(int(number)) for number in lines.split(",")]
    try:
        with suppress(EOFError, ConnectionError):
            pkgutil.resolve_name(function)(ends, *map(int, filter(None, shared.split(","))))
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)


def _follow_parent() -> None:
    os.read(0, 1)
    for child in _running.copy():
        child.stop()
    os._exit(0)
