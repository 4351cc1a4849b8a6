"""What the mainloops of the attention template are given."""

import functools
import math
from dataclasses import dataclass

from trivet.compiler.graph.score import Band
from trivet.compiler.ir import TRUE, DType, Expr, Shape, Size, guarded, masked, product, static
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

    dtype: DType
    q: LoadFunction
    k: LoadFunction
    v: LoadFunction
    score: LoadFunction
    band: Band
    zero_nans: bool

    @property
    def domain(self) -> Shape:
        """The heads, queries and keys, and the dimension of a query and a key."""
        return *self.q.shape[:2], *self.k.shape[1:]

    @property
    def head_dim(self) -> int:
        return self.sizes[3]

    @property
    def value_dim(self) -> int:
        return static(self.v.shape[1])

    @property
    def traits(self) -> tuple[int, ...]:
        return self.value_dim, self.dtype.itemsize, *self.transposed, *[1] * bool(self.tma_operands)

    @property
    def flops(self) -> Size:
        return 2 * product(self.domain[:3]) * (self.head_dim + self.value_dim)

    @functools.cached_property
    def transposed(self) -> tuple[bool, ...]:
        return tuple(is_column_major(operand) for operand in (self.q, self.k, self.v))

    @functools.cached_property
    def tma_operands(self) -> tuple[TiledTmaOperand, TiledTmaOperand, TiledTmaOperand] | None:
        """The queries, keys and values, each with a row for each token, if TMA can load all three."""
        head, column, key = self.v.parameters
        q, k, v = map(TiledTmaOperand.of, (self.q, self.k, LoadFunction((head, key, column), self.v.value)))
        alike = q and k and v and self.dtype.is_half and {x.array.buffer.dtype for x in (q, k, v)} == {self.dtype}
        return (q, k, v) if q and k and v and alike else None

    def masked_score(self, head: Expr, query: Expr, key: Expr, dot: Expr, *, whole: bool) -> Expr:
        """The score for any query and key of a tile. Keys past the end score minus infinity. A `whole` one has none."""
        _, queries, keys, _ = self.domain
        has_query = query < queries if self.score.parameters[1] in self.score.value.free else TRUE
        return masked(guarded(self.score(head, query, key, dot), has_query), TRUE if whole else key < keys, -math.inf)
