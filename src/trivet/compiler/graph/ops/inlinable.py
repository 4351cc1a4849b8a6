"""The ops that define each element of their result on its own."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trivet.compiler.graph.functions import FUNCTIONS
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
    as_expr,
    capacity,
    clamp,
    coordinates,
    flatten,
    inside,
    larger,
    product,
    select,
    substitute,
    unflatten,
)

Read = Callable[[Tensor, Index], Expr]
"""Gives an element of a tensor, in the tensor's arithmetic type."""


def broadcast_index(index: Index, shape: Shape) -> Index:
    """Where an operand of `shape` is read for `index` of the result, by NumPy's rules."""
    return tuple(ZERO if size == 1 else i for i, size in zip(index[len(index) - len(shape) :], shape, strict=True))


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
        return _chosen(flatten(index, result.shape), self.values)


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
class Unflatten(Inlinable):
    """For each row-major position in a vector, a row of its coordinates in `shape`."""

    shape: Shape

    def element(self, result: Tensor, index: Index, read: Read) -> Expr:
        position = _within(read(result.inputs[0], index[:1]), product(self.shape))
        return _chosen(index[1], unflatten(position, self.shape)).to(result.dtype)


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
        return read(data, self.source(data.shape, tables, index, read))

    def source(self, shape: Shape, tables: Sequence[Tensor], index: Index, read: Read) -> Index:
        """Where data of this shape is read, for an index of the result."""
        positions = (read(table, broadcast_index(index, table.shape)) for table in tables)
        return tuple(
            _within(next(positions), size) if axis is None else index[axis]
            for axis, size in zip(self.axes, shape, strict=True)
        )


def _chosen(position: Expr, values: Sequence[Expr]) -> Expr:
    value = values[-1]
    for number, other in enumerate(values[:-1]):
        value = select(position.equals(number), other, value)
    return value


def _within(position: Expr, size: Size) -> Expr:
    position = position if position.dtype is I32 and capacity(size) < 2**31 else position.to(I64)
    end, last = (as_expr(each, position.dtype) for each in (size, larger(size - 1, 0)))
    return clamp(select(position < 0, position + end, position), 0, last).to(INDEX)
