"""The RoiAlign template. A thread pools one bin for a vector of channels, which share each sample's arithmetic."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from trivet.compiler.graph import ops
from trivet.compiler.ir import (
    I32,
    Const,
    Expr,
    Shape,
    Size,
    apply,
    as_expr,
    capacity,
    ceil_div,
    guarded,
    maximum,
    minimum,
    product,
    select,
    unflatten,
)
from trivet.compiler.ir.affine import alignment
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Kernel
from trivet.compiler.kernels.map import MapSchedule
from trivet.compiler.kernels.ordering import let_index
from trivet.compiler.kernels.problem import CPU_GRAIN, LoadFunction, Problem, powers_of_two
from trivet.compiler.kernels.vectors import fetch, write
from trivet.targets import Target

_CPU_ACCUMULATORS = 4  # In vector registers.


@dataclass(frozen=True)
class RoiAlignProblem(Problem[MapSchedule]):
    """`store(box, row, column, channel, the bin's samples pooled)`, as `ops.RoiAlign` defines it."""

    template = "roi_align"

    op: ops.RoiAlign
    images: LoadFunction
    boxes: LoadFunction
    image_of_box: LoadFunction

    @property
    def _shape(self) -> Shape:
        return super().domain

    @property
    def domain(self) -> Shape:
        return product(self._shape[:-1]), self._shape[-1]

    def space(self, target: Target) -> list[MapSchedule]:
        """There is only one schedule, since the data decides the time."""
        width = powers_of_two(1, min(target.vector_bytes // 4, self.capacities[1]))[-1]
        if not target.is_cpu:
            return [MapSchedule(min(128, target.max_threads), width, 1)]
        width = max(width, math.gcd(alignment(as_expr(self.domain[1])), _CPU_ACCUMULATORS * width))
        return [MapSchedule(1, width, CPU_GRAIN // 4 // width)]

    def estimate(self, target: Target, s: MapSchedule) -> float:
        return math.prod(self.sizes)

    def build(self, target: Target, s: MapSchedule) -> Kernel:
        *bins, channels = self._shape
        size = product(shape := (*bins, ceil_div(channels, s.vector_width)))
        b = Builder(self.template, target, self.parameters, ceil_div(size, s.threads * s.iterations), s.threads)
        b.grid_dependency_wait()
        for iteration in b.serial(s.iterations):
            position = (b.group * s.iterations + iteration) * b.threads + b.thread
            with b.when(position < size):
                index = zip(unflatten(b.let("position", position, size), shape), shape, strict=True)
                self._pool(b, s.vector_width, *(b.let("index", i, size) for i, size in index))
        return b.finish()

    def _pool(self, b: Builder, width: int, box: Expr, row: Expr, column: Expr, vector: Expr) -> None:
        (batch, image_height, image_width, channels), dtype = self.images.shape, self.images.value.dtype
        image = let_index(b, "image", self.image_of_box(box), batch)
        left, top, right, bottom = (self.boxes(box, Const(side)) for side in range(4))
        down = _Samples(b, self.op, top, bottom, row, self._shape[1], image_height)
        across = _Samples(b, self.op, left, right, column, self._shape[2], image_width)
        combiner: ops.Combiner = "max" if self.op.kind == "max" else "sum"
        elem = b.var("elem", width)
        channel, totals = vector * width + elem, b.private("totals", dtype, width)
        b.fill(totals, ops.neutral(combiner, dtype))
        for rows, in_rows in down:
            for columns, in_columns in across:
                taps = [(y, x, b.let("weight", u * v)) for (y, u), (x, v) in itertools.product(rows, columns)]
                pixels = [guarded(self.images(image, y, x, channel), channel < channels) for y, x, _ in taps]
                terms = [pixel * weight for pixel, (_, _, weight) in zip(fetch(b, pixels, elem), taps, strict=True)]
                sample = select(in_rows & in_columns, functools.reduce(ops.COMBINE[combiner], terms), 0)
                for _ in b.vector(elem):
                    b.store(totals[elem], ops.COMBINE[combiner](totals[elem], sample))
        pooled = totals[elem] if combiner == "max" else totals[elem] / (down.count * across.count)
        result = select((down.count > 0) & (across.count > 0), pooled, 0)
        write(b, self.store(box, row, column, channel, result, where=channel < channels), elem)


class _Samples:
    """A bin's samples along one axis. They round as in torchvision, so that one on an edge falls on the same side."""

    def __init__(
        self, b: Builder, op: ops.RoiAlign, start: Expr, end: Expr, number: Expr, bins: Size, pixels: Size
    ) -> None:
        self._b, self._pixels, dtype = b, pixels, start.dtype
        self._side = b.let("side", maximum(end - start, op.least_side) / as_expr(bins, dtype))
        self._origin = b.let("origin", start + number.to(dtype) * self._side)
        self.count = Const(op.samples, dtype) if op.samples else b.let("samples", apply("ceil", self._side))
        self._skipped: Expr = Const(0, dtype)
        self._taken: Size = op.samples
        if not op.samples:
            # A box may be of any size, so most samples beyond the image are skipped. They lie over half a pixel apart.
            before = apply("floor", (-1 - self._origin) / self._side * self.count) - 2
            self._skipped = b.let("skipped", select(before > 0, minimum(before, self.count - 1), 0))
            rest, most = self.count - self._skipped, 2 * capacity(pixels) + 8
            self._taken = let_index(b, "taken", select(rest > 0, minimum(rest, most), 0).to(I32), most + 1)

    def __iter__(self) -> Iterator[tuple[list[tuple[Expr, Expr]], Expr]]:
        """A loop over the samples: the two pixels of each with their weights, and whether it touches the image."""
        b, pixels, dtype = self._b, self._pixels, self._side.dtype
        for i in b.serial(self._taken):
            at = b.let("at", self._origin + (self._skipped + i.to(dtype) + 0.5) * self._side / self.count)
            touches = b.let("touches", (at >= -1) & (at <= as_expr(pixels, dtype)))
            within = b.let("within", select(at > 0, minimum(at, as_expr(pixels - 1, dtype)), 0))
            low = let_index(b, "low", within.to(I32), pixels)
            high, fraction = b.let("high", minimum(low + 1, pixels - 1), pixels), within - low.to(dtype)
            yield [(low, 1 - fraction), (high, fraction)], touches
