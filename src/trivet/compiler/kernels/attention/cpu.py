"""Attention on a CPU. A step packs its keys and values, and a few queries at a time pass through both microkernels.

So their scores never leave the L1 cache. Each row's sum of probabilities stays a vector until the end.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from trivet.compiler.ir import (
    F32,
    Expr,
    Load,
    Size,
    as_expr,
    as_size,
    ceil_div,
    clamp,
    inside,
    masked,
    maximum,
    product,
    round_up,
    select,
    substitute,
)
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Kernel
from trivet.compiler.ir.mathlib import fast_exp
from trivet.compiler.kernels.attention.problem import AttentionProblem
from trivet.compiler.kernels.combine import Combine, horizontal
from trivet.compiler.kernels.cpu.edges import trimmed, vector_along
from trivet.compiler.kernels.cpu.microkernel import (
    CPU_COSTS,
    CpuCosts,
    Microkernel,
    VectorUnit,
    lanes_of,
    register_blocks,
)
from trivet.compiler.kernels.cpu.packing import PackedTile
from trivet.compiler.kernels.problem import LoadFunction, Mainloop, balanced_tile
from trivet.compiler.kernels.vectors import fetch, write
from trivet.targets import Target

_ROWS = 6  # Of both microkernels.


@dataclass(frozen=True)
class CpuAttention(Mainloop[AttentionProblem]):
    block_m: int  # The queries of a workgroup.
    block_n: int  # The keys of a step.

    @classmethod
    def space(cls, problem: AttentionProblem, target: Target) -> Iterator[Self]:
        if target.is_cpu:
            queries, lanes = problem.sizes[1], lanes_of(target, F32)
            blocks_m = {balanced_tile(queries, most, min(queries, _ROWS)) for most in (36, 72, 144, 288)}
            keys = problem.capacities[2]  # A step stops at its last key, so a long one costs short texts nothing.
            blocks_n = {balanced_tile(keys, most, n * lanes) for most in (128, 256) for n in (1, 2, 4)}
            yield from (cls(block_m, block_n) for block_m in sorted(blocks_m) for block_n in sorted(blocks_n))

    @property
    def mr(self) -> int:
        return min(self.block_m, _ROWS)

    def nr(self, target: Target, columns: int) -> int:
        """The widest microkernel that divides the vectors of that many columns."""
        vectors = ceil_div(columns, lanes_of(target, F32))
        blocks = register_blocks(target, self.mr, vectors)
        return max(nr for mr, nr in blocks if mr == self.mr and vectors % nr == 0)

    @staticmethod
    def costs(target: Target) -> CpuCosts:
        return CPU_COSTS

    def estimate(self, problem: AttentionProblem, target: Target, c: CpuCosts) -> float:
        s, (heads, queries, keys, head_dim), lanes = self, problem.sizes, lanes_of(target, F32)
        tiles, (steps, _) = ceil_div(queries, s.block_m), problem.typical_steps(s.block_m, s.block_n)
        rows, columns = round_up(queries, s.mr) / tiles, keys / ceil_div(keys, s.block_n)

        def multiplying(nr: int, n: float, k: float) -> float:
            return rows / s.mr * math.ceil(n / nr / lanes) * c.microkernel(target, s.mr, nr, k)

        step = multiplying(s.nr(target, s.block_n), columns, head_dim)
        step += multiplying(s.nr(target, problem.value_dim), problem.value_dim, columns)
        step += rows * (c.softmax_row_cycles + c.softmax_vector_cycles * columns / lanes)
        step += columns * (3 * head_dim + problem.value_dim) / lanes * c.copy(problem.dtype)
        return c.launch(target, heads * tiles, steps * step)

    def build(self, problem: AttentionProblem, target: Target) -> Kernel:
        heads, queries, *_ = problem.extents
        b = Builder(problem.template, target, problem.parameters, product((heads, ceil_div(queries, self.block_m))), 1)
        _Tile(b, problem, self).emit()
        return b.finish()


class _Tile:
    """The code of one workgroup."""

    def __init__(self, b: Builder, problem: AttentionProblem, s: CpuAttention) -> None:
        self._b, self._problem, self._s, self._lanes = b, problem, s, lanes_of(b.target, F32)
        self._head, self._first = problem.tile_at(b.group, s.block_m)
        self._problem = problem.for_head(b, self._head)
        self._rows = trimmed(b, problem.domain[1], self._first, s.block_m)
        self._scores = PackedTile(b, "scores", F32, s.mr, s.block_n)
        self._outputs = PackedTile(b, "outputs", F32, s.block_m, problem.value_dim)
        self._sums, self._tops = b.shared("sums", F32, s.block_m * self._lanes), b.shared("tops", F32, s.block_m)
        self._shifts, self._rescales = b.private("shifts", F32, s.mr), b.private("rescales", F32, s.mr)
        self._column, self._elem = b.var("column", s.block_n), b.var("elem", self._lanes)

    def emit(self) -> None:
        b, problem, s = self._b, self._problem, self._s
        start, steps = problem.let_steps(b, self._head, self._first, s.block_m, s.block_n)
        q = PackedTile(b, "queries", F32, s.block_m, problem.head_dim)
        k = PackedTile(b, "keys", F32, problem.head_dim, s.block_n)
        v = PackedTile(b, "values", F32, s.block_n, problem.value_dim)
        q.pack(lambda row, d: self._read(problem.q, self._first + row, d), round_up(self._rows, s.mr))
        b.fill(self._tops, -math.inf)
        b.fill(self._sums, 0)
        for step in b.serial(steps):
            first_key = (start + step) * s.block_n
            self._pack(k, v, first_key)
            for i in b.serial(ceil_div(self._rows, s.mr)):
                top = i * s.mr
                rows, count = trimmed(b, self._rows, top, s.mr), self._keys_seen(top + s.mr - 1, first_key)
                self._multiply(self._scores, q.from_corner(top), k, count, problem.head_dim)
                self._find_maxima(top, rows, first_key, count)
                self._exponentiate(top, rows, step, count)
                self._multiply(self._outputs.from_corner(top), self._scores, v, problem.value_dim, count, step)
        self._finish()

    def _keys_seen(self, row: Size, first_key: Expr) -> Size:
        """How many of a step's keys a row needs, which is no fewer than the rows above it need."""
        _, stop = self._problem.visible(self._first + row)
        return as_size(self._b.let("keys", clamp(stop - first_key, 0, self._s.block_n), self._s.block_n + 1))

    def _pack(self, k: PackedTile, v: PackedTile, first_key: Expr) -> None:
        problem, s = self._problem, self._s
        count, width = self._keys_seen(s.block_m - 1, first_key), s.nr(self._b.target, s.block_n) * self._lanes
        k.pack(lambda d, key: self._read(problem.k, first_key + key, d), length=round_up(count, width))
        v.pack(lambda key, d: self._read(problem.v, d, first_key + key), count)

    def _read(self, load: LoadFunction, *index: Expr) -> Expr:
        return masked(load(self._head, *index), inside(index, load.shape[1:]))

    def _multiply(self, result: PackedTile, lhs: PackedTile, rhs: PackedTile, n: Size, k: Size, step: Size = 0) -> None:
        """After the first step, the product is added to the result."""
        b, mr, nr, lanes = self._b, self._s.mr, self._s.nr(self._b.target, result.length), self._lanes
        microkernel = Microkernel(b, VectorUnit.of(b.target, F32, F32), mr, nr)
        for j in b.serial(ceil_div(n, nr * lanes)):
            columns = [(j * nr + v) * lanes for v in range(nr)]
            places = [result.at(row, column) for row in range(mr) for column in columns]
            microkernel.clear()
            with b.when(as_expr(step) > 0):
                microkernel.load(places)
            for position in b.serial(k):
                microkernel.update([lhs.at(row, position) for row in range(mr)], [rhs.at(position, x) for x in columns])
            microkernel.store(places)

    def _set_scores(self, row: Expr, value: Expr, combine: Combine, totals: Load, count: Size) -> None:
        """Set the first `count` columns of a row of the scores, and combine them into a vector."""
        b = self._b
        for vector in b.serial(ceil_div(count, self._lanes)):
            column = vector * self._lanes + self._elem
            (term,) = fetch(b, [substitute(value, {self._column: column})], self._elem)
            for _ in b.vector(self._elem):
                b.store(score := self._scores.at(row, column), term)
                b.store(totals, combine(totals, score))

    def _find_maxima(self, top: Expr, rows: Size, first_key: Expr, count: Size) -> None:
        b, problem, s = self._b, self._problem, self._s
        greatest = b.private("greatest", F32, self._lanes)
        edge = problem.is_edge(self._first + top, first_key, s.mr, s.block_n)
        for r in b.serial(rows):
            query = b.let("query", self._first + top + r, problem.domain[1])
            score = self._scores.at(r, self._column)
            b.fill(greatest, -math.inf)
            for whole in True, False:
                value = problem.masked_score(self._head, query, first_key + self._column, score, whole=whole)
                with b.when(~edge if whole else edge):
                    self._set_scores(r, value, maximum, greatest[self._elem], count)
            new = b.let("top", maximum(self._tops[top + r], horizontal(b, maximum, greatest)))
            b.store(self._shifts[r], select(new > -math.inf, new, 0))  # So far, the row may be wholly masked.
            b.store(self._rescales[r], self._tops[top + r] - self._shifts[r])
            b.store(self._tops[top + r], new)

    def _exponentiate(self, top: Expr, rows: Size, step: Expr, count: Size) -> None:
        """Turn the scores into probabilities, and rescale what the earlier steps gave."""
        b, lanes, elem = self._b, self._lanes, self._elem
        totals = b.private("totals", F32, lanes)[elem]
        for r in b.serial(rows):
            shift, sums = b.let("shift", self._shifts[r]), self._sums[(top + r) * lanes + elem]
            with b.when(step > 0):
                rescale = b.let("rescale", fast_exp(self._rescales[r]))
                for _ in b.vector(elem):
                    b.store(sums, sums * rescale)
                for column in b.vector(round_up(self._problem.value_dim, lanes)):
                    b.store(self._outputs.at(top + r, column), self._outputs.at(top + r, column) * rescale)
            for _ in b.vector(elem):
                b.store(totals, sums)
            self._set_scores(r, fast_exp(self._scores.at(r, self._column) - shift), operator.add, totals, count)
            for _ in b.vector(elem):
                b.store(sums, totals)

    def _finish(self) -> None:
        """Divide each row by the sum of its probabilities, and run the epilogue."""
        b, problem, lanes, (_, queries, keys, _) = self._b, self._problem, self._lanes, self._problem.domain
        totals, elem = b.private("totals", F32, lanes), self._elem
        for row in b.serial(self._rows):
            for _ in b.vector(elem):
                b.store(totals[elem], self._sums[row * lanes + elem])
            total = b.let("total", horizontal(b, operator.add, totals))
            scale, query = b.let("scale", 1 / total), b.let("query", self._first + row, queries)
            for vector in b.serial(ceil_div(problem.value_dim, lanes)):
                column, exists = vector_along(b, vector, elem, problem.value_dim)
                output = self._outputs.at(row, column) * scale
                result = select(total > 0 if problem.zero_nans else as_expr(keys) > 0, output, 0)
                write(b, problem.store(self._head, query, column, result, where=exists), elem)
