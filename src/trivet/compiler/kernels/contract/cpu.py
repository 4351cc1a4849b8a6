"""The mainloop of a CPU, after BLIS: loops round a microkernel, over blocks that suit the caches.

A workgroup computes one tile of the result, in steps of `block_k`. The second operand's block for one step stays in the
L2 cache, and passes through the microkernel once for each MR rows. Weights already lie in panels, so nothing is
packed for them, and each step prefetches those of the next.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from trivet.compiler.ir import (
    TRUE,
    Expr,
    Load,
    Size,
    as_expr,
    capacity,
    ceil_div,
    divides,
    inside,
    is_static,
    larger,
    loads,
    masked,
    product,
    round_up,
    select,
    static,
    stride,
    substitute,
    unflatten,
)
from trivet.compiler.ir.builder import SHARED_ALIGNMENT, Builder
from trivet.compiler.ir.kernel import Kernel
from trivet.compiler.ir.simd import Prefetch
from trivet.compiler.kernels.contract.problem import ContractProblem
from trivet.compiler.kernels.cpu.edges import clamped, trimmed
from trivet.compiler.kernels.cpu.microkernel import CPU_COSTS, CpuCosts, Microkernel, lanes_of
from trivet.compiler.kernels.cpu.packing import PackedTile, stored, vector_stride
from trivet.compiler.kernels.problem import Mainloop, balanced_tile
from trivet.compiler.kernels.vectors import is_weight, write, write_transposed
from trivet.targets import Target

_BLOCK_VECTORS = 3 << 10  # The most in the second operand's block. Chips with wider vectors have larger L2 caches.
_LEAST_TRANSPOSED = 16
_LEAST_PREFETCHED_BYTES = 64 << 10


class RowTile(ABC):
    """The rows of the first operand that one workgroup takes."""

    count: Size
    first: Expr | None = None  # Its first row, if the others follow that in the problem too.

    @abstractmethod
    def row(self, i: Expr) -> Expr:
        """Which row of the problem is the tile's `i`th."""

    @abstractmethod
    def elements(self, i: Expr) -> Callable[[Expr, Expr], Load]:
        """Find the tile's `i`th row. The function gives its element for a step, and a position within the step."""

    def begin_step(self, step: Expr) -> None:  # noqa: B027 (only rows that are packed step by step have work to do)
        pass

    def positions(self, b: Builder, count: Size) -> Iterator[Expr]:
        """Open the loop over the positions of a step."""
        return b.serial(count)


@dataclass(frozen=True)
class CpuMainloop(Mainloop[ContractProblem]):
    """A subclass says how the rows are cut into tiles, and where the microkernel finds them."""

    block_n: int
    block_k: int
    mr: int
    nr: int

    @abstractmethod
    def tile_rows(self) -> int: ...

    @abstractmethod
    def row_tiles(self, problem: ContractProblem) -> Size:
        """How many tiles the rows of one matrix make."""

    @abstractmethod
    def row_tile(self, b: Builder, problem: ContractProblem, matrix: Expr, number: Expr) -> RowTile: ...

    @staticmethod
    def costs(target: Target) -> CpuCosts:
        return CPU_COSTS

    def build(self, problem: ContractProblem, target: Target) -> Kernel:
        batch, _, n, _ = problem.extents
        tiles = self.row_tiles(problem), ceil_div(n, self.block_n)
        b = Builder(problem.template, target, problem.parameters, product((batch, *tiles)), 1)
        if self._shares_columns(problem):
            matrix, tile_n, tile_m = unflatten(b.group, (batch, *tiles[::-1]))
        elif problem.windows:  # The groups of a convolution lie side by side in each pixel.
            tile_m, matrix, tile_n = unflatten(b.group, (tiles[0], batch, tiles[1]))
        else:
            matrix, tile_m, tile_n = unflatten(b.group, (batch, *tiles))
        _Tile(b, problem, self, self.row_tile(b, problem, matrix, tile_m), matrix, tile_n).emit()
        return b.finish()

    def _shares_columns(self, problem: ContractProblem) -> bool:
        """Adjacent workgroups run on one core, so they share a block of the larger operand."""
        _, m, n, k = problem.shape
        return n * k > m * problem.lhs_run

    def _estimate(
        self, problem: ContractProblem, target: Target, c: CpuCosts, tiles: int, rows: float, loading: float
    ) -> float:
        """For that many tiles of that many `rows` on average, which take `loading` cycles to get ready."""
        (batch, _, n, k), lanes = problem.shape, lanes_of(target, problem.dtype)
        steps, columns = ceil_div(k, self.block_k), ceil_div(n, self.block_n)
        calls = steps * rows / self.mr * ceil_div(n, self.nr * lanes) / columns
        vectors = k * self.block_n / lanes
        cycles = loading + calls * c.microkernel(target, self.mr, self.nr, k / steps)
        fetches = 1 / tiles if steps == 1 and (columns == 1 or self._shares_columns(problem)) else 1
        cycles += fetches * vectors * target.vector_bytes / c.l3_bytes_per_cycle / 2
        if self.packs_columns(problem, target):
            cycles += vectors * c.copy(problem.dtype) * (1 if problem.transposed[1] else 2)
        return c.launch(target, batch * tiles * columns, cycles)

    def packs_columns(self, problem: ContractProblem, target: Target) -> bool:
        """Columns that are not in panels would crowd into a few of a cache's sets, which matters if they are reused."""
        step, lanes = vector_stride(problem.rhs, target), lanes_of(target, problem.dtype)
        return step is None or (step > 4 * lanes and self.tile_rows() > self.mr)


