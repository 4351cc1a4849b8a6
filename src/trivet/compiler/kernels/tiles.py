"""Operand tiles in shared memory, and the ring of them that feeds a main loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from trivet.compiler.ir import (
    FALSE,
    TRUE,
    ZERO,
    Buffer,
    DType,
    Expr,
    Load,
    ceil_div,
    flatten,
    guarded,
    round_up,
    substitute,
)
from trivet.compiler.ir.builder import SHARED_ALIGNMENT, Builder
from trivet.compiler.ir.kernel import CpAsyncCommit, CpAsyncWait, Store
from trivet.compiler.kernels.problem import Loader
from trivet.compiler.kernels.vectors import fetch, is_weight, steps_by_one, transfer, width, write
from trivet.targets import Target
from trivet.targets.tensor_map import SWIZZLE_BYTES


def lies_transposed(operand: Loader) -> bool:
    """Whether an operand, loaded by batch, row and depth, runs in memory along its rows."""
    _, row, k = operand.parameters
    return steps_by_one(operand.value, row) and not steps_by_one(operand.value, k)


@dataclass(frozen=True)
class TileShape:
    """`rows` by `depth` elements, in lines that run along the depth, or along the rows if `transposed`."""

    target: Target
    dtype: DType
    rows: int
    depth: int
    transposed: bool = False
    swizzled: bool = False  # As a copy engine leaves it: no padding, and only every eighth line has a plain address.

    @property
    def lines(self) -> int:
        return self.depth if self.transposed else self.rows

    @property
    def length(self) -> int:
        return self.rows if self.transposed else self.depth

    @property
    def stride(self) -> int:
        """Lines are an odd number of accesses apart, which spreads them over the banks, or over a cache's sets."""
        if self.swizzled:
            return self.length
        access = (SHARED_ALIGNMENT if self.target.is_cpu else self.target.vector_bytes) // self.dtype.itemsize
        return (ceil_div(self.length, access) | 1) * access

    @property
    def size(self) -> int:
        return self.lines * self.stride

    @property
    def nbytes(self) -> int:
        return round_up(self.size * self.dtype.itemsize, SHARED_ALIGNMENT)

    def allocate(self, b: Builder, name: str, slots: int = 1) -> Tile:
        alignment = SWIZZLE_BYTES if self.swizzled else SHARED_ALIGNMENT
        return Tile(self, b.shared(name, self.dtype, slots * self.size, alignment), ZERO)


@dataclass(frozen=True)
class Tile:
    shape: TileShape
    buffer: Buffer
    start: Expr

    def at(self, row: Expr, k: Expr) -> Load:
        line, position = (k, row) if self.shape.transposed else (row, k)
        return self.buffer[self.start + line * self.shape.stride + position]

    def shows(self, k: Expr) -> Expr:
        """Whether the elements at this depth count. A product takes the others as zeros, whatever lies there."""
        return TRUE

    def slot(self, number: Expr) -> Tile:
        return replace(self, start=number * self.shape.size)


class Feed:
    """Fills a tile, the whole workgroup sharing the work. `source(step, row, k)` gives the elements of each step."""

    def __init__(self, b: Builder, tile: Tile, steps: int, source: Callable[[Expr, Expr, Expr], Expr]) -> None:
        self.b, self.tile = b, tile
        shape = tile.shape
        lanes = math.gcd(shape.length, b.target.vector_bytes // shape.dtype.itemsize)
        vectors = shape.length // lanes
        # One thread goes line by line, so that what a line's vectors have in common is computed once.
        turns = (shape.lines, vectors) if b.target.is_cpu else (ceil_div(shape.lines * vectors, b.threads),)
        self._step = b.var("step", steps)
        self._turns = [b.var("turn", extent) for extent in turns]
        self._lane = b.var("lane", lanes)
        task = flatten(self._turns, turns) * b.threads + b.thread
        line, position = task // vectors, task % vectors * lanes + self._lane
        self._row, self._k = (position, line) if shape.transposed else (line, position)
        self._needed = line < shape.lines
        self._value = source(self._step, self._row, self._k).to(shape.dtype)
        self.weights = is_weight(self._value)
        self.background = (
            b.target.async_copy
            and isinstance(self._value, Load)
            and width(b.target, self._lane, self._value) * shape.dtype.itemsize >= 4
        )

    def start(self, step: Expr, slot: Expr) -> Callable[[], None]:
        """Begin to fill a slot. Other work may come between this and the call of the function that it returns."""
        b, lane = self.b, self._lane
        place = self.tile.slot(slot).at(self._row, self._k)
        value = substitute(self._value, {self._step: step})

        def finish() -> None:
            for _ in b.nest(*self._turns):
                with b.when(self._needed):
                    if self.background and isinstance(value, Load):
                        transfer(b, place, value, lane, background=True)
                    else:
                        write(b, [Store(place, value)], lane)

        if self.background or b.target.is_cpu:
            finish()
            return lambda: None
        (value,) = fetch(b, [guarded(value, self._needed)], lane, *self._turns)
        return finish


def slots(stages: int, steps: int) -> int:
    """How many tiles a ring needs."""
    return min(stages, steps)


class Ring:
    """A main loop whose loads run ahead of its arithmetic.

    Background copies run `stages - 1` steps ahead. Loads through registers run one step ahead, even with one stage.
    Call `load_weights`, wait for the inputs, call `load_inputs`, and then iterate.
    """

    def __init__(self, b: Builder, feeds: Sequence[Feed], steps: int, stages: int) -> None:
        self._b, self._feeds, self._steps = b, feeds, steps
        self._slots = slots(stages, steps)
        self._early = [feed for feed in feeds if feed.weights and b.target.dependent_launch]
        if b.target.is_cpu or any(feed.background for feed in feeds):
            self._ahead = steps if self._slots == steps else stages - 1
        else:
            self._ahead = 1

    def load_weights(self) -> None:
        for step in self._b.serial(self._ahead):
            _fill(self._early, step, step)

    def load_inputs(self) -> None:
        for step in self._b.serial(self._ahead):
            _fill([feed for feed in self._feeds if feed not in self._early], step, step)
            self._commit()

    def __iter__(self) -> Iterator[tuple[Expr, Expr]]:
        """Open the loop's body, giving the step and the slot that holds its tiles."""
        b = self._b
        for step in b.serial(self._steps):
            if not self._ahead:
                b.barrier()
                _fill(self._feeds, step, ZERO)
                self._commit()
            if b.target.async_copy:
                b.emit(CpAsyncWait(max(self._ahead - 1, 0)))
            b.barrier()  # This step's tiles have landed, and the last step's are free.
            later = step + self._ahead
            more = later < self._steps if self._ahead else FALSE
            with b.when(more):
                finishers = [feed.start(later, later % self._slots) for feed in self._feeds if more is not FALSE]
            if self._ahead:
                self._commit()
            yield step, step % self._slots
            with b.when(more):
                if self._slots == 1:
                    b.barrier()
                for finish in finishers:
                    finish()

    def _commit(self) -> None:
        if self._b.target.async_copy:
            self._b.emit(CpAsyncCommit())


def _fill(feeds: Sequence[Feed], step: Expr, slot: Expr) -> None:
    """Start all the loads before waiting for any."""
    for finish in [feed.start(step, slot) for feed in feeds]:
        finish()
