"""What Hopper's warp-specialised mainloops share: the warps' roles, the pipeline between them, and `wgmma`.

One producer thread issues the TMA loads that fill a ring of shared tiles, and consumer warpgroups multiply those.
The kernels are persistent: a workgroup computes many tiles of the result, so that its pipeline never drains.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from trivet.compiler.ir import (
    F32,
    ZERO,
    Apply,
    Buffer,
    Const,
    DType,
    Expr,
    Load,
    Size,
    Var,
    flatten,
    round_up,
    unflatten,
)
from trivet.compiler.ir import warpgroups as w
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Barrier
from trivet.compiler.kernels import tf32
from trivet.compiler.kernels.mma import MmaConfig, RegisterMma, SubgroupTile
from trivet.compiler.kernels.occupancy import MAX_THREAD_REGISTERS, REGISTER_FILE, RESERVED_SHARED_BYTES
from trivet.compiler.kernels.tiles import Tile
from trivet.targets import Target

WGMMA_M, WGMMA_K_BYTES = 64, 32
TRANSFORM_THREADS = 96  # All of the producer's warpgroup but the producer's own subgroup.

_PRODUCER_REGISTERS = 32
_OVERHEAD_REGISTERS = 40  # What a consumer needs apart from its operands and accumulators.
_OVERHEAD_BYTES = 1536  # Shared memory for mbarriers and for alignment.


@dataclass(frozen=True)
class WarpRoles:
    """A workgroup's producer and consumers, and their budget of registers and shared memory."""

    consumers: int  # Warpgroups, of four subgroups each.
    occupancy: int  # Workgroups on each processor.
    live_registers: int  # The operands and accumulators of a consumer thread.
    wgmma_registers: int  # The accumulators of one `wgmma` instruction.
    transforms: bool = False  # The rest of the producer's warpgroup works on the tiles before the consumers get them.

    @property
    def reallocates_registers(self) -> bool:
        """Whether the consumers need the producer's registers. For `setmaxnreg`, it must be a whole warpgroup."""
        return self.live_registers + _OVERHEAD_REGISTERS > self._launch_registers

    @property
    def subgroups(self) -> int:
        return 4 * self.consumers + (4 if self.reallocates_registers or self.transforms else 1)

    @property
    def fits(self) -> bool:
        if self.consumers > 4 or self.wgmma_registers + _OVERHEAD_REGISTERS - 8 > self._launch_registers:
            return False  # ptxas checks each `wgmma` against the registers at launch, whatever `setmaxnreg` adds.
        available = self._consumer_registers if self.occupancy == 1 and self.consumers > 1 else self._launch_registers
        return self.live_registers + _OVERHEAD_REGISTERS <= available

    def shared_bytes(self, target: Target) -> int:
        """What a workgroup may spend on tiles."""
        return (target.shared_bytes + RESERVED_SHARED_BYTES) // self.occupancy - RESERVED_SHARED_BYTES - _OVERHEAD_BYTES

    @property
    def _launch_registers(self) -> int:
        """Each thread's registers at launch. An SM's four partitions each have a quarter of the register file."""
        subgroups = round_up((4 * self.consumers + (4 if self.transforms else 1)) * self.occupancy, 4)
        return min(MAX_THREAD_REGISTERS, REGISTER_FILE // (32 * subgroups) // 8 * 8)

    @property
    def _consumer_registers(self) -> int:
        """A consumer thread's registers after `setmaxnreg`."""
        return (self._launch_registers * (self.consumers + 1) - _PRODUCER_REGISTERS) // self.consumers // 8 * 8

    def emit(
        self,
        b: Builder,
        init: Callable[[], None],
        produce: Callable[[], None],
        consume: Callable[[Expr], None],
        transform: Callable[[Expr], None] | None = None,
    ) -> None:
        """The producer's subgroup initialises the mbarriers, and the roles branch.

        `consume` gets the number of its subgroup, and `transform` that of its thread.
        """
        subgroup, producer = b.var("subgroup", self.subgroups), 4 * self.consumers
        b.emit(w.Uniform(subgroup, b.subgroup))
        with b.when(subgroup.equals(producer)):
            with b.when(b.lane.equals(0)):
                for number in range(len(b.maps)):
                    b.emit(w.PrefetchTensorMap(number))
            init()
            b.emit(w.MbarrierInitFence())
        b.barrier()
        if b.cluster > 1:
            b.emit(Barrier("cluster"))
        with b.when(subgroup >= producer):
            if self.reallocates_registers:
                b.emit(w.SetMaxRegisters(_PRODUCER_REGISTERS, more=False))
            with b.when(b.thread.equals(producer * b.target.subgroup)):
                produce()
            if transform:
                with b.when(subgroup > producer):
                    transform(b.let("helper", b.thread - (producer + 1) * b.target.subgroup, TRANSFORM_THREADS))
            b.emit(w.Exit())
        if self.reallocates_registers:
            b.emit(w.SetMaxRegisters(self._consumer_registers, more=True))
        consume(b.let("consumer", subgroup, producer))


class TmaPipeline:
    """A full and an empty mbarrier for each stage of a ring, as in CUTLASS's `PipelineTmaAsync`.

    Its `steps` use the stages in turn. A stage is empty again once `readers` subgroups have released it, in each of
    the `multicast` workgroups that get the same loads.
    """

    def __init__(self, b: Builder, stages: int, steps: int, readers: int, multicast: int = 1) -> None:
        self._b, self._stages, self._readers, self._multicast = b, stages, readers, multicast
        self.needs_release = steps > stages or multicast > 1
        self._mbarriers = b.shared("mbarriers", DType.U64, 2 * stages)

    def init(self) -> None:
        b = self._b
        with b.when(b.lane < self._stages):
            stage = b.let("stage", b.lane, self._stages)
            b.emit(w.MbarrierInit(self.full(stage), 1))
            if self.needs_release:
                b.emit(w.MbarrierInit(self._empty(stage), self._readers * self._multicast))

    def full(self, step: Expr) -> Load:
        """The mbarrier on which a step's TMA loads complete."""
        return self._mbarriers[step % self._stages]

    def producer_acquire(self, step: Expr, nbytes: int) -> None:
        """Wait until the step's stage is empty, and tell its full mbarrier how many bytes to expect."""
        if step.hi >= self._stages:
            self._wait_empty(step)
        self._b.emit(w.MbarrierArrive(self.full(step), Const(nbytes)))

    def consumer_wait(self, step: Expr) -> None:
        self._b.emit(w.MbarrierWait(self.full(step), step // self._stages))

    def consumer_release(self, step: Expr) -> None:
        b = self._b
        if self.needs_release:
            with b.when(b.lane < self._multicast):
                b.emit(w.MbarrierArrive(self._empty(step), member=b.lane if self._multicast > 1 else None))

    def producer_tail(self, steps: Expr) -> None:
        """Wait for the cluster's last releases. A workgroup must not exit while another may arrive on its mbarriers."""
        for later in self._b.serial(self._stages if self._multicast > 1 else 0):
            self._wait_empty(steps + later)

    def _wait_empty(self, step: Expr) -> None:
        if self.needs_release:
            self._b.emit(w.MbarrierWait(self._empty(step), step // self._stages - 1))

    def _empty(self, step: Expr) -> Load:
        return self._mbarriers[self._stages + step % self._stages]


def strided_count(tiles: Size, first: Expr, stride: int) -> Expr:
    """`len(range(first, tiles, stride))`: how many tiles a persistent workgroup takes."""
    return (tiles - first + stride - 1) // stride


class WarpgroupMma(RegisterMma):
    """`wgmmas_m` instructions of 64 rows each. A subgroup gets 16 rows of each, in the layout of `mma.sync`."""

    def __init__(self, b: Builder, dtype: DType, subgroup: Expr, wgmmas_m: int, block_n: int) -> None:
        self._first_row = subgroup // 4 * wgmmas_m * WGMMA_M
        tile = SubgroupTile(self._first_row + subgroup % 4 * 16, ZERO, 16 * wgmmas_m, block_n)
        super().__init__(b, MmaConfig.fastest(b.target, dtype), block_n, tile)

    def row(self, i: Expr) -> Expr:
        return super().row(i) + i // 2 * (WGMMA_M - 16)

    def permute_column(self, column: Expr, vector_width: int) -> Expr:
        """A vector takes a pair from each equal part of the tile. A tensor map can say that, whatever N it divides."""
        parts, vectors = vector_width // 2, self._block_n // vector_width
        part, vector, within = unflatten(column, (parts, vectors, 2))
        return flatten((vector, part, within), (vectors, parts, 2))

    def in_vector(self, vector: Var, elem: Var) -> Expr:
        return (elem // 2 * vector.capacity + vector) * 2 + elem % 2

    def fence(self) -> None:
        self._b.emit(w.FenceOperands(self._accumulators))
        self._b.emit(w.WgmmaFence())

    def multiply(self, lhs: Tile | Buffer, rhs: Tile, *, left: Expr = ZERO, k: int | None = None) -> None:
        """Issue `wgmma` for two tiles, or for their first `k`. A narrow `rhs` adds to the columns from `left` on."""
        b, layout = self._b, rhs.layout
        n = min(layout.rows, self._block_n)
        for step in b.unrolled((k or layout.block_k) // self._unit.k):
            for i in b.unrolled(self._fragments_m):
                if isinstance(lhs, Tile):
                    a = lhs.at(self._first_row + i * WGMMA_M, step * self._unit.k)
                else:
                    a = lhs[i * (lhs.size // self._fragments_m) + step * self._layouts.a.elements]
                c = self.accumulator(2 * i, left // 4)
                b.emit(w.Wgmma(c, a, rhs.at(ZERO, step * self._unit.k), n, layout.line_bytes, layout.transposed))

    def commit(self) -> None:
        self._b.emit(w.WgmmaCommit())

    def wait(self, pending: int = 0) -> None:
        self._b.emit(w.WgmmaWait(pending))
        if not pending:
            self._b.emit(w.FenceOperands(self._accumulators))

    def add_zero(self) -> None:
        """Add zero to each accumulator, so that the epilogue converts the result of an addition.

        If it converted an accumulator itself, ptxas would hoist that conversion above `wgmma.wait_group`. It would
        then see the hazard that it had made, and serialise every `wgmma` of the kernel to cure it.
        """
        for i in self._b.vector(self.per_thread):
            self._b.store(self._accumulators[i], Apply("add", (self._accumulators[i], Const(0, F32)), F32))


class PromotingWarpgroupMma(WarpgroupMma):
    """For a `wgmma` whose sums are too coarse to accumulate in. It makes partial sums, of 64 rows at a time."""

    def __init__(self, b: Builder, dtype: DType, subgroup: Expr, wgmmas_m: int, block_n: int) -> None:
        super().__init__(b, dtype, subgroup, wgmmas_m, block_n)
        self._partial = b.private("partial", F32, block_n // 2)

    def multiply_rows(self, i: Expr, tiles: Sequence[tuple[Tile, Tile]]) -> None:
        """Compute the partial sums of the ith instruction's rows from these pairs of tiles, and wait for them."""
        row, layout = self._first_row + i * WGMMA_M, tiles[0][1].layout
        steps = [Const(k) for k in range(0, layout.block_k, self._unit.k)]
        self._sum([(lhs.at(row, k), rhs.at(ZERO, k)) for lhs, rhs in tiles for k in steps], layout.line_bytes)

    def promote(self, i: Expr = ZERO) -> None:
        """Add the partial sums to the ith instruction's accumulators."""
        for j in self._b.vector(self._partial.size):
            total = self._accumulators[i * self._partial.size + j]
            self._b.store(total, total + self._partial[j])

    def _sum(self, operands: Sequence[tuple[Load, Load]], swizzle_bytes: int, registers: Iterable[Buffer] = ()) -> None:
        b, partial = self._b, self._partial
        for buffer in partial, *registers:
            b.emit(w.FenceOperands(buffer))
        b.emit(w.WgmmaFence())
        for number, pair in enumerate(operands):
            b.emit(w.Wgmma(partial[0], *pair, self._block_n, swizzle_bytes, transposed=False, accumulates=number > 0))
        self.commit()
        b.emit(w.WgmmaWait(0))
        b.emit(w.FenceOperands(partial))


class Tf32x3WarpgroupMma(PromotingWarpgroupMma):
    """Three TF32 products for 64 rows of floats: see `tf32.py`. A is split in registers, and B in shared memory."""

    def __init__(self, b: Builder, subgroup: Expr, block_n: int) -> None:
        super().__init__(b, F32, subgroup, 1, block_n)

    def split(self, lhs: Tile) -> list[list[Buffer]]:
        """The parts of each fragment of a tile."""
        return [self._operands(self._load_a(lhs, Const(k))) for k in range(0, lhs.layout.block_k, self._unit.k)]

    def multiply_parts(self, lhs: list[list[Buffer]], rhs: tuple[Tile, Tile]) -> None:
        """Compute partial sums from both operands' high and low parts, and wait for them."""
        operands = [
            (lhs[step][part_a][0], rhs[part_b].at(ZERO, Const(step * self._unit.k)))
            for (part_a, part_b), step in itertools.product(tf32.PRODUCTS, range(len(lhs)))
        ]
        self._sum(operands, rhs[0].layout.line_bytes, itertools.chain(*lhs))
