"""One device's session, and the clerks that feed it."""

from __future__ import annotations

import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from logging.handlers import QueueHandler
from pathlib import Path
from typing import Any, Protocol, TypeVar

from trivet import api
from trivet.errors import DeviceError, TrivetError, UsageError
from trivet.inputs import Feeds
from trivet.serving.batch import clerk
from trivet.serving.batch.block import Block, Layout
from trivet.serving.batch.job import Job, LostError, Report, Task, digest_of
from trivet.serving.batch.padding import choose_buckets
from trivet.serving.batch.pulse import Pulse
from trivet.serving.batcher import Batcher, Outcome
from trivet.support.channel import Channel
from trivet.support.processes import ONE_BLAS_THREAD, Child, ChildEndedError

Lanes = Callable[[int], int]
"""How many clerks a station has, given its share of the cores."""

_ENVIRONMENT = ONE_BLAS_THREAD | {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),  # Or glibc gives each chunk's memory back, and faults it in again.
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}
_T = TypeVar("_T")


class Post(Protocol):
    """Where a station runs, as the job sees it. A call that finds it dead raises `LostError`."""

    name: str
    lanes: int  # How many chunks it takes at once.

    def open(self) -> None:
        """Start a fresh station, without waiting."""

    def ready(self, pulse: Path) -> str:
        """Tell it where its pulse goes, wait for it, and name its device."""

    def work(self, chunk: Sequence[Task]) -> Report:
        """Each lane's thread may call this."""

    def close(self) -> None:
        """End the station at once, if there is one, and with it the calls that wait for it."""


class Station:
    """It has its process to itself, and ends with it."""

    def __init__(self, job: Job, device: str, lanes: int, pulse: Path) -> None:
        if not (job.scratch.is_dir() and job.inputs.is_dir()):
            raise UsageError(
                f"A worker can't see {job.inputs} and {job.outputs}. Mount both at these paths on every machine."
            )
        self._pulse, self._notices = Pulse(pulse), _keep_notices()
        blocks = [Block() for _ in range(lanes)]
        children = [_start_clerk(block.descriptor) for block in blocks]

        source = api.read(job.model)
        if digest_of(source, job.model) != job.digest:
            raise UsageError(f"A worker finds another model at {job.model} than the job began with. Run it again.")
        session = api.load(source, device, precision=job.precision, keep_fp32=job.keep_fp32)
        buckets = choose_buckets(session, source, job)
        self.device = session.device.name
        self._batcher = Batcher(session, source, job.batch_size, fixed=job.form.fixed, copies=False)
        self._turn = threading.Lock()
        self._idle: queue.SimpleQueue[tuple[Child, Block]] = queue.SimpleQueue()
        for child, block in zip(children, blocks, strict=True):
            child.send((job, buckets))
            block.pin = session.pinned
            self._idle.put((child, block))

    def work(self, chunk: Sequence[Task]) -> Report:
        """Have a clerk do the chunk, and run what it asks for. After a `LostError` the station is of no more use."""
        child, block = self._idle.get()
        message: Sequence[object] = chunk
        busy = 0.0
        try:
            while True:
                request: clerk.Request | Report | TrivetError = _ask(child, "reads and writes files", message)
                if not isinstance(request, clerk.Request):
                    break
                message, seconds = self._answer(request, block)
                busy += seconds
        finally:
            self._idle.put((child, block))
        if isinstance(request, TrivetError):
            raise request
        request.seconds["device"] = busy
        with suppress(queue.Empty):
            while True:
                request.notices.append(self._notices.get_nowait().getMessage())
        return request

    def _answer(self, request: clerk.Request, block: Block) -> tuple[list[Layout | str], float]:
        """Only the run itself takes the device's turn."""
        feeds = block.get(request.layout)
        with self._turn:
            start = time.perf_counter()
            try:
                outcomes = _run_stack(self._batcher, feeds, request.rows)
            except DeviceError as error:
                raise LostError(str(error)) from error
            seconds = time.perf_counter() - start
        self._pulse.beat()
        results = [outcome for outcome in outcomes if not isinstance(outcome, TrivetError)]
        layouts = iter(block.put([{name: [array] for name, array in result.items()} for result in results]))
        return [str(outcome) if isinstance(outcome, TrivetError) else next(layouts) for outcome in outcomes], seconds


