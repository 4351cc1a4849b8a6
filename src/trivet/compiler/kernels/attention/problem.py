"""What the main loops of the attention template are given."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from trivet.compiler.ir import DType, Expr, masked
from trivet.compiler.kernels.boxes import Matrices
from trivet.compiler.kernels.problem import Loader, Looped
from trivet.compiler.kernels.tiles import lies_transposed
from trivet.targets import Target


def widest_head(target: Target) -> int:
    """A workgroup holds the whole width of a few queries, keys and values."""
    return min(256, target.shared_bytes // 256)


@dataclass(frozen=True)
class Attending(Looped):
    """`store(head, i, c, sum over j of softmax(score(head, i, j, q(head, i, :) . k(head, j, :))) * v(head, c, j))`."""

    template = "attention"

    heads: int
    queries: int
    keys: int
    depth: int  # Of a query and a key.
    width: int  # Of a value.
    dtype: DType
    q: Loader
    k: Loader
    v: Loader
    score: Loader
    zero_nans: bool

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.heads, self.queries, self.keys, self.depth

    @property
    def traits(self) -> tuple[int, ...]:
        return self.width, self.dtype.itemsize, *self.transposed, *[1] * bool(self.boxes)

    @property
    def flops(self) -> int:
        return 2 * self.heads * self.queries * self.keys * (self.depth + self.width)

    @functools.cached_property
    def transposed(self) -> tuple[bool, ...]:
        return tuple(lies_transposed(operand) for operand in (self.q, self.k, self.v))

    @functools.cached_property
    def boxes(self) -> tuple[Matrices, Matrices, Matrices] | None:
        """The queries, keys and values as a copy engine can take them, a line for each, if it can take them all."""
        head, column, key = self.v.parameters
        q, k, v = map(Matrices.of, (self.q, self.k, Loader((head, key, column), self.v.value)))
        return (q, k, v) if q and k and v and {x.array.buffer.dtype for x in (q, k, v)} == {self.dtype} else None

    def scored(self, head: Expr, query: Expr, key: Expr, product: Expr) -> Expr:
        """The score, for any query and key of a tile."""
        return masked(self.score.within(head, query, key, product), key < self.keys, -math.inf)
