"""The ops of the graph.

An `Inlinable` op defines each element of its result on its own, so a kernel can compute it wherever it is needed.
(TVM calls such ops injective.) An *anchor* op, such as a matmul, combines many elements and needs a kernel of its own.
"""

import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Any, ClassVar, Literal, TypeVar, cast

from trivet.compiler.graph.functions import FUNCTIONS
from trivet.compiler.graph.score import Band, Score
from trivet.compiler.graph.tensor import Op, Tensor
from trivet.compiler.ir import (
    I32,
    I64,
    INDEX,
    ZERO,
    Const,
    DType,
    Expr,
    Index,
    Shape,
    Size,
    apply,
    as_expr,
    capacity,
    ceil_div,
    clamp,
    coordinates,
    flatten,
    guarded,
    inside,
    larger,
    masked,
    mathlib,
    product,
    reshaped,
    select,
    substitute,
)
from trivet.compiler.ir.semantics import Array

LEAST_WEIGHT = 1 << 12
"""A constant of fewer elements is quicker to look at than to remember."""

_Fact = TypeVar("_Fact")

Read = Callable[[Tensor, Index], Expr]
"""Gives an element of a tensor, in the tensor's arithmetic type."""


def broadcast_index(index: Index, shape: Shape) -> Index:
    """Where an operand of `shape` is read for `index` of the result, by NumPy's rules."""
    return tuple(ZERO if size == 1 else i for i, size in zip(index[len(index) - len(shape) :], shape, strict=True))


def _read_past_edges(read: Read, x: Tensor, index: Index) -> Expr:
    """An element that the caller will guard. It is read at coordinates that are in range, so its own views cancel."""
    inner = coordinates(x.shape)
    return substitute(read(x, inner), dict(zip(inner, index, strict=True)))


# ---- Leaves ----


@dataclass(frozen=True)
class Input(Op):
    name: str


class Constant(Op):
    """A known array. It may be broadcast; `compact` is the same without the repeats, and has the shape `stored`."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self.stored = self.compact.shape
        self._key: Hashable = (array.dtype, self.stored, self.compact.tobytes()) if self.count <= 16 else id(self)

    @property
    def array(self) -> Array:
        return self._array

    @property
    def compact(self) -> Array:
        return self.array[(*(slice(0, 1) if stride == 0 else slice(None) for stride in self.array.strides), ...)]

    @property
    def count(self) -> int:
        """How many elements are stored."""
        return math.prod(self.stored)

    def fact(self, question: str, answer: Callable[[], _Fact]) -> _Fact:
        """Something about its elements, which a `Weight` remembers. It must be a value that JSON can hold."""
        return answer()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class Weight(Constant):
    """A large constant of a model, or one that was folded from such. Its `name` stands for its contents.

    The model keeps the `facts` that any compile has learnt of its weights. So a further plan, which asks the same
    questions, finds the answers without the arrays being read or computed again.
    """

    def __init__(self, name: str, facts: dict[str, Any], load: Callable[[], Array]) -> None:
        self._key = self.name = name
        self.facts, self._source = facts, load
        self.stored = tuple(self.fact("stored", lambda: self.compact.shape))

    @property
    def array(self) -> Array:
        array = self._source()
        self._source = lambda: array  # That frees whatever it was computed from.
        return array

    def fact(self, question: str, answer: Callable[[], _Fact]) -> _Fact:
        if (key := f"{self.name} {question}") not in self.facts:
            self.facts[key] = answer()
        return cast(_Fact, self.facts[key])

    def __reduce__(self) -> tuple[type[Constant], tuple[Array]]:
        """Another process gets the array itself, since it has no model to read it from."""
        return Constant, (self.array,)


# ---- Ops that can be inlined ----


class Inlinable(Op, ABC):
    @abstractmethod
    def element(self, result: Tensor, index: Index, read: Read) -> Expr: ...


@dataclass(frozen=True)
class Iota(Inlinable):
    """Each element of a vector is its own position."""

    def element(self, result: Tensor, index: Index, read: Read) -> Expr:
        return index[0].to(result.dtype)


@dataclass(frozen=True)
class Symbolic(Inlinable):
    """A few numbers that depend on the run-time axes alone, such as a shape. They are in row-major order."""

    values: tuple[Expr, ...]

    def element(self, result: Tensor, index: Index, read: Read) -> Expr:
        position, value = flatten(index, result.shape), self.values[-1]
        for number, other in enumerate(self.values[:-1]):
            value = select(position.equals(number), other, value)
        return value


@dataclass(frozen=True)
class Generated(Inlinable):
    """Each element is a function of its own coordinates, and of the run-time axes."""

    value: Expr

    def element(self, result: Tensor, index: Index, read: Read) -> Expr:
        return substitute(self.value, dict(zip(coordinates(result.shape), index, strict=True)))


class Pointwise(Inlinable):
    """A function of the operands' elements at one index. Operands broadcast."""

    @abstractmethod
    def apply(self, *values: Expr) -> Expr: ...

    def element(self, result: Tensor, index: Index, read: Read) -> Expr:
        return self.apply(*(read(x, broadcast_index(index, x.shape)) for x in result.inputs))


