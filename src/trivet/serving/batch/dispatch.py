"""Handing chunks of files to device workers, and replacing a worker that dies or hangs."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from trivet.errors import DeviceError, TrivetError
from trivet.serving.batch.handles import WorkerHandle
from trivet.serving.batch.heartbeat import HeartbeatMonitor
from trivet.serving.batch.job import BatchJob, ChunkReport, FileTask, WorkerLostError

Chunk = Sequence[FileTask]

_RETRY_SECONDS = 0, 1, 5  # The seconds before each try at replacing a device worker.
_MOST_LOSSES = 12  # In a row. Finding one fatal file in a chunk takes fewer.
_SECONDS_FOR_STRAGGLERS = 30
_SECONDS_BETWEEN_TICKS = 0.25
_log = logging.getLogger("trivet")


@dataclass(eq=False)
class _WorkerState:
    """What the dispatcher knows about the worker behind one handle. It outlasts that worker's replacements."""

    handle: WorkerHandle
    device: str = ""  # Empty until the worker has been ready once.
    free_slots: int = 0  # How many more chunks it can take now.
    busy: int = 0  # Chunks in flight.
    ready: bool = False
    losses: int = 0  # Since it last finished a chunk.
    failed_starts: int = 0
    monitor: HeartbeatMonitor | None = None  # None while no worker is running.
    hang: WorkerLostError | None = None  # Set if the worker was killed for missing its heartbeats.
    cause: TrivetError = field(default_factory=WorkerLostError)  # Why it was last lost.


class _Suspect(NamedTuple):
    """A chunk that was in flight when its worker was lost. It runs alone, so that a second loss shows it at fault."""

    chunk: Chunk
    last_try: bool = False


