"""What attention makes of the product of a query and a key, and which keys a query sees at all."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from trivet.compiler.graph.tensor import Tensor
from trivet.compiler.ir import F32, TRUE, ZERO, Expr, Index, Shape, Size, Var, as_expr, coordinates, substitute

PRODUCT = Var("product", dtype=F32)


@dataclass(frozen=True)
class Score:
    """An expression of `PRODUCT`, of the coordinates of `shape`, and of one element of each of some operands."""

    shape: Shape  # [*batch, queries, keys]
    elements: tuple[tuple[Var, Index], ...]  # Each one's variable, and its index, which may use those before it.
    value: Expr
    weight: Expr | None = None  # What a probability, as `PRODUCT`, becomes if the model rounds it.

    def bindings(
        self, index: Index, operands: Sequence[Tensor], read: Callable[[Tensor, Index], Expr]
    ) -> dict[Var, Expr]:
        """What its coordinates and elements are at `index`."""
        bound = dict(zip(coordinates(self.shape), index, strict=True))
        for (element, at), operand in zip(self.elements, operands, strict=True):
            bound[element] = read(operand, tuple(substitute(i, bound) for i in at))
        return bound


@dataclass(frozen=True)
class Band:
    """Query `i` sees the keys from `i + lower` to `i + upper`, of the first `length`. The others may be skipped.

    A bound is an extent, or else *data*: one number for each matrix of scores, such as where a sequence's new tokens
    start in a cache. What lies past the last query's band is then stale, and never reaches the result.

    A model that masks with a finite number gives a query whose whole band is masked the values of the other keys too.
    So the first `exempt` queries see every key, and `unbanded` is the score that holds inside the band and out. Both
    are expressions of the score's variables, as data is.
    """

    lower: Size | None = None
    upper: Size | None = None
    exempt: Expr = ZERO
    unbanded: Expr | None = None
    length: Size | None = None

    def __bool__(self) -> bool:
        return bool(self.bounds)

    @property
    def bounds(self) -> list[Expr]:
        return [as_expr(bound) for bound in (self.lower, self.upper, self.length) if bound is not None]

    @property
    def is_data(self) -> bool:
        return not all(bound.is_extent for bound in self.bounds)

    def covers(self, query: Expr, key: Expr, queries: Size = 1, keys: int = 1) -> Expr:
        """Whether so many queries, from `query` on, all see so many keys, from `key` on."""
        after = TRUE if self.lower is None else key >= query + (queries - 1) + self.lower
        before = TRUE if self.upper is None else key + (keys - 1) <= query + self.upper
        return after & before & (TRUE if self.length is None else key + keys <= self.length)

    def bound(self, bindings: Mapping[Var, Expr] | Mapping[Expr, Expr]) -> Self:
        changes: dict[str, Any] = {
            name: substitute(x, bindings) for name, x in vars(self).items() if isinstance(x, Expr)
        }
        return replace(self, **changes)
