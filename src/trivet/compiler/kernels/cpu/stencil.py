"""The stencil template on a CPU. A vector of channels of several adjacent windows stays in the registers.

Each pixel of a row is loaded once, and at once joins every window that covers it.
"""

import itertools
from dataclasses import dataclass

from trivet.compiler.graph import ops
from trivet.compiler.ir import (
    ZERO,
    Expr,
    capacity,
    ceil_div,
    guarded,
    is_static,
    loads,
    minimum,
    product,
    stride,
    substitute,
    unflatten,
)
from trivet.compiler.ir.affine import terms_of
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Kernel
from trivet.compiler.ir.simd import Prefetch
from trivet.compiler.kernels.cpu.edges import trimmed, vector_along
from trivet.compiler.kernels.problem import CPU_GRAIN, balanced_tile, powers_of_two
from trivet.compiler.kernels.stencil import StencilProblem, StencilSchedule
from trivet.compiler.kernels.vectors import fetch, largest_load, write
from trivet.targets import Target

_MOST_WINDOWS = 8
_MOST_VECTORS = 16  # Of a workgroup's channels: long runs for the prefetcher, yet the rows of a window stay in cache.


@dataclass(frozen=True)
class CpuStencilProblem(StencilProblem):
    def space(self, target: Target) -> list[StencilSchedule]:
        (_, width, channels, _, taps), lanes = self.capacities, target.vector_bytes // self.load.value.dtype.itemsize
        most = max(1, min(_MOST_WINDOWS, target.registers - taps - 3))
        if is_static(self.domain[1]):
            windows = balanced_tile(width, most)
        else:
            windows = max(n for n in self._loads_per_row if n <= most)
        return [StencilSchedule(1, powers_of_two(1, min(channels, lanes))[-1], windows)]

    def estimate(self, target: Target, s: StencilSchedule) -> float:
        return 1  # There is no other schedule to rank it against.

    def build(self, target: Target, s: StencilSchedule) -> Kernel:
        (height, width, channels), windows = self.domain[:3], s.windows_per_thread
        vectors = ceil_div(channels, s.vector_width)
        together = balanced_tile(capacity(vectors), _MOST_VECTORS)
        lines = min(capacity(height), ceil_div(CPU_GRAIN, self.sizes[1] * together * s.vector_width))
        grid = ceil_div(vectors, together), ceil_div(height, lines)
        b = Builder(self.template, target, self.parameters, product(grid), 1)
        first_vector, first_y = (x * n for x, n in zip(unflatten(b.group, grid), (together, lines), strict=True))
        for i in b.serial(trimmed(b, height, first_y, lines)):
            y = b.let("y", first_y + i, height)
            for block in b.serial(ceil_div(width, windows)):
                x = block * windows
                if is_static(width) and capacity(width) % windows:  # The last block overlaps the one before it.
                    x = b.let("x", minimum(x, width - windows), width - windows + 1)
                for j in b.serial(trimmed(b, vectors, first_vector, together)):
                    self._windows(b, s, y, x, first_vector + j)
        return b.finish()

    def _windows(self, b: Builder, s: StencilSchedule, y: Expr, x: Expr, vector: Expr) -> None:
        (_, width, channels), (rows, taps), windows = self.domain[:3], self.sizes[3:], s.windows_per_thread
        elem, combine, dtype = b.var("elem", s.vector_width), ops.COMBINE[self.combiner], self.load.value.dtype
        channel, has_channel = vector_along(b, vector, elem, channels)
        totals = b.private("totals", dtype, windows * s.vector_width)
        for _ in b.vector(elem):
            for number in range(windows):
                b.store(totals[number * s.vector_width + elem], ops.neutral(self.combiner, dtype))
        self._prefetch(b, y + 1, x, substitute(channel, {elem: ZERO}), windows)
        for row in b.serial(rows):
            terms = [guarded(term, has_channel) for term in self._terms(y, x, channel, row, windows)]
            by_pixel = sorted(enumerate(fetch(b, terms, elem, weights_only=True)), key=lambda pair: _offset(pair[1]))
            for _, group in itertools.groupby(by_pixel, lambda pair: _offset(pair[1])):
                numbers, values = zip(*group, strict=True)
                fetched = fetch(b, values, elem)
                for _ in b.vector(elem):
                    for number, term in zip(numbers, fetched, strict=True):
                        total = totals[number // taps * s.vector_width + elem]
                        b.store(total, combine(total, term))
        for window in b.serial(windows):
            with b.when(x + window < width):
                total = totals[window * s.vector_width + elem]
                write(b, self.store(y, x + window, channel, total, where=has_channel), elem)

    def _prefetch(self, b: Builder, y: Expr, x: Expr, channel: Expr, windows: int) -> None:
        """The pixels that the windows of line `y` cover, and those of the line before it did not."""
        (line, _, _, row, _), image, rows = self.load.parameters, largest_load(self.load.value), self.sizes[3]
        if image is None or loads(image.index):
            return
        fresh = ceil_div(stride(image.index, line) or 1, stride(image.index, row) or 1)
        for i in b.serial(min(abs(fresh), rows)):
            for load in loads(*self._terms(y, x, channel, rows - 1 - i, windows)):
                if load.buffer == image.buffer:
                    b.emit(Prefetch(load))


def _offset(term: Expr) -> int:
    """Where a term's pixel lies, relative to those of the others in its row."""
    pixels = [load for load in loads(term) if load.buffer.space == "input"]
    return terms_of(max(pixels, key=lambda load: load.buffer.size).index)[1] if pixels else 0
