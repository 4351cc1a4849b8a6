"""What the mainloops of the attention template are given."""

import functools
import math
from dataclasses import dataclass

from trivet.compiler.ir import DType, Expr, masked
from trivet.compiler.kernels.problem import LoadFunction, MainloopProblem
from trivet.compiler.kernels.tma import TiledTmaOperand
from trivet.compiler.kernels.vectors import is_column_major
from trivet.targets import Target


def widest_head(target: Target) -> int:
    """The largest head dimension. A workgroup must hold whole heads of a few queries, keys and values."""
    return min(256, target.shared_bytes // 256)


@dataclass(frozen=True)
class AttentionProblem(MainloopProblem):
    """`store(head, i, c, sum over j of softmax(score(head, i, j, q(head, i, :) . k(head, j, :))) * v(head, c, j))`."""

    template = "attention"

    heads: int
    queries: int
    keys: int
    head_dim: int  # Of a query and a key.
    value_dim: int
    dtype: DType
    q: LoadFunction
    k: LoadFunction
    v: LoadFunction
    score: LoadFunction
    zero_nans: bool

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.heads, self.queries, self.keys, self.head_dim

    @property
    def traits(self) -> tuple[int, ...]:
        return self.value_dim, self.dtype.itemsize, *self.transposed, *[1] * bool(self.tma_operands)

    @property
    def flops(self) -> int:
        return 2 * self.heads * self.queries * self.keys * (self.head_dim + self.value_dim)

    @functools.cached_property
    def transposed(self) -> tuple[bool, ...]:
        return tuple(is_column_major(operand) for operand in (self.q, self.k, self.v))

    @functools.cached_property
    def tma_operands(self) -> tuple[TiledTmaOperand, TiledTmaOperand, TiledTmaOperand] | None:
        """The queries, keys and values, each with a row for each token, if TMA can load all three."""
        head, column, key = self.v.parameters
        q, k, v = map(TiledTmaOperand.of, (self.q, self.k, LoadFunction((head, key, column), self.v.value)))
        return (q, k, v) if q and k and v and {x.array.buffer.dtype for x in (q, k, v)} == {self.dtype} else None

    def masked_score(self, head: Expr, query: Expr, key: Expr, product: Expr) -> Expr:
        """The score for any query and key of a tile. Keys past the end score minus infinity."""
        return masked(self.score.predicated(head, query, key, product), key < self.keys, -math.inf)
