"""A matmul on a CPU. The microkernel broadcasts from the rows where they lie or, failing that, from a packed tile."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

from trivet.compiler.ir import (
    Expr,
    Load,
    Size,
    as_expr,
    ceil_div,
    divides,
    inside,
    is_static,
    masked,
    round_up,
)
from trivet.compiler.ir.builder import Builder
from trivet.compiler.kernels.contract.cpu import CpuMainloop, RowTile, column_blocks, stores_columns
from trivet.compiler.kernels.contract.cpu_columns import unit_of
from trivet.compiler.kernels.contract.problem import ContractProblem
from trivet.compiler.kernels.cpu.edges import trimmed
from trivet.compiler.kernels.cpu.microkernel import CpuCosts, lanes_of, register_blocks
from trivet.compiler.kernels.cpu.packing import PackedTile, has_plain_rows
from trivet.compiler.kernels.problem import balanced_tile
from trivet.targets import Target

_MOST_PACKED_BYTES = 2048  # Of a row.


@dataclass(frozen=True)
class CpuGemm(CpuMainloop):
    block_m: int

    @classmethod
    def space(cls, problem: ContractProblem, target: Target) -> Iterator[Self]:
        if not target.is_cpu:
            return
        (_, m, n, _), (_, most_m, _, most_k) = problem.shape, problem.capacities
        unit, packs = unit_of(problem, target), _packs_rows(problem, target)
        lanes, transposes = unit.lanes, stores_columns(problem)
        for mr, nr in register_blocks(target, m, ceil_div(n, lanes), spare=not unit.is_fused):
            multiple = math.lcm(mr, lanes) if transposes else mr
            if is_static(problem.domain[1]):
                blocks_m = {balanced_tile(m, most, multiple) for most in (32, 64, 144, 288)}
            else:  # The last tile is trimmed to the rows that there are.
                blocks_m = {round_up(min(most, most_m), multiple) for most in (32, 64, 144, 288)}
            for block_m, (block_n, most) in itertools.product(sorted(blocks_m), column_blocks(problem, target, nr)):
                most_packed = _MOST_PACKED_BYTES // unit.lhs.itemsize
                block_k = _even_steps(most_k, problem.lhs_run, min(most, most_packed) if packs else most)
                block_k = round_up(block_k, unit.depth)
                elements = packs * block_m * block_k + block_n * block_k + block_m * block_n
                if elements * problem.dtype.arithmetic.itemsize <= target.shared_bytes // 2:
                    yield cls(block_n, block_k, mr, nr, block_m)

    def tile_rows(self) -> int:
        return self.block_m

    def row_tiles(self, problem: ContractProblem) -> Size:
        return ceil_div(problem.extents[1], self.block_m)

    def row_tile(self, b: Builder, problem: ContractProblem, matrix: Expr, number: Expr) -> RowTile:
        kind = _PackedRows if _packs_rows(problem, b.target) else _PlainRows
        return kind(b, problem, self, matrix, number * self.block_m)

    def estimate(self, problem: ContractProblem, target: Target, c: CpuCosts) -> float:
        (_, m, _, k), lanes = problem.shape, lanes_of(target, unit_of(problem, target).lhs)
        tiles = ceil_div(m, self.block_m)
        rows = round_up(m, self.mr) / tiles
        loading = rows * k / lanes * target.vector_bytes / c.l3_bytes_per_cycle / 2
        if _packs_rows(problem, target):
            run = min(problem.lhs_run, self.block_k)
            loading += rows * k * (c.copy(problem.dtype) / lanes + c.copy_run_cycles / run)
        return self._estimate(problem, target, c, tiles, rows, loading)


def _packs_rows(problem: ContractProblem, target: Target) -> bool:
    """It must if they are no array, or have to be widened, or to be padded with zeros."""
    unit = unit_of(problem, target)
    suits = problem.dtype.arithmetic is unit.lhs and divides(unit.depth, problem.domain[3])
    return not (suits and has_plain_rows(problem.lhs))


def _even_steps(k: int, run: int, most: int) -> int:
    """A `block_k` of up to `most`, which cuts none of a convolution's runs of channels unevenly if that is possible."""
    if k <= most:
        return k
    even = (n for n in range(most, most // 2, -1) if k % n == 0 and (n % run == 0 or run % n == 0))
    return next(even, balanced_tile(k, most, 16))


class _PlainRows(RowTile):
    first: Expr

    def __init__(self, b: Builder, problem: ContractProblem, s: CpuGemm, matrix: Expr, first: Expr) -> None:
        self._b, self._problem, self._block_k, self._matrix, self.first = b, problem, s.block_k, matrix, first
        self.count = trimmed(b, problem.domain[1], first, s.block_m)

    def row(self, i: Expr) -> Expr:
        return self._b.let("row", self.first + i, self._problem.domain[1])

    def elements(self, i: Expr) -> Callable[[Expr, Expr], Load]:
        start = self._problem.lhs(self._matrix, self.row(i), as_expr(0))
        assert isinstance(start, Load)
        offset = self._b.let("offset", start.index, start.buffer.size)
        return lambda step, k: start.buffer[offset + step * self._block_k + k]


class _PackedRows(_PlainRows):
    def __init__(self, b: Builder, problem: ContractProblem, s: CpuGemm, matrix: Expr, first: Expr) -> None:
        super().__init__(b, problem, s, matrix, first)
        self._tile = PackedTile(b, "rows", unit_of(problem, b.target).lhs, s.block_m, s.block_k)

    def begin_step(self, step: Expr) -> None:
        def source(i: Expr, k: Expr) -> Expr:
            index = self.first + i, step * self._block_k + k
            return masked(self._problem.lhs(self._matrix, *index), inside(index, self._problem.domain[1::2]))

        self._tile.pack(source, self.count)

    def elements(self, i: Expr) -> Callable[[Expr, Expr], Load]:
        return lambda _, k: self._tile.at(i, k)
