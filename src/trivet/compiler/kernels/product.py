"""The product of two shared tiles, on any matrix unit.

Each subgroup computes one rectangle of it. However the unit works, a template then sees the same thing: each thread
owns some cells, `cell(i, j)` lying at `row(i)` and `column(j)` of the tile.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from trivet.compiler.ir import TRUE, ZERO, Buffer, DType, Expr, Index, Load, flatten, select, unflatten
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import ClearFragment, Ldmatrix, Mma, MoveFragment
from trivet.compiler.kernels.tiles import Tile, TileShape
from trivet.compiler.kernels.vectors import transfer
from trivet.targets import LaneLayout, MatrixUnit, Target
from trivet.targets.units import element, lane


@dataclass(frozen=True)
class Arithmetic:
    """How a target multiplies operands that are stored in some type."""

    target: Target
    unit: MatrixUnit
    operand: DType  # The type of the tiles.
    result: DType

    @staticmethod
    def of(target: Target, stored: DType) -> Arithmetic:
        unit = target.unit_for(stored.value, stored.arithmetic.value)
        return Arithmetic(target, unit, DType(unit.operand or stored.arithmetic.value), stored.arithmetic)

    @property
    def chained(self) -> bool:
        """Whether one product's result can be the next one's first operand without leaving the registers."""
        return self.unit.instruction and self.unit.layouts is not None and self.unit.layouts.chained

    def lhs(self, rows: int, depth: int, *, transposed: bool = False) -> TileShape:
        """`transposed` says how the operand lies in memory; its tile follows if the unit has no need of its own."""
        return TileShape(self.target, self.operand, rows, depth, transposed)

    def rhs(self, rows: int, depth: int, *, transposed: bool = False) -> TileShape:
        return TileShape(self.target, self.operand, rows, depth, transposed or self.target.is_cpu)

    def staging(self, subgroups: int) -> TileShape:
        """Room for each subgroup to put one accumulator fragment down."""
        return TileShape(self.target, self.result, subgroups * self.unit.m, self.unit.n)

    def shared_bytes(self, subgroups: int) -> int:
        """What a GPU's product needs, beside its operands."""
        return 0 if self.unit.layouts else self.staging(subgroups).nbytes

    def fragment_registers(self, rows: int, columns: int) -> int:
        """About how many registers a thread needs for the operands of its subgroup's rectangle."""
        unit, layouts = self.unit, self.unit.layouts
        if layouts is None:
            return 0  # The driver's affair; it has been seen to find room.
        elements = rows // unit.m * layouts.a.elements + columns // unit.n * layouts.b.elements
        return elements * self.operand.itemsize // 4

    def feed_registers(self, elements: int, threads: int) -> float:
        """And for tiles on their way to shared memory: for the data and its addresses, or for the addresses alone."""
        return elements * self.operand.itemsize / (4 * threads) * (1 if self.target.async_copy else 1.95)

    def product(self, b: Builder, rows: int, columns: int, subgroups_n: int = 1) -> Product:
        """A product for the whole workgroup, whose subgroups lie `subgroups_n` to a row."""
        kind = InLanes if self.unit.layouts else _InCache if b.target.is_cpu else _Opaque
        height, width = rows // (b.threads // self.unit.lanes // subgroups_n), columns // subgroups_n
        top, left = b.subgroup // subgroups_n * height, b.subgroup % subgroups_n * width
        return kind(b, self, columns, Share(top, left, height, width))


class Share(NamedTuple):
    """The rectangle of a tile that one subgroup computes."""

    top: Expr
    left: Expr
    height: int
    width: int


