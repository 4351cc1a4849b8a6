"""Times several ways of running one network against each other."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.check import Arrays

ROUNDS = 9
REST_SECONDS = 0.1  # Spinning threads go to sleep, and no turn inherits the heat of the one before.
WARM_SECONDS = 0.05
TURN_SECONDS = 0.15


@dataclass(frozen=True)
class Contender:
    outputs: Arrays  # What it computed from the case's inputs.
    step: Callable[[], object]  # Computes them again, and returns when that is done.


@dataclass(frozen=True)
class Latency:
    """Milliseconds: the median of the rounds' medians, and their range, within which a difference is noise."""

    median: float
    low: float
    high: float


def race(contenders: Sequence[Contender]) -> list[Latency]:
    """They take turns, so that a change in the machine's speed touches all alike."""
    rounds: list[list[float]] = [[] for _ in contenders]
    for _ in range(ROUNDS):
        for contender, times in zip(contenders, rounds, strict=True):
            time.sleep(REST_SECONDS)
            _sample(contender.step, WARM_SECONDS)
            times.append(1e3 * statistics.median(_sample(contender.step, TURN_SECONDS)))
    return [Latency(statistics.median(times), min(times), max(times)) for times in rounds]


def _sample(step: Callable[[], object], seconds: float) -> list[float]:
    """The host's clock round each of as many steps as fit, and at least three."""
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        step()
        samples.append(time.perf_counter() - start)
    return samples
