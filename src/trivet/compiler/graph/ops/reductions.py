"""The ops that combine the elements of each row."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from trivet.compiler.graph.tensor import Op
from trivet.compiler.ir import I64, DType, Expr, Size, apply, as_expr, mathlib, select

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
