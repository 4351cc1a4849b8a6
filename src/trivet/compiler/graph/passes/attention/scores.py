"""Attention's masks and biases, in the form that is cheapest to compute for every score.

An operand that comes from positions is not read as a matrix. Its ops become part of the score, so that a causal mask
is a comparison, a relative bias is a short table, and a padding mask that was combined with either is one row again.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.passes.attention.diagonals import Diagonals
from trivet.compiler.graph.score import Score
from trivet.compiler.graph.tensor import Tensor
from trivet.compiler.ir import (
    F32,
    I32,
    I64,
    INDEX,
    Apply,
    Const,
    DType,
    Expr,
    Index,
    Shape,
    Size,
    Var,
    capacity,
    ceil_div,
    coordinates,
    larger,
    minimum,
    rewrite,
    select,
    walk,
)

_DEEPEST = 16  # The most ops between an operand and the positions that it comes from.


class ScoreBuilder:
    def __init__(self, shape: Shape, diagonals: Callable[[ops.Constant], Diagonals | None], *, blocks: bool) -> None:
        """With `blocks`, a constant that has no structure is stored in the order that a GPU's subgroups load it."""
        self._shape, self._diagonals, self._blocks = shape, diagonals, blocks
        self._elements: dict[tuple[Tensor, Index], Var] = {}
        self.read = functools.cache(self._read)
        self._counts = functools.cache(_counts)
        self._is_positional = functools.cache(self._comes_from_positions)

    def finish(self, value: Expr) -> tuple[Score, Sequence[Tensor]]:
        """The score, and its operands."""
        elements = tuple((element, index) for (_, index), element in self._elements.items())
        return Score(self._shape, elements, _with_plain_factors(value)), [x for x, _ in self._elements]

    def _read(self, x: Tensor, index: Index) -> Expr:
        if (value := build.scalar_of(x)) is not None:
            return Const(value, x.dtype.arithmetic)
        match x.op:
            case ops.Constant() as op if diagonals := self._diagonals(op):
                return self._along_diagonals(x, diagonals, index)
            case ops.Gather() as op if _picks_for_each_score(x):
                return self._gathered(x, op, index)
            case ops.Elementwise() if self._compares_positions(x):
                return self._position(x, index)
            case ops.Inlinable() as op if not x.inputs or self._is_positional(x, _DEEPEST):
                return op.element(x, index, self.read)
        return self._element(x, index)

    def _comes_from_positions(self, x: Tensor, depth: int) -> bool:
        match x.op:
            case ops.Constant() as op:
                return self._diagonals(op) is not None
            case ops.Generated(value):
                return len(value.free) > 1
            case ops.Gather():
                return _picks_for_each_score(x)
            case ops.Elementwise("lt" | "ge") if isinstance(x.inputs[0].op, ops.Iota):  # Padding, from a length.
                return True
            case ops.Elementwise() if self._compares_positions(x):
                return True
            case ops.Pack() | ops.Checked() | ops.Padded():
                return False
            case ops.Pointwise() | ops.View() if depth:
                return any(self._is_positional(operand, depth - 1) for operand in x.inputs)
        return False

    def _compares_positions(self, x: Tensor) -> bool:
        """Whether it compares integers that count along an axis, and that data may shift."""
        is_comparison = isinstance(x.op, ops.Elementwise) and x.op.function in ("lt", "le", "gt", "ge")
        return is_comparison and any(map(self._counts, x.inputs))

    def _position(self, x: Tensor, index: Index) -> Expr:
        """An element of such a comparison, or of one of its terms."""
        if not (self._compares_positions(x) or self._counts(x) or _shifts(x)):
            return self.read(x, index) if build.scalar_of(x) is not None or not x.inputs else self._element(x, index)
        if isinstance(x.op, ops.Constant) and (linear := _steps_of(x.op)):
            first, *steps = linear
            return sum(map(operator.mul, index, steps), Const(first)).to(x.dtype)
        assert isinstance(x.op, ops.Inlinable)
        return x.op.element(x, index, self._position)

    def _element(self, x: Tensor, index: Index) -> Expr:
        is_matrix = isinstance(x.op, ops.Constant) and 1 not in x.op.stored[-2:]
        if self._blocks and is_matrix and index[-2:] == coordinates(self._shape)[-2:]:
            x, index = _in_blocks(_unrepeated(x), index)
        element = Var(f"operand{len(self._elements)}", dtype=x.dtype.arithmetic)
        return self._elements.setdefault((x, index), element)

    def _along_diagonals(self, x: Tensor, diagonals: Diagonals, index: Index) -> Expr:
        *batch, row, column = index
        if diagonals.inside is not None:
            inside: Expr = Const(diagonals.inside, x.dtype.arithmetic)
        elif table := diagonals.table:
            inside = self._element(table, ops.broadcast_index((*batch, column - row + x.shape[-2] - 1), table.shape))
        else:
            inside = self._element(x, index)
        return select(diagonals.band.covers(row, column), inside, diagonals.fill)

    def _gathered(self, x: Tensor, op: ops.Gather, index: Index) -> Expr:
        """Every head of every layer has the same positions, so they are checked and narrowed just once."""
        data, positions = x.inputs
        size = data.shape[op.axes.index(None)]
        if isinstance(positions.op, ops.Constant) and (diagonals := self._diagonals(positions.op)) and diagonals.table:
            narrow = replace(diagonals, table=_narrowed(diagonals.table, size))
            position = self._along_diagonals(positions, narrow, ops.broadcast_index(index, positions.shape))
        else:
            narrowed = build.pack(_narrowed(_unrepeated(positions), size))
            position = self._element(narrowed, ops.broadcast_index(index, narrowed.shape))
        picked = minimum(position.to(INDEX), larger(size - 1, 0))
        return self._element(data, tuple(picked if axis is None else index[axis] for axis in op.axes))


