"""The portable main loop: a `Ring` of shared tiles feeds a `Product`.

A workgroup computes one tile of the result, or one share of its depth.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from trivet.compiler.ir import I32, Expr, Load, ceil_div, inside, masked, unflatten
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import AtomicIncrement, Fence, Kernel, Store
from trivet.compiler.kernels.contract.epilogue import Cells, Epilogue
from trivet.compiler.kernels.contract.problem import Contraction
from trivet.compiler.kernels.contract.tiled_space import Tiling, tile_shapes
from trivet.compiler.kernels.problem import Loader
from trivet.compiler.kernels.product import Arithmetic, Product
from trivet.compiler.kernels.tiles import Feed, Ring, Tile, slots
from trivet.compiler.kernels.vectors import fetch, write
from trivet.targets import Target


@dataclass(frozen=True)
class Tiled(Tiling):
    def build(self, problem: Contraction, target: Target) -> Kernel:
        s, (batch, m, n, k) = self, problem.shape
        arithmetic, steps = Arithmetic.of(target, problem.dtype), s.steps(problem.shape)
        grid = batch, ceil_div(m, s.rows), ceil_div(n, s.columns), s.split
        b = Builder(problem.template, target, problem.parameters, math.prod(grid), s.subgroups * target.subgroup)
        matrix, tile_m, tile_n, share = unflatten(b.group, grid)
        product = arithmetic.product(b, s.rows, s.columns, s.subgroups_n)
        shapes = tile_shapes(problem, arithmetic, s.rows, s.columns, s.depth)
        lhs, rhs = (shape.allocate(b, "tile", slots(s.stages, steps)) for shape in shapes)
        lanes = math.gcd(product.columns, target.vector_bytes // problem.narrowest)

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

        def stores(row: Expr, column: Expr, total: Expr) -> list[Store]:
            index = row_of(row), column_of(column)
            return problem.store(matrix, *index, total, where=inside(index, (m, n)))

        ring = Ring(b, [feed(lhs, problem.lhs, row_of, m), feed(rhs, problem.rhs, column_of, n)], steps, s.stages)
        epilogue = Epilogue(b, Cells(b, product, lanes), stores)

        ring.load_weights()
        epilogue.prefetch(weights_only=True)
        b.grid_dependency_wait()
        ring.load_inputs()
        epilogue.prefetch()
        product.clear()
        for _, slot in ring:
            product.accumulate(lhs.slot(slot), rhs.slot(slot))
        product.finish()
        with _whole_sum(b, product, s.split):
            if not target.is_cpu:
                epilogue.fetch()
            epilogue.write()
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

    # An MI300's dies have an L2 cache each, and a fence there covers only its own wavefront's accesses.
    fences_each = b.target.backend == "rocm"
    for _ in b.unrolled(vector):
        write(b, [Store(part(b.group), cell)], lane)
    if fences_each:
        b.emit(Fence())
    b.barrier()
    with b.when(b.thread.equals(0)):
        ticket = b.var("ticket", split)
        b.emit(Fence())
        b.emit(AtomicIncrement(ticket, counters[b.group // split]))
        b.emit(Fence())
        b.store(tickets[0], ticket)
    b.barrier()
    with b.when(tickets[0].equals(split - 1)):
        if fences_each:
            b.emit(Fence())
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
