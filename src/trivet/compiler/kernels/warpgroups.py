"""What the loops for a chip with warpgroups share: roles, the channels between them, and the warpgroup's product.

One thread, the producer, has the copy engine fill rings of tiles. Consumer warpgroups multiply them where they lie.
A workgroup stays for many tiles of the result, so that its rings never drain.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from trivet.compiler.ir import F32, ZERO, Apply, Buffer, Const, DType, Expr, Load, round_up
from trivet.compiler.ir import warpgroups as w
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Barrier
from trivet.compiler.kernels.product import Arithmetic, InLanes, Share
from trivet.compiler.kernels.tiles import Tile
from trivet.targets import Target

SLAB = 64
"""The rows of one product of a warpgroup."""

_REGISTER_FILE = 65536
_PRODUCER_REGISTERS = 32
_OVERHEAD_REGISTERS = 40  # What a consumer needs beside its operands and sums.
_RESERVED_BYTES = 1024  # The driver keeps this much of each workgroup's shared memory,
_LOOSE_BYTES = 1536  # and this is room for signals and alignment.


@dataclass(frozen=True)
class Crew:
    """A workgroup's warpgroups, and their share of a processor."""

    consumers: int
    occupancy: int  # Workgroups on each processor.
    held: int  # The registers that a consumer fills with operands and sums,
    widest: int  # and those that one product takes.

    @property
    def moves_registers(self) -> bool:
        """Whether the consumers need the producer's registers. Only a whole warpgroup can give them up."""
        return self.held + _OVERHEAD_REGISTERS > self._even_registers

    @property
    def subgroups(self) -> int:
        return 4 * self.consumers + (4 if self.moves_registers else 1)

    @property
    def fits(self) -> bool:
        if self.consumers > 4 or self.widest + _OVERHEAD_REGISTERS - 8 > self._even_registers:
            return False  # ptxas wants room for each product before any registers have moved.
        movable = self.occupancy == 1 and self.consumers > 1
        return self.held + _OVERHEAD_REGISTERS <= (self._moved_registers if movable else self._even_registers)

    def shared_bytes(self, target: Target) -> int:
        """What a workgroup may spend on tiles."""
        return (target.shared_bytes + _RESERVED_BYTES) // self.occupancy - _RESERVED_BYTES - _LOOSE_BYTES

    @property
    def _even_registers(self) -> int:
        """A quarter of a processor has a quarter of its registers, and of its subgroups rounded up."""
        subgroups = round_up((4 * self.consumers + 1) * self.occupancy, 4)
        return min(255, _REGISTER_FILE // (32 * subgroups) // 8 * 8)

    @property
    def _moved_registers(self) -> int:
        return (self._even_registers * (self.consumers + 1) - _PRODUCER_REGISTERS) // self.consumers // 8 * 8

    def emit(
        self,
        b: Builder,
        set_up: Callable[[], None],
        produce: Callable[[], None],
        consume: Callable[[Expr], None],
    ) -> None:
        """The producer's subgroup sets up signals, and then the roles part. A consumer gets its subgroup's number."""
        subgroup, producer = b.var("subgroup", self.subgroups), 4 * self.consumers
        b.emit(w.Uniform(subgroup, b.subgroup))
        with b.when(subgroup.equals(producer)):
            with b.when(b.lane.equals(0)):
                for number in range(len(b.maps)):
                    b.emit(w.PrefetchTensorMap(number))
            set_up()
            b.emit(w.MbarrierInitFence())
        b.barrier()
        if b.cluster > 1:
            b.emit(Barrier("cluster"))
        with b.when(subgroup >= producer):
            if self.moves_registers:
                b.emit(w.SetMaxRegisters(_PRODUCER_REGISTERS, more=False))
            with b.when(b.thread.equals(producer * b.target.subgroup)):
                produce()
            b.emit(w.Exit())
        if self.moves_registers:
            b.emit(w.SetMaxRegisters(self._moved_registers, more=True))
        consume(b.let("consumer", subgroup, producer))


class Channel:
    """The signals of a ring, whose stages carry `steps` numbered loads in turn.

    Each is released by `readers` subgroups, in each of the `members` of the cluster that get the same loads.
    """

    def __init__(self, b: Builder, stages: int, steps: int, readers: int, members: int = 1) -> None:
        self._b, self._stages, self._readers, self._members = b, stages, readers, members
        self.released = steps > stages or members > 1
        self._signals = b.shared("signals", DType.U64, 2 * stages)

    def set_up(self) -> None:
        b = self._b
        with b.when(b.lane < self._stages):
            stage = b.let("stage", b.lane, self._stages)
            b.emit(w.MbarrierInit(self.full(stage), 1))
            if self.released:
                b.emit(w.MbarrierInit(self._empty(stage), self._readers * self._members))

    def full(self, step: Expr) -> Load:
        """The signal that a step's copies count towards."""
        return self._signals[step % self._stages]

    def acquire(self, step: Expr, nbytes: int) -> None:
        """The producer waits until a step's stage is free, and says how much it will copy there."""
        if step.hi >= self._stages:
            self._await_release(step)
        self._b.emit(w.MbarrierArrive(self.full(step), Const(nbytes)))

    def receive(self, step: Expr) -> None:
        self._b.emit(w.MbarrierWait(self.full(step), step // self._stages))

    def release(self, step: Expr) -> None:
        b = self._b
        if self.released:
            with b.when(b.lane < self._members):
                b.emit(w.MbarrierArrive(self._empty(step), member=b.lane if self._members > 1 else None))

    def drain(self, steps: Expr) -> None:
        """The producer stays until the cluster has released its last steps, or an arrival might find it gone."""
        for later in self._b.serial(self._stages if self._members > 1 else 0):
            self._await_release(steps + later)

    def _await_release(self, step: Expr) -> None:
        if self.released:
            self._b.emit(w.MbarrierWait(self._empty(step), step // self._stages - 1))

    def _empty(self, step: Expr) -> Load:
        return self._signals[self._stages + step % self._stages]


def turns(tiles: int, first: Expr, stride: int) -> Expr:
    """How many tiles there are from number `first` on, taking one in `stride`."""
    return (tiles - first + stride - 1) // stride


class GroupProduct(InLanes):
    """A warpgroup multiplies slabs, of which each subgroup gets 16 rows, laid out as its own matrix unit's would be."""

    def __init__(self, b: Builder, dtype: DType, subgroup: Expr, slabs: int, columns: int) -> None:
        self._first_row = subgroup // 4 * slabs * SLAB
        share = Share(self._first_row + subgroup % 4 * 16, ZERO, 16 * slabs, columns)
        super().__init__(b, Arithmetic.of(b.target, dtype), columns, share)

    def row(self, i: Expr) -> Expr:
        return super().row(i) + i // 2 * (SLAB - 16)

    def begin(self) -> None:
        self._b.emit(w.FenceOperands(self._cells))
        self._b.emit(w.WgmmaFence())

    def multiply(self, lhs: Tile | Buffer, rhs: Tile, *, left: Expr = ZERO, depth: int | None = None) -> None:
        """Start to add the product of the first `depth` of two tiles. A narrow `rhs` gives the columns from `left`."""
        b, shape = self._b, rhs.shape
        columns = min(shape.rows, self._columns)
        for step in b.unrolled((depth or shape.depth) // 16):
            for slab in b.unrolled(self._down):
                if isinstance(lhs, Tile):
                    a = lhs.at(self._first_row + slab * SLAB, step * 16)
                else:
                    a = lhs[slab * (lhs.size // self._down) + step * 8]
                c = self.cell(2 * slab, left // 4)
                b.emit(w.Wgmma(c, a, rhs.at(ZERO, step * 16), columns, 2 * shape.length, shape.transposed))

    def commit(self) -> None:
        self._b.emit(w.WgmmaCommit())

    def wait(self, pending: int = 0) -> None:
        self._b.emit(w.WgmmaWait(pending))
        if not pending:
            self._b.emit(w.FenceOperands(self._cells))

    def renew(self) -> None:
        """Add zero to each sum. ptxas would move a rounding of the sum itself before the wait, and then serialise."""
        for i in self._b.vector(self._cells.size):
            self._b.store(self._cells[i], Apply("add", (self._cells[i], Const(0, F32)), F32))
