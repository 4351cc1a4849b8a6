"""Attention on any chip: a multistage pipeline of keys and values feeds two MMAs, `qk` and `pv`."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from trivet.compiler.ir import (
    Buffer,
    Expr,
    Load,
    capacity,
    ceil_div,
    inside,
    loads,
    masked,
    product,
    round_up,
    unflatten,
)
from trivet.compiler.ir.builder import SHARED_ALIGNMENT, Builder
from trivet.compiler.ir.kernel import Kernel
from trivet.compiler.kernels.attention.costs import MultistageAttentionCosts
from trivet.compiler.kernels.attention.problem import AttentionProblem
from trivet.compiler.kernels.attention.softmax import OnlineSoftmax
from trivet.compiler.kernels.mma import MmaConfig, RegisterMma, TiledMma
from trivet.compiler.kernels.occupancy import SCHEDULERS, occupancy
from trivet.compiler.kernels.problem import LoadFunction, Mainloop, balanced_tile, powers_of_two
from trivet.compiler.kernels.tiles import MultistagePipeline, Tile, TileCopy, TileLayout
from trivet.targets import Target
from trivet.targets.units import MMA_M16N8K8_TF32


@dataclass(frozen=True)
class MultistageAttention(Mainloop[AttentionProblem]):
    block_m: int  # The queries of a workgroup.
    block_n: int  # The keys of a step.
    subgroups: int
    stages: int

    @staticmethod
    def config(problem: AttentionProblem, target: Target) -> MmaConfig | None:
        return None if target.is_cpu else MmaConfig.of(target, problem.dtype)

    @classmethod
    def space(cls, problem: AttentionProblem, target: Target) -> Iterator[Self]:
        if (config := cls.config(problem, target)) is None:
            return iter(())
        _, queries, keys, _ = problem.sizes
        min_block_n = max(config.unit.k, config.unit.n, 8)
        blocks_n = powers_of_two(min_block_n, max(min_block_n, min(128, 2 * keys - 1)))
        blocks_n = sorted({*blocks_n, *(balanced_tile(keys, most, min_block_n) for most in (64, 128))})
        schedules = (
            cls(rows * subgroups, block_n, subgroups, stages)
            for rows in powers_of_two(config.unit.m, 32)
            for subgroups in sorted({1, 2, 4, 8, *(balanced_tile(ceil_div(queries, rows), n) for n in (4, 8))})
            for block_n, stages in itertools.product(blocks_n, (1, 2))
        )
        registers = {s: s._registers(problem, config) for s in schedules if s._fits(problem, config)}
        allowed = max(target.registers, min(registers.values(), default=0))
        return (s for s in registers if registers[s] <= allowed)

    def _layouts(self, problem: AttentionProblem, config: MmaConfig) -> tuple[TileLayout, ...]:
        """The tiles of the queries, keys, probabilities and values."""
        q, k, v = problem.transposed
        head_dim = round_up(problem.head_dim, max(config.unit.k, 8))
        values = config.rhs(round_up(problem.value_dim, max(config.unit.n, 8)), self.block_n, transposed=v)
        return (
            config.swizzled(config.lhs(self.block_m, head_dim, transposed=q)),
            config.swizzled(config.rhs(self.block_n, head_dim, transposed=k)),
            config.lhs(self.block_m, self.block_n),
            config.swizzled(values) if config.operand.is_half else values,  # No `ldmatrix` transposes floats.
        )

    def _shared_bytes(self, problem: AttentionProblem, config: MmaConfig) -> int:
        s, (q, k, p, v) = self, self._layouts(problem, config)
        shared = round_up(round_up(q.nbytes, k.alignment) + s.stages * k.nbytes, v.alignment) + s.stages * v.nbytes
        shared += 0 if config.c_matches_a or _interleaves(problem, config) else p.nbytes
        shuffles = 0 if config.target.subgroup_ops else 4 * s.subgroups * config.unit.lanes + SHARED_ALIGNMENT
        return shared + 2 * config.shared_bytes(s.subgroups) + shuffles

    def _fits(self, problem: AttentionProblem, config: MmaConfig) -> bool:
        s, target, (_, queries, keys, _) = self, config.target, problem.sizes
        useful = (s.subgroups == 1 or s.block_m < 2 * queries) and (s.stages == 1 or s.block_n < keys)
        launches = s.subgroups * config.unit.lanes <= min(256, target.max_threads)
        return useful and launches and s._shared_bytes(problem, config) <= target.shared_bytes

    def _registers(self, problem: AttentionProblem, config: MmaConfig) -> float:
        s, threads, value_dim = self, self.subgroups * config.unit.lanes, problem.value_dim
        # As many again are needed for a mask, for the parts of TF32 operands, or for an update of the output.
        lean = config.unit.ldmatrix and config.products == 1 and not loads(problem.score.value)
        accumulators = (1.25 if lean else 2) * s.block_m * (s.block_n + value_dim) / threads
        fragments = config.fragment_registers(s.block_m // s.subgroups, max(s.block_n, value_dim))
        copied = 0 if config.target.cp_async else s.block_n * (problem.head_dim + value_dim)
        return accumulators + fragments + config.copy_registers(copied, threads)

    @staticmethod
    def costs(target: Target) -> MultistageAttentionCosts:
        return MultistageAttentionCosts()

    def estimate(self, problem: AttentionProblem, target: Target, c: MultistageAttentionCosts) -> float:
        s, config, (heads, queries, *_) = self, self.config(problem, target), problem.sizes
        assert config is not None
        (steps, longest), dims = problem.typical_steps(s.block_m, s.block_n), problem.head_dim + problem.value_dim
        tiles, unit, rows = heads * ceil_div(queries, s.block_m), config.unit, s.block_m // s.subgroups
        fmas = c.matrix_fmas_per_cycle / config.cost if unit.instruction else c.scalar_fmas_per_cycle
        scoring = rows * s.block_n * (dims / fmas + c.softmax_score_cycles)
        subgroup_step = scoring + s.block_n * dims / c.shared_elements_per_cycle + c.softmax_row_cycles * rows
        threads, step_bytes = s.subgroups * unit.lanes, s.block_n * dims * problem.dtype.itemsize
        per_processor, chain = ceil_div(tiles, target.processors), float(longest)
        if unit == MMA_M16N8K8_TF32:  # Each subgroup converts all the fragments, and few such workgroups fit at once.
            subgroup_step += s.block_n * dims * config.products * c.tf32_element_cycles
            accumulators = s.block_m * (s.block_n + problem.value_dim)
            fragments = threads * config.fragment_registers(rows, max(s.block_n, problem.value_dim))
            resident = occupancy(target, threads, s._shared_bytes(problem, config), accumulators, fragments)
            chain = max(chain, steps * math.ceil(per_processor / resident))
        waiting = c.step_latency if s.stages > 1 else c.single_stage_step_latency
        latency = chain * (subgroup_step + step_bytes / (c.thread_bytes_per_cycle * threads) + waiting)
        step_work = subgroup_step * s.subgroups / SCHEDULERS + step_bytes / c.global_bytes_per_cycle
        return latency + per_processor * steps * step_work

    def build(self, problem: AttentionProblem, target: Target) -> Kernel:
        s, config = self, self.config(problem, target)
        assert config is not None
        heads, queries, *_ = problem.extents
        tiles = product((heads, ceil_div(queries, s.block_m)))
        b = Builder(problem.template, target, problem.parameters, tiles, s.subgroups * target.subgroup)
        head, first = problem.tile_at(b.group, s.block_m)
        b.grid_dependency_wait()
        start, steps = problem.let_steps(b, head, first, s.block_m, s.block_n)

        q_layout, k_layout, p_layout, v_layout = s._layouts(problem, config)
        q = q_layout.allocate(b, "tile")
        k, v = (layout.allocate(b, "tile", min(s.stages, capacity(steps))) for layout in (k_layout, v_layout))
        p = None if config.c_matches_a or _interleaves(problem, config) else p_layout.allocate(b, "tile")
        qk, pv = config.tiled_mma(b, s.block_m, s.block_n), config.tiled_mma(b, s.block_m, v_layout.rows)

        def read(load: LoadFunction, *index: Expr) -> Expr:
            return masked(load(head, *index), inside(index, load.shape[1:]))

        once = TileCopy(b, q, 1, lambda _, row, d: read(problem.q, first + row, d))
        keys = TileCopy(b, k, steps, lambda step, key, d: read(problem.k, (start + step) * s.block_n + key, d))
        values = TileCopy(b, v, steps, lambda step, d, key: read(problem.v, d, (start + step) * s.block_n + key))
        pipeline = MultistagePipeline(b, [keys, values], steps, s.stages)

        pipeline.load_weights()
        pipeline.load_inputs(once)
        softmax = OnlineSoftmax(b, problem, head, first, pv)
        for step, stage in pipeline:
            first_key = (start + step) * s.block_n
            update_softmax = softmax.prepare(qk, first_key, problem.is_edge(first, first_key, s.block_m, s.block_n))
            _multiply(qk, q, k.stage(stage))
            update_softmax(p)
            if pv.in_place and steps != 1:
                softmax.rescale()
            if p is None:
                assert isinstance(qk, RegisterMma)
                assert isinstance(pv, RegisterMma)
                if config.c_matches_a:
                    pv.accumulate(qk.as_operand(), v.stage(stage))
                else:
                    pv.accumulate(_interleaved_operand(b, qk), _InterleavedTile(**vars(v.stage(stage))))
                continue
            b.barrier("subgroup")
            if pv.in_place:
                pv.accumulate(p, v.stage(stage))
            else:
                _multiply(pv, p, v.stage(stage))
                softmax.rescale()
        softmax.finish()
        return b.finish()


@dataclass(frozen=True)
class Tf32x3MultistageAttention(MultistageAttention):
    """The same for floats, with three TF32 products where `MultistageAttention` has FMA."""

    products: int = 3  # It tells a tuning record of this loop from one of that.

    @staticmethod
    def config(problem: AttentionProblem, target: Target) -> MmaConfig | None:
        return MmaConfig.tf32x3(target, problem.dtype)


def _interleaves(problem: AttentionProblem, config: MmaConfig) -> bool:
    """Whether the probabilities can stay in registers if the values' keys are read in another order.

    With TF32's `mma.sync`, a lane has the scores of keys 2t and 2t + 1, and supplies A's columns t and t + 4.
    """
    return config.unit == MMA_M16N8K8_TF32 and problem.transposed[2]


class _InterleavedTile(Tile):
    def at(self, row: Expr, k: Expr) -> Load:
        return super().at(row, k // 8 * 8 + k % 4 * 2 + k // 4 % 2)


def _interleaved_operand(b: Builder, qk: TiledMma) -> Buffer:
    operand = b.private("operand", qk.config.operand, qk.per_thread)
    for i in b.vector(operand.size):
        fragment, column, row = unflatten(i, (qk.thread_rows // 2, qk.thread_columns, 2))
        b.store(operand[i], qk.accumulator(2 * fragment + row, column))
    return operand


def _multiply(mma: TiledMma, lhs: Tile, rhs: Tile) -> None:
    mma.clear()
    mma.accumulate(lhs, rhs)
    mma.finish()
