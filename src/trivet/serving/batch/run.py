"""A job from start to end."""

import json
import logging
import math
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from trivet.errors import UsageError
from trivet.inputs import KINDS
from trivet.serving.batch.dispatch import Chunk, Dispatcher
from trivet.serving.batch.job import STATE, Job, Report, Task
from trivet.serving.batch.journal import Backlog, Journal, open_journal
from trivet.serving.batch.station import Post
from trivet.serving.batch.survey import Survey

Posts = Callable[[int], AbstractContextManager[Sequence[Post]]]
"""Gives the posts for about this many chunks."""

MOST_FAILURES_SHOWN = 100
_MOST_CHUNK_BYTES = 256 << 20
_log = logging.getLogger("trivet")


@dataclass
class Tally:
    """How a job stands. It is right at any moment, so a job that stops early has a summary too."""

    inputs: int = 0
    ignored: int = 0
    skipped: int = 0  # Done by an earlier run.
    planned: int | None = None  # For this run; None while the tree is walked.
    done: int = 0
    cut: int = 0  # Of those that are done, the texts that were too long.
    failed: int = 0
    failures: dict[str, str] = field(default_factory=dict)  # The first few.
    devices: Counter[str] = field(default_factory=Counter)
    began: float = field(default_factory=time.monotonic)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    first: tuple[float, int] | None = None  # When the first chunk was done, and its size.
    last: float = 0

    @property
    def steady_rate(self) -> float | None:
        """Files a second, without the walk, the loading and the first compile."""
        if self.first is None or self.done == self.first[1] or self.last == self.first[0]:
            return None
        return (self.done - self.first[1]) / (self.last - self.first[0])


def failure_log(job: Job) -> Path:
    return job.outputs / STATE / "failures.jsonl"


def run_job(job: Job, posts: Posts, limit: int | None, tally: Tally, tick: Callable[[], None]) -> None:
    """Do the files that need it, or the first `limit` of them. `tick` is called whenever there may be news."""
    with ExitStack() as stack:
        journal = stack.enter_context(open_journal(job.inputs, job.outputs))
        shutil.rmtree(job.scratch.parent, ignore_errors=True)  # What a killed run left.
        job.scratch.mkdir(parents=True)
        stack.callback(shutil.rmtree, job.scratch.parent, ignore_errors=True)
        log = stack.enter_context(failure_log(job).open("w", buffering=1))
        books = _Books(journal, log, tally)
        tasks = _plan(job, journal, stack.enter_context(closing(Backlog())), limit, tally, tick)
        if tally.planned:
            hired = stack.enter_context(posts(math.ceil(tally.planned / job.batch_size)))
            Dispatcher(job, hired, _chunks(books.sift(tasks), job.batch_size), books.settle, tick).run()


def _plan(
    job: Job, journal: Journal, backlog: Backlog, limit: int | None, tally: Tally, tick: Callable[[], None]
) -> Iterator[Task]:
    survey = Survey(job, journal)

    def progress() -> None:
        tally.inputs = survey.inputs
        tick()

    count = backlog.fill(survey.tasks(progress))
    count = count if limit is None else min(count, limit)
    if not survey.inputs:
        suffixes = " ".join(suffix for suffix, kind in KINDS.items() if job.form.takes(kind))
        raise UsageError(f"{job.inputs} holds no input for this model. Their names end in one of: {suffixes}")
    tally.inputs, tally.ignored, tally.skipped, tally.planned = survey.inputs, survey.ignored, survey.current, count
    tally.seconds["walk"] = time.monotonic() - tally.began
    for change, files in survey.stale.items():
        _log.info("%s out of date: %s.", "1 file is" if files == 1 else f"{files:,} files are", change)
    return backlog.first(count)


def _chunks(tasks: Iterable[Task], most: int) -> Iterator[Chunk]:
    chunk: list[Task] = []
    nbytes = 0
    for task in tasks:
        chunk.append(task)
        nbytes += task.size
        if len(chunk) == most or nbytes >= _MOST_CHUNK_BYTES:
            yield chunk
            chunk, nbytes = [], 0
    if chunk:
        yield chunk


class _Books:
    """Enters what became of each file in the journal, the log of failures and the tally."""

    def __init__(self, journal: Journal, log: TextIO, tally: Tally) -> None:
        self._journal, self._log, self._tally = journal, log, tally
        self._told: set[str] = set()

    def sift(self, tasks: Iterable[Task]) -> Iterator[Task]:
        """The tasks that are worth a try."""
        for task in tasks:
            if task.problem:
                self._fail(task.name, task.problem)
            else:
                yield task

    def settle(self, chunk: Chunk, report: Report, device: str) -> None:
        tally = self._tally
        self._journal.record((task, report.written[task.name]) for task in chunk if task.name in report.written)
        tally.done += len(report.written)
        tally.devices[device] += len(report.written)
        tally.last = time.monotonic()
        if tally.first is None:
            tally.first = tally.last, tally.done
            tally.seconds["start"] = tally.last - tally.began - tally.seconds["walk"]
        for step, seconds in report.seconds.items():
            tally.seconds[step] += seconds
        for notice in report.notices:
            if notice not in self._told:
                self._told.add(notice)
                _log.info("%s", notice)
        for name in sorted(report.cut.keys() & report.written):
            tally.cut += 1
            if tally.cut <= MOST_FAILURES_SHOWN:
                _log.warning("Too long: %s: %s.", name, report.cut[name])
        for name, reason in report.failed.items():
            self._fail(name, reason)

    def _fail(self, name: str, reason: str) -> None:
        self._tally.failed += 1
        if self._tally.failed <= MOST_FAILURES_SHOWN:
            self._tally.failures[name] = reason
            _log.warning("Failed: %s: %s", name, reason)
        print(json.dumps({"file": name, "reason": reason}), file=self._log)
