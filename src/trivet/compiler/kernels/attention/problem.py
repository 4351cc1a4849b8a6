"""What the mainloops of the attention template are given."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from trivet.compiler.graph.score import Band
from trivet.compiler.ir import (
    INDEX,
    ZERO,
    Apply,
    Assert,
    Buffer,
    Const,
    DType,
    Expr,
    Load,
    Shape,
    Size,
    Var,
    as_expr,
    as_size,
    capacity,
    ceil_div,
    clamp,
    coordinates,
    guarded,
    inside,
    is_static,
    larger,
    loads,
    masked,
    maximum,
    minimum,
    product,
    rewrite,
    round_up,
    select,
    static,
    stride,
    substitute,
    unflatten,
    value_at,
    walk,
)
from trivet.compiler.ir.affine import alignment
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.semantics import Array
from trivet.compiler.kernels.problem import LoadFunction, MainloopProblem, StoreFunction
from trivet.compiler.kernels.tma import TiledTmaOperand
from trivet.compiler.kernels.vectors import is_column_major

_CACHED_BYTES = 32 << 20  # Of keys and values: about what stays in an L2 cache.
_TYPICAL_PAST = 1024  # The keys before the first query, where the data decides that.
_LARGEST_GROUP = 128


@dataclass(frozen=True)
class AttentionProblem(MainloopProblem):
    """`store(head, i, c, sum over j of softmax(score(head, i, j, q(head, i, :) . k(head, j, :))) * v(head, c, j))`."""

    template = "attention"
    depends_on_size = *MainloopProblem.depends_on_size, "keys_seen", "grouped"

    dtype: DType
    q: LoadFunction
    k: LoadFunction
    v: LoadFunction
    score: LoadFunction
    band: Band
    zero_nans: bool
    stacked: int = 1  # So many adjacent queries are one position of the band: see `grouped`.
    weight: Expr | None = None  # As in `Score`. It needs a row's sum, so one step must take all the keys.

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
        band += [self.group] * self.band.is_data + [-1] * (self.weight is not None)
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
        keys, values = (_without_checks(x)[0] for x in (self.k, LoadFunction((head, key, column), self.v.value)))
        q, k, v = map(TiledTmaOperand.of, (self.q, keys, values))
        alike = q and k and v and self.dtype.is_half and {x.array.buffer.dtype for x in (q, k, v)} == {self.dtype}
        return (q, k, v) if q and k and v and alike else None

    def blocks_n(self, sizes: Iterable[int]) -> list[int]:
        """The keys that a step may take, given those that suit a mainloop."""
        return sorted(sizes) if self.weight is None else [round_up(max(capacity(self.domain[2]), 1), 16)]

    def score_registers(self, block_n: int) -> int:
        """About how many a thread needs for what its scores load, if it has two rows and a quarter of their keys."""
        _, query, key, _ = self.score.parameters

        def registers(load: Load) -> float:
            rows, columns = 1 + (query in load.free), block_n // 4 if key in load.free else 1
            if stride(load.index, key) == 1 and stride(load.index, query) == -1:  # The rows share their diagonals.
                return columns + 2
            return rows * columns * (0.5 if load.dtype.is_half and stride(load.index, key) == 1 else 1)

        return round(sum(map(registers, loads(self.score.value))))

    # ---- Heads ----

    @functools.cached_property
    def group(self) -> int:
        """How many adjacent heads have the same keys, values and band."""
        head, shared = self.score.parameters[0], (self.k.value, self.v.value, self.band.exempt, *self.band.bounds)

        def is_shared(size: int) -> bool:
            member = Var("member", size, depth=1)
            number = Var("group", head.size // size) * size + member
            return not any(member in substitute(x, {head: number}).free for x in shared)

        heads = alignment(as_expr(head.size))
        return next(n for n in range(_LARGEST_GROUP, 0, -1) if heads % n == 0 and (n == 1 or is_shared(n)))

    @functools.cached_property
    def grouped(self) -> Self:
        """The same with a group as one head, so that one read serves it. Each query is a row for each of its heads."""
        if (group := self.group) == 1:
            return self
        (head, query, *_), (heads, queries, *_) = self.score.parameters, self.domain
        number, row = outer = coordinates([as_size(heads // group), as_size(queries * group)])
        stacking: dict[Var, Expr] = {head: number * group + row % group, query: row // group}

        def by_row(x: LoadFunction) -> LoadFunction:
            return LoadFunction((*outer, *x.parameters[2:]), substitute(x.value, stacking))

        def shared(x: LoadFunction) -> LoadFunction:
            return LoadFunction((number, *x.parameters[1:]), substitute(x.value, {head: number * group}))

        k, v, rest = shared(self.k), shared(self.v), self.store.parameters[2:]
        store = StoreFunction((*outer, *rest), tuple(self.store(stacking[head], stacking[query], *rest)))
        limits = self.limits and (ceil_div(self.limits[0], group), self.limits[1] * group, *self.limits[2:])
        q, score, band = by_row(self.q), by_row(self.score), self.band.bound(stacking)
        return replace(self, store=store, q=q, k=k, v=v, score=score, band=band, stacked=group, limits=limits)

    def for_head(self, b: Builder, head: Expr, *, checked: bool = True) -> Self:
        """The same for one head, with what its data decides loaded here and now: its slot in a cache, and its band."""
        parameter, loaded = self.score.parameters[0], dict[Expr, Expr]()

        def is_datum(x: Expr) -> bool:
            is_index = isinstance(x, Apply) and x.op == "cast" and x.dtype is INDEX
            return is_index and x.free <= {parameter} and bool(loads(x))

        for x in filter(is_datum, walk([self.k.value, self.v.value, *self.band.bounds], lambda x: not is_datum(x))):
            datum = substitute(x if checked else _unchecked(x), {parameter: head})
            loaded[x] = b.let("datum", datum - x.lo, x.hi - x.lo + 1) + x.lo
        (k, checks), (v, more) = _without_checks(self.k), _without_checks(self.v)
        for check in dict.fromkeys([*checks, *more] if checked else []):
            b.let("checked", substitute(check, {parameter: head}), 1)
        k, v, score = (replace(x, value=substitute(x.value, loaded)) for x in (k, v, self.score))
        problem = replace(self, k=k, v=v, score=score, band=self.band.bound(loaded))
        return problem.up_to(b, problem.span(head, ZERO, self.domain[1])[1]) if self.band.is_data else problem

    def up_to(self, b: Builder, length: Expr) -> Self:
        """The same without the keys from there on."""
        length = clamp(length, 0, self.length)
        return replace(self, band=replace(self.band, length=b.let("length", length, length.hi + 1)))

    @property
    def length(self) -> Size:
        """After `for_head`, the keys and values from here on are stale, or do not exist."""
        return self.band.length if isinstance(self.band.length, Var) else self.domain[2]

    def query(self, head: Expr, row: Expr, d: Expr) -> Expr:
        """This and the next two give zero outside their matrices."""
        return masked(self.q(head, row, d), inside((row, d), self.q.shape[1:]))

    def key(self, head: Expr, key: Expr, d: Expr) -> Expr:
        return masked(self.k(head, key, d), inside((key, d), (self.length, self.head_dim)))

    def value(self, head: Expr, d: Expr, key: Expr) -> Expr:
        return masked(self.v(head, d, key), inside((d, key), (self.value_dim, self.length)))

    # ---- The band ----

    @property
    def typical_data(self) -> dict[Buffer, int]:
        """For each buffer that the band's bounds are loaded from, a typical element."""
        _, queries, keys, _ = self.sizes
        tokens, band = queries // self.stacked, self.band
        past = min(max(keys - tokens, 0), _TYPICAL_PAST)
        lengths = {} if band.length is None else {x.buffer: past + tokens for x in loads(as_expr(band.length))}
        return lengths | {x.buffer: past for x in loads(*replace(band, length=None).bounds)}

    def examples(self) -> dict[Buffer, Array]:
        """Each sequence has a typical length, and a slot of its own."""
        indices = loads(*(x.index for x in loads(self.k.value, self.v.value)))
        slots = {x.buffer: np.arange(x.buffer.size) for x in indices}
        return slots | {buffer: np.full(buffer.size, x) for buffer, x in self.typical_data.items()}

    @functools.cached_property
    def keys_seen(self) -> tuple[float, int]:
        """How many keys a query sees at the typical sizes: on average, and at most."""
        (_, queries, keys, _), data = self.sizes, self.typical_data
        values: dict[Expr, Expr] = {x: Const(data[x.buffer], x.dtype) for x in loads(*self.band.bounds)}
        band = self.band.bound(values)
        query, lower, upper = np.arange(queries) // self.stacked, band.lower, band.upper
        if upper is None and band.length is not None:
            keys = min(max(self._typical_bound(band.length), 1), keys)
        start = 0 * query if lower is None else (query + self._typical_bound(lower)).clip(0, keys)
        stop = keys if upper is None else (query + self._typical_bound(upper) + 1).clip(start, keys)
        return float(np.mean(stop - start)), int(np.max(stop - start))

    def _typical_bound(self, bound: Size) -> int:
        bound = _unchecked(as_expr(bound))
        return value_at(substitute(bound, dict.fromkeys(bound.free, ZERO)), self.point)

    def typical_steps(self, block_m: int, block_n: int) -> tuple[float, int]:
        """About how many steps a tile of queries takes: on average, and at most."""
        (mean, most), every = self.keys_seen, ceil_div(self.sizes[2], block_n)
        if not self.band:
            return every, every
        edges = sum(bound is not None for bound in (self.band.lower, self.band.upper))
        overhang = edges * (min(block_m, self.sizes[1]) / self.stacked + block_n - math.gcd(block_m, block_n)) / 2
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

    def span(self, head: Expr, first: Expr, rows: Size) -> tuple[Expr, Expr]:
        """The range of keys that so many queries from `first` on may see. Its end may come before its start."""
        band, keys = self.band, as_expr(self.length)
        start = ZERO if band.lower is None else maximum(first // self.stacked + band.lower, 0)
        stop = keys if band.length is None else minimum(band.length, keys)
        if band.upper is not None:
            stop = minimum(maximum(first + rows - 1, 0) // self.stacked + band.upper + 1, stop)
        exempt = first // self.stacked < substitute(band.exempt, {self.score.parameters[0]: head})
        return select(exempt, 0, start), select(exempt, keys, maximum(stop, 0))

    def steps(self, head: Expr, first: Expr, block_m: int, block_n: int, skew: Size = 0) -> tuple[Expr, Expr]:
        """The range of steps of `block_n` keys that `block_m` queries from `first` on must take. It is never empty.

        Step 0 starts `skew` keys before the first.
        """
        every = as_expr(larger(ceil_div(self.extents[2], block_n), 1))
        if not self.band:
            return ZERO, every
        start, stop = self.span(head, first, block_m)
        stop = clamp((stop + skew + block_n - 1) // block_n, 1, every)
        return minimum((start + skew) // block_n, stop - 1), stop

    def let_steps(
        self, b: Builder, head: Expr, first: Expr, block_m: int, block_n: int, skew: Size = 0
    ) -> tuple[Expr, Size]:
        """The first of those steps and their number, worked out here and now."""
        start, stop = self.steps(head, first, block_m, block_n, skew)
        if not self.band:
            return start, as_size(stop)
        start = b.let("start", start, stop.hi)
        return start, b.let("more", stop - start - 1, stop.hi) + 1 if stop.hi > 1 else 1

    def is_edge(self, first: Expr, first_key: Expr, block_m: int, block_n: int, *, ragged: bool = True) -> Expr:
        """Whether some of these keys are hidden from some of these queries, or do not exist."""
        top, bottom = first // self.stacked, (first + block_m - 1) // self.stacked
        within = self.band.covers(top, first_key, bottom - top + 1, block_n) & (first_key >= 0)
        return ~(within & (first_key + block_n <= self.domain[2]) if ragged else within)

    def visible(self, query: Expr) -> tuple[Expr, Expr]:
        """The range of keys whose scores count. The others score minus infinity."""
        band, keys = self.band if self.band.unbanded is None else Band(), as_expr(self.length)
        start = ZERO if band.lower is None else query // self.stacked + band.lower
        stop = keys if band.upper is None else minimum(query // self.stacked + band.upper + 1, keys)
        return maximum(start, 0) if band.is_data else start, stop

    def scores(self, head: Expr, query: Expr, key: Expr, dot: Expr, *, ragged: bool = True) -> tuple[Expr, Expr]:
        """The score of a visible key, away from any edge and at one. Unless `ragged`, no key is past the end."""
        _, queries, keys, _ = self.domain
        # Rows past the end repeat earlier ones. Unlike a guard, that lets a thread's rows share their loads.
        rows = math.gcd(alignment(as_expr(queries)), 16)
        query = minimum(query // rows, larger(queries // rows - 1, 0)) * rows + query % rows
        inner, edge = self.score.value, self.score.value if self.band.unbanded is None else self.band.unbanded
        inner, edge = (LoadFunction(self.score.parameters, x)(head, query, key, dot) for x in (inner, edge))
        exists = inside([key], [keys]) if ragged else key >= 0
        return guarded(inner, exists), guarded(edge, exists)

    def masked_score(self, head: Expr, query: Expr, key: Expr, dot: Expr, *, whole: bool) -> Expr:
        """The score for any query and key of a tile. A `whole` tile has no edge, and so needs no mask."""
        (inner, edge), (start, stop) = self.scores(head, query, key, dot, ragged=not whole), self.visible(query)
        return inner if whole else select((key >= start) & (key < stop), edge, -math.inf)

    def normalised(self, output: Expr, total: Expr, reciprocal: Expr) -> Expr:
        """An element of the result, given the sum of its row's probabilities."""
        result = output * reciprocal if self.weight is None else output
        return select(total > 0 if self.zero_nans else as_expr(self.domain[2]) > 0, result, 0)


def _unchecked(value: Expr) -> Expr:
    return rewrite(value, lambda x: x.value if isinstance(x, Assert) else x)


def _without_checks(matrices: LoadFunction) -> tuple[LoadFunction, list[Expr]]:
    """A plain load again, and the assertions on a slot that its address does not use, as when there is only one."""
    value, checks = matrices.value, list[Expr]()
    while isinstance(value, Assert) and value.violated.free <= {matrices.parameters[0]}:
        checks.append(Assert(ZERO, value.violated, value.evidence, value.site))
        value = value.value
    return replace(matrices, value=value), checks
