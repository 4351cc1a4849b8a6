"""The statements of a lowered model, and the variables through which its blocks hand each other tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.control.trace import Region, Statement
from trivet.compiler.graph.tensor import Output, Tensor, serials
from trivet.compiler.ir import (
    U32,
    DType,
    Expr,
    Shape,
    Size,
    Symbol,
)


class Variable(str):
    """The name of a buffer that is none of the model's inputs and outputs, but that blocks read and write as those."""

    space: Literal["arena", "measures", "random"]
    offset: int

    def __new__(cls, name: str = "", space: Literal["arena", "measures", "random"] = "arena", offset: int = 0) -> Self:
        variable = super().__new__(cls, name or f"\0{next(serials)}")
        variable.space, variable.offset = space, offset
        return variable

    def read(self, shape: Shape, dtype: DType) -> Tensor:
        return build.make(ops.Input(self), [], shape, dtype)

    def write(self, x: Tensor, start: Size = 0) -> Output:
        return Output(self, x, x.dtype, start)


def random_state() -> Tensor:
    """Two words of the session's entropy, and two of the number of the run."""
    return Variable("\0random", "random").read((4,), U32)


@dataclass
class Edge:
    """What is handed over where control passes from one region to another. Those of `sizes` are assigned at once."""

    stores: list[Output] = field(default_factory=list)
    sizes: dict[Symbol, Expr] = field(default_factory=dict)


@dataclass(eq=False)
class Measurement(Statement):
    symbol: Symbol
    store: Output


@dataclass(eq=False)
class Derivation(Statement):
    """A size of this region's measurements, which is assigned as soon as they are made."""

    symbol: Symbol
    value: Expr


@dataclass(eq=False)
class Branch(Statement):
    condition: Expr
    arms: Sequence[tuple[Region, Edge]]


class Carried(NamedTuple):
    initial: Tensor
    current: Tensor
    following: Tensor
    final: Tensor


@dataclass(eq=False)
class Loop(Statement):
    body: Region
    going: Expr  # Whether there is another iteration.
    trips: Size | None  # Their number, if it is known at the start.
    entry: Edge
    latch: Edge  # At the end of an iteration.
    copies: list[Output]  # These come between the latch's stores and its sizes.
    exit: Edge
    carried: list[Carried] = field(default_factory=list)
    stacked: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # Each scan output, inside and after.