def column_blocks(problem: ContractProblem, target: Target, nr: int) -> list[tuple[int, int]]:
    """The choices of `block_n`, each with the most that `block_k` may then be."""
    lanes = lanes_of(target, problem.dtype)
    blocks = {balanced_tile(problem.shape.n, count * nr * lanes, nr * lanes) for count in (1, 2, 4)}
    return [(block_n, _BLOCK_VECTORS * lanes // block_n) for block_n in sorted(blocks)]


def stores_columns(problem: ContractProblem) -> bool:
    """Whether the result is column-major, as a channels-first image is, and tall enough to transpose in blocks."""
    _, row, column, _ = problem.store.parameters
    indices = [store.place.index for store in problem.store.stores]
    return row.capacity >= _LEAST_TRANSPOSED and all(stride(x, row) == 1 != (stride(x, column) or 1) for x in indices)


class _Tile:
    """The code of one workgroup."""

    def __init__(
        self, b: Builder, problem: ContractProblem, s: CpuMainloop, rows: RowTile, matrix: Expr, tile_n: Expr
    ) -> None:
        self._b, self._problem, self._s, self._rows, self._matrix = b, problem, s, rows, matrix
        self._dtype, self._lanes = problem.dtype.arithmetic, lanes_of(b.target, problem.dtype)
        self._tile_n, self._steps = tile_n, larger(ceil_div(problem.extents[3], s.block_k), 1)
        packs = s.packs_columns(problem, b.target)
        self._packed = PackedTile(b, "columns", self._dtype, s.block_k, s.block_n) if packs else None

    def emit(self) -> None:
        b, s, rows, (_, _, n, k) = self._b, self._s, self._rows, self._problem.domain
        width, transposes = s.nr * self._lanes, rows.first is not None and stores_columns(self._problem)
        keeps_tile = transposes or capacity(self._steps) > 1
        shape = (round_up(s.tile_rows(), s.mr), s.block_n) if keeps_tile else (s.mr, width)
        sums, microkernel = PackedTile(b, "sums", self._dtype, *shape), Microkernel(b, self._dtype, s.mr, s.nr)
        columns = trimmed(b, round_up(n, width), self._tile_n * s.block_n, s.block_n)
        for step in b.serial(self._steps):
            count = trimmed(b, k, step * s.block_k, s.block_k, may_be_empty=as_expr(k).lo == 0)
            rows.begin_step(step)
            self._pack_columns(step, count)
            for i in b.serial(ceil_div(rows.count, s.mr)):
                # Rows past the end repeat the last one, and store nothing.
                lhs = [rows.elements(clamped(b, i * s.mr + r, rows.count)) for r in range(s.mr)]
                for j in b.serial(columns // width):
                    block = sums.from_corner(i * s.mr, j * width) if keeps_tile else sums
                    places = [block.at(r, v * self._lanes) for r in range(s.mr) for v in range(s.nr)]
                    rhs, ahead = self._columns(step, j), self._ahead(step, i, j)
                    left, finishes = self._tile_n * s.block_n + j * width, step.equals(self._steps - 1)
                    with b.when(finishes):
                        self._prefetch_epilogue(i * s.mr, left)
                    microkernel.clear()
                    with b.when(step > 0):
                        microkernel.load(places)
                    for position in rows.positions(b, count):
                        if ahead:
                            b.emit(Prefetch(ahead(position)))
                        microkernel.update([row(step, position) for row in lhs], rhs(position))
                    microkernel.store(places)
                    if not transposes:
                        with b.when(finishes):
                            self._epilogue(block, i * s.mr, left)
        if transposes:
            self._transposed_epilogue(sums)

    def _pack_columns(self, step: Expr, count: Size) -> None:
        def source(k: Expr, j: Expr) -> Expr:
            index = self._tile_n * self._s.block_n + j, step * self._s.block_k + k
            return masked(self._problem.rhs(self._matrix, *index), inside(index, self._problem.domain[2:]))

        if self._packed:
            self._packed.pack(source, count)

    def _vector(self, number: Expr, k: Expr) -> Load:
        load = stored(self._problem.rhs(self._matrix, number * self._lanes, k))
        assert isinstance(load, Load)
        return load

    def _columns(self, step: Expr, j: Expr) -> Callable[[Expr], list[Load]]:
        """The vectors of one block of columns, for a position within the step. Any past the end repeat the last."""
        s, lanes, packed = self._s, self._lanes, self._packed
        if packed:
            return lambda k: [packed.at(k, (j * s.nr + v) * lanes) for v in range(s.nr)]
        first, vectors = self._tile_n * s.block_n // lanes + j * s.nr, ceil_div(self._problem.domain[2], lanes)
        numbers = [first + v if divides(s.nr, vectors) else clamped(self._b, first + v, vectors) for v in range(s.nr)]
        return lambda k: [self._vector(number, step * s.block_k + k) for number in numbers]

    def _ahead(self, step: Expr, i: Expr, j: Expr) -> Callable[[Expr], Load] | None:
        """What to prefetch at each position. The blocks of rows share out the panels of the next step or tile."""
        b, s, lanes, (_, _, n, k) = self._b, self._s, self._lanes, self._problem.capacities
        shares, small = ceil_div(s.tile_rows(), s.mr) // s.nr, n * k * self._dtype.itemsize < _LEAST_PREFETCHED_BYTES
        if self._packed or small or not shares or not is_weight(self._problem.rhs.value):
            return None
        last = step.equals(self._steps - 1)
        tile = select(last, (self._tile_n + 1) % ceil_div(n, s.block_n), self._tile_n)
        number = clamped(b, tile * (s.block_n // lanes) + j * s.nr + i % s.nr, ceil_div(n, lanes))
        start = self._vector(number, select(last, 0, step + 1) * s.block_k)
        pace = math.ceil(lanes / shares)
        offset = b.let("ahead", start.index + i // s.nr * s.block_k * pace, 2 * start.buffer.size)
        return lambda position: start.buffer[offset + position * pace]

    def _prefetch_epilogue(self, top: Expr, left: Expr) -> None:
        """The lines that it writes, and those of a residual, can arrive while the microkernel runs."""
        b, store, (_, m, n, _) = self._b, self._problem.store, self._problem.shape
        if m * n * self._dtype.itemsize < _LEAST_PREFETCHED_BYTES:
            return
        _, row, column, _ = store.parameters
        accesses = [*(x.place for x in store.stores), *loads(*(x.value for x in store.stores))]
        tiles = [x for x in accesses if row in x.free and stride(x.index, column) == 1 and not loads(x.index)]
        for r in b.serial(trimmed(b, self._rows.count, top, self._s.mr) if tiles else 0):
            at = self._matrix, self._rows.row(top + r), left
            for access in tiles:
                start = substitute(access.index, dict(zip(store.parameters, at, strict=False)))
                for offset in range(0, self._s.nr * self._lanes, SHARED_ALIGNMENT // access.dtype.itemsize):
                    b.emit(Prefetch(access.buffer[start + offset]))

    def _epilogue(self, sums: PackedTile, top: Expr, left: Expr) -> None:
        """For one block of the microkernel."""
        b, s, lanes, n = self._b, self._s, self._lanes, self._problem.domain[2]

        def store(row: Expr, r: Expr, column: Expr, start: Expr, width: int, *, checked: bool = False) -> None:
            elem = b.var("elem", width)
            exists = start + elem < n if checked else TRUE
            total = sums.at(r, column + elem)
            write(b, self._problem.store(self._matrix, row, start + elem, total, where=exists), elem)

        whole, tail = divmod(static(n), lanes) if is_static(n) else (ceil_div(n, lanes), 0)
        vectors = trimmed(b, whole, left // lanes, s.nr, may_be_empty=tail > 0)
        for r in b.serial(trimmed(b, self._rows.count, top, s.mr)):
            row = self._rows.row(top + r)
            for v in b.serial(vectors if whole != 0 else 0):
                start = b.let("vector", left // lanes + v, whole) * lanes
                store(row, r, v * lanes, start, lanes, checked=not is_static(n))
            if tail:
                with b.when(left + s.nr * lanes > n):
                    store(row, r, as_expr(whole % s.nr * lanes), as_expr(whole * lanes), tail)

    def _transposed_epilogue(self, sums: PackedTile) -> None:
        """For the whole tile, whose columns are stored as lines."""
        b, s, rows, lanes, (_, m, n, _) = self._b, self._s, self._rows, self._lanes, self._problem.domain
        assert rows.first is not None
        left, down, across = self._tile_n * s.block_n, b.var("down", lanes), b.var("across", lanes)
        for j in b.serial(ceil_div(trimmed(b, n, left, s.block_n), lanes)):
            for i in b.serial(ceil_div(rows.count, lanes)):
                row, column = i * lanes + across, j * lanes + down
                index = rows.first + row, left + column
                stores = self._problem.store(self._matrix, *index, sums.at(row, column), where=inside(index, (m, n)))
                write_transposed(b, stores, down, across)
