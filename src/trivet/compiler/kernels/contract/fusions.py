"""What only the matrix-vector mainloop can fuse, since each of its workgroups reads whole rows and has few results."""

from dataclasses import dataclass

from trivet.compiler.graph import ops
from trivet.compiler.ir import F32, Var
from trivet.compiler.kernels.contract.packed import PackedOperand
from trivet.compiler.kernels.problem import LoadFunction

Weights = LoadFunction | PackedOperand

PARTNER = Var("partner", dtype=F32)
"""In an epilogue, the sum in the other column of a pair."""


@dataclass(frozen=True)
class GemvFusions:
    norm: ops.Normalize | None = None  # Of each row of the first operand.
    affine: LoadFunction | None = None  # What is multiplied, as a function of k and of the normalised element there.
    distance: int = 0  # If there are pairs, columns come in runs of this many, and each pair spans two adjacent runs.
    halves: tuple[Weights, ...] = ()  # If the second operand is two matrices, each of them. Each is one run.

    @property
    def statistics(self) -> int:
        """How many sums the norm takes over each row."""
        return 1 + self.norm.centre if self.norm else 0

    @property
    def traits(self) -> tuple[int, ...]:
        return (self.statistics, self.distance, len(self.halves)) if self else ()

    def __bool__(self) -> bool:
        return bool(self.norm or self.distance)
