"""Times several ways of running one model against each other."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from benchmarks.models.cases import Case
from benchmarks.models.check import Arrays
from trivet.runtime import DeviceInfo, Executable

Timer = Callable[[], float]
"""Runs a model once, and returns the seconds that it took."""

Clock = Literal["device_ms", "host_ms"]
"""The device's own, with the data on the device; or the host's, from host array to host array."""


@dataclass(frozen=True)
class Pace:
    """How many turns each contender gets, and the seconds of each part of one."""

    rounds: int
    rest: float  # Spinning threads go to sleep.
    warm: float
    timed: float


_CPU = Pace(9, 0.1, 0.05, 0.15)
_GPU = Pace(5, 0, 0.025, 0.075)  # With no rests, a GPU meets its power limit as it does in use.

QUEUED = 3
"""How many replays go just before each timed one, so that the GPU runs them back to back."""


@dataclass(frozen=True)
class Latency:
    """Milliseconds: the median of the rounds' medians, and their range, within which a difference is noise."""

    median: float
    low: float
    high: float


def pace_of(device: DeviceInfo) -> Pace:
    return _CPU if device.backend == "cpu" else _GPU


def clock_of(case: Case, device: DeviceInfo) -> Clock:
    """The one by which contenders are compared."""
    return "host_ms" if case.is_network and device.backend == "cpu" else "device_ms"


def device_timer(executable: Executable, feeds: Arrays) -> Timer:
    """A plan that overwrites its inputs needs them again before each replay, so its replays can't be back to back."""
    if executable.plan.input_offsets:
        return partial(executable.time, feeds)
    executable.time(feeds)
    return partial(executable.time, queued=QUEUED)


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
