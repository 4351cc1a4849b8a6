"""What the mainloops of the attention template are given."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from trivet.compiler.graph.score import Band
from trivet.compiler.ir import (
    ZERO,
    DType,
    Expr,
    Load,
    Shape,
    Size,
    as_expr,
    as_size,
    ceil_div,
    clamp,
    guarded,
    is_static,
    larger,
    loads,
    maximum,
    minimum,
    product,
    select,
    static,
    stride,
    substitute,
    unflatten,
    value_at,
)
from trivet.compiler.ir.affine import alignment
from trivet.compiler.ir.builder import Builder
from trivet.compiler.kernels.problem import LoadFunction, MainloopProblem
from trivet.compiler.kernels.tma import TiledTmaOperand
from trivet.compiler.kernels.vectors import is_column_major

_CACHED_BYTES = 32 << 20  # Of keys and values: about what stays in an L2 cache.


@dataclass(frozen=True)
class AttentionProblem(MainloopProblem):
    """`store(head, i, c, sum over j of softmax(score(head, i, j, q(head, i, :) . k(head, j, :))) * v(head, c, j))`."""

    template = "attention"
    depends_on_size = *MainloopProblem.depends_on_size, "keys_seen"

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
        band = [round(self.keys_seen[0])] if self.band else []
        return self.value_dim, self.dtype.trait, *self.transposed, *[1] * bool(self.tma_operands), *band

    @property
    def flops(self) -> Size:
        heads, queries, keys, _ = self.domain
        seen = round(self.keys_seen[0]) if self.band and is_static(queries, keys) else keys
        return 2 * product((heads, queries, seen)) * (self.head_dim + self.value_dim)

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

    def score_registers(self, block_n: int) -> int:
        """About how many a thread needs for what its scores load, if it has two rows and a quarter of their keys."""
        _, query, key, _ = self.score.parameters

        def registers(load: Load) -> float:
            rows, columns = 1 + (query in load.free), block_n // 4 if key in load.free else 1
            if stride(load.index, key) == 1 and stride(load.index, query) == -1:  # The rows share their diagonals.
                return columns + 2
            return rows * columns * (0.5 if load.dtype.is_half and stride(load.index, key) == 1 else 1)

        return round(sum(map(registers, loads(self.score.value))))

    # ---- The band ----

    @functools.cached_property
    def keys_seen(self) -> tuple[float, int]:
        """How many keys a query sees at the typical sizes: on average, and at most."""
        (_, queries, keys, _), lower, upper = self.sizes, self.band.lower, self.band.upper
        query = np.arange(queries)
        start = 0 * query if lower is None else (query + value_at(lower, self.point)).clip(0, keys)
        stop = keys if upper is None else (query + value_at(upper, self.point) + 1).clip(start, keys)
        return float(np.mean(stop - start)), int(np.max(stop - start))

    def typical_steps(self, block_m: int, block_n: int) -> tuple[float, int]:
        """About how many steps a tile of queries takes: on average, and at most."""
        (mean, most), every = self.keys_seen, ceil_div(self.sizes[2], block_n)
        if not self.band:
            return every, every
        edges = sum(bound is not None for bound in (self.band.lower, self.band.upper))
        overhang = edges * (min(block_m, self.sizes[1]) + block_n - math.gcd(block_m, block_n)) / 2
        return min(max((mean + overhang) / block_n, 1), every), min(math.ceil((most + overhang + 1) / block_n), every)

    def tile_at(self, number: Expr, block_m: int) -> tuple[Expr, Expr]:
        """The head and the first query of a tile. Under a band the longest tiles come first, a few heads at a time."""
        heads, queries, *_ = self.extents
        tiles = ceil_div(queries, block_m)
        if not self.band:
            head, tile = unflatten(number, (heads, tiles))
            return head, tile * block_m
        together = self._cached_heads()
        outer, tile, inner = unflatten(number, (1 if together is heads else heads // together, tiles, together))
        return outer * together + inner, (tile if self.band.upper is None else tiles - 1 - tile) * block_m

    def _cached_heads(self) -> Size:
        """A divisor of the heads whose keys and values fit the cache together."""
        (heads, _, keys, _), extent = self.sizes, self.extents[0]
        stored = sum(load.buffer.size for load in loads(self.k.value, self.v.value))  # Heads may share theirs.
        elements = min(keys * (self.head_dim + self.value_dim), ceil_div(stored, heads))
        most = max(1, _CACHED_BYTES // max(elements * self.dtype.itemsize, 1))
        return extent if heads <= most else next(n for n in range(most, 0, -1) if alignment(as_expr(extent)) % n == 0)

    def steps(self, head: Expr, first: Expr, block_m: int, block_n: int) -> tuple[Expr, Expr]:
        """The range of steps of `block_n` keys that `block_m` queries from `first` on must take. It is never empty."""
        band, every = self.band, as_expr(larger(ceil_div(self.extents[2], block_n), 1))
        stop = every
        if band.upper is not None:
            stop = clamp((maximum(first + block_m + band.upper, 0) + block_n - 1) // block_n, 1, every)
        start = ZERO if band.lower is None else minimum(maximum(first + band.lower, 0) // block_n, stop - 1)
        if band.unbanded is None:
            return start, stop
        exempt = first < substitute(band.exempt, {self.score.parameters[0]: head})
        return select(exempt, 0, start), select(exempt, every, stop)

    def let_steps(self, b: Builder, head: Expr, first: Expr, block_m: int, block_n: int) -> tuple[Expr, Size]:
        """The first of those steps and their number, worked out here and now."""
        start, stop = self.steps(head, first, block_m, block_n)
        if not self.band:
            return start, as_size(stop)
        start = b.let("start", start, stop.hi)
        return start, b.let("more", stop - start - 1, stop.hi) + 1 if stop.hi > 1 else 1

    def is_edge(self, first: Expr, first_key: Expr, block_m: int, block_n: int) -> Expr:
        """Whether some of these keys are hidden from some of these queries, or lie past the end."""
        within = self.band.covers(first, first_key, block_m, block_n)
        return ~(within & (first_key + block_n <= self.domain[2]))

    def visible(self, query: Expr) -> tuple[Expr, Expr]:
        """The range of keys whose scores count. The others score minus infinity."""
        band, keys = self.band if self.band.unbanded is None else Band(), as_expr(self.domain[2])
        start = ZERO if band.lower is None else query + band.lower
        return start, keys if band.upper is None else minimum(query + band.upper + 1, keys)

    def scores(self, head: Expr, query: Expr, key: Expr, dot: Expr, *, ragged: bool = True) -> tuple[Expr, Expr]:
        """The score of a visible key, away from any edge and at one. Unless `ragged`, no key is past the end."""
        _, queries, keys, _ = self.domain
        # Rows past the end repeat earlier ones. Unlike a guard, that lets a thread's rows share their loads.
        rows = math.gcd(alignment(as_expr(queries)), 16)
        query = minimum(query // rows, larger(queries // rows - 1, 0)) * rows + query % rows
        inner, edge = self.score.value, self.score.value if self.band.unbanded is None else self.band.unbanded
        inner, edge = (LoadFunction(self.score.parameters, x)(head, query, key, dot) for x in (inner, edge))
        return (guarded(inner, key < keys), guarded(edge, key < keys)) if ragged else (inner, edge)

    def masked_score(self, head: Expr, query: Expr, key: Expr, dot: Expr, *, whole: bool) -> Expr:
        """The score for any query and key of a tile. A `whole` tile has no edge, and so needs no mask."""
        (inner, edge), (start, stop) = self.scores(head, query, key, dot, ragged=not whole), self.visible(query)
        return inner if whole else select((key >= start) & (key < stop), edge, -math.inf)