class Product(ABC):
    """Call `clear`, then `accumulate` for each pair of tiles, then `finish`; the cells then hold the result."""

    in_place: ClassVar[bool] = True  # The cells hold the sums all along.

    def __init__(self, b: Builder, arithmetic: Arithmetic, columns: int, share: Share) -> None:
        self._b, self._arithmetic, self._columns = b, arithmetic, columns
        self._unit = unit = arithmetic.unit
        self.operand = arithmetic.operand
        self._top, self._left = share.top, share.left
        self._down, self._along = share.height // unit.m, share.width // unit.n  # Fragments of a subgroup.
        self._layout = unit.layouts.c if unit.layouts else _any_layout(unit)
        self.across = self._layout.column[0].size  # Adjacent lanes that share a row.
        self.run = unit.n // self.across  # Adjacent cells that one lane has of each fragment.
        self._height = self._layout.elements // self.run  # Rows that one lane has of each fragment.
        self.rows, self.columns = self._down * self._height, self._along * self.run  # Cells of one thread.

    def row(self, i: Expr) -> Expr:
        within, _ = self._layout.locate(self._b.lane, i % self._height * self.run)
        return self._top + i // self._height * self._unit.m + within

    def column(self, j: Expr) -> Expr:
        _, within = self._layout.locate(self._b.lane, j % self.run)
        return self._left + j // self.run * self._unit.n + within

    def gather(self, column: Expr, count: int) -> Expr:
        """A permutation of the tile's columns, after which a thread's cells lie `count` together in each row."""
        fragments = max(1, count // self.run)
        blocks = self._columns // (fragments * self._unit.n)
        block, fragment, owner, within = unflatten(column, (blocks, fragments, self.across, self.run))
        return flatten((block, owner, fragment, within), (blocks, self.across, fragments, self.run))

    def cell(self, i: Expr, j: Expr) -> Load:
        fragment = i // self._height * self._along + j // self.run
        return self._cells[fragment * self._layout.elements + i % self._height * self.run + j % self.run]

    @abstractmethod
    def clear(self) -> None: ...

    @abstractmethod
    def accumulate(self, lhs: Tile, rhs: Tile) -> None: ...

    def finish(self) -> None:  # noqa: B027 (most products have nothing left to do)
        pass

    @functools.cached_property
    def _cells(self) -> Buffer:
        return self._b.private("sum", self._arithmetic.result, self.rows * self.columns)

    def _steps(self, tile: Tile) -> Iterator[Expr]:
        """The loop over a tile's depth. Unrolling it pays only if registers are left to load the next step into."""
        loop = self._b.unrolled if self._b.target.registers >= 128 else self._b.serial
        return loop(tile.shape.depth // self._unit.k)

    def _fragments(self, role: Literal["a", "b", "c"], count: int) -> Buffer:
        dtype = self._arithmetic.result if role == "c" else self._arithmetic.operand
        return self._b.private(role, dtype, count, (self._unit, role))

    def _multiply_fragments(self, sums: Buffer, along: int, lhs: Tile, rhs: Tile, corner: Index) -> None:
        """One step of an opaque unit, for a block of accumulators with `along` in a row."""
        b, unit, (top, left, k) = self._b, self._unit, corner
        row, columns = self._fragments("a", 1)[0], self._fragments("b", along)
        for j in range(along):
            b.emit(MoveFragment(columns[j], rhs.at(left + j * unit.n, k), rhs.shape.stride, rhs.shape.transposed))
        for i in range(sums.size // along):
            b.emit(MoveFragment(row, lhs.at(top + i * unit.m, k), lhs.shape.stride, lhs.shape.transposed))
            for j in range(along):
                b.emit(Mma(unit, sums[i * along + j], row, columns[j]))


def _any_layout(unit: MatrixUnit) -> LaneLayout:
    """A way to deal out the cells of a fragment whose true layout is hidden."""
    across = max(1, unit.lanes // unit.m)
    down = unit.lanes // across
    run = unit.n // across
    return LaneLayout((element(unit.m // down, run), lane(down, across)), (lane(across), element(run)))


class InLanes(Product):
    """The unit's lane layouts are known, so fragments are plain registers and the cells are the accumulators."""

    def clear(self) -> None:
        self._b.fill(self._cells, 0)

    def rounded(self) -> Buffer:
        """The cells as the first operand of another product, for a unit whose layouts are `chained`."""
        operand = self._b.private("operand", self._arithmetic.operand, self._cells.size)
        for i in self._b.vector(operand.size):
            self._b.store(operand[i], self._cells[i])
        return operand

    def accumulate(self, lhs: Tile | Buffer, rhs: Tile) -> None:
        b, unit, layouts = self._b, self._unit, self._unit.layouts
        assert layouts is not None
        for step in self._steps(rhs):
            left = self._load(lhs, layouts.a, self._top, self._down, step * unit.k) if isinstance(lhs, Tile) else lhs
            start = step * layouts.a.elements if left is lhs else ZERO
            right = self._load(rhs, layouts.b, self._left, self._along, step * unit.k)
            for i in b.unrolled(self._down):
                for j in b.unrolled(self._along):
                    c = self.cell(i * self._height, j * self.run)
                    first_a, first_b = start + i * (left.size // self._down), j * layouts.b.elements
                    if unit.instruction:
                        b.emit(Mma(unit, c, left[first_a], right[first_b]))
                    else:
                        for k in b.unrolled(unit.k):
                            b.store(c, c + left[first_a + k] * right[first_b + k])

    def _load(self, tile: Tile, layout: LaneLayout, top: Expr, fragments: int, k: Expr) -> Buffer:
        """This lane's elements of a column of fragments."""
        b = self._b
        registers = b.private("fragments", tile.shape.dtype, fragments * layout.elements)

        def locate(lane: Expr, register: Expr) -> tuple[Expr, Expr]:
            row, column = layout.locate(lane, register % layout.elements)
            return top + register // layout.elements * layout.shape[0] + row, k + column

        register = b.var("element", registers.size)
        if self._unit.ldmatrix:  # Each pair of registers is this lane's share of a block, whose corner is lane 0's.
            count = math.gcd(registers.size // 2, 4)
            for first in b.unrolled(registers.size // 2 // count):
                row, column = locate(ZERO, (first * count + b.lane // 8 % count) * 2)
                line = tile.at(row, column + b.lane % 8) if tile.shape.transposed else tile.at(row + b.lane % 8, column)
                b.emit(Ldmatrix(registers[first * count * 2], line, count, tile.shape.transposed))
        else:
            transfer(b, registers[register], tile.at(*locate(b.lane, register)), register)
        if (shown := tile.shows(locate(b.lane, register)[1])) is not TRUE:
            for _ in b.unrolled(register):
                b.store(registers[register], select(shown, registers[register], 0))
        return registers


class _Opaque(Product):
    """Fragments can't be indexed, so at the end each passes through shared memory on its way to the cells."""

    in_place = False

    @functools.cached_property
    def _sums(self) -> Buffer:
        return self._fragments("c", self._down * self._along)

    def clear(self) -> None:
        for i in range(self._sums.size):
            self._b.emit(ClearFragment(self._sums[i]))

    def accumulate(self, lhs: Tile, rhs: Tile) -> None:
        for step in self._steps(rhs):
            self._multiply_fragments(self._sums, self._along, lhs, rhs, (self._top, self._left, step * self._unit.k))

    def finish(self) -> None:
        b, unit, elements = self._b, self._unit, self._layout.elements
        staging = self._arithmetic.staging(b.threads // unit.lanes).allocate(b, "staging")
        top, element = b.subgroup * unit.m, b.var("element", elements)
        row, column = self._layout.locate(b.lane, element)
        for i in range(self._sums.size):
            b.emit(MoveFragment(staging.at(top, ZERO), self._sums[i], staging.shape.stride))
            b.barrier("subgroup")
            transfer(b, self._cells[i * elements + element], staging.at(top + row, column), element)
            b.barrier("subgroup")


@functools.cache
def register_block(down: int, along: int, registers: int) -> tuple[int, int]:
    """The block of accumulators that tiles `down` by `along` fragments with the most multiply-adds for each load."""
    blocks = [
        (i, j)
        for i in range(1, min(down, registers) + 1)
        for j in range(1, min(along, registers) + 1)
        if down % i == along % j == 0 and i * j + j + 1 <= registers
    ]
    return max(blocks, key=lambda block: (math.prod(block) / sum(block), block[0]))


class _InCache(Product):
    """One thread has the whole tile, which is more than its registers hold. It takes one block of it at a time."""

    @functools.cached_property
    def _result(self) -> Tile:
        return TileShape(self._b.target, self._arithmetic.result, self.rows, self.columns).allocate(self._b, "sums")

    def cell(self, i: Expr, j: Expr) -> Load:
        return self._result.at(i, j)

    def clear(self) -> None:
        self._b.fill(self._result.buffer, 0)

    def accumulate(self, lhs: Tile, rhs: Tile) -> None:
        b, unit, stride = self._b, self._unit, self._result.shape.stride
        down, along = register_block(self._down, self._along, b.target.registers)
        sums = self._fragments("c", down * along)
        for j in b.serial(self._along // along):
            for i in b.serial(self._down // down):
                top, left = i * down * unit.m, j * along * unit.n
                places = [self.cell(top + n // along * unit.m, left + n % along * unit.n) for n in range(sums.size)]
                for n, place in enumerate(places):
                    b.emit(MoveFragment(sums[n], place, stride))
                for step in self._steps(rhs):
                    self._multiply_fragments(sums, along, lhs, rhs, (top, left, step * unit.k))
                for n, place in enumerate(places):
                    b.emit(MoveFragment(place, sums[n], stride))
