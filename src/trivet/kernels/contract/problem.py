"""What the main loops of the contract template are given, and what they have in common."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from trivet.ir import DType, round_up
from trivet.ir.kernel import Kernel
from trivet.kernels.contract.boxes import Boxes, Matrices, boxes_of
from trivet.kernels.contract.operands import Sizes, Windows
from trivet.kernels.problem import Loader, Problem, Schedule
from trivet.kernels.tiles import lies_transposed
from trivet.targets import Target


@dataclass(frozen=True)
class Loop(Schedule, ABC):
    """A schedule of one main loop."""

    @classmethod
    @abstractmethod
    def space(cls, problem: Contraction, target: Target) -> Iterable[Self]:
        """Nothing, if this loop can't serve the problem on the target."""

    @abstractmethod
    def estimate(self, problem: Contraction, target: Target) -> float: ...

    @abstractmethod
    def build(self, problem: Contraction, target: Target) -> Kernel: ...


@dataclass(frozen=True)
class Contraction(Problem[Loop]):
    """`store(batch, i, j, sum of lhs(batch, i, k) * rhs(batch, j, k))`, for operands stored as `dtype`."""

    template = "contract"

    shape: Sizes
    dtype: DType
    lhs: Loader
    rhs: Loader
    windows: Windows | None  # What `lhs` is, if this is a convolution.

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.shape)

    @property
    def traits(self) -> tuple[int, ...]:
        geometry = self.windows.traits if self.windows else ()
        return self.dtype.itemsize, *self.transposed, *geometry, *(x.kind for x in self.boxes or ())

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.shape)

    @functools.cached_property
    def transposed(self) -> tuple[bool, bool]:
        return lies_transposed(self.lhs), lies_transposed(self.rhs)

    @functools.cached_property
    def boxes(self) -> tuple[Boxes, Matrices] | None:
        """The operands as a copy engine can take them, if it can take both."""
        return boxes_of(self.lhs, self.rhs, self.windows)

    def estimate(self, target: Target, schedule: Loop) -> float:
        return schedule.estimate(self, target)

    def build(self, target: Target, schedule: Loop) -> Kernel:
        return schedule.build(self, target)


def fitting(choices: Sequence[int], extent: int, multiple: int = 1) -> list[int]:
    """The tile sizes that suit an extent: those that leave little of their tiles empty, or else the tightest."""
    usable = sorted({round_up(size, multiple) for size in choices})
    tightest = min(round_up(extent, size) for size in usable)
    return [size for size in usable if round_up(extent, size) <= 1.35 * tightest]
