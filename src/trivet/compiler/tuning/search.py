"""Which schedule of a problem to try next.

A template's estimate is right in outline and wrong in detail. A Gaussian process learns its error from the
measurements so far, nearby schedules being taken to err alike, and the next candidate is the one that could be best.
"""

from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from trivet.compiler.kernels import Schedule

_SPREAD = 0.25  # How far off an estimate usually is, as a logarithm,
_NOISE = 0.04  # and a measurement.
_REACH = 2.0  # How many doublings of a field make two schedules unalike.
_OPTIMISM = 1.0


class Search:
    def __init__(self, schedules: Sequence[Schedule], estimates: Sequence[float]) -> None:
        self.seconds: dict[Schedule, float] = {}
        self._schedules = list(schedules)
        features = _features(schedules)
        self._timed = _Process(features)
        self._taken = _Process(features)  # Those still being built lessen the doubt near them too.
        self._estimates = np.log(estimates)
        self._tried: dict[Schedule, int] = {}

    @property
    def tried(self) -> int:
        return len(self._tried)

    @property
    def exhausted(self) -> bool:
        return len(self._tried) == len(self._schedules)

    def take(self, schedule: Schedule) -> Schedule:
        """Count a schedule as tried. If it gives a valid time, put that in `seconds`."""
        self._tried[schedule] = self._schedules.index(schedule)
        return schedule

    def propose(self) -> Schedule:
        self._timed.extend(self._tried[schedule] for schedule in islice(self.seconds, len(self._timed.points), None))
        self._taken.extend(islice(self._tried.values(), len(self._taken.points), None))
        errors = np.log(list(self.seconds.values())) - self._estimates[self._timed.points]
        expected = self._estimates + self._timed.predict(errors - errors.mean())
        hope = expected - _OPTIMISM * _SPREAD * np.sqrt(self._taken.doubt.clip(0))
        hope[self._taken.points] = np.inf
        best = int(hope.argmin())
        self._tried[self._schedules[best]] = best
        return self._schedules[best]


class _Process:
    """A Gaussian process over all schedules, whose Cholesky factor grows by one row for each that it observes.

    Its products are `einsum`s, since BLAS would wait for threads whose cores are busy building kernels.
    """

    def __init__(self, features: np.ndarray) -> None:
        self.points: list[int] = []
        self.doubt = np.ones(len(features))  # The share of each schedule's variance that the points leave open.
        self._features = features
        self._basis = np.empty((0, len(features)))  # What each point tells of every schedule, beyond those before it.
        self._inverse = np.empty((0, 0))  # Of the factor.

    def extend(self, points: Iterable[int]) -> None:
        for point in points:
            likeness = np.exp(-0.5 * np.square(self._features - self._features[point]).sum(1))
            known, scale = self._basis[:, point], np.sqrt(self.doubt[point] + (_NOISE / _SPREAD) ** 2)
            news = (likeness - np.einsum("t,ts", known, self._basis)) / scale
            row = np.append(-np.einsum("t,tu", known, self._inverse), 1) / scale
            self._basis = np.vstack([self._basis, news])
            self._inverse = np.vstack([np.pad(self._inverse, ((0, 0), (0, 1))), row])
            self.doubt -= np.square(news)
            self.points.append(point)

    def predict(self, values: np.ndarray) -> np.ndarray:
        """A value for every schedule, from those at the points."""
        return np.asarray(np.einsum("t,ts", np.einsum("tu,u", self._inverse, values), self._basis))


def _features(schedules: Sequence[Schedule]) -> np.ndarray:
    """A point for each schedule. One kind of schedule says nothing of another, so they lie far apart."""
    kinds = list(dict.fromkeys(map(type, schedules)))
    points = np.zeros((len(schedules), 1 + max(len(vars(schedule)) for schedule in schedules)))
    for point, schedule in zip(points, schedules, strict=True):
        values = 1000.0 ** kinds.index(type(schedule)), *vars(schedule).values()
        point[: len(values)] = np.log2(np.maximum(values, 0.5)) / _REACH
    return points
