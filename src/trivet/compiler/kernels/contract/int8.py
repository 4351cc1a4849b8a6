"""Hopper's mainloop for int8, whose time goes to its epilogue more often than to its `wgmma`.

That epilogue scales each sum before it adds a bias or a residual, so the sums can't start from those. A consumer holds
them in registers instead. It loads a residual before each mainloop, and a scale once for all its tiles if it can:
loading the scales for each tile takes the L1 cache twice as long as storing the tile does.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from trivet.compiler.ir import ZERO, DType, Expr, Load, ceil_div, inside, is_static, loads, substitute
from trivet.compiler.ir.kernel import Kernel, Store
from trivet.compiler.ir.simd import Prefetch
from trivet.compiler.kernels.contract.costs import BYTES, ByteCosts
from trivet.compiler.kernels.contract.epilogue import Epilogue, widest_vector
from trivet.compiler.kernels.contract.problem import ContractProblem
from trivet.compiler.kernels.contract.warp_specialized import (
    Consumer,
    Producer,
    SplitKEpilogue,
    WarpSpecializedGemm,
    Workgroup,
)
from trivet.compiler.kernels.contract.warp_specialized_schedule import CLUSTER_UTILIZATION, smooth_max
from trivet.compiler.kernels.problem import LoadFunction, StoreFunction
from trivet.compiler.kernels.vectors import fetch, is_weight
from trivet.compiler.kernels.warp_specialization import WarpRoles
from trivet.targets import Target

_FREE_REGISTERS = 24  # Any consumer has these for its epilogue's operands.
_LOADING_REGISTERS = 16  # Those that it doesn't hold pass through these.
_LINE_BYTES = 128
_CACHED_BYTES = 32 << 20  # About how much traffic the L2 cache serves.


@dataclass(frozen=True)
class Int8WarpSpecializedGemm(WarpSpecializedGemm):
    operand_registers: int = 0  # Of a consumer thread, for its epilogue's operands.

    @staticmethod
    def multiplies(dtype: DType) -> bool:
        return dtype in (DType.I8, DType.U8)

    @property
    def roles(self) -> WarpRoles:
        roles = super().roles
        return replace(roles, live_registers=roles.live_registers + max(0, self.operand_registers - _FREE_REGISTERS))

    def vector_width(self, problem: ContractProblem) -> int:
        return self._vector_width(problem, widest_vector(problem, 16))

    def keeps_columns(self, problem: ContractProblem, target: Target) -> bool:
        """Whether all of a workgroup's tiles have the same columns."""
        grid = self.grid(problem, target, largest=True)
        return self.split_k == 1 and is_static(problem.domain[2]) and grid.clusters % grid.shape[2] == 0

    def held_operands(self, problem: ContractProblem) -> dict[Load, int]:
        """Those of the epilogue's operands that fit, with their registers."""
        return next((held for count, held in self._holdings(problem) if count <= self.operand_registers), {})

    def _holdings(self, problem: ContractProblem) -> Iterator[tuple[int, dict[Load, int]]]:
        """The registers that it takes to hold fewer and fewer operands. Inputs stay longest, as they take longest."""
        _, row, column, _ = problem.store.parameters
        held: dict[Load, int] = {}
        for x in sorted(_operands(problem.store), key=is_weight):
            rows, columns = 2 * self.wgmmas_m if row in x.free else 1, self.block_n // 4 if column in x.free else 1
            held[x] = ceil_div(rows * columns * x.dtype.itemsize, 4)
        for count in range(len(held), 0, -1):
            some = dict(itertools.islice(held.items(), count))
            yield sum(some.values()) + _LOADING_REGISTERS * (count < len(held)), some

    def _variants(self, problem: ContractProblem, target: Target) -> Iterator[Self]:
        for s in super()._variants(problem, target):
            holding = (replace(s, operand_registers=count) for count, _ in s._holdings(problem))
            best = next((each for each in holding if each.roles.fits), s)
            late = set(_operands(problem.store)) - set(best.held_operands(problem))
            if all(is_weight(x) or x.dtype.itemsize > 1 for x in late):  # A late residual never wins.
                yield best

    @staticmethod
    def costs(target: Target) -> ByteCosts:
        return BYTES

    def estimate(self, problem: ContractProblem, target: Target, c: ByteCosts) -> float:  # type: ignore[override]
        """As for halves, except that the stages fill during an epilogue, which matters where K is short."""
        s, grid = self, self.grid(problem, target)
        per_processor = math.ceil(grid.tiles * s.cluster / (target.processors * CLUSTER_UTILIZATION[s.cluster]))
        multiplying, multiply_latency = (grid.steps * cycles for cycles in s._step_cycles(problem, c))
        copying, loading = s._load_cycles(problem, target, c)
        storing, epilogue = s._epilogue_cycles(problem, target, c)
        sharing = c.contention * (min(multiplying, storing) + min(multiplying, copying))
        work = per_processor * (smooth_max(multiplying, copying, storing) + sharing)

        first = smooth_max(multiply_latency, loading) + epilogue
        mainloop = smooth_max(multiply_latency, loading * max(0, 1 - s.stages / grid.steps))
        later = smooth_max(mainloop, (mainloop + epilogue) / 2) if s.pingpong_sets > 1 else mainloop + epilogue
        iterations = grid.iterations * ceil_div(per_processor, s.occupancy * grid.iterations)
        critical_path = first + (iterations - 1) * max(later, loading)
        running = smooth_max(work, critical_path, s._dram_cycles(problem, c))
        return s._launch_cycles(problem, target, c, per_processor) + running

    def _epilogue_cycles(self, problem: ContractProblem, target: Target, c: ByteCosts) -> tuple[float, float]:
        """How long a tile's epilogue keeps the processor's ALUs or L1 cache busy, and how long it takes."""
        s, (operations, inputs), itemsize = self, problem.epilogue_size, _output_itemsize(problem)
        outputs, held = s.block_m * s.block_n / s.split_k, s.held_operands(problem)
        kept = held if s.keeps_columns(problem, target) else {}
        reloaded = sum(x.dtype.itemsize for x in _operands(problem.store) if is_weight(x) and x not in kept)
        computing = outputs * (operations + c.store_element_ops) / c.epilogue_ops_per_cycle
        accesses = (1 + inputs) * max(1 / s.vector_width(problem), itemsize / 16)
        moving = outputs * (accesses * c.access_cycles + reloaded / s.wgmmas_m * c.reloaded_byte_cycles)
        ragged = (problem.shape.n % s.block_n > 0) * c.ragged_ratio
        busy = smooth_max(computing, moving) * (1 + ragged) + s.warpgroups * c.tile_overhead_cycles
        stalls = c.epilogue_load_latency * inputs + c.late_load_latency * (len(_operands(problem.store)) - len(held))
        return busy, busy * (1 + c.epilogue_stall_ratio / s.warpgroups) + stalls

    def _dram_cycles(self, problem: ContractProblem, c: ByteCosts) -> float:
        """DRAM serves what the L2 cache can't hold, and slowly if tiles take parts of lines at different times."""
        (batch, m, n, _), (_, inputs), itemsize = problem.shape, problem.epilogue_size, _output_itemsize(problem)
        traffic = problem.traffic_bytes + batch * m * n * (itemsize - 1)
        part_lines = self.block_n < n and self.block_n * itemsize % _LINE_BYTES > 0
        extra = part_lines * batch * m * n * (itemsize * c.part_line_ratio + inputs * c.part_line_input_ratio)
        return (traffic + extra) * traffic / (traffic + c.l2_capacity_bytes) / c.dram_bytes_per_cycle

    def build(self, problem: ContractProblem, target: Target) -> Kernel:
        group = Workgroup(self, problem, target)
        self.roles.emit(
            group.b, group.init, Producer(group).emit, lambda subgroup: self._consumer(group, subgroup).emit()
        )
        return group.b.finish()

    def _consumer(self, group: Workgroup, subgroup: Expr) -> "Int8Consumer":
        return Int8Consumer(group, subgroup)


