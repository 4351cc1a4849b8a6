"""The *online* softmax, and the end that both loops of attention share.

Each row keeps its greatest score so far and the sum of its weights, and what has been accumulated is rescaled
whenever the greatest score grows. A subgroup owns whole rows, so it needs no other's help.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace

from trivet.compiler.ir import (
    BF16,
    F16,
    F32,
    I32,
    Apply,
    Const,
    DType,
    Expr,
    Load,
    Operand,
    Var,
    apply,
    bitcast,
    inside,
    maximum,
    select,
)
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Store
from trivet.compiler.ir.mathlib import LOG2_E
from trivet.compiler.kernels.attention.problem import Attending
from trivet.compiler.kernels.combine import Combine, across_threads, pairwise
from trivet.compiler.kernels.product import Product
from trivet.compiler.kernels.tiles import Tile
from trivet.compiler.kernels.vectors import fetch, write


class _Cells:
    """Variables for a thread's rows of a product, the runs in each, and the cells of a run."""

    def __init__(self, b: Builder, product: Product) -> None:
        self.i, self.lane = b.var("i", product.rows), b.var("lane", product.run)
        self.vector = b.var("j", product.columns // product.run)
        self.j = self.vector * product.run + self.lane


class OnlineSoftmax:
    """For the queries of `head` from `first` on. The product `update` multiplies each step's weights by its values."""

    def __init__(self, b: Builder, problem: Attending, head: Expr, first: Expr, update: Product) -> None:
        self._b, self._problem, self._head, self._first, self._update = b, problem, head, first, update
        self._cells = _Cells(b, update)
        self._greatest, self._sum, self._rescale = (b.private(x, F32, update.rows) for x in ("top", "sum", "rescale"))
        self._totals = None if update.in_place else b.private("output", F32, update.rows * update.columns)
        b.fill(self._greatest, -math.inf)
        b.fill(self._sum, 0)
        self._set_totals(lambda *_: 0)

    def prepare(self, scores: Product, first_key: Expr) -> Callable[[Tile | None], None]:
        """Start to load any mask of a step.

        Once `scores` holds the step's products, the function that this returns turns them into weights, which it also
        writes to a tile if it is given one.
        """
        b, c = self._b, _Cells(self._b, scores)
        cell = scores.cell(c.i, c.j)
        problem, unit = _in_base_two(self._problem)
        score = problem.scored(self._head, self._first + scores.row(c.i), first_key + scores.column(c.j), cell)
        if not b.target.is_cpu:
            (score,) = fetch(b, [score], c.lane, c.i, c.vector)

        def sweep(value: Expr, combine: Combine, start: float) -> Expr:
            """Set each cell of the row to `value`, and combine them."""
            totals = b.private("totals", F32, c.lane.extent)
            b.fill(totals, start)
            for _ in b.unrolled(c.vector):
                (term,) = fetch(b, [value], c.lane)
                for _ in b.vector(c.lane):
                    b.store(cell, term)
                    b.store(totals[c.lane], combine(totals[c.lane], cell))
            return pairwise(combine, [totals[n] for n in range(c.lane.extent)])

        def advance(weights: Tile | None) -> None:
            for i in b.unrolled(c.i):
                (top,) = across_threads(b, maximum, [sweep(score, maximum, -math.inf)], scores.across)
                top = b.let("top", maximum(self._greatest[i], top))
                shift = b.let("shift", select(top > -math.inf, top, 0))  # So far, the row may be wholly masked.
                b.store(self._rescale[i], apply("exp2", (self._greatest[i] - shift) * unit))
                b.store(self._greatest[i], top)
                added = sweep(_cut_to(apply("exp2", (cell - shift) * unit), scores.operand), operator.add, 0)
                b.store(self._sum[i], self._sum[i] * self._rescale[i] + added)
                if weights:
                    for _ in b.unrolled(c.vector):
                        write(b, [Store(weights.at(scores.row(i), scores.column(c.j)), cell)], c.lane)

        return advance

    def rescale(self) -> None:
        """Call this before `update` adds a step to its cells or, if it doesn't work in place, once it holds one."""
        if self._totals:
            self._set_totals(lambda i, j: self._total(i, j) * self._rescale[i] + self._update.cell(i, j))
        else:
            self._set_totals(lambda i, j: self._total(i, j) * self._rescale[i])

    def finish(self) -> None:
        """Divide by the sums of the weights, and run the epilogue."""
        b, problem, update, c = self._b, self._problem, self._update, self._cells
        paired = b.target.lockstep and update.run == 2 and c.vector.extent % 2 == 0
        vector, lane = (b.var("j", c.vector.extent // 2), b.var("lane", 4)) if paired else (c.vector, c.lane)
        for i in b.unrolled(c.i):
            (weight,) = across_threads(b, operator.add, [self._sum[i]], update.across)
            scale = b.let("scale", 1 / weight)
            for _ in b.unrolled(vector):
                column, total = self._traded(i, vector, lane) if paired else (update.column(c.j), self._total(i, c.j))
                result = select(weight > 0, total * scale, 0) if problem.zero_nans else total * scale
                index = self._first + update.row(i), column
                write(
                    b,
                    problem.store(self._head, *index, result, where=inside(index, (problem.queries, problem.width))),
                    lane,
                )

    def _traded(self, i: Expr, vector: Var, lane: Var) -> tuple[Expr, Expr]:
        """Neighbours swap one of two runs, which gives each four adjacent cells, and a row's stores whole sectors."""
        b, odd = self._b, self._b.lane % 2
        four = b.private("traded", F32, 4)
        for n in b.unrolled(2):
            first, second = (self._total(i, 4 * vector + 2 * run + n) for run in range(2))
            other = b.shuffle(select(odd > 0, first, second), 1)
            b.store(four[n], select(odd > 0, other, first))
            b.store(four[2 + n], select(odd > 0, second, other))
        return self._update.column(4 * vector + 2 * odd) - 2 * odd + lane, four[lane]

    def _total(self, i: Expr, j: Expr) -> Load:
        return self._totals[i * self._update.columns + j] if self._totals else self._update.cell(i, j)

    def _set_totals(self, value: Callable[[Expr, Expr], Operand]) -> None:
        b, c = self._b, self._cells
        for _ in b.nest(c.i, c.vector):
            for _ in b.vector(c.lane):
                b.store(self._total(c.i, c.j), value(c.i, c.j))


def _cut_to(weight: Expr, operand: DType) -> Expr:
    """Without the digits that an operand would lose. Dividing by the sum of such weights cancels most of that loss."""
    lost = {F16: 13, BF16: 16}.get(operand)
    return bitcast(bitcast(weight, I32) & -(1 << lost), F32) if lost else weight


def _in_base_two(problem: Attending) -> tuple[Attending, float]:
    """The problem, and the factor that puts its scores in base two. A score that only scales takes that in."""
    match problem.score.value:
        case Apply("mul", (Var() as product, Const(scale))):
            return replace(problem, score=replace(problem.score, value=product * (scale * LOG2_E))), 1
    return problem, LOG2_E
