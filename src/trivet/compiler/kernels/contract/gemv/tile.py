"""Which columns and which rounds of K fall to a workgroup, and where its subgroups' sums meet."""

from collections.abc import Iterator

from trivet.compiler.ir import (
    F32,
    Const,
    Expr,
    Load,
    ceil_div,
    product,
    unflatten,
)
from trivet.compiler.ir.builder import Builder
from trivet.compiler.kernels.contract.gemv.schedule import GemvSchedule, streams_of
from trivet.compiler.kernels.contract.problem import ContractProblem
from trivet.targets import Target


class WorkgroupTile:
    """A workgroup's part of the result, and the variables that the parts of its kernel share."""

    def __init__(self, s: GemvSchedule, problem: ContractProblem, target: Target) -> None:
        self.s, self.problem, self.streams = s, problem, streams_of(problem, target)
        self.tiling = t = s.tiling(problem, target, self.streams[0])
        batch, m, n, _ = problem.extents
        grid = batch, ceil_div(n, s.block_n), ceil_div(m, s.block_m)
        self.b = b = Builder(problem.template, target, problem.parameters, product(grid), s.subgroups * target.subgroup)
        self.matrix, self._number, tile_m = unflatten(b.group, grid)
        self.top = tile_m * s.block_m
        self.round, self.stage = b.var("round", t.rounds), b.var("stage", s.stages)
        self.span = self.round * s.subgroups + b.subgroup
        self.halves = 2 if problem.fusions.distance else 1  # The first holds one column of each pair.
        self._sums = b.shared("sums", F32, t.slices * s.block_m * t.sums_pitch)

    def next_round(self) -> Iterator[dict[Expr, Expr]]:
        """Open a block for every round but the last."""
        if (rounds := self.tiling.rounds) > 1:
            with self.b.when(self.round + 1 < rounds):
                yield {self.round: self.b.let("next", self.round + 1, rounds)}

    def column(self, half: Expr, place: Expr) -> tuple[Expr, Expr]:
        """The column of the result at a place in one half of the tile, and whether there is one."""
        distance, n = self.problem.fusions.distance, self.problem.shape.n
        number = self._number * (self.s.block_n // self.halves) + place
        column = (number // distance * 2 + half) * distance + number % distance if distance else number
        return column, number < n // self.halves

    def weights_line(self, half: int, place: Expr) -> tuple[Expr, Expr]:
        """The same, as a line of that half's matrix of weights."""
        if len(self.streams) == 1:
            return self.column(Const(half), place)
        number = self._number * (self.s.block_n // self.halves) + place
        return number, number < self.problem.fusions.distance

    def partial_sum(self, k_slice: Expr, row: Expr, place: Expr) -> Load:
        return self._sums[(k_slice * self.s.block_m + row) * self.tiling.sums_pitch + place]
