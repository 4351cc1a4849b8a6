"""A main loop for convolutions with few channels. A workgroup loads a patch of the image once, for all the taps.

The other loops fetch each pixel again for every window that holds it. That is what limits them when there is little
to multiply for each pixel, as in the first layers of a network.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from trivet.compiler.ir import ZERO, Expr, Load, ceil_div, flatten, inside, masked, unflatten
from trivet.compiler.ir.builder import SHARED_ALIGNMENT, Builder
from trivet.compiler.ir.kernel import Kernel, Store
from trivet.compiler.kernels.contract.epilogue import Cells, Epilogue
from trivet.compiler.kernels.contract.problem import Contraction
from trivet.compiler.kernels.problem import GROUP_CYCLES, Loop, fitting
from trivet.compiler.kernels.product import Arithmetic
from trivet.compiler.kernels.tiles import Feed, Ring, Tile, TileShape, slots
from trivet.compiler.kernels.windows import Axis, Windows
from trivet.targets import Target

_MOST_CHANNELS = 96


@dataclass(frozen=True)
class Patched(Loop[Contraction]):
    height: int  # A workgroup's positions in one image,
    width: int
    columns: int  # and its filters. A step takes one row of their taps.
    subgroups_m: int
    subgroups_n: int
    stages: int

    @classmethod
    def space(cls, problem: Contraction, target: Target) -> Iterator[Patched]:
        arithmetic, windows = Arithmetic.of(target, problem.dtype), problem.windows
        if not (windows and suits(arithmetic, windows)):
            return
        unit, (down, along) = arithmetic.unit, windows.axes
        sizes = itertools.product(
            fitting((4, 8, 16, 32), down.positions),
            fitting((8, 16, 32, 64), along.positions, 8 if unit.layouts else unit.m),
            fitting((16, 32, 48, 64, 80, 96), problem.shape.n, unit.n),
        )
        for size, subgroups, stages in itertools.product(sizes, [(2, 1), (4, 1), (8, 1), (2, 2), (4, 2)], (2, 8)):
            s = cls(*size, *subgroups, slots(stages, down.taps))
            if (stages == 2 or down.taps > 2) and s._fits(arithmetic, windows):
                yield s

    def _fits(self, arithmetic: Arithmetic, windows: Windows) -> bool:
        target, unit = arithmetic.target, arithmetic.unit
        rows, threads = self.height * self.width, self.subgroups * unit.lanes
        return (
            rows % (self.subgroups_m * unit.m) == self.columns % (self.subgroups_n * unit.n) == 0
            and threads <= min(256, target.max_threads)
            and rows // self.subgroups_m <= 128
            and rows * self.columns // threads <= target.registers * 3 // 8
            and self._shared_bytes(arithmetic, windows) <= target.shared_bytes
        )

    @property
    def subgroups(self) -> int:
        return self.subgroups_m * self.subgroups_n

    def _grid(self, problem: Contraction, windows: Windows) -> tuple[int, ...]:
        down, along = (axis.positions for axis in windows.axes)
        tiles = ceil_div(down, self.height), ceil_div(along, self.width), ceil_div(problem.shape.n, self.columns)
        return windows.shape[0], *tiles

    def _tiles(self, arithmetic: Arithmetic, windows: Windows) -> tuple[TileShape, TileShape]:
        pixels = math.prod(_Patch.shape_for(windows.axes, self.height, self.width))
        filters = arithmetic.rhs(self.columns, windows.axes[1].taps * windows.channels)
        return arithmetic.lhs(pixels, windows.channels), filters

    def _shared_bytes(self, arithmetic: Arithmetic, windows: Windows) -> int:
        patch, filters = self._tiles(arithmetic, windows)
        return patch.nbytes + self.stages * filters.nbytes + arithmetic.shared_bytes(self.subgroups) + SHARED_ALIGNMENT

    def estimate(self, problem: Contraction, target: Target) -> float:
        arithmetic, windows = Arithmetic.of(target, problem.dtype), problem.windows
        assert windows is not None
        rows, k, threads = self.height * self.width, problem.shape.k, self.subgroups * arithmetic.unit.lanes
        pixels, cells = self._tiles(arithmetic, windows)[0].rows, rows * self.columns
        loaded, converted = 2 * (pixels * windows.channels + self.columns * k), pixels * problem.converts
        # The figures are cycles and rates, fitted to measurements on an H200.
        multiplying = cells * k / 2200
        sharing = (2 * k * (rows * self.subgroups_n + self.columns * self.subgroups_m) + loaded) / 69
        work = math.hypot(multiplying, sharing, loaded / 18) + cells / 32 + 1.3 * converted
        delay = 3700 + multiplying * max(1, 4 / self.subgroups) + 360 * (windows.axes[0].taps - self.stages)
        delay += (1.4 * loaded + 6.1 * cells + 14 * converted) / threads
        registers = 60 * threads + 1.2 * cells
        shared = target.shared_bytes * target.sharers // (self._shared_bytes(arithmetic, windows) + 1024)
        queue = ceil_div(math.prod(self._grid(problem, windows)), target.processors)
        resident = max(1, min(shared, 65536 // registers))
        return math.hypot(queue * max(work, GROUP_CYCLES), math.ceil(queue / resident) * delay)

    def build(self, problem: Contraction, target: Target) -> Kernel:
        arithmetic, windows = Arithmetic.of(target, problem.dtype), problem.windows
        assert windows is not None
        down, along = windows.axes
        grid, n = self._grid(problem, windows), problem.shape.n
        b = Builder(problem.template, target, problem.parameters, math.prod(grid), self.subgroups * target.subgroup)
        image, tile_y, tile_x, tile_n = unflatten(b.group, grid)
        top, left = tile_y * self.height, tile_x * self.width
        product = arithmetic.product(b, self.height * self.width, self.columns, self.subgroups_n)
        pixels_shape, filters_shape = self._tiles(arithmetic, windows)
        pixels, filters = pixels_shape.allocate(b, "patch"), filters_shape.allocate(b, "tile", self.stages)
        patch = _Patch(pixels, windows.axes, self.height, self.width)
        lanes = math.gcd(product.columns, target.vector_bytes // problem.narrowest)

        def column_of(column: Expr) -> Expr:
            return tile_n * self.columns + product.gather(column, lanes)

        def pixel(_: Expr, number: Expr, channel: Expr) -> Expr:
            y, x = patch.position(number)
            at = top * down.stride - down.before + y, left * along.stride - along.before + x
            return masked(windows.image(image, *at, channel), inside(at, windows.shape[1:3]))

        def weight(step: Expr, column: Expr, k: Expr) -> Expr:
            return masked(problem.rhs(ZERO, column_of(column), step * filters_shape.depth + k), column_of(column) < n)

        def stores(row: Expr, column: Expr, total: Expr) -> list[Store]:
            index = image, top + row // self.width, left + row % self.width, column_of(column)
            shape = grid[0], down.positions, along.positions, n
            return problem.store(ZERO, flatten(index[:3], shape[:3]), index[3], total, where=inside(index, shape))

        ring = Ring(b, [Feed(b, filters, down.taps, weight)], down.taps, self.stages)
        epilogue = Epilogue(b, Cells(b, product, lanes), stores)

        ring.load_weights()
        epilogue.prefetch(weights_only=True)
        b.grid_dependency_wait()
        finish_patch = Feed(b, pixels, 1, pixel).start(ZERO, ZERO)
        ring.load_inputs()
        finish_patch()
        epilogue.prefetch()
        product.clear()
        for step, slot in ring:
            product.accumulate(patch.windows(step, windows.margins), filters.slot(slot))
        product.finish()
        epilogue.fetch()
        epilogue.write()
        return b.finish()


def suits(arithmetic: Arithmetic, windows: Windows) -> bool:
    """The depth of one multiply-add must lie together in the patch: within a pixel, or in whole adjacent ones."""
    unit, channels = arithmetic.unit, windows.channels
    if arithmetic.target.is_cpu or not unit.instruction or len(windows.axes) != 2 or channels > _MOST_CHANNELS:
        return False
    down, along = windows.axes
    adjacent = channels == 8 and along.stride == along.dilation == 1 and along.taps * channels % unit.k == 0
    return down.taps * along.taps > 1 and (channels % unit.k == 0 or adjacent)


@dataclass(frozen=True)
class _View(Tile):
    """Rows that are found by a function, and lie a stride apart only within each fragment."""

    locate: Callable[[Expr, Expr], Load]
    shown: range  # Of the depth.

    def at(self, row: Expr, k: Expr) -> Load:
        return self.locate(row, k)

    def shows(self, k: Expr) -> Expr:
        return inside([k - self.shown.start], [len(self.shown)])


@dataclass(frozen=True)
class _Patch:
    """The pixels under `height` by `width` windows, one in each row of a tile.

    A row of the image is dealt out by its stride, so that the same tap of adjacent windows is in adjacent rows.
    """

    tile: Tile
    axes: tuple[Axis, ...]
    height: int
    width: int

    @staticmethod
    def shape_for(axes: tuple[Axis, ...], height: int, width: int) -> tuple[int, int, int]:
        down, along = axes
        return down.span(height), along.stride, ceil_div(along.span(width), along.stride)

    @functools.cached_property
    def _shape(self) -> tuple[int, int, int]:
        return self.shape_for(self.axes, self.height, self.width)

    def position(self, number: Expr) -> tuple[Expr, Expr]:
        y, phase, x = unflatten(number, self._shape)
        return y, x * self.axes[1].stride + phase

    def windows(self, tap: Expr, margins: tuple[int, int]) -> Tile:
        """One row of taps of each window."""
        (down, along), channels = self.axes, self.tile.shape.depth

        def locate(row: Expr, k: Expr) -> Load:
            y = row // self.width * down.stride + tap * down.dilation
            x = row % self.width * along.stride + k // channels * along.dilation
            return self.tile.at(flatten((y, x % along.stride, x // along.stride), self._shape), k % channels)

        shown = range(margins[0], along.taps * channels - margins[1])
        return _View(self.tile.shape, self.tile.buffer, ZERO, locate, shown)
