"""Attention on Hopper. Each warpgroup takes 64 queries, and while one runs its MMAs, the others run their softmax."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from trivet.compiler.ir import (
    I32,
    INDEX,
    ZERO,
    Buffer,
    Const,
    Expr,
    Size,
    as_expr,
    capacity,
    ceil_div,
    clamp,
    larger,
    maximum,
    product,
    round_up,
    smaller,
)
from trivet.compiler.ir import warpgroups as w
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Kernel
from trivet.compiler.kernels.attention.problem import AttentionProblem
from trivet.compiler.kernels.attention.softmax import OnlineSoftmax
from trivet.compiler.kernels.attention.warp_specialized_schedule import WGMMA_K, WarpSpecializedSchedule, boxes_of
from trivet.compiler.kernels.tiles import Tile, TileLayout
from trivet.compiler.kernels.tma import TiledTmaOperand
from trivet.compiler.kernels.warp_specialization import WGMMA_M, TmaPipeline, WarpgroupMma, strided_count
from trivet.targets import Target


@dataclass(frozen=True)
class WarpSpecializedAttention(WarpSpecializedSchedule):
    def build(self, problem: AttentionProblem, target: Target) -> Kernel:
        return _AttentionWorkgroup(self, problem, target).build()


class _Ring:
    """The shared tiles of the queries, keys or values. Each stage is a row of boxes along the head dimension."""

    pipeline: TmaPipeline

    def __init__(
        self, b: Builder, problem: AttentionProblem, operand: TiledTmaOperand, tokens: int, stages: int, is_v: bool
    ) -> None:
        self._b, self._operand, self.stages = b, operand, stages
        boxes, self._width = boxes_of(operand.segment)
        dim = round_up(operand.segment, WGMMA_K)
        self.boxes = [(left, min(self._width, dim - left)) for left in range(0, dim, self._width)]  # Start and width.
        rows, block_k = (self._width, tokens) if is_v else (tokens, self._width)  # The values' K is the tokens.
        layout = TileLayout(b.target, problem.dtype, rows, block_k, transposed=is_v, swizzled=True)
        self._tiles = layout.allocate(b, "tile", stages * boxes)
        self._map = b.tensor_map(operand.tensor_map(problem.parameters, tokens, self._width))

    def tile(self, step: Expr, left: int) -> Tile:
        """The box that starts at this column."""
        return self._tiles.stage(step % self.stages * len(self.boxes) + left // self._width)

    def loader(self, head: Expr) -> Callable[[Expr, Expr], None]:
        """A function that starts a step's loads, given its first token. The head's place is found only once."""
        b, axes = self._b, self._operand.batch_axes
        found = (replace(x, value=b.let("matrix", x(head), x(head).hi + 1)) for x in axes)
        operand = replace(self._operand, batch_axes=tuple(found))

        def load(step: Expr, first_token: Expr) -> None:
            self.pipeline.producer_acquire(step, len(self.boxes) * self._tiles.layout.nbytes)
            for left, _ in self.boxes:
                at = operand.coordinates(head, first_token, ZERO, Const(left))
                b.emit(w.TmaLoad(self.tile(step, left).at(ZERO, ZERO), self.pipeline.full(step), self._map, *at))

        return load


class _AttentionMma(WarpgroupMma):
    """One of attention's two products. Neither multiplies the padding of a head's last box."""

    def start_scores(self, q: _Ring, tile: Expr, k: _Ring, step: Expr) -> None:
        self.clear()  # ptxas drops this. Without it, the previous scores would stay live, and take registers.
        self.fence()
        for left, width in q.boxes:
            lhs, rhs = q.tile(tile, left), k.tile(step, left)
            for d in map(Const, range(0, width, WGMMA_K)):
                operands = self._accumulators[0], lhs.at(self._first_row, d), rhs.at(ZERO, d)
                n, first = self._block_n, not (left or d)
                self._b.emit(w.Wgmma(*operands, n, rhs.layout.line_bytes, transposed=False, accumulates=not first))
        self.commit()

    def start_values(self, probabilities: Buffer, v: _Ring, step: Expr) -> None:
        self.fence()
        for left, width in v.boxes:
            rhs = v.tile(step, left)
            for j in self._b.unrolled(probabilities.size // 8):
                operands = self._accumulators[left // 2], probabilities[8 * j], rhs.at(ZERO, WGMMA_K * j)
                self._b.emit(w.Wgmma(*operands, width, rhs.layout.line_bytes, transposed=True))
        self.commit()

    def pin(self) -> None:
        """Keep what the threads do with the accumulators on its side of this point."""
        self._b.emit(w.FenceOperands(self._accumulators))

    def round_into(self, operand: Buffer) -> None:
        """Make the accumulators the next MMA's first operand. A narrow step leaves the rest of that zero."""
        for i in self._b.vector(self.per_thread):
            self._b.store(operand[i], self._accumulators[i])
        for i in self._b.vector(operand.size - self.per_thread):
            self._b.store(operand[self.per_thread + i], 0)


