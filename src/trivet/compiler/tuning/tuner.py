"""The tuner: within a budget of time, look for faster schedules, mostly for the kernels that cost most.

Worker processes build the candidates. A GPU times each as it arrives, while the next are being built, so it works in
short bursts and stays clear of its power limit. A device that runs on the host's cores takes turns with the workers.
"""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

from trivet.compiler.binaries import Binary, KernelCompiler
from trivet.compiler.kernels import Problem, Schedule, Task
from trivet.compiler.tuning.search import Search
from trivet.compiler.tuning.trial import Bench, Trial
from trivet.compiler.tuning.workers import Workers
from trivet.runtime import Device, host
from trivet.targets import Target

_log = logging.getLogger("trivet")
_FINALISTS = 3
_REAL_GAIN = 0.99  # A candidate must take less than this share of the starting schedule's time to replace it.
_HOPELESS = 1.5  # One sample is enough for a candidate that takes this many times as long as the best.
_SPARE_CORE = 8  # One core in this many is left to the thread that times a GPU, and to its driver.


@dataclass(frozen=True)
class TuningProgress:
    elapsed: float
    budget: float
    tried: int
    initial: float  # The sum of the kernels' times in seconds, at the start
    best: float  # and now.


@dataclass(frozen=True)
class Tuning:
    device: Device
    seconds: float
    progress: Callable[[TuningProgress], None] | None = None


class _Contest:
    """The search for one problem, which the model launches `uses` times."""

    def __init__(self, bench: Bench, task: Task, uses: int, start: Binary, search: Search) -> None:
        self.problem, self.uses, self.search = task.problem, uses, search
        self._bench, self._trial = bench, Trial(bench, task, start)
        self._start = start.schedule
        self._best = search.seconds[search.take(start.schedule)] = self._trial.trusted_seconds
        self._bar = _REAL_GAIN * self._best
        self._leaders: list[tuple[Binary, float]] = []  # Fastest first. Only these can win, and all have been checked.

    @property
    def cost(self) -> float:
        return self.uses * self._best

    def enter(self, binary: Binary) -> None:
        """Checking a large output takes far longer than timing it, so it waits until a candidate is to be a leader."""
        kernel = f"{self.problem.template} {list(self.problem.sizes)}"
        seconds = self._trial.seconds(binary, hopeless=_HOPELESS * self._best)
        if seconds < (self._leaders[-1][1] if len(self._leaders) == _FINALISTS else self._bar):
            if not self._trial.agrees(binary):
                _log.warning("The schedule %s of %s gave another result, so it is not used.", binary.schedule, kernel)
                return
            self._leaders = sorted([*self._leaders, (binary, seconds)], key=itemgetter(1))[:_FINALISTS]
            self._best = min(self._best, seconds)
        self.search.seconds[binary.schedule] = seconds
        _log.debug("%s, %s: %.2f us", kernel, binary.schedule, seconds * 1e6)

    def winner(self) -> tuple[Schedule, float]:
        """The best of many noisy times is partly luck, so the leaders are timed again, with more care."""
        with self._bench.loaded(binary for binary, _ in self._leaders):
            timed = [(binary.schedule, self._trial.seconds(binary, samples=7)) for binary, _ in self._leaders]
        gains = [(schedule, seconds) for schedule, seconds in timed if seconds < self._bar]
        return min(gains, key=itemgetter(1), default=(self._start, self._trial.trusted_seconds))


def tune(
    tasks: Sequence[Task], start: Mapping[Problem[Any], Binary], compiler: KernelCompiler, tuning: Tuning
) -> dict[Problem[Any], tuple[Schedule, float]]:
    """The best schedule found, and its time, for one problem of each signature that was searched."""
    began = time.monotonic()
    uses = Counter(task.problem.signature for task in tasks)
    samples = {task.problem.signature: task for task in tasks}.values()
    compiler = replace(compiler, cache=None)  # Nearly all candidates are never wanted again.
    on_host = compiler.target.is_cpu or tuning.device.info.software
    cores = host.cores()

    def elapsed() -> float:
        return time.monotonic() - began

    with ExitStack() as resources:
        workers: Workers[Any] = resources.enter_context(Workers(cores if on_host else cores - cores // _SPARE_CORE))
        for task in samples:
            workers.submit(task.problem, partial(_search_of, task.problem, compiler.target))
        bench = Bench(tuning.device, compiler.target, resources)
        resources.enter_context(bench.loaded(start[task.problem] for task in samples))
        searches: dict[Problem[Any], Search] = {}
        while workers.pending and elapsed() < tuning.seconds:
            searches |= workers.collect()
        workers.cancel()
        contests = [
            _Contest(bench, task, uses[task.problem.signature], start[task.problem], searches[task.problem])
            for task in samples
            if elapsed() < tuning.seconds
        ]
        initial = sum(contest.cost for contest in contests)

        def report(best: float) -> None:
            if tuning.progress:
                tried = sum(contest.search.tried - 1 for contest in contests) - workers.pending
                tuning.progress(TuningProgress(elapsed(), tuning.seconds, tried, initial, best))

        def order(count: int) -> None:
            """Have this many candidates in the making, if there is time to try them."""
            if elapsed() + last_round < deadline:
                for contest, schedule in _pick(contests, count - workers.pending):
                    workers.submit(contest, partial(compiler.build, contest.problem, schedule))

        report(initial)
        deadline = tuning.seconds - min(elapsed(), tuning.seconds / 10)  # The final takes about as long as the start.
        last_round = 0.0
        while True:
            now = elapsed()
            order(2 * workers.count if on_host else workers.count)
            if not (built := workers.collect(everything=on_host)):
                break
            if not on_host:
                order(workers.count)
            with bench.loaded(binary for _, binary in built):
                for contest, binary in built:
                    contest.enter(binary)
            last_round = elapsed() - now
            report(sum(contest.cost for contest in contests))
        winners = {contest.problem: contest.winner() for contest in contests if contest.search.tried > 1}
        report(sum(c.uses * winners[c.problem][1] if c.problem in winners else c.cost for c in contests))
        return winners


def _search_of(problem: Problem[Any], target: Target) -> Search:
    schedules = problem.space(target)
    return Search(schedules, [problem.estimate(target, schedule) for schedule in schedules])


def _pick(contests: list[_Contest], count: int) -> list[tuple[_Contest, Schedule]]:
    """The next candidates. Over time, each problem gets tries in proportion to its share of the model's time."""
    picks: list[tuple[_Contest, Schedule]] = []
    while len(picks) < count and (still_open := [c for c in contests if not c.search.exhausted]):
        contest = max(still_open, key=lambda c: c.cost / c.search.tried)
        picks.append((contest, contest.search.propose()))
    return picks
