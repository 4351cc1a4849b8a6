"""Bayesian optimisation of one problem's schedules: it chooses the candidate to try next.

A Gaussian process learns the error of the template's estimate from the measurements so far, on the assumption that
similar schedules have similar errors. The next candidate is the one with the lowest confidence bound on its time.
"""

from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from trivet.compiler.kernels import Schedule

_ESTIMATE_SIGMA = 0.25  # The standard deviation of the logarithm of an estimate's error.
_NOISE_SIGMA = 0.04  # The same for a measurement.
_LENGTH_SCALE = 2.0  # How many doublings of a field make two schedules dissimilar.
_EXPLORATION = 1.0  # How many standard deviations below the mean the confidence bound lies.


class Search:
    def __init__(self, schedules: Sequence[Schedule], estimates: Sequence[float]) -> None:
        self.seconds: dict[Schedule, float] = {}
        self._schedules = list(schedules)
        features = _features(schedules)
        self._timed = _GaussianProcess(features)
        self._taken = _GaussianProcess(features)  # Candidates still being built count as explored too.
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
        bound = expected - _EXPLORATION * _ESTIMATE_SIGMA * np.sqrt(self._taken.variance.clip(0))
        bound[self._taken.points] = np.inf
        best = int(bound.argmin())
        self._tried[self._schedules[best]] = best
        return self._schedules[best]


class _GaussianProcess:
    """A Gaussian process over all schedules, whose Cholesky factor grows by one row for each that it observes.

    Its products are `einsum`s, since BLAS would wait for threads whose cores are busy building kernels.
    """

    def __init__(self, features: np.ndarray) -> None:
        self.points: list[int] = []
        self.variance = np.ones(len(features))  # Each schedule's posterior variance, as a share of its prior.
        self._features = features
        self._basis = np.empty((0, len(features)))  # The inverse factor, times the points' covariance with all.
        self._inverse = np.empty((0, 0))  # Of the factor.

    def extend(self, points: Iterable[int]) -> None:
        for point in points:
            covariance = np.exp(-0.5 * np.square(self._features - self._features[point]).sum(1))
            known, scale = self._basis[:, point], np.sqrt(self.variance[point] + (_NOISE_SIGMA / _ESTIMATE_SIGMA) ** 2)
            innovation = (covariance - np.einsum("t,ts", known, self._basis)) / scale
            row = np.append(-np.einsum("t,tu", known, self._inverse), 1) / scale
            self._basis = np.vstack([self._basis, innovation])
            self._inverse = np.vstack([np.pad(self._inverse, ((0, 0), (0, 1))), row])
            self.variance -= np.square(innovation)
            self.points.append(point)

    def predict(self, values: np.ndarray) -> np.ndarray:
        """A value for every schedule, from those at the points."""
        return np.asarray(np.einsum("t,ts", np.einsum("tu,u", self._inverse, values), self._basis))


def _features(schedules: Sequence[Schedule]) -> np.ndarray:
    """A point for each schedule. Different mainloops lie far apart, since one's times say nothing about another's."""
    kinds = list(dict.fromkeys(map(type, schedules)))
    points = np.zeros((len(schedules), 1 + max(len(vars(schedule)) for schedule in schedules)))
    for point, schedule in zip(points, schedules, strict=True):
        values = 1000.0 ** kinds.index(type(schedule)), *vars(schedule).values()
        point[: len(values)] = np.log2(np.maximum(values, 0.5)) / _LENGTH_SCALE
    return points
