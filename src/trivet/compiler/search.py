"""Which schedule of a problem to try next.

A template's estimate is right in outline and wrong in detail. A Gaussian process learns its error from the
measurements so far, nearby schedules being taken to err alike, and the next candidate is the one that could be best.
"""

from collections.abc import Sequence

import numpy as np

from trivet.kernels import Schedule

_SPREAD = 0.25  # How far off an estimate usually is, as a logarithm,
_NOISE = 0.04  # and a measurement.
_REACH = 2.0  # How many doublings of a field make two schedules unalike.
_OPTIMISM = 1.0


class Search:
    def __init__(self, schedules: Sequence[Schedule], estimates: Sequence[float]) -> None:
        self.seconds: dict[Schedule, float] = {}
        self._schedules = list(schedules)
        self._features = _features(schedules)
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
        tried = list(self._tried.values())
        likeness = np.exp(-0.5 * np.square(self._features[:, None] - self._features[tried]).sum(-1))

        def explained(columns: list[int]) -> tuple[np.ndarray, np.ndarray]:
            """Each schedule's likeness to some tried ones, and the weights that predict it from them."""
            near = likeness[:, columns]
            among = near[[tried[c] for c in columns]] + np.eye(len(columns)) * (_NOISE / _SPREAD) ** 2
            return near, near @ np.linalg.inv(among)

        timed = [column for column, schedule in enumerate(self._tried) if schedule in self.seconds]
        errors = np.log([self.seconds[self._schedules[tried[c]]] for c in timed]) - self._estimates[tried][timed]
        expected = self._estimates + explained(timed)[1] @ (errors - errors.mean())
        near, weights = explained(list(range(len(tried))))  # Those still being built lessen the doubt near them too.
        doubt = _SPREAD * np.sqrt(np.clip(1 - (near * weights).sum(1), 0, 1))
        hope = expected - _OPTIMISM * doubt
        hope[tried] = np.inf
        return self.take(self._schedules[int(hope.argmin())])


def _features(schedules: Sequence[Schedule]) -> np.ndarray:
    """A point for each schedule. One kind of schedule says nothing of another, so they lie far apart."""
    kinds = list(dict.fromkeys(map(type, schedules)))
    points = np.zeros((len(schedules), 1 + max(len(vars(schedule)) for schedule in schedules)))
    for point, schedule in zip(points, schedules, strict=True):
        values = 1000.0 ** kinds.index(type(schedule)), *vars(schedule).values()
        point[: len(values)] = np.log2(np.maximum(values, 0.5)) / _REACH
    return points
