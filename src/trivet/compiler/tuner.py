"""The tuner: within a budget of time, look for faster schedules, mostly for the kernels that cost most.

It works in rounds. Candidates are built on all cores, and then checked and timed one by one, so that compilers never
disturb a measurement and a GPU gets to cool between bursts.
"""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from trivet.compiler.binaries import Binary, Workshop
from trivet.compiler.search import Search
from trivet.compiler.trial import Bench, Trial
from trivet.kernels import Problem, Schedule, Task
from trivet.runtime import Device, host

_log = logging.getLogger("trivet")
_FINALISTS = 3
_REAL_GAIN = 0.99  # A candidate must take less than this share of the starting schedule's time to replace it.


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

    def __init__(self, bench: Bench, task: Task, uses: int, start: Binary) -> None:
        self.problem, self.uses = task.problem, uses
        schedules = self.problem.space(bench.target)
        self.search = Search(schedules, [self.problem.estimate(bench.target, s) for s in schedules])
        self._trial = Trial(bench, task, start)
        self._start = start.schedule
        self._rivals: dict[Schedule, Binary] = {}
        self.search.seconds[self.search.take(start.schedule)] = self._trial.trusted_seconds

    @property
    def cost(self) -> float:
        return self.uses * min(self.search.seconds.values())

    def enter(self, binary: Binary) -> None:
        kernel = f"{self.problem.template} {list(self.problem.sizes)}"
        if not self._trial.agrees(binary):
            _log.warning("The schedule %s of %s gave another result, so it is not used.", binary.schedule, kernel)
            return
        self._rivals[binary.schedule] = binary
        self.search.seconds[binary.schedule] = seconds = self._trial.seconds(binary)
        _log.debug("%s, %s: %.2f us", kernel, binary.schedule, seconds * 1e6)

    def winner(self) -> tuple[Schedule, float]:
        """The best of many noisy times is partly luck, so the leaders are timed again, with more care."""
        bar = _REAL_GAIN * self._trial.trusted_seconds
        leaders = sorted((s for s in self._rivals if self.search.seconds[s] < bar), key=self.search.seconds.__getitem__)
        timed = [(s, self._trial.seconds(self._rivals[s], samples=7)) for s in leaders[:_FINALISTS]]
        gains = [(schedule, seconds) for schedule, seconds in timed if seconds < bar]
        return min(gains, key=lambda gain: gain[1], default=(self._start, self._trial.trusted_seconds))


def tune(
    tasks: Sequence[Task], start: Mapping[Problem[Any], Binary], workshop: Workshop, tuning: Tuning
) -> dict[Problem[Any], tuple[Schedule, float]]:
    """The best schedule found, and its time, for one problem of each signature that was searched."""
    began = time.monotonic()
    uses = Counter(task.problem.signature for task in tasks)
    samples = {task.problem.signature: task for task in tasks}
    workshop = replace(workshop, cache=None)  # Nearly all candidates are never wanted again.

    def elapsed() -> float:
        return time.monotonic() - began

    with ExitStack() as resources:
        bench = Bench(tuning.device, workshop.target, resources)
        bench.load(start[task.problem] for task in samples.values())
        contests = [
            _Contest(bench, task, uses[signature], start[task.problem])
            for signature, task in samples.items()
            if elapsed() < tuning.seconds
        ]
        initial = sum(contest.cost for contest in contests)

        def report(best: float) -> None:
            if tuning.progress:
                tried = sum(contest.search.tried - 1 for contest in contests)
                tuning.progress(TuningProgress(elapsed(), tuning.seconds, tried, initial, best))

        report(initial)
        deadline = tuning.seconds - min(elapsed(), tuning.seconds / 10)  # The final takes about as long as the start.
        last_round = 0.0
        while (now := elapsed()) + last_round < deadline and (picks := _pick(contests, 2 * host.cores())):
            binaries = workshop.build_all((contest.problem, schedule) for contest, schedule in picks)
            bench.load(binaries)
            for (contest, _), binary in zip(picks, binaries, strict=True):
                contest.enter(binary)
            last_round = elapsed() - now
            report(sum(contest.cost for contest in contests))
        winners = {contest.problem: contest.winner() for contest in contests if contest.search.tried > 1}
        report(sum(c.uses * winners[c.problem][1] if c.problem in winners else c.cost for c in contests))
        return winners


def _pick(contests: list[_Contest], count: int) -> list[tuple[_Contest, Schedule]]:
    """The next candidates. Over time, each problem gets tries in proportion to its share of the model's time."""
    picks: list[tuple[_Contest, Schedule]] = []
    while len(picks) < count and (still_open := [c for c in contests if not c.search.exhausted]):
        contest = max(still_open, key=lambda c: c.cost / c.search.tried)
        picks.append((contest, contest.search.propose()))
    return picks