class _QueryTile(NamedTuple):
    number: Expr  # Among this workgroup's.
    problem: AttentionProblem  # For its head.
    head: Expr
    first: Expr
    skew: Size  # TMA can't mask stale values, so the steps end where the keys do, and may start before the first.
    last_step: Expr  # Steps run from the last key to the first, so that only the first can be ragged.
    steps: Size
    taken: Expr  # The steps of the workgroup's earlier tiles.


class _AttentionWorkgroup:
    """The producer and the consumers. The queries have a pipeline of their own, so the next tile's can load early."""

    def __init__(self, s: WarpSpecializedAttention, problem: AttentionProblem, target: Target) -> None:
        assert problem.tma_operands is not None
        self._s, self._problem, self._roles = s, problem, s.roles(problem)
        (heads, queries, keys, _), iterations = problem.extents, s.iterations(problem.capacities, target)
        self._count = product((heads, ceil_div(queries, s.block_m)))
        self._most_steps = iterations * capacity(larger(ceil_div(keys, s.block_n), 1))
        launch = smaller(self._count, target.processors * s.occupancy), self._roles.subgroups * target.subgroup
        self._b = b = Builder(problem.template, target, problem.parameters, *launch, occupancy=s.occupancy)
        q, k, v = problem.tma_operands
        self._q = _Ring(b, problem, q, s.block_m, s.query_stages(problem, target), is_v=False)
        self._k = _Ring(b, problem, k, s.block_n, s.stages, is_v=False)
        self._v = _Ring(b, problem, v, s.block_n, s.stages, is_v=True)
        for ring in self._q, self._k, self._v:  # The mbarriers come after all the tiles, which are aligned coarsely.
            steps = iterations if ring is self._q else self._most_steps
            ring.pipeline = TmaPipeline(b, ring.stages, steps, 4 * s.warpgroups)

    def build(self) -> Kernel:
        def init() -> None:
            for ring in self._q, self._k, self._v:
                ring.pipeline.init()

        self._roles.emit(self._b, init, self._produce, self._consume)
        return self._b.finish()

    def _tiles(self) -> Iterator[_QueryTile]:
        """Open the loop over this workgroup's tiles. Those of a band shorten, so they are dealt to and fro."""
        b, s, problem, groups = self._b, self._s, self._problem, self._b.group.capacity

        def place(n: Size) -> Expr:
            return b.group + n % 2 * (groups - 1 - 2 * b.group) if problem.band else b.group

        b.grid_dependency_wait()
        counter = b.private("taken", I32, 1)[0] if problem.band else None
        if counter is not None:
            b.store(counter, 0)
        for n in b.serial(strided_count(self._count, place(self._count // groups), groups)):
            head, first = problem.tile_at(b.let("tile", n * groups + place(n), self._count), s.block_m)
            own, skew = problem.for_head(b, head), as_expr(0)
            if problem.band.is_data:
                skew = b.let("skew", -own.span(head, first, s.block_m)[1] % s.block_n, s.block_n)
            start, steps = own.let_steps(b, head, first, s.block_m, s.block_n, skew)
            if counter is None:
                taken = n * steps
            else:
                taken = b.let("taken", clamp(counter, 0, self._most_steps).to(INDEX), self._most_steps)
                b.store(counter, taken + steps)
            yield _QueryTile(n, own, head, first, skew, start + steps - 1, steps, taken)

    def _produce(self) -> None:
        for tile in self._tiles():
            load_queries, *loaders = (ring.loader(tile.head) for ring in (self._q, self._k, self._v))
            load_queries(tile.number, tile.first)
            for j in self._b.serial(tile.steps):
                for load in loaders:
                    load(tile.taken + j, (tile.last_step - j) * self._s.block_n - tile.skew)

    def _consume(self, subgroup: Expr) -> None:
        """A warpgroup passes over the steps that only the others' queries need."""
        b, s, problem = self._b, self._s, self._problem
        for tile in self._tiles():
            if not (problem.band and s.warpgroups > 1):
                self._attend(tile, subgroup)
                continue
            first = tile.first + subgroup // 4 * WGMMA_M
            start, steps = tile.problem.let_steps(b, tile.head, first, WGMMA_M, s.block_n, tile.skew)
            before = b.let("before", tile.last_step - (start + steps - 1), capacity(tile.steps))
            self._pass_over(tile.taken, before)
            self._attend(tile._replace(last_step=start + steps - 1, steps=steps, taken=tile.taken + before), subgroup)
            if problem.band.lower is not None or problem.band.unbanded is not None:
                self._pass_over(tile.taken + before + steps, maximum(tile.steps - before - steps, 0))

    def _pass_over(self, first: Expr, steps: Expr) -> None:
        for j in self._b.serial(steps):
            for ring in self._k, self._v:
                ring.pipeline.consumer_wait(first + j)
                ring.pipeline.consumer_release(first + j)

    def _attend(self, tile: _QueryTile, subgroup: Expr) -> None:
        """As in FlashAttention-3, each turn of the loop multiplies one step's keys and the previous step's values."""
        b, s, problem, q, k, v = self._b, self._s, self._problem, self._q, self._k, self._v
        mma, overlaps = functools.partial(_AttentionMma, b, problem.dtype, subgroup, 1), s.overlaps(problem)
        pv, ragged = mma(round_up(problem.value_dim, WGMMA_K)), s.last_step(problem)
        probabilities = b.private("probabilities", problem.dtype, (ragged if tile.steps == 1 else s.block_n) // 2)
        softmax = OnlineSoftmax(b, tile.problem, tile.head, tile.first, pv)

        def start_scores(qk: _AttentionMma, j: Expr) -> Callable[[None], None]:
            first_key = (tile.last_step - j) * s.block_n - tile.skew
            corner = tile.first + subgroup // 4 * WGMMA_M, first_key, WGMMA_M, 4 * qk.thread_columns
            edge = tile.problem.is_edge(*corner, ragged=j is ZERO)
            update = softmax.prepare(qk, first_key, edge, ragged=j is ZERO, early=s.loads_early(problem))
            k.pipeline.consumer_wait(tile.taken + j)
            qk.start_scores(q, tile.number, k, tile.taken + j)
            return update

        def finish_values(j: Size) -> None:
            pv.wait()
            v.pipeline.consumer_release(tile.taken + j)

        q.pipeline.consumer_wait(tile.number)
        update = start_scores(qk := mma(ragged), ZERO)
        qk.wait()
        k.pipeline.consumer_release(tile.taken)
        update(None)
        qk.round_into(probabilities)
        v.pipeline.consumer_wait(tile.taken)
        for j in b.serial(tile.steps - 1):
            if not overlaps:
                pv.start_values(probabilities, v, tile.taken + j)
                finish_values(j)
            update = start_scores(qk := mma(s.block_n), j + 1)
            if overlaps:
                pv.start_values(probabilities, v, tile.taken + j)
            qk.wait(pending=int(overlaps))
            qk.pin()
            k.pipeline.consumer_release(tile.taken + j + 1)
            update(None)
            qk.pin()
            v.pipeline.consumer_wait(tile.taken + j + 1)  # Its loop also keeps ptxas from hoisting the next wait.
            if overlaps:
                finish_values(j)
                qk.pin()
            softmax.rescale()
            qk.round_into(probabilities)
        q.pipeline.consumer_release(tile.number)
        pv.start_values(probabilities, v, tile.taken + tile.steps - 1)
        finish_values(tile.steps - 1)
        softmax.finish()