@dataclass(frozen=True)
class Elementwise(Pointwise):
    function: str

    def apply(self, *values: Expr) -> Expr:
        return FUNCTIONS[self.function](*values)


@dataclass(frozen=True)
class Cast(Pointwise):
    to: DType

    def apply(self, *values: Expr) -> Expr:
        return values[0].to(self.to).to(self.to.arithmetic)


@dataclass(frozen=True)
class Pack(Pointwise):
    """A copy that is laid out row-major, whatever its operand's layout."""

    def apply(self, *values: Expr) -> Expr:
        return values[0]


@dataclass(frozen=True)
class Standardize(Pointwise):
    """The last step of a `Normalize` over `length` elements, given their mean and their inverse deviation."""

    length: int

    def apply(self, *values: Expr) -> Expr:
        x, mean, scale = values
        return (x - mean) * scale


@dataclass(frozen=True)
class Flatten(Pointwise):
    """The row-major position in `shape` of its operands as coordinates, or -1 if one is out of range."""

    shape: Shape
    dtype: DType

    def apply(self, *values: Expr) -> Expr:
        wide, sizes = [value.to(I64) for value in values], [as_expr(size, I64) for size in self.shape]
        index = [select(i < 0, i + size, i) for i, size in zip(wide, sizes, strict=True)]
        strides = (as_expr(product(self.shape[axis + 1 :]), I64) for axis in range(len(index)))
        position = sum(map(operator.mul, index, strides), Const(0, I64))
        return select(inside(index, sizes), position, -1).to(self.dtype)


@dataclass(frozen=True)
class Gather(Inlinable):
    """Reads its first operand at positions that the others give, which broadcast to the result.

    For each axis of the data, `axes` names the result's axis that runs along it, or None if the next operand holds
    its positions. A negative position counts from the end. One out of range is clamped, which keeps the load safe;
    `Checked` makes it an error.
    """

    axes: tuple[int | None, ...]

    def element(self, result: Tensor, index: Index, read: Read) -> Expr:
        data, *tables = result.inputs
        positions = (read(table, broadcast_index(index, table.shape)) for table in tables)
        source = (
            self._within(next(positions), size) if axis is None else index[axis]
            for axis, size in zip(self.axes, data.shape, strict=True)
        )
        return read(data, tuple(source))

    @staticmethod
    def _within(position: Expr, size: Size) -> Expr:
        position = position if position.dtype is I32 and capacity(size) < 2**31 else position.to(I64)
        end, last = (as_expr(each, position.dtype) for each in (size, larger(size - 1, 0)))
        return clamp(select(position < 0, position + end, position), 0, last).to(INDEX)


# ---- Views, which only move elements ----


class View(Inlinable):
    @abstractmethod
    def source(self, result: Tensor, index: Index) -> Index:
        """Where in the operand an element of the result lies."""

    def element(self, result: Tensor, index: Index, read: Read) -> Expr:
        return read(result.inputs[0], self.source(result, index))


class Bijection(View):
    """A view that shows each element exactly once, so that it can be written through as well as read."""

    @abstractmethod
    def target(self, result: Tensor, index: Index) -> Index:
        """Where in the result an element of the operand lies."""


