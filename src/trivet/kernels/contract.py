"""The contract template: a batched matmul. A convolution is the same, with a loader that reads windows of an image.

A workgroup computes one tile of the result, or one share of its depth. The main loop is the portable one, a `Ring`
feeding a `Product`; loaders and the epilogue know nothing of it, so another loop can serve them as well.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from trivet.ir import I32, DType, Expr, Load, ceil_div, inside, masked, unflatten
from trivet.ir.builder import SHARED_ALIGNMENT, Builder
from trivet.ir.kernel import Fence, Kernel, Store, TakeTicket
from trivet.kernels import contract_space
from trivet.kernels.contract_space import ContractSchedule, Sizes
from trivet.kernels.problem import Loader, Problem
from trivet.kernels.product import Arithmetic, Product
from trivet.kernels.tiles import Feed, Ring, Tile, TileShape, slots
from trivet.kernels.vectors import fetch, fetch_stores, steps_by_one, write
from trivet.targets import Target

_MOST_PREFETCHED = 32
"""A thread with at most this many cells has registers to spare, and loads its epilogue's operands before its loop."""


def lies_transposed(operand: Loader) -> bool:
    """Whether an operand, loaded by batch, row and depth, runs in memory along its rows."""
    _, row, k = operand.parameters
    return steps_by_one(operand.value, row) and not steps_by_one(operand.value, k)


