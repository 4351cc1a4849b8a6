"""Chooses the sizes to try. Their costs are measured, as n may be a vector's length or a matrix's side."""

import math
from collections.abc import Iterator, Sequence

from trivet.tools.kernelcheck.report import Finding, Run
from trivet.tools.kernelcheck.spec import Case, LaunchError, Spec

AWKWARD = (1, 2, 3, 7, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 521, 1023, 1024, 1025, 4099, 100_003)
LARGE = (521, 1025, 2053, 4099, 100_003, 1_048_583, 16_777_259)


class SizeSweep:
    """Yields the spec's own sizes, or else the default ones until the forecast cost of the next exceeds a budget."""

    def __init__(self, spec: Spec, run: Run, defaults: Sequence[int]) -> None:
        self._spec, self._run, self._defaults = spec, run, defaults
        self._shares: dict[int, Sequence[float]] = {}

    def __iter__(self) -> Iterator[Case]:
        if self._spec.sizes:
            yield from map(self._spec.case, self._spec.sizes)
            return
        threads = math.prod(self._spec.first_case().block)
        for size in sorted({*self._defaults, *filter(None, range(threads - 1, threads + 2))}):
            if self._forecast(size) > 1:
                return self._stop(f"sizes from {size} on would cost too much here. Name one with --size to try it")
            try:
                case = self._spec.case(size)
            except LaunchError as error:
                return self._stop(f"no larger size was tried. {str(error).removesuffix('.')}")
            yield case

    def spent(self, size: int, *shares: float) -> None:
        """Record the fraction of each budget that this size used."""
        self._shares[size] = shares

    def _forecast(self, size: int) -> float:
        """The largest fraction of a budget that `size` would use, if each cost keeps growing as the same power of n."""
        last = max(self._shares, default=0)
        earlier = max((known for known in self._shares if 2 * known <= last), default=0)
        if not earlier:
            return 0
        pairs = [(old, new) for old, new in zip(self._shares[earlier], self._shares[last], strict=True) if old and new]
        powers = [(new, min(max(math.log(new / old, last / earlier), 0), 4)) for old, new in pairs]
        return max((new * math.pow(size / last, power) for new, power in powers), default=0)

    def _stop(self, reason: str) -> None:
        self._run.add([], [Finding("sizes", reason)])
