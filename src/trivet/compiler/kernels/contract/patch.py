"""A mainloop for convolutions with few channels or filters. It loads a patch of the image once, for all the taps.

The other mainloops fetch each pixel again for every window that holds it. That is what limits them when there is
little to multiply for each pixel, as in the first layers of a network.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

from trivet.compiler.ir import ZERO, Expr, Load, Shape, ceil_div, flatten, inside, masked, product, round_up, unflatten
from trivet.compiler.ir.builder import SHARED_ALIGNMENT, Builder
from trivet.compiler.ir.kernel import Kernel, Store
from trivet.compiler.kernels.contract.costs import PATCH, PatchCosts
from trivet.compiler.kernels.contract.epilogue import Epilogue, guarded_stores, warm_scales, widest_vector
from trivet.compiler.kernels.contract.problem import ContractProblem
from trivet.compiler.kernels.mma import AccumulatorIndex, MmaConfig
from trivet.compiler.kernels.occupancy import SCHEDULERS, gpu_cycles, occupancy
from trivet.compiler.kernels.problem import Mainloop, tile_sizes
from trivet.compiler.kernels.tiles import MultistagePipeline, Tile, TileCopy, TileLayout
from trivet.compiler.kernels.windows import ConvWindows
from trivet.targets import Target

_MAX_PIXEL_BYTES = 192  # Floats count as halves, since the other loops are slower for them.
_FEW_FILTERS = 32  # With no more than this, a pixel is too little work for the other loops at any number of channels.


@dataclass(frozen=True)
class PatchConv(Mainloop[ContractProblem]):
    """A workgroup takes `block_h` by `block_w` windows of one image, and `block_n` filters of one group.

    A step is a row of taps.
    """

    block_h: int
    block_w: int
    block_n: int
    subgroups_m: int
    subgroups_n: int
    stages: int

    @property
    def block_m(self) -> int:
        return self.block_h * self.block_w

    @property
    def subgroups(self) -> int:
        return self.subgroups_m * self.subgroups_n

    @classmethod
    def space(cls, problem: ContractProblem, target: Target) -> Iterator[Self]:
        config, windows = MmaConfig.fastest(target, *problem.operand_types), problem.windows
        if not (windows and _suits(config, windows)):
            return
        if windows.channels * min(config.operand.itemsize, 2) > _MAX_PIXEL_BYTES and problem.shape.n > _FEW_FILTERS:
            return
        unit, (h, w) = config.unit, windows.axes
        blocks = itertools.product(
            tile_sizes((4, 8, 16, 32), problem.typical(h.positions)),
            tile_sizes((8, 16, 32, 64), problem.typical(w.positions), 8 if unit.layouts else unit.m),
            tile_sizes((16, 32, 48, 64, 80, 96), problem.shape.n, unit.n),
        )
        for block, subgroups, stages in itertools.product(blocks, [(2, 1), (4, 1), (8, 1), (2, 2), (4, 2)], (2, 8)):
            s = cls(*block, *subgroups, min(stages, h.taps))
            if (stages == 2 or h.taps > 2) and s._fits(config, windows):
                yield s

    def _fits(self, config: MmaConfig, windows: ConvWindows) -> bool:
        target, unit, threads = config.target, config.unit, self.subgroups * config.unit.lanes
        return (
            self.block_m % (self.subgroups_m * unit.m) == self.block_n % (self.subgroups_n * unit.n) == 0
            and threads <= min(256, target.max_threads)
            and self.block_m // self.subgroups_m <= 128
            and self.block_m * self.block_n // threads <= target.registers * 3 // 8
            and self._shared_bytes(config, windows) <= target.shared_bytes
        )

    @property
    def _block(self) -> tuple[int, ...]:
        return 1, self.block_h, self.block_w, 1, self.block_n

    def _patch_shape(self, windows: ConvWindows) -> tuple[int, int, int]:
        """The patch has a row of its tile for each pixel, in the order of `y`, `x % stride` and `x // stride`.

        That order puts the same tap of adjacent windows in adjacent rows, as a fragment needs them.
        """
        h, w = windows.axes
        return h.span(self.block_h), w.stride, ceil_div(w.span(self.block_w), w.stride)

    def _layouts(self, config: MmaConfig, windows: ConvWindows) -> tuple[TileLayout, TileLayout]:
        filters = config.rhs(self.block_n, windows.axes[1].taps * windows.channels)
        patch = config.lhs(math.prod(self._patch_shape(windows)), windows.channels)
        return config.swizzled(patch), config.swizzled(filters)

    def _shared_bytes(self, config: MmaConfig, windows: ConvWindows) -> int:
        patch, filters = self._layouts(config, windows)
        tiles = round_up(patch.nbytes, filters.alignment) + self.stages * filters.nbytes
        return tiles + config.shared_bytes(self.subgroups) + SHARED_ALIGNMENT

    @staticmethod
    def costs(target: Target) -> PatchCosts:
        return PATCH

    def estimate(self, problem: ContractProblem, target: Target, c: PatchCosts) -> float:
        s, config = self, MmaConfig.fastest(target, *problem.operand_types)
        windows, k = problem.windows, problem.shape.k
        assert windows is not None
        pixels, outputs = math.prod(s._patch_shape(windows)), s.block_m * s.block_n
        itemsize, converted = config.operand.itemsize, pixels * problem.converts_pixels
        loaded = itemsize * (pixels * windows.channels + s.block_n * k)

        multiplying = outputs * k * config.cost / c.matrix_fmas_per_cycle
        fragment_bytes = itemsize * k * (s.block_m * s.subgroups_n + s.block_n * s.subgroups_m)
        shared_traffic = (fragment_bytes + loaded) / c.shared_bytes_per_cycle
        mainloop = math.hypot(multiplying, shared_traffic, loaded / c.global_bytes_per_cycle)
        work = mainloop + outputs / c.stored_elements_per_cycle + c.convert_pixel_cycles * converted

        threads, refills = s.subgroups * config.unit.lanes, windows.axes[0].taps - s.stages
        moving = c.load_byte_latency * loaded + c.store_element_latency * outputs + c.convert_pixel_latency * converted
        latency = c.prologue_cycles + multiplying * max(1, SCHEDULERS / s.subgroups) + c.refill_latency * refills
        resident = occupancy(target, threads, s._shared_bytes(config, windows), outputs)
        workgroups = math.prod(map(ceil_div, map(problem.typical, _result_shape(problem, windows)), s._block))
        return gpu_cycles(target, workgroups, resident, work, latency + moving / threads)

    def build(self, problem: ContractProblem, target: Target) -> Kernel:
        s, config, windows = self, MmaConfig.fastest(target, *problem.operand_types), problem.windows
        assert windows is not None
        (h, w), shape, n = windows.axes, _result_shape(problem, windows), problem.domain[2]
        grid = [ceil_div(size, block) for size, block in zip(shape, s._block, strict=True)]
        b = Builder(problem.template, target, problem.parameters, product(grid), s.subgroups * target.subgroup)
        number = b.let("tile", product(grid) - 1 - b.group, product(grid)) if problem.backwards else b.group
        image, tile_y, tile_x, group, tile_n = unflatten(number, grid)
        top, left = tile_y * s.block_h, tile_x * s.block_w
        mma = config.tiled_mma(b, s.block_m, s.block_n, s.subgroups_n)
        patch_layout, filters_layout = s._layouts(config, windows)
        patch, filters = patch_layout.allocate(b, "patch"), filters_layout.allocate(b, "tile", s.stages)
        width = math.gcd(mma.thread_columns, widest_vector(problem, target.vector_bytes))

        def column_of(column: Expr) -> Expr:
            return tile_n * s.block_n + mma.permute_column(column, width)

        def pixel(_: Expr, row: Expr, channel: Expr) -> Expr:
            y, phase, x = unflatten(row, s._patch_shape(windows))
            at = top * h.stride - h.padding + y, (left + x) * w.stride - w.padding + phase
            return masked(
                windows.image(image, *at, group * windows.channels + channel), inside(at, windows.image.shape[1:3])
            )

        def weight(step: Expr, column: Expr, k: Expr) -> Expr:
            value = problem.rhs(group, column_of(column), step * filters_layout.block_k + k)
            return masked(value, column_of(column) < n)

        def stores(row: Expr, column: Expr, total: Expr) -> list[Store]:
            index = image, top + row // s.block_w, left + row % s.block_w, group, column_of(column)
            at = group, flatten(index[:3], shape[:3]), index[4]
            return guarded_stores(problem.store, at, total, inside(index[1:], shape[1:]))

        pipeline = MultistagePipeline(b, [TileCopy(b, filters, h.taps, weight)], h.taps, s.stages)
        epilogue = Epilogue(b, mma, AccumulatorIndex(b, mma, width), stores)

        pipeline.load_weights()
        warm_scales(b, problem)
        epilogue.prefetch(weights_only=True)
        b.grid_dependency_wait()
        pipeline.load_inputs(TileCopy(b, patch, 1, pixel))
        epilogue.prefetch()
        mma.clear()
        for step, stage in pipeline:
            mma.accumulate(s._im2col(patch, windows, step), filters.stage(stage))
        mma.finish()
        epilogue.fetch()
        epilogue.write()
        return b.finish()

    def _im2col(self, patch: Tile, windows: ConvWindows, tap_y: Expr) -> Tile:
        """A view of the patch with a row for each window, which holds one row of its taps."""
        (h, w), channels, (before, after) = windows.axes, windows.channels, windows.margins

        def locate(row: Expr, k: Expr) -> Load:
            y = row // self.block_w * h.stride + tap_y * h.dilation
            x = row % self.block_w * w.stride + k // channels * w.dilation
            return patch.at(flatten((y, x % w.stride, x // w.stride), self._patch_shape(windows)), k % channels)

        return _TileView(patch.layout, patch.buffer, ZERO, locate, range(before, w.taps * channels - after))


def _result_shape(problem: ContractProblem, windows: ConvWindows) -> Shape:
    return windows.image.shape[0], *(axis.positions for axis in windows.axes), windows.groups, problem.domain[2]


def _suits(config: MmaConfig, windows: ConvWindows) -> bool:
    """The K of one MMA instruction must be contiguous in the patch: within a pixel, or in whole adjacent pixels."""
    unit, channels = config.unit, windows.channels
    if config.target.is_cpu or not unit.instruction or len(windows.axes) != 2:
        return False
    h, w = windows.axes
    adjacent = channels in (8, 16) and w.stride == w.dilation == 1 and w.taps * channels % unit.k == 0
    return h.taps * w.taps > 1 and (channels % unit.k == 0 or adjacent)


@dataclass(frozen=True)
class _TileView(Tile):
    """A tile whose elements a function locates. Its rows are a constant stride apart only within each fragment."""

    locate: Callable[[Expr, Expr], Load]
    valid_k: range

    def at(self, row: Expr, k: Expr) -> Load:
        return self.locate(row, k)

    def is_valid(self, k: Expr) -> Expr:
        return inside([k - self.valid_k.start], [len(self.valid_k)])
