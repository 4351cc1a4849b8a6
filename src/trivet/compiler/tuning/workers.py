"""Calling functions in other processes, since building a kernel's IR and source holds the interpreter's lock.

A worker is a fresh interpreter that imports only what its jobs need. Unlike those of `multiprocessing`, it inherits no
driver's state and never runs the user's script. It ends when its socket closes, as that does if the parent is killed.
The parent needs no thread for it, so nothing interrupts the one that times kernels.
"""

from __future__ import annotations

import os
import pickle
import socket
import subprocess
import sys
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, Generic, Self, TypeVar

from trivet.errors import ToolchainError

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
_CLOSED = ConnectionError, EOFError, pickle.UnpicklingError

_Key = TypeVar("_Key")


class Workers(Generic[_Key]):
    """Up to `count` processes, started as jobs need them. They serve one thread, and end with the `with` block."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._processes: dict[socket.socket, subprocess.Popen[bytes]] = {}
        self._running: dict[socket.socket, _Key] = {}
        self._waiting: deque[tuple[_Key, Callable[[], object]]] = deque()

    @property
    def pending(self) -> int:
        """How many jobs have yet to be collected."""
        return len(self._running) + len(self._waiting)

    def submit(self, key: _Key, job: Callable[[], object]) -> None:
        """The job and its result must pickle."""
        self._waiting.append((key, job))
        self._dispatch()

    def collect(self, *, everything: bool = False) -> list[tuple[_Key, Any]]:
        """The keys and results of the finished jobs, after waiting for one or for all. A job's error is raised here."""
        finished: list[tuple[_Key, Any]] = []
        while self.pending and (everything or not finished):
            ready = wait(self._running)
            finished += [(self._running.pop(line), self._result(line)) for line in [*self._running] if line in ready]
            self._dispatch()
        return finished

    def cancel(self) -> None:
        """Drop every job that has yet to be collected."""
        self._waiting.clear()
        self.collect(everything=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for line in self._processes:
            with line, suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)  # Closing alone would not do if the user's program has forked.
        for process in self._processes.values():
            process.wait()  # At most for the job in hand, which so gets to remove its temporary files.

    def _dispatch(self) -> None:
        while self._waiting and len(self._running) < self.count:
            line = next((line for line in self._processes if line not in self._running), None) or self._start()
            self._running[line], job = self._waiting.popleft()
            with suppress(ConnectionError):  # Asking for the result will report it.
                line.sendall(pickle.dumps(pickle.dumps(job)))

    def _start(self) -> socket.socket:
        line, theirs = socket.socketpair()
        line.setblocking(True)  # Whatever default timeout the user's program has set.
        with theirs:
            try:
                self._processes[line] = subprocess.Popen(
                    [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Or each NumPy starts a thread for every core.
                    pass_fds=[theirs.fileno()],
                    process_group=0,  # Ctrl-C is the parent's to handle.
                )
            except OSError as error:
                line.close()
                raise ToolchainError(
                    f"Can't start Python ({sys.executable!r}) to build kernels: {error.strerror}. "
                    "Tune with the `trivet` command, or compile without tuning."
                ) from error
        return line

    def _result(self, line: socket.socket) -> object:
        try:
            result, error = _receive(line)
        except _CLOSED:
            raise ToolchainError(
                f"A process that builds kernels ended with status {self._processes[line].wait()}. "
                "If memory ran out, tune on fewer cores, as with `taskset`. If not, please report it."
            ) from None
        if error:
            raise error
        return result


def serve(descriptor: int) -> None:
    """A worker's life."""
    with socket.socket(fileno=descriptor) as line, suppress(*_CLOSED):
        line.setblocking(True)
        while True:
            line.sendall(_outcome(_receive(line)))


def _outcome(job: bytes) -> bytes:
    """A job is unpickled only here, since that can fail too: it loads the toolchain."""
    try:
        return pickle.dumps((pickle.loads(job)(), None))
    except Exception as error:
        error.add_note(f"In a worker process:\n{''.join(traceback.format_tb(error.__traceback__))}")
        return pickle.dumps((None, error))


def _receive(line: socket.socket) -> Any:
    with line.makefile("rb") as stream:  # The two ends take turns, so this can't read into a later message.
        return pickle.load(stream)
