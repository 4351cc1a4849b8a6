"""Dealing chunks of files to stations, and going on when one is lost or hangs."""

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
from trivet.serving.batch.job import Job, LostError, Report, Task
from trivet.serving.batch.pulse import Watch
from trivet.serving.batch.station import Post

Chunk = Sequence[Task]

_PAUSES = 0, 1, 5  # The seconds before each try at replacing a station.
_MOST_LOSSES = 12  # In a row. Finding one fatal file in a chunk takes fewer.
_SECONDS_FOR_STRAGGLERS = 30
_SECONDS_BETWEEN_TICKS = 0.25
_log = logging.getLogger("trivet")


@dataclass(eq=False)
class _Crew:
    """A post, and how it fares."""

    post: Post
    device: str = ""  # Empty until its first station is ready.
    room: int = 0  # The chunks that it would take now.
    busy: int = 0
    ready: bool = False
    losses: int = 0
    false_starts: int = 0
    watch: Watch | None = None  # While it has a station.
    hang: LostError | None = None  # If that was ended for its silence.
    cause: TrivetError = field(default_factory=LostError)  # Of the last loss.


class _Suspect(NamedTuple):
    """A chunk that was in a station when that was lost. It runs alone, so that another loss points to it."""

    chunk: Chunk
    last_try: bool = False


class Dispatcher:
    """Whichever station has a free lane takes the next chunk, so a faster device does more."""

    def __init__(
        self,
        job: Job,
        posts: Sequence[Post],
        chunks: Iterator[Chunk],
        settle: Callable[[Chunk, Report, str], None],
        tick: Callable[[], None],
    ) -> None:
        """`settle` gets each chunk once, with its report and its device. `tick` is called several times a second."""
        self._crews = [_Crew(post) for post in posts]
        self._job, self._chunks, self._settle, self._tick = job, chunks, settle, tick
        self._next = next(chunks, None)
        self._suspects: deque[_Suspect] = deque()
        self._waiting: dict[Future[Any], Callable[[Future[Any]], None]] = {}
        self._threads = ThreadPoolExecutor(sum(post.lanes + 1 for post in posts))
        self._ending = threading.Event()

    def run(self) -> None:
        crews = self._crews.copy()
        try:
            if self._next:
                self._start()
            while self._next or self._suspects or any(crew.busy for crew in crews):
                while sum(map(self._feed, self._crews)):  # One each in turn, so that even a small job spreads.
                    pass
                self._listen()
        finally:
            self._ending.set()
            for crew in crews:
                crew.post.close()
            self._threads.shutdown()

    def _start(self) -> None:
        """Wait for all, so that a wrong device stops the job before it begins; but not for a busy cluster's last."""
        for crew in self._crews:
            self._open(crew)
        deadline = time.monotonic() + _SECONDS_FOR_STRAGGLERS
        while not all(crew.ready for crew in self._crews) and time.monotonic() < deadline:
            self._listen()

    def _listen(self) -> None:
        for future in wait(self._waiting, _SECONDS_BETWEEN_TICKS, FIRST_COMPLETED).done:
            self._waiting.pop(future)(future)
        for crew in self._crews:
            self._check_pulse(crew)
        self._tick()

    def _check_pulse(self, crew: _Crew) -> None:
        """Ending a station that hangs makes the calls that wait for it fail, as if it were lost."""
        if not crew.watch:
            return
        if crew.ready and not crew.busy:
            crew.watch.reset()
        elif crew.watch.silence() > self._job.timeout:
            crew.hang = LostError(
                f"It made no progress for {self._job.timeout:g} seconds, so its device or a disk hangs. "
                "If a batch needs longer than that, raise --timeout."
            )
            self._close(crew)

    def _close(self, crew: _Crew) -> None:
        crew.watch = None
        crew.post.close()

    def _open(self, crew: _Crew) -> None:
        crew.post.open()
        crew.watch, crew.hang = Watch(self._job.scratch), None
        self._waiting[self._threads.submit(crew.post.ready, crew.watch.path)] = partial(self._opened, crew)

    def _opened(self, crew: _Crew, future: Future[str]) -> None:
        try:
            crew.device = future.result()
        except TrivetError as error:
            if not (crew.device or isinstance(error, LostError)):
                raise
            self._close(crew)
            crew.false_starts += 1
            self._replace(crew, crew.hang or error)
        else:
            crew.ready, crew.room, crew.false_starts = True, crew.post.lanes, 0

    def _feed(self, crew: _Crew) -> bool:
        if not (crew.ready and crew.room):
            return False
        suspect = None
        if self._suspects and not crew.busy:
            suspect = self._suspects.popleft()
            chunk, crew.room = suspect.chunk, 0
        elif self._next:
            chunk, self._next = self._next, next(self._chunks, None)
            crew.room -= 1
        else:
            return False
        crew.busy += 1
        self._waiting[self._threads.submit(crew.post.work, chunk)] = partial(self._worked, crew, chunk, suspect)
        return True

    def _worked(self, crew: _Crew, chunk: Chunk, suspect: _Suspect | None, future: Future[Report]) -> None:
        crew.busy -= 1
        crew.room = crew.post.lanes - crew.busy
        if crew.watch:
            crew.watch.reset()
        try:
            report = future.result()
        except LostError as lost:
            error = crew.hang or lost
            if crew.ready:
                _log.warning("Lost %s, so its work is done again: %s", crew.device, error)
                crew.ready, crew.losses, crew.cause = False, crew.losses + 1, error
                self._close(crew)
            self._suspect(chunk, suspect, crew, error)
        else:
            crew.losses = 0
            self._settle(chunk, report, crew.device)
        if not (crew.ready or crew.busy):
            self._replace(crew, crew.cause)

    def _suspect(self, chunk: Chunk, suspect: _Suspect | None, crew: _Crew, error: LostError) -> None:
        """Halve a chunk that is lost by itself, down to the file that does it twice."""
        if suspect is None:
            self._suspects.append(_Suspect(chunk))
        elif len(chunk) > 1:
            self._suspects += _Suspect(chunk[: len(chunk) // 2]), _Suspect(chunk[len(chunk) // 2 :])
        elif not suspect.last_try:
            self._suspects.append(_Suspect(chunk, last_try=True))
        else:
            self._settle(chunk, Report(failed={chunk[0].name: f"It stops its worker each time. {error}"}), crew.device)

    def _replace(self, crew: _Crew, error: TrivetError) -> None:
        if crew.false_starts < len(_PAUSES) and crew.losses < _MOST_LOSSES:
            pause = self._threads.submit(self._ending.wait, _PAUSES[crew.false_starts])
            self._waiting[pause] = lambda _: self._open(crew)
            return
        self._crews.remove(crew)
        name = crew.device or crew.post.name
        if not self._crews:
            raise DeviceError(f"{name} keeps failing: {error} Once that is mended, the same command resumes.")
        _log.warning("Going on without %s, which keeps failing: %s", name, error)