def _counts(x: Tensor, depth: int = _DEEPEST) -> bool:
    """Whether it is a sum of integers, of which one is a range."""
    match x.op:
        case _ if x.dtype not in (I32, I64) or not depth:
            return False
        case ops.Constant() as op:
            return op.count > 1 and _steps_of(op) is not None
        case ops.Iota() | ops.Generated():
            return True
        case ops.Elementwise("add" | "sub") | ops.Cast() | ops.View() if not isinstance(x.op, ops.Checked | ops.Padded):
            return any(_counts(operand, depth - 1) for operand in x.inputs)
    return False


def _shifts(x: Tensor) -> bool:
    """Whether it only adds a number to its operand. Bounds that come from one datum then plainly do."""
    is_sum = isinstance(x.op, ops.Elementwise) and x.op.function in ("add", "sub")
    return is_sum and any(build.scalar_of(operand) is not None for operand in x.inputs)


def _steps_of(constant: ops.Constant) -> list[int] | None:
    """If it is a linear function of its coordinates, its first element and its step along each axis."""

    def find() -> list[int] | None:
        x = constant.compact
        differences = [np.diff(x, axis=axis) for axis in range(x.ndim)]
        steps = [int(each.flat[0]) if each.size else 0 for each in differences]
        is_linear = all((each == step).all() for each, step in zip(differences, steps, strict=True))
        return [int(x.flat[0]), *steps] if is_linear and max(-int(x.min()), int(x.max())) < 2**30 else None

    return constant.fact("steps", find)


def _in_blocks(x: Tensor, index: Index) -> tuple[Tensor, Index]:
    """Matrices as blocks of 8 by 8, which is what a subgroup loads at once, and an element's index in those."""
    (*batch, rows, columns), (*matrix, row, column) = x.shape, ops.broadcast_index(index, x.shape)
    x = build.pad(x, [0] * x.rank, [*[0] * len(batch), -rows % 8, -columns % 8])
    x = build.move_axis(build.reshape(x, (*batch, ceil_div(rows, 8), 8, ceil_div(columns, 8), 8)), -3, -2)
    return x, (*matrix, row // 8, column // 8, row % 8, column % 8)


def _picks_for_each_score(x: Tensor) -> bool:
    """Whether it gathers from activations by a matrix of positions. From a weight, one result serves many layers."""
    if not isinstance(x.op, ops.Gather) or len(x.inputs) != 2:
        return False
    data, positions = x.inputs
    is_matrix = positions.rank > 1 and 1 not in _unrepeated(positions).shape[-2:]
    fits = capacity(data.shape[x.op.axes.index(None)]) <= DType.U16.limits[1]
    return is_matrix and fits and not isinstance(ops.base_of(data).op, ops.Constant)


def _unrepeated(x: Tensor) -> Tensor:
    """As `build.unrepeated`, but also of a large constant, and under a check."""
    if isinstance(x.op, ops.Constant):
        return x if x.shape == x.op.stored else build.constant(x.op.compact)
    if not isinstance(x.op, ops.Checked):
        return build.unrepeated(x)
    unchecked = build.unrepeated(x.inputs[0])
    return replace(x, inputs=(unchecked,), shape=unchecked.shape)


def _narrowed(positions: Tensor, size: Size) -> Tensor:
    from_end = build.elementwise("lt", positions, 0)
    return build.cast(build.elementwise("select", from_end, build.add(positions, size), positions), DType.U16)


def _with_plain_factors(score: Expr) -> Expr:
    """Multiply where the model divides by a number, and merge factors, unless quantising would magnify the change."""
    if any(isinstance(node, Apply) and node.op in ("round", "floor", "ceil") for node in walk([score])):
        return score

    def rule(node: Expr) -> Expr:
        match node:
            case Apply("div", (x, Const(divisor))) if node.dtype is F32 and _is_moderate(divisor):
                return rule(x * (1 / divisor))
            case Apply("mul", (Const() as factor, x)):
                return rule(x * factor)
            case Apply("mul", (Apply("mul", (x, Const(a))), Const(b))) if node.dtype is F32 and _is_moderate(a, b):
                return x * (a * b)
        return node

    return rewrite(score, rule)


def _is_moderate(*factors: float) -> bool:
    return all(2**-30 < abs(factor) < 2**30 for factor in factors)