@dataclass(frozen=True)
class Reshape(Bijection):
    def source(self, result: Tensor, index: Index) -> Index:
        return reshaped(index, result.shape, result.inputs[0].shape)

    def target(self, result: Tensor, index: Index) -> Index:
        return reshaped(index, result.inputs[0].shape, result.shape)


@dataclass(frozen=True)
class Transpose(Bijection):
    axes: tuple[int, ...]

    def source(self, result: Tensor, index: Index) -> Index:
        return tuple(index[self.axes.index(axis)] for axis in range(len(index)))

    def target(self, result: Tensor, index: Index) -> Index:
        return tuple(index[axis] for axis in self.axes)


@dataclass(frozen=True)
class Roll(Bijection):
    """A rotation of one axis, which then begins at the operand's element `start`."""

    axis: int
    start: int

    def source(self, result: Tensor, index: Index) -> Index:
        return self._rotated(result, index, self.start)

    def target(self, result: Tensor, index: Index) -> Index:
        return self._rotated(result, index, result.shape[self.axis] - self.start)

    def _rotated(self, result: Tensor, index: Index, by: Size) -> Index:
        return tuple((i + by) % result.shape[axis] if axis == self.axis else i for axis, i in enumerate(index))


class _Identity(Bijection):
    def source(self, result: Tensor, index: Index) -> Index:
        return index

    target = source


@dataclass(frozen=True)
class Relabel(_Identity):
    """The identity, with other expressions for the same sizes. A guard has it that they are equal."""


@dataclass(frozen=True)
class Checked(_Identity):
    """The identity. A kernel that reads an element asserts that it is an index in `range(start, stop)`."""

    start: Size
    stop: Size


@dataclass(frozen=True)
class Slice(View):
    starts: Shape
    steps: tuple[int, ...]

    def source(self, result: Tensor, index: Index) -> Index:
        return tuple(start + step * i for i, start, step in zip(index, self.starts, self.steps, strict=True))