@dataclass(frozen=True)
class Contract(Problem[ContractSchedule]):
    """`store(batch, i, j, sum of lhs(batch, i, k) * rhs(batch, j, k))`, for operands stored as `dtype`."""

    template = "contract"

    shape: Sizes
    dtype: DType
    lhs: Loader
    rhs: Loader

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.shape)

    @property
    def traits(self) -> tuple[int, ...]:
        return self.dtype.itemsize, *self.transposed

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.shape)

    @functools.cached_property
    def transposed(self) -> tuple[bool, bool]:
        return lies_transposed(self.lhs), lies_transposed(self.rhs)

    def tiles(self, arithmetic: Arithmetic, rows: int, columns: int, depth: int) -> tuple[TileShape, TileShape]:
        left, right = self.transposed
        return arithmetic.lhs(rows, depth, transposed=left), arithmetic.rhs(columns, depth, transposed=right)

    def space(self, target: Target) -> list[ContractSchedule]:
        arithmetic = Arithmetic.of(target, self.dtype)

        @functools.cache
        def slot_bytes(rows: int, columns: int, depth: int) -> int:
            return sum(tile.nbytes for tile in self.tiles(arithmetic, rows, columns, depth))

        def fits(s: ContractSchedule) -> bool:
            ring = slots(s.stages, s.steps(self.shape)) * slot_bytes(s.rows, s.columns, s.depth)
            return ring + arithmetic.shared_bytes(s.subgroups) + SHARED_ALIGNMENT <= target.shared_bytes

        return list(filter(fits, contract_space.candidates(arithmetic, self.shape)))

    def estimate(self, target: Target, schedule: ContractSchedule) -> float:
        return contract_space.estimate(Arithmetic.of(target, self.dtype), self.shape, schedule)

    def build(self, target: Target, schedule: ContractSchedule) -> Kernel:
        s, (batch, m, n, k) = schedule, self.shape
        arithmetic, steps = Arithmetic.of(target, self.dtype), s.steps(self.shape)
        grid = batch, ceil_div(m, s.rows), ceil_div(n, s.columns), s.split
        b = Builder(self.template, target, self.parameters, math.prod(grid), s.subgroups * target.subgroup)
        matrix, tile_m, tile_n, share = unflatten(b.group, grid)
        product = arithmetic.product(b, s.rows, s.columns, s.subgroups_n)
        shapes = self.tiles(arithmetic, s.rows, s.columns, s.depth)
        lhs, rhs = (shape.allocate(b, "tile", slots(s.stages, steps)) for shape in shapes)
        lanes = math.gcd(product.columns, target.vector_bytes // self.narrowest)

        def row_of(row: Expr) -> Expr:
            return tile_m * s.rows + row

        def column_of(column: Expr) -> Expr:
            """The loader is free to reorder the lines of a tile, so it makes a thread's cells adjacent if it can."""
            return tile_n * s.columns + (column if rhs.shape.transposed else product.gather(column, lanes))

        def feed(tile: Tile, load: Loader, place: Callable[[Expr], Expr], extent: int) -> Feed:
            def source(step: Expr, row: Expr, depth: Expr) -> Expr:
                index = place(row), (share * steps + step) * s.depth + depth
                return masked(load(matrix, *index), inside(index, (extent, k)))

            return Feed(b, tile, steps, source)

        ring = Ring(b, [feed(lhs, self.lhs, row_of, m), feed(rhs, self.rhs, column_of, n)], steps, s.stages)

        i, vector, lane = b.var("i", product.rows), b.var("j", product.columns // lanes), b.var("lane", lanes)
        j = vector * lanes + lane
        index = row_of(product.row(i)), column_of(product.column(j))
        stores = self.store(matrix, *index, product.cell(i, j), where=inside(index, (m, n)))
        early = not target.serial and product.rows * product.columns <= _MOST_PREFETCHED

        ring.load_weights()
        if early:
            stores = fetch_stores(b, stores, lane, i, vector, weights_only=True)
        b.await_inputs()
        ring.load_inputs()
        if early:
            stores = fetch_stores(b, stores, lane, i, vector)
        product.clear()
        for _, slot in ring:
            product.accumulate(lhs.slot(slot), rhs.slot(slot))
        product.finish()

        with _whole_sum(b, product, s.split):
            if not target.serial:  # Every load before any store: the compiler can't know that they don't overlap.
                stores = fetch_stores(b, stores, lane, i, vector)
            for _ in b.nest(i, vector):
                write(b, stores, lane)
        return b.finish()


@contextlib.contextmanager
def _whole_sum(b: Builder, product: Product, split: int) -> Iterator[None]:
    """Open a block in which the cells hold the sum over the whole depth, which `split` adjacent workgroups share.

    Each hands in its part and takes a ticket. The last one adds up the parts in a fixed order, so that the result
    repeats bit for bit, and it alone enters the block.
    """
    if split == 1:
        yield
        return
    cells = product.rows * product.columns
    vector, lane = b.var("vector", cells // math.gcd(cells, 4)), b.var("lane", math.gcd(cells, 4))
    cell = product.cell(*unflatten(vector * lane.extent + lane, (product.rows, product.columns)))
    parts = b.scratch("workspace", cell.dtype, b.group.extent * b.threads * cells)
    counters = b.scratch("counters", I32, b.group.extent // split)
    tickets = b.shared("ticket", I32, 1)

    def part(group: Expr) -> Load:
        return parts[((group * vector.extent + vector) * b.threads + b.thread) * lane.extent + lane]

    for _ in b.unrolled(vector):
        write(b, [Store(part(b.group), cell)], lane)
    b.barrier()
    with b.when(b.thread.equals(0)):
        ticket = b.var("ticket", split)
        b.emit(Fence())
        b.emit(TakeTicket(ticket, counters[b.group // split]))
        b.emit(Fence())
        b.store(tickets[0], ticket)
    b.barrier()
    with b.when(tickets[0].equals(split - 1)):
        for _ in b.nest(vector, lane):
            b.store(cell, 0)
        # As many loads at once as registers allow, since their latency is all that this costs.
        at_once = b.var("share", max(n for n in range(1, split + 1) if split % n == 0 and (n == 1 or n * cells <= 128)))
        for turn in b.serial(split // at_once.extent):
            first = b.group // split * split + turn * at_once.extent
            (term,) = fetch(b, [part(first + at_once)], lane, at_once, vector)
            for _ in b.nest(at_once, vector, lane):
                b.store(cell, cell + term)
        yield