class Dispatcher:
    """Whichever worker has a free slot takes the next chunk, so a faster device does more."""

    def __init__(
        self,
        job: BatchJob,
        handles: Sequence[WorkerHandle],
        chunks: Iterator[Chunk],
        settle: Callable[[Chunk, ChunkReport, str], None],
        tick: Callable[[], None],
    ) -> None:
        """`settle` gets each chunk once, with its report and its device. `tick` is called several times a second."""
        self._workers = [_WorkerState(handle) for handle in handles]
        self._job, self._chunks, self._settle, self._tick = job, chunks, settle, tick
        self._next = next(chunks, None)
        self._suspects: deque[_Suspect] = deque()
        self._waiting: dict[Future[Any], Callable[[Future[Any]], None]] = {}
        self._threads = ThreadPoolExecutor(sum(handle.io_workers + 1 for handle in handles))
        self._ending = threading.Event()

    def run(self) -> None:
        workers = self._workers.copy()
        try:
            if self._next:
                self._start()
            while self._next or self._suspects or any(worker.busy for worker in workers):
                while sum(map(self._feed, self._workers)):  # One chunk each in turn, so that a small job spreads too.
                    pass
                self._poll()
        finally:
            self._ending.set()
            for worker in workers:
                worker.handle.close()
            self._threads.shutdown()

    def _start(self) -> None:
        """Wait for all workers, so that a wrong device stops the job early. A busy cluster needs the deadline."""
        for worker in self._workers:
            self._open(worker)
        deadline = time.monotonic() + _SECONDS_FOR_STRAGGLERS
        while not all(worker.ready for worker in self._workers) and time.monotonic() < deadline:
            self._poll()

    def _poll(self) -> None:
        for future in wait(self._waiting, _SECONDS_BETWEEN_TICKS, FIRST_COMPLETED).done:
            self._waiting.pop(future)(future)
        for worker in self._workers:
            self._check_heartbeat(worker)
        self._tick()

    def _check_heartbeat(self, worker: _WorkerState) -> None:
        """Ending a device worker that hangs makes the calls that wait for it fail, as if it were lost."""
        if not worker.monitor:
            return
        if worker.ready and not worker.busy:
            worker.monitor.reset()
        elif worker.monitor.silence() > self._job.timeout:
            worker.hang = WorkerLostError(
                f"It made no progress for {self._job.timeout:g} seconds, so its device or a disk hangs. "
                "If a batch needs longer than that, raise --timeout."
            )
            self._close(worker)

    def _close(self, worker: _WorkerState) -> None:
        worker.monitor = None
        worker.handle.close()

    def _open(self, worker: _WorkerState) -> None:
        worker.handle.open()
        worker.monitor, worker.hang = HeartbeatMonitor(self._job.scratch), None
        self._waiting[self._threads.submit(worker.handle.ready, worker.monitor.path)] = partial(self._opened, worker)

    def _opened(self, worker: _WorkerState, future: Future[str]) -> None:
        try:
            worker.device = future.result()
        except TrivetError as error:
            if not (worker.device or isinstance(error, WorkerLostError)):
                raise
            self._close(worker)
            worker.failed_starts += 1
            self._replace(worker, worker.hang or error)
        else:
            worker.ready, worker.free_slots, worker.failed_starts = True, worker.handle.io_workers, 0

    def _feed(self, worker: _WorkerState) -> bool:
        if not (worker.ready and worker.free_slots):
            return False
        suspect = None
        if self._suspects and not worker.busy:
            suspect = self._suspects.popleft()
            chunk, worker.free_slots = suspect.chunk, 0
        elif self._next:
            chunk, self._next = self._next, next(self._chunks, None)
            worker.free_slots -= 1
        else:
            return False
        worker.busy += 1
        self._waiting[self._threads.submit(worker.handle.work, chunk)] = partial(self._done, worker, chunk, suspect)
        return True

    def _done(self, worker: _WorkerState, chunk: Chunk, suspect: _Suspect | None, future: Future[ChunkReport]) -> None:
        worker.busy -= 1
        worker.free_slots = worker.handle.io_workers - worker.busy
        if worker.monitor:
            worker.monitor.reset()
        try:
            report = future.result()
        except WorkerLostError as lost:
            error = worker.hang or lost
            if worker.ready:
                _log.warning("Lost %s, so its work is done again: %s", worker.device, error)
                worker.ready, worker.losses, worker.cause = False, worker.losses + 1, error
                self._close(worker)
            self._suspect(chunk, suspect, worker, error)
        else:
            worker.losses = 0
            self._settle(chunk, report, worker.device)
        if not (worker.ready or worker.busy):
            self._replace(worker, worker.cause)

    def _suspect(self, chunk: Chunk, suspect: _Suspect | None, worker: _WorkerState, error: WorkerLostError) -> None:
        """Bisect a chunk that loses its worker when it runs alone. A single file that does so twice has failed."""
        if suspect is None:
            self._suspects.append(_Suspect(chunk))
        elif len(chunk) > 1:
            self._suspects += _Suspect(chunk[: len(chunk) // 2]), _Suspect(chunk[len(chunk) // 2 :])
        elif not suspect.last_try:
            self._suspects.append(_Suspect(chunk, last_try=True))
        else:
            reason = f"It stops its worker each time. {error}"
            self._settle(chunk, ChunkReport(failed={chunk[0].name: reason}), worker.device)

    def _replace(self, worker: _WorkerState, error: TrivetError) -> None:
        if worker.failed_starts < len(_RETRY_SECONDS) and worker.losses < _MOST_LOSSES:
            pause = self._threads.submit(self._ending.wait, _RETRY_SECONDS[worker.failed_starts])
            self._waiting[pause] = lambda _: self._open(worker)
            return
        self._workers.remove(worker)
        name = worker.device or worker.handle.name
        if not self._workers:
            raise DeviceError(f"{name} keeps failing: {error} Once that is mended, the same command resumes.")
        _log.warning("Going on without %s, which keeps failing: %s", name, error)
