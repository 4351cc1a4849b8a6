"""The product of two shared tiles, on any matrix unit.

Each subgroup computes one rectangle of it. However the unit works, a template then sees the same thing: each thread
owns some cells, `cell(i, j)` lying at `row(i)` and `column(j)` of the tile.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from trivet.ir import ZERO, Buffer, DType, Expr, Load
from trivet.ir.builder import Builder
from trivet.ir.kernel import ClearFragment, LoadBlocks, MoveFragment, MultiplyAdd
from trivet.kernels.tiles import Tile, TileShape
from trivet.kernels.vectors import transfer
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

    def lhs(self, rows: int, depth: int, *, transposed: bool = False) -> TileShape:
        """`transposed` says how the operand lies in memory; its tile follows if the unit has no need of its own."""
        return TileShape(self.target, self.operand, rows, depth, transposed)

    def rhs(self, rows: int, depth: int, *, transposed: bool = False) -> TileShape:
        return TileShape(self.target, self.operand, rows, depth, transposed or self.target.serial)

    def shared_bytes(self, rows: int, columns: int) -> int:
        """What a product of this size needs, beside its operands."""
        return 0 if self.unit.layouts else TileShape(self.target, self.result, rows, columns).nbytes

    def product(self, b: Builder, rows: int, columns: int, subgroups_n: int = 1) -> Product:
        """A product for the whole workgroup, whose subgroups lie `subgroups_n` to a row."""
        kind = _InLanes if self.unit.layouts else _InCache if b.target.serial else _Opaque
        return kind(b, self, rows, columns, subgroups_n)


class Product(ABC):
    """Call `clear`, then `accumulate` for each pair of tiles, then `finish`; the cells then hold the result."""

    def __init__(self, b: Builder, arithmetic: Arithmetic, rows: int, columns: int, subgroups_n: int) -> None:
        self._b, self._arithmetic, self._tile = b, arithmetic, (rows, columns)
        self._unit = unit = arithmetic.unit
        height, width = rows // (b.threads // unit.lanes // subgroups_n), columns // subgroups_n
        self._top, self._left = b.subgroup // subgroups_n * height, b.subgroup % subgroups_n * width
        self._down, self._along = height // unit.m, width // unit.n  # Fragments of a subgroup.
        self._layout = unit.layouts.c if unit.layouts else _any_layout(unit)
        self.across = self._layout.column[0].size  # Adjacent lanes that share a row.
        self.run = unit.n // self.across  # Adjacent cells that one lane has of each fragment.
        self._height = self._layout.elements // self.run  # Rows that one lane has of each fragment.
        self.rows, self.columns = self._down * self._height, self._along * self.run  # Cells of one thread.
        self._allocate()

    def row(self, i: Expr) -> Expr:
        within, _ = self._layout.locate(self._b.lane, i % self._height * self.run)
        return self._top + i // self._height * self._unit.m + within

    def column(self, j: Expr) -> Expr:
        _, within = self._layout.locate(self._b.lane, j % self.run)
        return self._left + j // self.run * self._unit.n + within

    @abstractmethod
    def _allocate(self) -> None: ...

    @abstractmethod
    def cell(self, i: Expr, j: Expr) -> Load: ...

    @abstractmethod
    def clear(self) -> None: ...

    @abstractmethod
    def accumulate(self, lhs: Tile, rhs: Tile) -> None: ...

    def finish(self) -> None:  # noqa: B027 (most products have nothing to do)
        pass


def _any_layout(unit: MatrixUnit) -> LaneLayout:
    """A way to deal out the cells of a fragment whose true layout is hidden."""
    across = max(1, unit.lanes // unit.m)
    down = unit.lanes // across
    run = unit.n // across
    return LaneLayout((element(unit.m // down, run), lane(down, across)), (lane(across), element(run)))


class _InLanes(Product):
    """The unit's lane layouts are known, so fragments are plain registers and the cells are the accumulators."""

    def _allocate(self) -> None:
        self._c = self._b.private("sum", self._arithmetic.result, self.rows * self.columns)

    def _fragment(self, i: Expr, j: Expr) -> Expr:
        return (i * self._along + j) * self._layout.elements

    def cell(self, i: Expr, j: Expr) -> Load:
        return self._c[self._fragment(i // self._height, j // self.run) + i % self._height * self.run + j % self.run]

    def clear(self) -> None:
        self._b.fill(self._c, 0)

    def accumulate(self, lhs: Tile, rhs: Tile) -> None:
        b, unit, layouts = self._b, self._unit, self._unit.layouts
        assert layouts is not None
        for step in b.unrolled(lhs.shape.depth // unit.k):
            left = self._load(lhs, layouts.a, self._top, self._down, step * unit.k)
            right = self._load(rhs, layouts.b, self._left, self._along, step * unit.k)
            for i in b.unrolled(self._down):
                for j in b.unrolled(self._along):
                    c, first_a, first_b = self._c[self._fragment(i, j)], i * layouts.a.elements, j * layouts.b.elements
                    if unit.instruction:
                        b.emit(MultiplyAdd(unit, c, left[first_a], right[first_b]))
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

        if not self._unit.block_loads:
            register = b.var("element", registers.size)
            transfer(b, registers[register], tile.at(*locate(b.lane, register)), register)
            return registers
        # Each pair of registers is this lane's share of one block, whose corner is lane 0's share.
        count = math.gcd(registers.size // 2, 4)
        for first in b.unrolled(registers.size // 2 // count):
            row, column = locate(ZERO, (first * count + b.lane // 8 % count) * 2)
            line = tile.at(row, column + b.lane % 8) if tile.shape.transposed else tile.at(row + b.lane % 8, column)
            b.emit(LoadBlocks(registers[first * count * 2], line, count, tile.shape.transposed))
        return registers


class _Opaque(Product):
    """Fragments can't be indexed, so the result passes through shared memory, and the cells are there."""

    def _allocate(self) -> None:
        self._result = TileShape(self._b.target, self._arithmetic.result, *self._tile).allocate(self._b, "product")
        self._block = self._block_shape()
        self._c = self._fragments("c", math.prod(self._block))

    def _block_shape(self) -> tuple[int, int]:
        """How many accumulator fragments are in registers at once, down and along."""
        return self._down, self._along

    def _fragments(self, role: Literal["a", "b", "c"], count: int) -> Buffer:
        dtype = self._arithmetic.result if role == "c" else self._arithmetic.operand
        return self._b.private(role, dtype, count, (self._unit, role))

    def _accumulators(self, top: Expr, left: Expr) -> list[tuple[Load, Load]]:
        """Each accumulator of the block with this corner, and its place in the result."""
        down, along = self._block
        return [
            (self._c[i * along + j], self._result.at(top + i * self._unit.m, left + j * self._unit.n))
            for i in range(down)
            for j in range(along)
        ]

    def _multiply(self, lhs: Tile, rhs: Tile, top: Expr, left: Expr, k: Expr) -> None:
        b, unit, (down, along) = self._b, self._unit, self._block
        row, columns = self._fragments("a", 1)[0], self._fragments("b", along)
        for j in range(along):
            b.emit(MoveFragment(columns[j], rhs.at(left + j * unit.n, k), rhs.shape.stride, rhs.shape.transposed))
        for i in range(down):
            b.emit(MoveFragment(row, lhs.at(top + i * unit.m, k), lhs.shape.stride, lhs.shape.transposed))
            for j in range(along):
                b.emit(MultiplyAdd(unit, self._c[i * along + j], row, columns[j]))

    def _save(self, top: Expr, left: Expr) -> None:
        for fragment, place in self._accumulators(top, left):
            self._b.emit(MoveFragment(place, fragment, self._result.shape.stride))

    def cell(self, i: Expr, j: Expr) -> Load:
        return self._result.at(self.row(i), self.column(j))

    def clear(self) -> None:
        for i in range(self._c.size):
            self._b.emit(ClearFragment(self._c[i]))

    def accumulate(self, lhs: Tile, rhs: Tile) -> None:
        for step in self._b.unrolled(lhs.shape.depth // self._unit.k):
            self._multiply(lhs, rhs, self._top, self._left, step * self._unit.k)

    def finish(self) -> None:
        self._b.barrier("subgroup")
        self._save(self._top, self._left)
        self._b.barrier("subgroup")


def register_block(down: int, along: int, registers: int) -> tuple[int, int]:
    """The block of accumulators that tiles `down` by `along` fragments with the most multiply-adds for each load."""
    blocks = [
        (i, j)
        for i in range(1, min(down, registers) + 1)
        for j in range(1, min(along, registers) + 1)
        if down % i == along % j == 0 and i * j + j + 1 <= registers
    ]
    return max(blocks, key=lambda block: (math.prod(block) / sum(block), block[0]))


class _InCache(_Opaque):
    """One thread has the whole tile, which is more than its registers hold. It takes one block of it at a time."""

    def _block_shape(self) -> tuple[int, int]:
        return register_block(self._down, self._along, self._b.target.registers)

    def clear(self) -> None:
        self._b.fill(self._result.buffer, 0)

    def accumulate(self, lhs: Tile, rhs: Tile) -> None:
        b, unit, (down, along) = self._b, self._unit, self._block
        for j in b.serial(self._along // along):
            for i in b.serial(self._down // down):
                top, left = i * down * unit.m, j * along * unit.n
                for fragment, place in self._accumulators(top, left):
                    b.emit(MoveFragment(fragment, place, self._result.shape.stride))
                for step in b.serial(lhs.shape.depth // unit.k):
                    self._multiply(lhs, rhs, top, left, step * unit.k)
                self._save(top, left)

    def finish(self) -> None:
        pass
