"""Times several ways of running one model against each other."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from benchmarks.models.cases import Case
from trivet.runtime import DeviceInfo

Timer = Callable[[], float]
"""Runs a model once, and returns the seconds that it took."""

Clock = Literal["device_ms", "host_ms"]
"""The device's own, with the data on the device; or the host's, from host array to host array."""


@dataclass(frozen=True)
class Pace:
    """How many turns each contender gets, and the seconds of each part of one."""

    rounds: int
    rest: float  # Spinning threads go to sleep, and no turn inherits the heat of the one before.
    warm: float
    timed: float


_CPU = Pace(9, 0.1, 0.05, 0.15)
_GPU = Pace(7, 0.03, 0.015, 0.025)
_BURSTS = Pace(7, 0.1, 0.002, 0.01)  # Without long rests, a large matmul drives a GPU into its power limit.


@dataclass(frozen=True)
class Latency:
    """Milliseconds: the median of the rounds' medians, and their range, within which a difference is noise."""

    median: float
    low: float
    high: float


def pace_of(case: Case, device: DeviceInfo) -> Pace:
    return _BURSTS if not case.is_network else _CPU if device.backend == "cpu" else _GPU


def clock_of(case: Case, device: DeviceInfo) -> Clock:
    """The one by which contenders are compared."""
    return "host_ms" if case.is_network and device.backend == "cpu" else "device_ms"


def host_timer(step: Callable[[], object]) -> Timer:
    """For a step that returns only when its work is done."""

    def timer() -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    return timer


def take_turn(timer: Timer, pace: Pace) -> float:
    """Its median, in milliseconds."""
    time.sleep(pace.rest)
    _sample(timer, pace.warm, at_least=1)
    return 1e3 * statistics.median(_sample(timer, pace.timed, at_least=3))


def race(turns: Sequence[Callable[[], float | None]], rounds: int) -> list[Latency | None]:
    """They alternate, so that a change in the machine's speed touches all alike. One that gives None is out."""
    laps: list[list[float | None]] = [[] for _ in turns]
    for _ in range(rounds):
        for turn, times in zip(turns, laps, strict=True):
            if None not in times:
                times.append(turn())
    return [None if None in times else Latency(statistics.median(times), min(times), max(times)) for times in laps]


def _sample(timer: Timer, seconds: float, at_least: int) -> list[float]:
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < at_least or time.perf_counter() < deadline:
        samples.append(timer())
    return samples
