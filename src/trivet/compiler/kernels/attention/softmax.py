"""The online softmax and the epilogue, which attention's mainloops for GPUs share.

Each row keeps its running maximum and the running sum of its probabilities, and the output so far is rescaled whenever
the maximum grows. A subgroup has a state of its own for each of its rows, so subgroups never wait for each other.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import replace

from trivet.compiler.graph.score import PRODUCT
from trivet.compiler.ir import (
    BF16,
    F16,
    F32,
    FALSE,
    I32,
    ZERO,
    Apply,
    Const,
    DType,
    Expr,
    Load,
    Operand,
    Var,
    apply,
    bitcast,
    clamp,
    inside,
    maximum,
    select,
    substitute,
)
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Store
from trivet.compiler.ir.mathlib import LOG2_E, fast_reciprocal
from trivet.compiler.kernels.attention.merge import STATISTICS, Partial
from trivet.compiler.kernels.attention.problem import AttentionProblem
from trivet.compiler.kernels.combine import Combine, all_reduce, horizontal
from trivet.compiler.kernels.mma import AccumulatorIndex, TiledMma
from trivet.compiler.kernels.tiles import Tile
from trivet.compiler.kernels.vectors import copy_vector, fetch, write


class OnlineSoftmax:
    """For the queries of `head` from `first` on. `pv` is the MMA of each step's probabilities and values."""

    def __init__(self, b: Builder, problem: AttentionProblem, head: Expr, first: Expr, pv: TiledMma) -> None:
        self._b, self._problem, self._head, self._first, self._pv = b, problem, head, first, pv
        self._index = AccumulatorIndex(b, pv, pv.run)
        self._max, self._sum, self._rescale = (b.private(x, F32, pv.thread_rows) for x in ("top", "sum", "rescale"))
        self._outputs = None if pv.in_place else b.private("output", F32, pv.per_thread)
        b.fill(self._max, -math.inf)
        b.fill(self._sum, 0)
        self._set_outputs(lambda *_: 0)

    def prepare(
        self, qk: TiledMma, first_key: Expr, edge: Expr, *, ragged: bool = True, early: bool = True
    ) -> Callable[[Tile | None], None]:
        """Start to load what a step's scores need. Only at an `edge` are any masked, or `ragged`: past the last key.

        Without the registers to load them `early`, each is loaded where it is used.
        Call the function that this returns once `qk` holds the step's products. It turns them into probabilities in
        place, and also writes those to a tile if it is given one.
        """
        b, index = self._b, AccumulatorIndex(self._b, qk, qk.run)
        accumulator, elem = qk.accumulator(index.i, index.j), index.elem
        problem, factor = _in_base_two(self._problem)
        query, key = self._first + index.row, first_key + index.column
        inner, masked = problem.scores(self._head, query, key, accumulator, ragged=ragged)
        masked = inner if edge is FALSE else masked
        if early:
            inner, masked = fetch(b, [inner, masked], elem, index.i, index.vector)

        def is_visible() -> Expr:
            """The row's bounds are counted from the thread's first key, so that each of its keys is a constant."""
            own, most = first_key + qk.column(ZERO), (offset := index.column - qk.column(ZERO)).hi + 1
            start, stop = (b.let("bound", clamp(x - own, 0, most), most + 1) for x in problem.visible(query))
            return (offset >= start) & (offset < stop)

        def set_row(value: Expr, then: Callable[[], None] = lambda: None) -> None:
            for _ in b.unrolled(index.vector):
                (term,) = fetch(b, [value], elem)
                for _ in b.vector(elem):
                    if term is not accumulator:
                        b.store(accumulator, term)
                    then()

        def set_and_reduce(value: Expr, combine: Combine, start: float) -> Expr:
            """Set each of the thread's accumulators in the row to `value`, and combine them."""
            totals = b.private("totals", F32, elem.capacity)
            b.fill(totals, start)
            set_row(value, lambda: b.store(totals[elem], combine(totals[elem], accumulator)))
            return horizontal(b, combine, totals)

        def update(probabilities: Tile | None) -> None:
            with b.when(~edge):
                for _ in index.rows():
                    set_row(inner)
            with b.when(edge):
                for _ in index.rows():
                    set_row(select(is_visible(), masked, -math.inf))
            for i in index.rows():
                (top,) = all_reduce(b, maximum, [set_and_reduce(accumulator, maximum, -math.inf)], qk.lanes_per_row)
                top = b.let("top", maximum(self._max[i], top))
                shift = b.let("shift", select(top > -math.inf, top, 0))  # So far, the row may be wholly masked.
                exponent = _exponent(b, shift, factor, problem.dtype)
                b.store(self._rescale[i], apply("exp2", (self._max[i] - shift) * factor))
                b.store(self._max[i], top)
                probability = apply("exp2", exponent(accumulator))
                if problem.weight is None:
                    probability = _truncate(probability, qk.config.operand)
                b.store(self._sum[i], self._sum[i] * self._rescale[i] + set_and_reduce(probability, operator.add, 0))
                if problem.weight is not None:
                    (total,) = all_reduce(b, operator.add, [self._sum[i]], qk.lanes_per_row)
                    share = accumulator * b.let("scale", select(total > 0, fast_reciprocal(total), 0))
                    set_row(substitute(problem.weight, {PRODUCT: share}))
                if probabilities:
                    for _ in b.unrolled(index.vector):
                        write(b, [Store(probabilities.at(index.row, index.column), accumulator)], elem)

        return update

    def rescale(self) -> None:
        """Rescale the output so far. Call this before `pv` adds a step if it works in place, and else after."""
        if self._outputs:
            self._set_outputs(lambda i, j: self._output(i, j) * self._rescale[i] + self._pv.accumulator(i, j))
        else:
            self._set_outputs(lambda i, j: self._output(i, j) * self._rescale[i])

    def finish(self) -> None:
        """Divide each row by the sum of its probabilities, and run the epilogue."""
        b, problem, pv, index = self._b, self._problem, self._pv, self._index
        vector, elem, queries = index.vector, index.elem, problem.domain[1]
        if paired := b.target.subgroup_ops and pv.run == 2 and vector.capacity % 2 == 0:
            vector, elem = b.var("j", vector.capacity // 2), b.var("elem", 4)
        for i in index.rows():
            (total,) = all_reduce(b, operator.add, [self._sum[i]], pv.lanes_per_row)
            scale = b.let("scale", 1 / total)
            for _ in b.unrolled(vector):
                column, output = self._exchange(i, vector, elem) if paired else (index.column, self._output(i, index.j))
                result = problem.normalised(output, total, scale)
                at = self._first + index.row, column
                in_bounds = inside(at, (queries, problem.value_dim))
                write(b, problem.store(self._head, *at, result, where=in_bounds), elem)

    def store_partials(self, at: Callable[[Expr, Expr], Partial], rows: int) -> None:
        """Store the state of the first few rows, to be merged with that of other keys."""
        b, pv, index = self._b, self._pv, self._index
        pair, elem = b.private("statistics", F32, STATISTICS), b.var("elem", STATISTICS)
        for i in index.rows():
            (total,) = all_reduce(b, operator.add, [self._sum[i]], pv.lanes_per_row)
            with b.when(index.row < rows):
                statistics, outputs = at(index.row, index.column)
                b.store(pair[0], self._max[i])
                b.store(pair[1], total)
                with b.when((b.lane % pv.lanes_per_row).equals(0)):
                    copy_vector(b, statistics.buffer[statistics.index + elem], pair[elem], elem)
                for _ in b.unrolled(index.vector):
                    copy_vector(b, outputs, self._output(i, index.j), index.elem)

    def _exchange(self, i: Expr, vector: Var, elem: Var) -> tuple[Expr, Expr]:
        """Neighbouring lanes swap a pair of outputs. Each then has four adjacent ones, so stores fill whole sectors."""
        b, odd = self._b, self._b.lane % 2
        four = b.private("traded", F32, 4)
        for n in b.unrolled(2):
            first, second = (self._output(i, 4 * vector + 2 * pair + n) for pair in range(2))
            other = b.shuffle(select(odd > 0, first, second), 1)
            b.store(four[n], select(odd > 0, other, first))
            b.store(four[2 + n], select(odd > 0, second, other))
        start = self._pv.column(4 * vector + 2 * odd) - 2 * (b.lane % 4) + 4 * (b.lane // 2 % 2)  # Visibly aligned.
        return start + elem, four[elem]

    def _output(self, i: Expr, j: Expr) -> Load:
        return self._outputs[i * self._pv.thread_columns + j] if self._outputs else self._pv.accumulator(i, j)

    def _set_outputs(self, value: Callable[[Expr, Expr], Operand]) -> None:
        b, index = self._b, self._index
        for _ in b.nest(index.i, index.vector):
            for _ in b.vector(index.elem):
                b.store(self._output(index.i, index.j), value(index.i, index.j))


def _truncate(probability: Expr, operand: DType) -> Expr:
    """Drop the bits that the operand type would lose. Dividing by a sum of such values cancels most of the loss."""
    lost = {F16: 13, BF16: 16}.get(operand)
    return bitcast(bitcast(probability, I32) & -(1 << lost), F32) if lost else probability


def to_base_two(problem: AttentionProblem) -> float:
    """The factor that makes the difference of two maxima fit for `exp2`."""
    return _in_base_two(problem)[1]


def _in_base_two(problem: AttentionProblem) -> tuple[AttentionProblem, float]:
    """The problem, and the factor that makes its scores fit for `exp2`. That takes in a score that only scales."""
    match problem.score.value:
        case Apply("mul", (Var() as product, Const(scale))) if 0 < scale <= 1 and problem.band.unbanded is None:
            return replace(problem, score=replace(problem.score, value=product)), scale * LOG2_E
    return problem, LOG2_E


def _exponent(b: Builder, shift: Expr, factor: float, operands: DType) -> Callable[[Expr], Expr]:
    """`(score - shift) * factor`. That is one FMA, unless the operands are precise enough to show its rounding.

    The rounding of a huge `shift * factor` could make the weights overflow. The factor is then a power of two, which
    changes the scores no more than their own rounding has.
    """
    if operands is F32:
        return lambda score: (score - shift) * factor
    exact = Const(2 ** math.floor(math.log2(factor)), F32)
    multiplier = b.let("factor", select(abs(shift) < 2**24 / factor, factor, exact))
    offset = b.let("offset", shift * multiplier)
    return lambda score: score * multiplier - offset