@dataclass(frozen=True)
class Repeat(View):
    """NumPy's `repeat`, along each axis. Broadcasting is the case of an axis of size one."""

    def source(self, result: Tensor, index: Index) -> Index:
        sizes = zip(index, result.inputs[0].shape, result.shape, strict=True)
        return tuple(ZERO if old == 1 else i // (new // old) for i, old, new in sizes)


@dataclass(frozen=True)
class CastOnLoad(View):
    """Stands for a packed copy in halves that is never made: the matmul converts each element as it loads it."""

    def source(self, result: Tensor, index: Index) -> Index:
        return index


class Padded(View):
    """A view that may look past the edges of its operand, and sees `fill` there."""

    fill: float

    def element(self, result: Tensor, index: Index, read: Read) -> Expr:
        (operand,) = result.inputs
        source, axes = self.source(result, index), self.padded_axes(result)
        shown = inside([source[axis] for axis in axes], [operand.shape[axis] for axis in axes])
        return masked(_read_past_edges(read, operand, source), shown, self.fill)

    @abstractmethod
    def padded_axes(self, result: Tensor) -> list[int]:
        """The operand's axes that it may look past an end of."""


@dataclass(frozen=True)
class Pad(Padded):
    before: Shape
    fill: float

    def padded_axes(self, result: Tensor) -> list[int]:
        axes = enumerate(zip(self.before, result.inputs[0].shape, result.shape, strict=True))
        return [axis for axis, (before, old, new) in axes if before != 0 or old != new]

    def source(self, result: Tensor, index: Index) -> Index:
        return tuple(i - before for i, before in zip(index, self.before, strict=True))


@dataclass(frozen=True)
class Im2col(Padded):
    """Sliding windows: [batch, *image, channels] as [batch, *positions, *window, channels].

    A convolution is a matmul of this view, and pooling is a reduction of it.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    fill: float
    margins: tuple[int, int] = (0, 0)  # Elements at the start and end of each row of taps that read `fill` too.

    def element(self, result: Tensor, index: Index, read: Read) -> Expr:
        value, (first, last), row = super().element(result, index, read), self.margins, result.shape[-2:]
        shown = inside([flatten(index[-2:], row) - first], [product(row) - first - last])
        return masked(value, shown, self.fill) if first or last else value

    def padded_axes(self, result: Tensor) -> list[int]:
        rank, image = len(self.strides), result.inputs[0].shape
        geometry = zip(result.shape[1:], result.shape[1 + rank :], self.strides, self.before, image[1:], strict=False)
        return [
            axis
            for axis, (positions, taps, stride, before, size) in enumerate(geometry, 1)
            if (taps, before, positions) != (1, 0, ceil_div(size, stride))
        ]

    def source(self, result: Tensor, index: Index) -> Index:
        rank = len(self.strides)
        axes = zip(index[1 : 1 + rank], index[1 + rank : -1], self.strides, self.dilations, self.before, strict=True)
        image = (position * stride + tap * dilation - before for position, tap, stride, dilation, before in axes)
        return index[0], *image, index[-1]


# ---- Joining ----


@dataclass(frozen=True)
class Concat(Op):
    """Never computed: its operands are written side by side."""

    axis: int

    def pieces(self, result: Tensor) -> list[tuple[Tensor, Size]]:
        """Each operand, and where along the axis it starts."""
        starts: Iterator[Size] = itertools.accumulate((x.shape[self.axis] for x in result.inputs), initial=0)
        return list(zip(result.inputs, starts, strict=False))

    def shift(self, index: Index, by: Size) -> Index:
        return tuple(i + by if axis == self.axis else i for axis, i in enumerate(index))


@dataclass(frozen=True)
class InlineConcat(Inlinable):
    """A Concat that is computed: each element is read from the piece that holds it."""

    concat: Concat

    def element(self, result: Tensor, index: Index, read: Read) -> Expr:
        value: Expr | None = None
        for piece, start in self.concat.pieces(result):
            source, axis = self.concat.shift(index, -start), self.concat.axis
            element = guarded(_read_past_edges(read, piece, source), inside([source[axis]], [piece.shape[axis]]))
            value = element if value is None else select(source[axis] < 0, value, element)
        assert value is not None
        return value


# ---- Anchor ops ----

Combiner = Literal["sum", "prod", "max", "min"]
COMBINE: dict[Combiner, Callable[[Expr, Expr], Expr]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": mathlib.max_nan,
    "min": mathlib.min_nan,
}


def neutral(combiner: Combiner, dtype: DType) -> float:
    """The identity element of the combiner."""
    lowest, highest = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return {"sum": 0, "prod": 1, "max": lowest, "min": highest}[combiner]


@dataclass(frozen=True)
class Row:
    """A row as its op sees it. `values` are its operands at `column`, and `reduce` combines a function of them."""

    values: Sequence[Expr]
    column: Expr
    length: Size
    reduce: Callable[[Combiner, Expr], Expr]
    statistic: Expr  # Which one is wanted, if the op gives several.

    @property
    def value(self) -> Expr:
        return self.values[0]

    def mean(self, value: Expr) -> Expr:
        return self.reduce("sum", value) / as_expr(self.length, value.dtype)


@dataclass(frozen=True)
class RowOp(Op, ABC):
    """Treats each row alone, a row being all the elements that differ only in `axes`.

    The result has the same axes. They are whole if the op gives no `statistics`; else the first holds those, and the
    others have size one. Any further operands broadcast to the first.
    """

    statistics: ClassVar[int] = 1

    axes: tuple[int, ...]

    @abstractmethod
    def compute(self, row: Row) -> Expr: ...


@dataclass(frozen=True)
class Reduce(RowOp):
    kind: Combiner | Literal["mean"]
    windows: bool = False  # The rows are the windows of a convolution or pooling, so the result is an image too.

    def compute(self, row: Row) -> Expr:
        return row.mean(row.value) if self.kind == "mean" else row.reduce(self.kind, row.value)


@dataclass(frozen=True)
class ArgReduce(RowOp):
    kind: Literal["max", "min"]
    last: bool

    def compute(self, row: Row) -> Expr:
        found = row.value.equals(row.reduce(self.kind, row.value))
        if row.value.dtype.is_float:
            found |= mathlib.is_nan(row.value)
        column = select(found, row.column.to(I64), 0 if self.last else as_expr(row.length - 1, I64))
        return row.reduce("max" if self.last else "min", column)


@dataclass(frozen=True)
class Moments(RowOp):
    """The mean and the variance of a mixture, from the mean, the variance and the share of each of its parts."""

    statistics = 2

    def compute(self, row: Row) -> Expr:
        value, variance, share = row.values
        mean = row.reduce("sum", share * value)
        deviation = value - mean
        return select(row.statistic.equals(0), mean, row.reduce("sum", share * (deviation * deviation + variance)))


@dataclass(frozen=True)
class Softmax(RowOp):
    statistics = 0

    log: bool = False

    def compute(self, row: Row) -> Expr:
        shifted = row.value - row.reduce("max", row.value)
        weight = mathlib.fast_exp(shifted)
        if not self.log:
            return weight * (1 / row.reduce("sum", weight))
        # The greatest element adds exactly 1. Leaving that to log1p keeps the digits of a probability near 1.
        others = row.reduce("sum", select(shifted.equals(0), 0, weight))
        ties = row.reduce("sum", shifted.equals(0).to(weight.dtype)) - 1
        return shifted - mathlib.log1p(others + ties)


@dataclass(frozen=True)
class Normalize(RowOp):
    """LayerNorm if `centre`, else RMSNorm, both without their scale and bias."""

    statistics = 0

    epsilon: float
    centre: bool

    def compute(self, row: Row) -> Expr:
        x = row.value - row.mean(row.value) if self.centre else row.value
        return x * (1 / apply("sqrt", row.mean(x * x) + self.epsilon))


@dataclass(frozen=True)
class Scan(Op):
    """Each element combined with all those before it along an axis, or after it if `reverse`."""

    axis: int
    kind: Literal["sum", "prod"]
    exclusive: bool  # The element itself is left out.
    reverse: bool


@dataclass(frozen=True)
class Merge(Op):
    """One round of a stable sort. Each row of its operand is sorted runs of `run` keys; the last may be shorter.

    Every `ways` runs become one, of which the first `kept` stay. For each key, the result has the same element of a
    second operand or, without one, its column.
    """

    run: int
    ways: int
    kept: int
    descending: bool


@dataclass(frozen=True)
class SearchSorted(Op):
    """Element `i` along the axis counts the operand's elements that are less than i. The operand is sorted."""

    axis: int


@dataclass(frozen=True)
class Accumulate(Op):
    """A segmented reduction of (first, terms, starts, ends): `first` combined with `terms[start:end]`."""

    axis: int
    kind: Combiner


@dataclass(frozen=True)
class MatMul(Op):
    """[*batch, m, k] times [*batch, n, k], which gives [*batch, m, n]."""


@dataclass(frozen=True)
class Attention(Op):
    """MatMul(Softmax(score(MatMul(q, k))), v), for operands q, k, v and then any that `score` needs."""

    score: Score
    band: Band
    zero_nans: bool  # A row with no finite score gives zeros.


def multiplied(tensor: Tensor) -> tuple[Tensor, ...]:
    """The operands of `tensor` that go through a matrix unit."""
    return tensor.inputs[:3] if isinstance(tensor.op, MatMul | Attention) else ()


def base_of(tensor: Tensor, through: type | UnionType = View) -> Tensor:
    """What `tensor` is a view of, or itself."""
    while isinstance(tensor.op, through):
        (tensor,) = tensor.inputs
    return tensor


def windows_under(matrices: Tensor) -> Tensor | None:
    """The windows of an image, if each is a row of `matrices`. There is one matrix for each group of channels."""
    windows = base_of(matrices, Reshape | Transpose)
    if not isinstance(op := windows.op, Im2col) or op.fill or matrices is windows:
        return None
    rank, (*batch, rows, depth) = 1 + len(op.strides), matrices.shape
    count, taps, channels = product(windows.shape[:rank]), product(windows.shape[rank:-1]), windows.shape[-1]
    if (moved := base_of(matrices, Reshape)) is windows:
        return windows if (rows, depth) == (count, taps * channels) else None
    by_group = moved.op == Transpose((2, 0, 1, 3)) and moved.shape[:3] == (*batch, count, taps) and rows == count
    return windows if by_group and base_of(moved.inputs[0], Reshape) is windows else None
