"""What attention makes of the product of a query and a key, and which keys a query sees at all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from trivet.compiler.graph.tensor import Tensor
from trivet.compiler.ir import F32, TRUE, ZERO, Expr, Index, Shape, Size, Var, coordinates, substitute

PRODUCT = Var("product", dtype=F32)


@dataclass(frozen=True)
class Score:
    """An expression of `PRODUCT`, of the coordinates of `shape`, and of one element of each of some operands."""

    shape: Shape  # [*batch, queries, keys]
    elements: tuple[tuple[Var, Index], ...]  # Each one's variable, and its index, which may use those before it.
    value: Expr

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
    """Query `i` sees the keys from `i + lower` to `i + upper`. The others score minus infinity, and may be skipped.

    A model that masks with a finite number gives a query whose whole band is masked the values of the other keys too.
    So the first `exempt` queries see every key, and `unbanded` is the score that holds inside the band and out. Both
    are expressions of the score's variables.
    """

    lower: Size | None = None
    upper: Size | None = None
    exempt: Expr = ZERO
    unbanded: Expr | None = None

    def __bool__(self) -> bool:
        return self.lower is not None or self.upper is not None

    def covers(self, query: Expr, key: Expr, queries: int = 1, keys: int = 1) -> Expr:
        """Whether so many queries, from `query` on, all see so many keys, from `key` on."""
        after = TRUE if self.lower is None else key >= query + (queries - 1) + self.lower
        return after & (TRUE if self.upper is None else key + (keys - 1) <= query + self.upper)

    def bound(self, bindings: dict[Var, Expr]) -> Self:
        if self.unbanded is None:
            return self
        return replace(self, exempt=substitute(self.exempt, bindings), unbanded=substitute(self.unbanded, bindings))