def _output_itemsize(problem: ContractProblem) -> int:
    return min(store.place.dtype.itemsize for store in problem.store.stores)


def _operands(store: StoreFunction) -> list[Load]:
    return [x for x in loads(*(each.value for each in store.stores)) if x.buffer.read_only]


class Int8Consumer(Consumer):
    _s: Int8WarpSpecializedGemm

    def emit(self) -> None:
        self._spare = sum(self._s.held_operands(self._group.problem).values())
        if self._s.keeps_columns(self._group.problem, self._b.target):
            self._hold_columns()
        super().emit()

    def _hold_columns(self) -> None:
        """Load the weights that the column alone picks, and have the epilogue of every tile read those registers."""
        index, (_, _, left), column = self._index, self._group.tile_origin(ZERO), self._store.parameters[2]
        held, operands = self._s.held_operands(self._group.problem), _operands(self._store)
        chosen = [x for x in held if x in operands and is_weight(x) and x.free == {column}]
        at = left + self._mma.permute_column(index.column, index.elem.capacity)
        values = [LoadFunction((column,), x).predicated(at) for x in chosen]
        registers: dict[Expr, Expr] = dict(zip(chosen, fetch(self._b, values, index.elem, index.vector), strict=True))
        stores = tuple(Store(x.place, substitute(x.value, registers)) for x in self._store.stores)
        self._store = replace(self._store, stores=stores)
        self._spare -= sum(held[x] for x in chosen)

    def _prefetch(self, epilogue: Epilogue | SplitKEpilogue, number: Expr) -> None:
        epilogue.prefetch_within(self._spare)
        later = number + self._s.pingpong_sets
        if self._group.problem.traffic_bytes > _CACHED_BYTES and self._group.grid.iterations > self._s.pingpong_sets:
            with self._b.when(later < self._group.tile_count(ZERO, 1)):
                self._warm_residual(later)

    def _warm_residual(self, number: Expr) -> None:
        """Start to bring a later tile's inputs into the L2 cache. A short mainloop can't hide the latency of DRAM."""
        b, s, (*coordinates, _), (_, m, n, _) = self._b, self._s, self._store.parameters, self._group.problem.domain
        inputs = [x for x in _operands(self._store) if not is_weight(x) and x.free >= set(coordinates[1:])]
        for load in (x for x in inputs if not loads(x.index, x.guard)):
            (matrix, top, left), threads = self._group.tile_origin(number), 4 * s.warpgroups * b.target.subgroup
            lines = ceil_div(s.block_n, length := _LINE_BYTES // load.dtype.itemsize)
            for i in b.unrolled(ceil_div(s.block_m * lines, threads)):
                line = i * threads + self._subgroup * b.target.subgroup + b.lane
                at = top + line // lines, left + line % lines * length
                with b.when((line < s.block_m * lines) & inside(at, (m, n))):
                    b.emit(Prefetch(load.buffer[LoadFunction(tuple(coordinates), load.index)(matrix, *at)]))
