"""A process that takes a chunk of files from reading to writing. It asks its station to run what it has stacked."""

import errno
import itertools
import os
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from trivet.errors import InputError, TrivetError, UsageError
from trivet.inputs import Feeds, kind_of, read_file
from trivet.runtime.buckets import Buckets
from trivet.serving.batch.block import Block, Layout
from trivet.serving.batch.job import Job, Report, Task
from trivet.serving.batch.outputs import SUFFIX, Shelf
from trivet.serving.batch.samples import Sample
from trivet.support.channel import Channel

_PASSING = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.ENFILE, errno.ENOMEM}
_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EROFS}  # The next file would fare no better.
_NICENESS = 5  # When the cores are all busy, the threads that feed the device come first.
_PAUSES = 0.05, 0.5

_T = TypeVar("_T")


class Request(NamedTuple):
    """A stack of files. The answer lists one layout for all of them, or else a layout or a reason for each."""

    layout: Layout
    rows: list[int]


class NoRoomError(TrivetError):
    """The disk takes no more outputs, so the job stops."""


class Clerk:
    def __init__(self, job: Job, buckets: Buckets | None, station: Channel, block: Block) -> None:
        self._job, self._buckets, self._station, self._block = job, buckets, station, block
        self._shelf: Shelf | None = None
        self._report = Report()

    def work(self, chunk: Sequence[Task]) -> Report:
        self._report = Report()
        stacks: dict[Hashable, dict[Task, Sample]] = {}
        with self._timed("read"):
            for task in chunk:
                try:
                    sample = _patiently(self._read, task)
                except Exception as error:  # Whatever a decoder makes of one file, the others go on.
                    self._report.failed[task.name] = _reason(error)
                else:
                    stacks.setdefault(sample.kind, {})[task] = sample
        for stack in stacks.values():
            self._settle(stack)
        with self._timed("write"):
            self._sync()
        return self._report

    def _read(self, task: Task) -> Sample:
        job, form, kind = self._job, self._job.form, kind_of(task.name)
        try:
            feeds, cut = read_file(None, job.inputs / task.name, form.fitting(kind), form.inputs, job.preprocessing)
        except UsageError:
            if kind != "array":
                raise
            names = ", ".join(repr(spec.name) for spec in form.readable)
            remedy = "Save them in one .npz, or give those that never change with --value."
            raise InputError(f"It holds one array, and the model takes {names}. {remedy}") from None
        sample = Sample(form, feeds, job.values)
        if cut:
            self._report.cut[task.name] = cut
        if self._buckets:
            sample.pad(self._buckets)
        return sample

    def _settle(self, stack: dict[Task, Sample]) -> None:
        """Run the samples and write their outputs. Padding may be what a model refuses, so those try without it."""
        outcomes, again = self._run(list(stack.values())), {}
        with self._timed("write"):
            for (task, sample), outcome in zip(stack.items(), outcomes, strict=True):
                if not isinstance(outcome, str):
                    self._write(task, sample, outcome)
                elif sample.buckets:
                    again[task] = sample
                else:
                    self._report.failed[task.name] = outcome
        for task, sample in again.items():
            sample.unpad()
            self._settle({task: sample})

    def _run(self, samples: Sequence[Sample]) -> list[Feeds | str]:
        with self._timed("stack"):
            parts = {
                name: [sample.arrays[name] for sample in samples] if name in self._job.form.batched else [array]
                for name, array in samples[0].arrays.items()
            }
            request = Request(self._block.put([parts])[0], [sample.rows for sample in samples])
        with self._timed("wait"):
            self._station.send(request)
            answers: list[Layout | str] = self._station.receive()
        outcomes = [answer if isinstance(answer, str) else self._block.get(answer) for answer in answers]
        if len(outcomes) == len(samples):
            return outcomes
        (whole,) = outcomes
        assert not isinstance(whole, str)
        return [{name: array[rows] for name, array in whole.items()} for rows in spans(request.rows)]

    def _write(self, task: Task, sample: Sample, outputs: Feeds) -> None:
        with self._writing(task.name):
            self._shelf = self._shelf or Shelf(self._job.outputs, self._job.scratch)
            self._report.written[task.name] = _patiently(self._shelf.put, task.name, sample.finish(outputs), task.owned)

    def _sync(self) -> None:
        """The journal will trust the report. A failed sync gets no second try, which would pass with the data lost."""
        written, self._report.written = self._report.written, {}
        for name, stamp in written.items():
            assert self._shelf
            with self._writing(name):
                self._shelf.sync(name)
                self._report.written[name] = stamp

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"Can't write {self._job.outputs / (name + SUFFIX)}: {error.strerror}."
            if error.errno in _NO_ROOM:
                raise NoRoomError(f"{problem} Make room; the same command then resumes.") from None
            self._report.failed[name] = problem
        except (TrivetError, MemoryError) as error:
            self._report.failed[name] = _reason(error)

    @contextmanager
    def _timed(self, step: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._report.seconds[step] += time.perf_counter() - start


def serve(station: Channel, block: int) -> None:
    """A clerk's life."""
    os.nice(_NICENESS)
    job, buckets = station.receive()
    clerk = Clerk(job, buckets, station, Block(block))
    while True:
        try:
            station.send(clerk.work(station.receive()))
        except NoRoomError as error:
            station.send(error)


def spans(rows: Sequence[int]) -> Iterator[slice]:
    """Where each file lies in a stack."""
    return itertools.starmap(slice, itertools.pairwise(itertools.accumulate(rows, initial=0)))


def _patiently(action: Callable[..., _T], *arguments: object) -> _T:
    """Try again after the faults that a busy or a distant disk has now and then."""
    for pause in _PAUSES:
        try:
            return action(*arguments)
        except (OSError, InputError) as error:
            fault = error if isinstance(error, OSError) else error.__cause__
            if not (isinstance(fault, OSError) and fault.errno in _PASSING):
                raise
        time.sleep(pause)
    return action(*arguments)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, TrivetError) else f"{type(error).__name__}: {error}"
