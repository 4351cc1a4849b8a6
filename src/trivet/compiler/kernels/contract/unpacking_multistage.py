"""The multistage mainloop for packed weights on `mma.sync`, in the manner of Marlin.

The words and scales go to shared memory as they are, and each lane unpacks its own fragments. Where the matrix unit
has other layouts, the plain multistage loop unpacks the weights on their way to shared memory.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from trivet.compiler.ir import F32, U32, Const, Expr, Load, Var, ceil_div, round_up, substitute
from trivet.compiler.ir.builder import SHARED_ALIGNMENT, Builder
from trivet.compiler.kernels.contract.multistage import MultistageGemm
from trivet.compiler.kernels.contract.multistage_schedule import splits
from trivet.compiler.kernels.contract.problem import ContractProblem, GemmShape
from trivet.compiler.kernels.mma import RegisterMma, TiledMma
from trivet.compiler.kernels.problem import LoadFunction, tile_sizes
from trivet.compiler.kernels.tiles import MultistagePipeline, Tile, TileLayout
from trivet.compiler.kernels.unpacking import unpack_pair
from trivet.compiler.kernels.vectors import copy_vector
from trivet.targets import Target

_LEAST_K = 64
_MOST_SUMS, _MOST_COLUMNS = 128, 64  # Of a thread, and of a subgroup.


@dataclass(frozen=True)
class UnpackingMultistageGemm(MultistageGemm):
    unpacks: bool = True  # It tells a tuning record of this loop from one of the plain one.

    @classmethod
    def space(cls, problem: ContractProblem, target: Target) -> Iterator[Self]:
        if not (problem.packed and problem.packed.layout.lanes > 1 and problem.dtype.is_half):
            return
        shape, block_k = problem.shape, max(problem.packed.layout.span, _LEAST_K)
        blocks = tile_sizes((16, 32, 64, 128), shape.m), tile_sizes((32, 64, 128, 256), shape.n)
        for m, n, subgroups in itertools.product(*blocks, (4, 8)):  # In one row, so no weight is unpacked twice.
            if not 8 <= n // subgroups <= _MOST_COLUMNS or m * n > _MOST_SUMS * subgroups * target.subgroup:
                continue
            for split_k in splits(target.processors, shape, m, n, block_k):
                most = ceil_div(shape.k, block_k * split_k)
                for stages in sorted({min(count, most) for count in ((2, 3, 4) if target.cp_async else (1, 2))}):
                    if (s := cls(m, n, block_k, 1, subgroups, stages, split_k))._fits(problem, target):
                        yield s

    def _fits(self, problem: ContractProblem, target: Target) -> bool:
        layouts = self._layouts(problem, target)
        nbytes = sum(round_up(self.stages * x.nbytes, layouts[0].alignment) for x in layouts) + SHARED_ALIGNMENT
        return nbytes <= target.shared_bytes and self.splits_fit(GemmShape(*problem.capacities), target)

    def _layouts(self, problem: ContractProblem, target: Target) -> list[TileLayout]:
        """After the first operand come the words, and then what the zero points and scales are loaded from."""
        assert problem.packed is not None
        config, packed = self.config(problem, target), problem.packed
        lhs = config.lhs(self.block_m, self.block_k, transposed=problem.transposed[0])
        words = TileLayout(target, U32, self.block_n, self.block_k // packed.layout.per_word)
        blocks = ceil_div(self.block_k, packed.block)
        tables = (TileLayout(target, x.dtype, self.block_n, blocks) for x in packed.tables)
        return [config.swizzled(lhs), config.swizzled(words), *tables]

    def operands(self, problem: ContractProblem, target: Target) -> list[tuple[TileLayout, LoadFunction]]:
        """A block that is longer than a step has its scale loaded for each."""
        assert problem.packed is not None
        packed, (matrix, column, block) = problem.packed, problem.packed.scales.parameters
        length = min(packed.block, self.block_k)
        part = Var("part", ceil_div(problem.shape.k, length), depth=block.depth)
        by_parts = {block: part * length // packed.block}
        tables = (LoadFunction((matrix, column, part), substitute(x, by_parts)) for x in packed.tables)
        return list(zip(self._layouts(problem, target), (problem.lhs, packed.words, *tables), strict=True))

    def mainloop(
        self, b: Builder, problem: ContractProblem, mma: TiledMma, pipeline: MultistagePipeline, tiles: Sequence[Tile]
    ) -> None:
        assert problem.packed is not None
        assert isinstance(mma, RegisterMma)
        packed, unit, layout = problem.packed, mma.config.unit, problem.packed.layout
        fragment = b.var("fragment", self.block_n // self.subgroups_n // unit.n)

        def held(tile: Tile, lanes: int, width: int) -> Load:
            """Load this lane's part of each fragment's column, whose vectors of `width` go to so many lanes in turn."""
            count, elem = tile.layout.block_k // lanes, b.var("elem", width)
            registers = b.private("held", tile.layout.dtype, fragment.capacity * count)
            for _ in b.unrolled(fragment):
                for start in range(0, count, width):
                    source = tile.at(mma.operand_column(fragment), start * lanes + b.lane % lanes * width + elem)
                    copy_vector(b, registers[fragment * count + start + elem], source, elem)
            return registers[fragment * count]

        for _, stage in pipeline:
            lhs, tile, *tables = (x.stage(stage) for x in tiles)
            words, firsts = held(tile, layout.lanes, layout.vector), [held(x, 1, x.layout.block_k) for x in tables]
            for k in range(0, self.block_k, unit.k):
                starts = range(k, k + unit.k, layout.lanes * layout.run)
                registers = (_after(first, k // packed.block) for first in firsts)
                at = dict[Expr, Expr](zip(packed.tables, registers, strict=True))
                zero, scale = (substitute(x.value, at).to(F32) for x in (packed.zeros, packed.scales))
                fragments = b.private("fragments", U32, fragment.capacity * len(starts))
                for _ in b.unrolled(fragment):
                    for number, start in enumerate(starts):
                        word, field = divmod(start // starts.step, layout.fields)
                        pair = unpack_pair(layout, problem.dtype, _after(words, word), field, zero, scale)
                        b.store(fragments[fragment * len(starts) + number], pair)
                mma.accumulate_fragments(lhs, Const(k), fragments)


def _after(first: Load, count: int) -> Load:
    return first.buffer[first.index + count]
