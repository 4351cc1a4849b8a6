"""Attention on a chip with warpgroups. Each takes a slab of queries; while one multiplies, others run their softmax."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trivet.compiler.ir import ZERO, Const, Expr, ceil_div, round_up, unflatten
from trivet.compiler.ir import warpgroups as w
from trivet.compiler.ir.builder import Builder
from trivet.compiler.ir.kernel import Kernel
from trivet.compiler.kernels.attention.problem import Attending
from trivet.compiler.kernels.attention.softmax import OnlineSoftmax
from trivet.compiler.kernels.boxes import Matrices
from trivet.compiler.kernels.problem import Loop, even_part, fitting
from trivet.compiler.kernels.tiles import Tile, TileShape
from trivet.compiler.kernels.warpgroups import SLAB, Channel, Crew, GroupProduct, turns
from trivet.targets import Target

_MOST_STAGES = 8


def _panels(extent: int) -> tuple[int, int]:
    """A line of a tile is at most 64 halves, so a longer one lies in several panels: how many, and how wide."""
    line = fitting((16, 32, 64), extent)[-1]
    return ceil_div(extent, line), line


@dataclass(frozen=True)
class Pipelined(Loop[Attending]):
    groups: int  # Warpgroups.
    keys: int  # For a step. The last may be shorter.
    stages: int
    occupancy: int

    def crew(self, problem: Attending) -> Crew:
        width = math.prod(_panels(problem.width))
        masks = self.keys // 4 * (len(problem.parameters) > 3)
        return Crew(self.groups, self.occupancy, (self.keys + width) // 2 + max(masks, self.keys // 16), self.keys // 2)

    def grid(self, problem: Attending) -> tuple[int, int]:
        return problem.heads, ceil_div(problem.queries, SLAB * self.groups)

    def workgroups(self, problem: Attending, target: Target) -> int:
        return min(math.prod(self.grid(problem)), target.processors * self.occupancy)

    def turns(self, problem: Attending, target: Target) -> int:
        return ceil_div(math.prod(self.grid(problem)), self.workgroups(problem, target))

    @classmethod
    def space(cls, problem: Attending, target: Target) -> Iterator[Pipelined]:
        if not (target.warpgroups and problem.boxes):
            return
        depth, width = (math.prod(_panels(extent)) for extent in (problem.depth, problem.width))
        whole = round_up(problem.keys, 16)
        keys = {
            min(whole, 32),
            *(size for most in (64, 96, 128, 256) for size in (min(most, whole), even_part(whole, most, 16))),
        }
        for groups, step, occupancy in itertools.product((1, 2, 3, 4), sorted(keys), (1, 2, 3)):
            s = cls(groups, step, 1, occupancy)
            crew, count = s.crew(problem), s.turns(problem, target)
            free = crew.shared_bytes(target) - min(count, 2) * 2 * SLAB * groups * depth
            wanted = count * ceil_div(problem.keys, step)
            stages = min(free // (2 * step * (depth + width)), wanted, _MOST_STAGES)
            useful = SLAB * (groups - 1) < problem.queries and (occupancy - 1) * target.processors < math.prod(
                s.grid(problem)
            )
            if useful and crew.fits and stages >= min(wanted, 2):
                yield replace(s, stages=stages)

    def estimate(self, problem: Attending, target: Target) -> float:
        keys, steps = round_up(problem.keys, 16), ceil_div(problem.keys, self.keys)
        multiplying, weighing = keys * (problem.depth + problem.width) / 32, 4.5 * keys + steps * (60 + problem.width)
        alone = multiplying + weighing + 300 * steps + 500
        copying = 2 * (keys * (problem.depth + problem.width) + SLAB * self.groups * problem.depth) / 40
        queue = ceil_div(math.prod(self.grid(problem)), target.processors)
        busy = queue * max(copying, self.groups * math.hypot(multiplying, weighing))
        return 2500 + math.hypot(busy, self.turns(problem, target) * alone)

    def build(self, problem: Attending, target: Target) -> Kernel:
        return _Loop(self, problem, target).kernel()


class _Operand:
    """A ring of tiles of the queries, keys or values."""

    def __init__(
        self, b: Builder, problem: Attending, boxes: Matrices, lines: int, stages: int, *, transposed: bool = False
    ) -> None:
        self._b, self._boxes, self._stages = b, boxes, stages
        self.panels, self.line = _panels(boxes.run)
        shape = TileShape(
            b.target, problem.dtype, *((self.line, lines) if transposed else (lines, self.line)), transposed, True
        )
        self._tiles = shape.allocate(b, "tile", stages * self.panels)
        self._map = b.tensor_map(boxes.tensor_map(problem.parameters, lines, self.line))
        self.nbytes = 2 * self.panels * shape.size

    def tile(self, step: Expr, panel: Expr) -> Tile:
        return self._tiles.slot(step % self._stages * self.panels + panel)

    def copy(self, channel: Channel, step: Expr, head: Expr, first: Expr) -> None:
        for panel in self._b.unrolled(self.panels):
            corner = self._boxes.corner(head, first, ZERO, panel * self.line)
            self._b.emit(w.TmaLoad(self.tile(step, panel).at(ZERO, ZERO), channel.full(step), self._map, *corner))


class _Loop:
    def __init__(self, s: Pipelined, problem: Attending, target: Target) -> None:
        assert problem.boxes is not None
        self._s, self._problem, self._crew = s, problem, s.crew(problem)
        self._steps, count = ceil_div(problem.keys, s.keys), s.turns(problem, target)
        launch = s.workgroups(problem, target), self._crew.subgroups * target.subgroup
        self._b = b = Builder(problem.template, target, problem.parameters, *launch, occupancy=s.occupancy)
        q, k, v = problem.boxes
        self._q = _Operand(b, problem, q, SLAB * s.groups, min(count, 2))
        self._k = _Operand(b, problem, k, s.keys, s.stages)
        self._v = _Operand(b, problem, v, s.keys, s.stages, transposed=True)
        self._queries = Channel(b, min(count, 2), count, 4 * s.groups)
        self._keys = Channel(b, s.stages, count * self._steps, 4 * s.groups)

    def kernel(self) -> Kernel:
        def set_up() -> None:
            self._queries.set_up()
            self._keys.set_up()

        self._crew.emit(self._b, set_up, self._produce, self._consume)
        return self._b.finish()

    def _tiles(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Open the loop over this workgroup's tiles, giving the number, head and first query of each."""
        b, grid = self._b, self._s.grid(self._problem)
        b.grid_dependency_wait()
        for n in b.counted(turns(math.prod(grid), b.group, b.group.extent)):
            head, row = unflatten(b.let("tile", b.group + n * b.group.extent, math.prod(grid)), grid)
            yield n, head, row * SLAB * self._s.groups

    def _produce(self) -> None:
        for n, head, first in self._tiles():
            self._queries.acquire(n, self._q.nbytes)
            self._q.copy(self._queries, n, head, first)
            for k in self._b.serial(self._steps):
                step = n * self._steps + k
                self._keys.acquire(step, self._k.nbytes + self._v.nbytes)
                for operand in (self._k, self._v):
                    operand.copy(self._keys, step, head, k * self._s.keys)

    def _consume(self, subgroup: Expr) -> None:
        b, last = self._b, self._steps - 1
        product = functools.partial(GroupProduct, b, self._problem.dtype, subgroup, 1)
        update = product(self._v.panels * self._v.line)
        for n, head, first in self._tiles():
            softmax = OnlineSoftmax(b, self._problem, head, first, update)
            self._queries.receive(n)
            for k in b.serial(last):
                self._advance(softmax, update, product(self._s.keys), n, k)
            rest = round_up(self._problem.keys - last * self._s.keys, 16)
            self._advance(softmax, update, product(rest), n, Const(last))
            self._queries.release(n)
            softmax.finish()

    def _advance(self, softmax: OnlineSoftmax, update: GroupProduct, scores: GroupProduct, n: Expr, k: Expr) -> None:
        """Step `k` of the nth tile."""
        b, step = self._b, n * self._steps + k
        weigh = softmax.prepare(scores, k * self._s.keys)
        scores.clear()
        self._keys.receive(step)
        scores.begin()
        for panel in b.unrolled(self._q.panels):
            scores.multiply(self._q.tile(n, panel), self._k.tile(step, panel))
        scores.commit()
        scores.wait()
        weigh(None)
        if k is not ZERO:
            softmax.rescale()
        weights = scores.rounded()
        update.begin()
        for panel in b.unrolled(self._v.panels):
            update.multiply(weights, self._v.tile(step, panel), left=panel * self._v.line, depth=4 * scores.columns)
        update.commit()
        update.wait()
        self._keys.release(step)
