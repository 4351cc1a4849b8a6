"""Times several ways of running one model against each other."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

ROUNDS = 9

Timer = Callable[[], float]
"""Runs a model once, and returns the seconds that it took."""


@dataclass(frozen=True)
class Pace:
    """The seconds of each part of one turn."""

    rest: float  # Spinning threads go to sleep, and no turn inherits the heat of the one before.
    warm: float
    timed: float


CPU = Pace(0.1, 0.05, 0.15)
GPU = Pace(0.04, 0.02, 0.05)
BURSTS = Pace(0.1, 0.002, 0.01)  # Without long rests, a large matmul drives a GPU into its power limit.


@dataclass(frozen=True)
class Latency:
    """Milliseconds: the median of the rounds' medians, and their range, within which a difference is noise."""

    median: float
    low: float
    high: float


def host_clock(step: Callable[[], object]) -> Timer:
    """For a step that returns only when its work is done."""

    def timer() -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    return timer


def race(timers: Sequence[Timer], pace: Pace) -> list[Latency]:
    """They take turns, so that a change in the machine's speed touches all alike."""
    rounds: list[list[float]] = [[] for _ in timers]
    for _ in range(ROUNDS):
        for timer, times in zip(timers, rounds, strict=True):
            time.sleep(pace.rest)
            _sample(timer, pace.warm, at_least=1)
            times.append(1e3 * statistics.median(_sample(timer, pace.timed, at_least=3)))
    return [Latency(statistics.median(times), min(times), max(times)) for times in rounds]


def _sample(timer: Timer, seconds: float, at_least: int) -> list[float]:
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < at_least or time.perf_counter() < deadline:
        samples.append(timer())
    return samples
