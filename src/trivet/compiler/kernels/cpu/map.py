"""The map template on a CPU. Its one thread goes line by line, so the index arithmetic of a line is done only once.

A line is as many of the last axes as every access runs along in order. If the source runs along an earlier axis
instead, square blocks are computed along that axis and transposed in registers.
"""

import functools
from dataclasses import dataclass

from trivet.compiler.ir import (
    TRUE,
    Expr,
    Load,
    Shape,
    Size,
    Var,
    capacity,
    ceil_div,
    flatten,
    guarded,
    loads,
    product,
    unflatten,
)
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Kernel, Store
from trivet.compiler.kernels.cpu.edges import trimmed, vector_along
from trivet.compiler.kernels.map import MapProblem, MapSchedule
from trivet.compiler.kernels.problem import CPU_GRAIN, powers_of_two
from trivet.compiler.kernels.vectors import largest_load, write, write_transposed
from trivet.targets import Target

_LEAST_VECTOR = 4


@dataclass(frozen=True)
class CpuMapProblem(MapProblem):
    shape: Shape  # The axes that a position runs through, in order.

    def space(self, target: Target) -> list[MapSchedule]:
        (size,) = self.capacities
        width = powers_of_two(1, min(size, target.vector_bytes // self.min_itemsize))[-1]
        return [MapSchedule(1, width, min(CPU_GRAIN, size) // width)]

    def build(self, target: Target, s: MapSchedule) -> Kernel:
        planes, rows, length = shape = self._cut
        transposes = rows != 1
        most = min(target.vector_bytes // 4, capacity(rows)) if transposes else s.vector_width
        width = powers_of_two(1, min(most, capacity(length)))[-1]
        vectors, per_vector = ceil_div(length, width), capacity(rows) * width
        chunk = min(capacity(vectors), ceil_div(s.iterations * s.vector_width, per_vector))
        together = min(capacity(planes), ceil_div(s.iterations * s.vector_width, chunk * per_vector))
        grid = ceil_div(planes, together), ceil_div(vectors, chunk)
        b = Builder(self.template, target, self.parameters, product(grid), 1)
        first_plane, first_vector = (x * n for x, n in zip(unflatten(b.group, grid), (together, chunk), strict=True))
        for i in b.serial(trimmed(b, planes, first_plane, together)):
            plane = b.let("plane", first_plane + i, planes)
            for block in b.serial(ceil_div(rows, width)):
                down, across = b.var("down", width if transposes else 1), b.var("elem", width)
                row, has_row = vector_along(b, block, down, rows)
                for j in b.serial(trimmed(b, vectors, first_vector, chunk)):
                    column, has_column = vector_along(b, first_vector + j, across, length)
                    stores = self._stores(flatten((plane, row, column), shape), has_row & has_column)
                    if transposes:
                        write_transposed(b, stores, down, across)
                    else:
                        write(b, stores, across)
        return b.finish()

    def _stores(self, position: Expr, exists: Expr = TRUE) -> list[Store]:
        return self.store(position, guarded(self.load(position), exists), where=exists)

    @functools.cached_property
    def _cut(self) -> tuple[Size, Size, Size]:
        """The positions as planes, rows and lines. There is one row, unless the source runs down the rows."""
        axes = range(len(self.shape))
        for axis in axes:
            lines, length = product(self.shape[:axis]), product(self.shape[axis:])
            along, stores = self._along((lines, length, 1))
            accesses = [*(store.place for store in stores), *loads(*(store.value for store in stores))]
            if capacity(length) >= _LEAST_VECTOR and all(
                along not in x.index.free or _runs(x, along) for x in accesses
            ):
                return lines, 1, length
        for axis in axes[:-1]:
            cut = product(self.shape[:axis]), self.shape[axis], product(self.shape[axis + 1 :])
            along, (store, *_) = self._along(cut)
            source = largest_load(store.value)
            if min(map(capacity, cut[1:])) >= _LEAST_VECTOR and source is not None and _runs(source, along):
                return cut
        return 1, 1, product(self.shape)

    def _along(self, cut: tuple[Size, Size, Size]) -> tuple[Var, list[Store]]:
        """A variable for the middle one of three axes, and the stores in terms of it."""
        index = [Var(f"cut{axis}", size, depth=axis) for axis, size in enumerate(cut)]
        return index[1], self._stores(flatten(index, cut))


def _runs(access: Load, along: Var) -> bool:
    return along not in (access.index - along).free