def _start_clerk(descriptor: int) -> Child:
    """It stays in this process's group, so that killing the group ends both at the same moment."""
    function, environment = f"{clerk.__name__}:serve", os.environ | _ENVIRONMENT
    return Child(function, descriptor, descriptors=[descriptor], environment=environment, own_group=False)


def _ask(child: Child, role: str, message: object, channel: int = 0) -> Any:
    child.send(message, channel)
    try:
        return child.receive(channel)
    except ChildEndedError as ending:
        raise LostError(f"The process that {role} {ending}.") from None


def _keep_notices() -> queue.SimpleQueue[logging.LogRecord]:
    """They travel with the reports, since the user may be on another machine."""
    notices: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    log = logging.getLogger("trivet")
    log.handlers, log.propagate = [QueueHandler(notices)], False
    log.setLevel(logging.INFO)
    return notices


def _run_stack(batcher: Batcher, feeds: Feeds, rows: Sequence[int]) -> list[Outcome]:
    """One outcome for the whole stack, if its rows are independent and all is well; else one for each file."""
    whole = batcher.item(feeds)
    family = whole.family
    if len(rows) == 1:
        return batcher.run([whole])
    if not family.why_unbatchable:
        (outcome,) = batcher.run([whole])
        if family.room and not isinstance(outcome, TrivetError):
            return [outcome]
    files = (feeds | {name: feeds[name][span] for name in family.batched} for span in clerk.spans(rows))
    return batcher.run([batcher.member(family, count, arrays) for count, arrays in zip(rows, files, strict=True)])


def answer(action: Callable[[], _T]) -> _T | TrivetError:
    """The result, or the error, to be sent to another process. A fault of Trivet's own loses the station."""
    try:
        return action()
    except TrivetError as error:
        return error
    except Exception as error:
        return LostError(f"{type(error).__name__}: {error}")


def heard(reply: _T | TrivetError) -> _T:
    """The other end of `answer`."""
    if isinstance(reply, TrivetError):
        raise reply
    return reply


class LocalPost:
    """A station in a process of its own, since only a new process recovers from a lost device."""

    def __init__(self, job: Job, device: str, lanes: int) -> None:
        self.name, self.lanes, self._job = device, lanes, job
        self._child: Child | None = None

    def open(self) -> None:
        self._child = Child(f"{__name__}:serve", channels=self.lanes, environment=os.environ | _ENVIRONMENT)
        self._idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        for channel in range(self.lanes):
            self._idle.put(channel)

    def ready(self, pulse: Path) -> str:
        return str(self._ask((self._job, self.name, pulse)))

    def work(self, chunk: Sequence[Task]) -> Report:
        report = self._ask(chunk)
        assert isinstance(report, Report)
        return report

    def close(self) -> None:
        if self._child:
            self._child.stop()

    def _ask(self, message: object) -> object:
        assert self._child
        channel = self._idle.get()
        try:
            return heard(_ask(self._child, f"drives {self.name}", message, channel))
        finally:
            self._idle.put(channel)


def serve(*channels: Channel) -> None:
    """The life of a local station: a thread for each lane."""
    job, device, pulse = channels[0].receive()
    station = answer(lambda: Station(job, device, len(channels), pulse))
    if isinstance(station, TrivetError):
        channels[0].send(station)
        return
    channels[0].send(station.device)

    def attend(channel: Channel) -> None:
        while True:
            chunk = channel.receive()
            channel.send(answer(lambda: station.work(chunk)))  # noqa: B023 (it is called at once)

    with ThreadPoolExecutor(len(channels)) as threads:
        threads.map(attend, channels)
