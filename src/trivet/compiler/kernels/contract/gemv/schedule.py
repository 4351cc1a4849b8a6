"""The schedules of the matrix-vector mainloop, and their cost model."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from trivet.compiler.ir import F32, DType, ceil_div, is_static, round_up
from trivet.compiler.ir.builder import SHARED_ALIGNMENT
from trivet.compiler.kernels.contract.gemv.costs import GEMV, GEMV_WITH_DEPENDENT_LAUNCH, GemvCosts
from trivet.compiler.kernels.contract.gemv.weights import VECTOR_BYTES, WeightStream
from trivet.compiler.kernels.contract.problem import ContractProblem
from trivet.compiler.kernels.occupancy import REGISTER_FILE, RESERVED_SHARED_BYTES, SCHEDULERS
from trivet.compiler.kernels.problem import Mainloop, powers_of_two
from trivet.compiler.kernels.vectors import is_weight
from trivet.targets import MatrixUnit, Target

_MOST_ROWS, _MOST_SCALAR_ROWS = 32, 8
_UNSUITED = 1e3  # A factor that rules the loop out past _MOST_ROWS, where its costs were not fitted and flatter it.
_MOST_THREADS, _MOST_VECTORS = 512, 16
_PROCESSOR_THREADS = 2048
_ADDRESS_REGISTERS = 28
_BANKS_BYTES = 128


def streams_of(problem: ContractProblem, target: Target) -> list[WeightStream]:
    """One for each matrix of weights."""
    return [WeightStream.of(each, problem.dtype) for each in problem.fusions.halves or [problem.packed or problem.rhs]]


def _suits(problem: ContractProblem, target: Target) -> bool:
    """Whether the loop might beat the others."""
    floats = problem.dtype.is_half or problem.dtype.storage is F32
    if target.is_cpu or problem.windows or not floats or problem.shape.m > _most_rows(target, problem.dtype):
        return False
    weights = is_weight(problem.rhs.value) and is_static(*problem.rhs.shape[1:])
    return weights and streams_of(problem, target)[0].is_vectorised(target)


def _most_rows(target: Target, dtype: DType) -> int:
    return _MOST_ROWS if unit_for(target, dtype) else _MOST_SCALAR_ROWS


def unit_for(target: Target, dtype: DType) -> MatrixUnit | None:
    """A matrix unit can take weights straight from global memory if its lanes each hold other parts of them."""
    unit = target.unit_for(dtype.value)
    if not (dtype.is_half and unit.instruction and unit.layouts):
        return None
    return unit if unit.layouts.a.elements * unit.lanes == unit.m * unit.k else None


class Tiling(NamedTuple):
    """What follows from a schedule."""

    unit: MatrixUnit | None
    lines: int  # The columns of the result whose weights one lane loads.
    span: int  # The K of a subgroup in one round.
    rounds: int
    staged: DType  # The type of the rows in shared memory.
    vector_pitch: int  # The distance there between the inputs for one vector of weights and those for the next.
    row_pitch: int
    slices: int  # The partial sums of each result that meet in shared memory.
    sums_pitch: int


@dataclass(frozen=True)
class GemvSchedule(Mainloop[ContractProblem]):
    block_m: int
    block_n: int
    subgroups: int  # They share the tile's K.
    lanes_k: int  # So do this many lanes of each. The others have other columns.
    stages: int  # The vectors of each of its lines that a lane has in flight.

    @property
    def _vectors(self) -> int:
        return self.stages * self.lanes_k

    def tiling(self, problem: ContractProblem, target: Target, stream: WeightStream) -> Tiling:
        unit, span = unit_for(target, problem.dtype), self._vectors * stream.per_vector
        staged = problem.dtype if unit else F32
        # Lanes that read shared memory together then meet no bank twice.
        nbytes = stream.per_vector * staged.itemsize
        vector_bytes = nbytes + VECTOR_BYTES * (nbytes > VECTOR_BYTES)
        row_bytes = round_up(self._vectors * vector_bytes, _BANKS_BYTES) + _BANKS_BYTES // 2 * bool(unit)
        return Tiling(
            unit,
            lines=self.block_n * self.lanes_k // target.subgroup,
            span=span,
            rounds=ceil_div(problem.shape.k, span * self.subgroups),
            staged=staged,
            vector_pitch=vector_bytes // staged.itemsize,
            row_pitch=row_bytes // staged.itemsize,
            slices=self.subgroups * (1 if unit or target.subgroup_ops else self.lanes_k),
            sums_pitch=self.block_n + 4 * bool(unit),
        )

    def _inputs_per_lane(self, target: Target, t: Tiling) -> int:
        return ceil_div(self.block_m * t.span, target.subgroup)

    def _shared_bytes(self, problem: ContractProblem, target: Target, t: Tiling) -> int:
        rows, sums = self.subgroups * t.row_pitch * t.staged.itemsize, t.slices * t.sums_pitch * 4
        statistics = problem.fusions.statistics * (self.block_m if target.subgroup_ops else 1)
        return self.block_m * (rows + sums) + statistics * 4 * self.subgroups * target.subgroup + 5 * SHARED_ALIGNMENT

    def _registers(self, problem: ContractProblem, target: Target, stream: WeightStream, t: Tiling) -> float:
        inputs = self._inputs_per_lane(target, t) * problem.dtype.itemsize / 4
        affine = t.span / target.subgroup * bool(problem.fusions.affine)
        if t.unit:
            multiplying = round_up(self.block_m, t.unit.n) * (self.block_n / target.subgroup + 0.5) + 8
        else:
            multiplying = self.block_m * (t.lines + stream.per_piece)
        return _ADDRESS_REGISTERS + t.lines * self.stages * stream.registers + inputs + affine + multiplying

    @classmethod
    def space(cls, problem: ContractProblem, target: Target) -> Iterator[Self]:
        (_, m, n, k), unit, lanes = problem.shape, unit_for(target, problem.dtype), target.subgroup
        if not (problem.fusions or _suits(problem, target)):
            return
        streams, tightest = (
            streams_of(problem, target),
            1 << (min(m, _most_rows(target, problem.dtype)) - 1).bit_length(),
        )
        blocks_m = powers_of_two(tightest // 2 if unit and not problem.fusions else 1, tightest)
        counts = (1, 2, 3, 4, 6, 8, 9, 12, 16) if target.subgroup_ops else (1, 2, 4, 8)
        choices_k = (
            [lanes // unit.layouts.a.row[-1].size] if unit and unit.layouts else powers_of_two(4, min(lanes, 16))
        )
        spills: dict[Self, float] = {}
        for block_m, lanes_k, lines, subgroups, stages in itertools.product(
            blocks_m, choices_k, (1, 2, 4, 8), counts, (1, 2, 4, 8)
        ):
            s, threads = cls(block_m, lines * lanes // lanes_k, subgroups, lanes_k, stages), subgroups * lanes
            if (unit and s.block_n % unit.m) or (problem.fusions.distance and lines % 2):
                continue
            if lines * stages > _MOST_VECTORS or threads > min(_MOST_THREADS, target.max_threads):
                continue
            t = s.tiling(problem, target, streams[0])
            too_deep = t.rounds * t.span * subgroups > 1.35 * k and subgroups * stages > 1
            if too_deep or (s.block_n >= 2 * n and lines > 2):
                continue
            if s._shared_bytes(problem, target, t) <= target.shared_bytes:
                available = min(target.registers, REGISTER_FILE // threads)
                spills[s] = s._registers(problem, target, streams[0], t) - available
        # With fusions there is no other mainloop, so if every schedule spills registers, the leanest has to do.
        allowed = max(0, min(spills.values(), default=0)) if problem.fusions else 0
        yield from (s for s, count in spills.items() if count <= allowed)

    @staticmethod
    def costs(target: Target) -> GemvCosts:
        return GEMV_WITH_DEPENDENT_LAUNCH if target.dependent_launch else GEMV

    def estimate(self, problem: ContractProblem, target: Target, c: GemvCosts) -> float:
        (batch, m, n, k), (stream, *_) = problem.shape, streams_of(problem, target)
        t, threads = self.tiling(problem, target, stream), self.subgroups * target.subgroup
        workgroups = batch * ceil_div(m, self.block_m) * ceil_div(n, self.block_n)
        share = self._share_of_processor(problem, target, stream, t)
        resident, busiest = max(1, int(1 / share)), ceil_div(workgroups, target.processors)
        inputs, statistics = self._inputs_per_lane(target, t), problem.fusions.statistics

        issued = t.lines * self.stages * stream.per_vector * self._ops_per_weight(stream, t, c)  # In each round.
        issued += inputs * (1 + statistics) * c.input_ops + c.round_ops
        together = min(busiest, resident)
        per_scheduler = ceil_div(self.subgroups * together, SCHEDULERS) / together
        issuing = busiest * (per_scheduler * (t.rounds * issued + c.subgroup_ops) + c.workgroup_cycles)

        weight_bytes = stream.itemsize * (1 + c.line_overhead_bytes / (self.lanes_k * VECTOR_BYTES))
        input_bytes = min(m, self.block_m) * problem.dtype.itemsize * (1 + statistics)
        loading = busiest * k * (self.block_n * weight_bytes + input_bytes) / c.processor_bytes_per_cycle
        streaming = batch * n * k * stream.itemsize / c.dram_bytes_per_cycle

        one_round = c.global_latency + issued * c.op_latency + statistics * inputs * c.statistic_latency
        finishing = t.slices * ceil_div(self.block_m * self.block_n, 2 * threads) * c.slice_latency
        waves = max(1, workgroups / (resident * target.processors))
        waves += min(1, c.ragged_wave_share) * (math.ceil(waves) - waves)
        hidden = min(c.hidden_latency, c.global_latency)
        waiting = waves * (t.rounds * one_round + finishing + c.workgroup_latency) - hidden

        busy = math.pow(issuing**3 + loading**3 + streaming**3 + waiting**3, 1 / 3)
        tail = busy / waves * (1 - 1 / t.rounds) * c.tail_share
        gaps = (waves - 1) / resident * c.turnover_cycles + min(1, busiest * share) ** 2 * c.crowding_cycles
        suited = problem.fusions or m <= _MOST_ROWS  # A run-time extent may exceed them.
        return (c.prologue_cycles + busy + tail + gaps) * (1 if suited else _UNSUITED)

    def _share_of_processor(self, problem: ContractProblem, target: Target, stream: WeightStream, t: Tiling) -> float:
        threads, shared_bytes = self.subgroups * target.subgroup, self._shared_bytes(problem, target, t)
        return max(
            threads * round_up(math.ceil(self._registers(problem, target, stream, t)), 8) / REGISTER_FILE,
            (shared_bytes + RESERVED_SHARED_BYTES) / (target.shared_bytes * target.workgroups_per_processor),
            threads / _PROCESSOR_THREADS,
        )

    def _ops_per_weight(self, stream: WeightStream, t: Tiling, c: GemvCosts) -> float:
        if t.unit:
            return c.unit_unpack_ops * stream.is_packed + c.unit_ops * ceil_div(self.block_m, t.unit.n)
        multiplying = self.block_m * (c.fma_ops + c.scalar_input_ops / t.lines)
        return c.scalar_unpack_ops * stream.is_packed + c.scalar_ops + multiplying
