"""Processes that stay alive between jobs, so that nothing is imported or compiled twice.

Contenders live in these, apart from each other and from the run: a GPU fault ruins a whole process, and a compiler that
overruns its time can only be killed.
"""

import contextlib
import faulthandler
import logging
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.models.check import CheckError
from trivet import TrivetError

T = TypeVar("T")

_SECONDS_TO_EXIT = 5
_kept: list[object] = []  # In a worker, the objects that its `Remote`s stand for.


class WorkerError(Exception):
    """A job raised an error, crashed or ran out of time."""


class Worker:
    """One process, which does one job at a time."""

    def __init__(self, label: str, log: Path | None = None) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, label, log))
        self._process.start()
        far_end.close()
        self._lock = threading.Lock()

    def run(self, job: Callable[[], T], seconds: float | None = None) -> T:
        """A job that takes longer than `seconds` ends the process."""
        with self._lock:
            try:
                self._pipe.send(job)
                if not self._pipe.poll(seconds):
                    self.kill()
                    raise WorkerError(f"no result within {seconds:.3g} s; see --time-limit and --prepare-limit")
                error, value = self._pipe.recv()
            except (EOFError, OSError):
                self._process.join(_SECONDS_TO_EXIT)
                raise WorkerError(f"its process ended with status {self._process.exitcode}") from None
        if error:
            raise WorkerError(error)
        return value

    def keep(self, make: Callable[[], object], seconds: float | None = None) -> "Remote":
        """Make an object that stays in the process."""
        return Remote(self, self.run(partial(_keep, make), seconds))

    def close(self) -> None:
        with self._lock:
            if not self._pipe.closed:
                self._pipe.close()
                self._process.join(_SECONDS_TO_EXIT)
                self.kill()

    def kill(self) -> None:
        """End it now, with any compilers that it has started."""
        if self._process.is_alive():
            with contextlib.suppress(ProcessLookupError):  # It is too young to have a group.
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join()


@dataclass(frozen=True)
class Remote:
    """An object in a worker."""

    worker: Worker
    index: int

    def call(self, method: str, *arguments: object, seconds: float | None = None) -> Any:
        return self.worker.run(partial(_call, self.index, method, *arguments), seconds)


def _keep(make: Callable[[], object]) -> int:
    _kept.append(make())
    return len(_kept) - 1


def _call(index: int, method: str, *arguments: object) -> object:
    return getattr(_kept[index], method)(*arguments)


def _serve(pipe: Connection, label: str, log: Path | None) -> None:
    os.setpgid(0, 0)
    faulthandler.enable()  # A crash in a driver still says where it happened.
    if log:
        _log_to(log, label)
    with contextlib.suppress(EOFError, ConnectionError):  # The run is over.
        while True:
            pipe.send(_outcome(pipe.recv()))


def _outcome(job: Callable[[], object]) -> tuple[str | None, object]:
    try:
        return None, job()
    except Exception as error:
        if not isinstance(error, CheckError | TrivetError):
            traceback.print_exc()
        return f"{type(error).__name__}: {str(error).strip()}", None


def _log_to(log: Path, label: str) -> None:
    file, terminal = logging.FileHandler(log), logging.StreamHandler()
    file.setFormatter(logging.Formatter("%(asctime)s [%(job)s] %(message)s", defaults={"job": label}))
    terminal.setLevel(logging.WARNING)
    logger = logging.getLogger("trivet")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(file)
    logger.addHandler(terminal)
