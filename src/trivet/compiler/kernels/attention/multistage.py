"""Attention on any chip: a multistage pipeline of keys and values feeds two MMAs, `qk` and `pv`."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from trivet.compiler.ir import Expr, capacity, ceil_div, inside, masked, product, round_up
from trivet.compiler.ir.builder import SHARED_ALIGNMENT, Builder
from trivet.compiler.ir.kernel import Kernel
from trivet.compiler.kernels.attention.costs import MultistageAttentionCosts
from trivet.compiler.kernels.attention.problem import AttentionProblem
from trivet.compiler.kernels.attention.softmax import OnlineSoftmax
from trivet.compiler.kernels.mma import MmaConfig, RegisterMma, TiledMma
from trivet.compiler.kernels.occupancy import SCHEDULERS
from trivet.compiler.kernels.problem import LoadFunction, Mainloop, balanced_tile, powers_of_two
from trivet.compiler.kernels.tiles import MultistagePipeline, Tile, TileCopy, TileLayout
from trivet.targets import Target


@dataclass(frozen=True)
class MultistageAttention(Mainloop[AttentionProblem]):
    block_m: int  # The queries of a workgroup.
    block_n: int  # The keys of a step.
    subgroups: int
    stages: int

    @classmethod
    def space(cls, problem: AttentionProblem, target: Target) -> Iterator[Self]:
        if target.is_cpu:
            return iter(())
        config, (_, queries, keys, _) = MmaConfig.of(target, problem.dtype), problem.sizes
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
        return (
            config.lhs(self.block_m, head_dim, transposed=q),
            config.rhs(self.block_n, head_dim, transposed=k),
            config.lhs(self.block_m, self.block_n),
            config.rhs(round_up(problem.value_dim, max(config.unit.n, 8)), self.block_n, transposed=v),
        )

    def _fits(self, problem: AttentionProblem, config: MmaConfig) -> bool:
        s, target, threads = self, config.target, self.subgroups * config.unit.lanes
        (q, k, p, v), (_, queries, keys, _) = s._layouts(problem, config), problem.sizes
        shared = q.nbytes + s.stages * (k.nbytes + v.nbytes)
        shared += (0 if config.c_matches_a else p.nbytes) + 2 * config.shared_bytes(s.subgroups)
        shared += 0 if target.subgroup_ops else 4 * threads + SHARED_ALIGNMENT  # For emulated shuffles.
        useful = (s.subgroups == 1 or s.block_m < 2 * queries) and (s.stages == 1 or s.block_n < keys)
        return useful and shared <= target.shared_bytes and threads <= min(256, target.max_threads)

    def _registers(self, problem: AttentionProblem, config: MmaConfig) -> float:
        s, threads, value_dim = self, self.subgroups * config.unit.lanes, problem.value_dim
        accumulators = 2 * s.block_m * (s.block_n + value_dim) / threads  # Scores and mask; output and its update.
        fragments = config.fragment_registers(s.block_m // s.subgroups, max(s.block_n, value_dim))
        copied = 0 if config.target.cp_async else s.block_n * (problem.head_dim + value_dim)
        return accumulators + fragments + config.copy_registers(copied, threads)

    @staticmethod
    def costs(target: Target) -> MultistageAttentionCosts:
        return MultistageAttentionCosts()

    def estimate(self, problem: AttentionProblem, target: Target, c: MultistageAttentionCosts) -> float:
        s, unit, (heads, queries, *_) = self, MmaConfig.of(target, problem.dtype).unit, problem.sizes
        (steps, longest), dims = problem.typical_steps(s.block_m, s.block_n), problem.head_dim + problem.value_dim
        per_processor = ceil_div(heads * ceil_div(queries, s.block_m), target.processors)
        rows, fmas = s.block_m // s.subgroups, c.matrix_fmas_per_cycle if unit.instruction else c.scalar_fmas_per_cycle
        scoring = rows * s.block_n * (dims / fmas + c.softmax_score_cycles)
        subgroup_step = scoring + s.block_n * dims / c.shared_elements_per_cycle + c.softmax_row_cycles * rows
        step_bytes = s.block_n * dims * problem.dtype.itemsize
        issuing = step_bytes / (c.thread_bytes_per_cycle * s.subgroups * unit.lanes)
        latency = longest * (
            subgroup_step + issuing + (c.step_latency if s.stages > 1 else c.single_stage_step_latency)
        )
        step_work = subgroup_step * s.subgroups / SCHEDULERS + step_bytes / c.global_bytes_per_cycle
        return latency + per_processor * steps * step_work

    def build(self, problem: AttentionProblem, target: Target) -> Kernel:
        s, config = self, MmaConfig.of(target, problem.dtype)
        heads, queries, *_ = problem.extents
        tiles = product((heads, ceil_div(queries, s.block_m)))
        b = Builder(problem.template, target, problem.parameters, tiles, s.subgroups * target.subgroup)
        head, first = problem.tile_at(b.group, s.block_m)
        b.grid_dependency_wait()
        start, steps = problem.let_steps(b, head, first, s.block_m, s.block_n)

        q_layout, k_layout, p_layout, v_layout = s._layouts(problem, config)
        q = q_layout.allocate(b, "tile")
        k, v = (layout.allocate(b, "tile", min(s.stages, capacity(steps))) for layout in (k_layout, v_layout))
        p = None if config.c_matches_a else p_layout.allocate(b, "tile")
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
                pv.accumulate(qk.as_operand(), v.stage(stage))
                continue
            b.barrier("subgroup")
            if pv.in_place:
                pv.accumulate(p, v.stage(stage))
            else:
                _multiply(pv, p, v.stage(stage))
                softmax.rescale()
        softmax.finish()
        return b.finish()


def _multiply(mma: TiledMma, lhs: Tile, rhs: Tile) -> None:
    mma.clear()
    mma.accumulate(lhs, rhs)
    mma.finish()
