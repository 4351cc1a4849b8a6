"""The totals of Triton's statistics extension, which its `perf_analyzer` reads."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple


class StageTimes(NamedTuple):
    """The seconds that a request, or one piece of it, spent on its way through a batch."""

    queue: float
    compute_input: float  # Stacking the batch.
    compute_infer: float  # Running it, with the copies to and from the device.
    compute_output: float  # Splitting its results.


_COMPUTE = StageTimes._fields[1:]
_OUTCOMES = "success", "fail", "cache_hit", "cache_miss"  # No response is cached, so the last two stay at zero.


@dataclass(slots=True)
class _Duration:
    count: int = 0
    seconds: float = 0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.seconds += seconds

    def document(self) -> dict[str, int]:
        return {"count": self.count, "ns": round(self.seconds * 1e9)}


class Statistics:
    """Only the event loop may use it."""

    def __init__(self) -> None:
        self._rows, self._last = 0, 0.0
        self._outcomes = {name: _Duration() for name in _OUTCOMES}
        self._stages = [_Duration() for _ in StageTimes._fields]
        self._batches = defaultdict[int, list[_Duration]](lambda: [_Duration() for _ in _COMPUTE])  # By their rows.

    def count_batch(self, rows: int, stages: StageTimes) -> None:
        for total, seconds in zip(self._batches[rows], stages[1:], strict=True):
            total.add(seconds)

    def count_inference(self, rows: int, pieces: Iterable[StageTimes]) -> None:
        """A request that got its results. It is charged the whole time of each batch that it was in."""
        self._rows += rows
        for total, seconds in zip(self._stages, zip(*pieces, strict=True), strict=True):
            total.add(sum(seconds))

    def count_request(self, succeeded: bool, seconds: float) -> None:
        self._last = time.time()
        self._outcomes["success" if succeeded else "fail"].add(seconds)

    def document(self) -> dict[str, Any]:
        totals = self._outcomes | dict(zip(StageTimes._fields, self._stages, strict=True))
        return {
            "last_inference": int(self._last * 1e3),
            "inference_count": self._rows,
            "execution_count": sum(first.count for first, *_ in self._batches.values()),
            "inference_stats": {name: total.document() for name, total in totals.items()},
            "batch_stats": [
                {"batch_size": rows} | {name: total.document() for name, total in zip(_COMPUTE, each, strict=True)}
                for rows, each in sorted(self._batches.items())
            ],
        }
