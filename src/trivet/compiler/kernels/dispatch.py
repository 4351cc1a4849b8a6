"""One schedule won't suit one row and 16,000, so a task may have a few kernels, of which the extents pick one.

The candidates are the best few schedules at each of a sample of sizes. A small regression tree over the problem's
extents then divides the sizes into boxes, so that by the cost model one candidate is nearly the best throughout each.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trivet.compiler.ir import TRUE, Expr, Point, Symbol, as_expr, evaluate, is_static, symbols_in
from trivet.compiler.ir.semantics import Array
from trivet.compiler.kernels.lower import Task
from trivet.compiler.kernels.problem import Problem, Schedule
from trivet.targets import Target

_MOST_KERNELS = 4
_COSTED_SIZES, _SEARCHED_SIZES, _BEST_PER_SIZE = 40, 8, 4
_LEAST_GAIN = 0.001  # In the mean square of the logarithm of the slowdown: about 3% at all sizes, or 10% at one in ten.
_LEAST_GAIN_ON_CPU = 0.1  # Its compiler is slow, and its tiles cost far less than the model says where they overhang.


def dispatch(tasks: Sequence[Task], target: Target, symbols: Sequence[Symbol], points: Array) -> list[Task]:
    """`points` has a row for each of some valid sizes, from the least to the greatest, and a column for each symbol."""
    typical = _point(symbols, points[len(points) // 2])
    tasks = [replace(task, problem=task.problem.at(typical)) for task in tasks]
    trees: dict[object, list[_Leaf]] = {}

    def with_cases(task: Task) -> Task:
        problem = task.problem
        if is_static(*problem.domain):
            return task
        if (key := (problem.signature, problem.domain)) not in trees:
            trees[key] = _Tree(problem, target, symbols, points).leaves()
        cases = ((x.when, problem.at(x.point, x.limits, x.schedule, x.others)) for x in trees[key])
        return replace(task, cases=tuple(cases))

    return [with_cases(task) for task in tasks]


def _point(symbols: Sequence[Symbol], values: Array) -> Point:
    return tuple(zip(symbols, values.tolist(), strict=True))


@dataclass(frozen=True)
class _Leaf:
    when: Expr
    limits: tuple[int, ...]
    members: Array  # The sampled sizes that lie in it.
    loss: float
    schedule: Schedule
    point: Point  # The size that the schedule was found for.
    others: tuple[Point, ...] = ()


class _Tree:
    def __init__(self, problem: Problem[Any], target: Target, symbols: Sequence[Symbol], points: Array) -> None:
        self._problem, self._least_gain = problem, _LEAST_GAIN_ON_CPU if target.is_cpu else _LEAST_GAIN
        columns = dict(zip(symbols, points.T, strict=True))
        extents = np.stack(np.broadcast_arrays(*(evaluate(as_expr(x), columns) for x in problem.domain)), 1).clip(1)
        chosen = _spread(extents, _COSTED_SIZES)
        self._extents, self._points = extents[chosen], [_point(symbols, points[number]) for number in chosen]
        sized = [problem.at(point, tuple(x.tolist())) for point, x in zip(self._points, self._extents, strict=True)]
        searched = _spread(self._extents, _SEARCHED_SIZES)[::-1]
        found = [(n, schedule) for n in searched for schedule in sized[n].schedules(target)[:_BEST_PER_SIZE]]
        self._origins, self._schedules = zip(*found, strict=True)  # Of each candidate.
        cycles = {s: [each.estimate(target, s) for each in sized] for s in set(self._schedules)}
        costs = np.log([cycles[s] for s in self._schedules])
        weights = np.exp(costs.min(0) / 3)  # A slow size counts for more, by the cube root of its time.
        self._losses = (costs - costs.min(0)) ** 2 * weights / weights.sum()  # By candidate and size.

    def leaves(self) -> list[_Leaf]:
        leaves = [self._leaf(TRUE, self._problem.capacities, np.arange(len(self._points)))]
        on_device = any(x.source == "device" for x in symbols_in(*self._problem.domain))
        most = 1 if on_device and self._problem.flops == 0 else _MOST_KERNELS  # Choosing would stall for the host.
        while len(leaves) < most:
            splits = [
                (leaf.loss - a.loss - b.loss, i, a, b) for i, leaf in enumerate(leaves) for a, b in self._splits(leaf)
            ]
            gain, position, *halves = max(splits, key=lambda split: split[0], default=(0, 0))
            if gain < self._least_gain:
                break
            leaves[position : position + 1] = halves
        chosen = (leaf.members[_spread(self._extents[leaf.members], _SEARCHED_SIZES)] for leaf in leaves)
        return [replace(x, others=tuple(self._points[n] for n in each)) for x, each in zip(leaves, chosen, strict=True)]

    def _leaf(self, when: Expr, limits: tuple[int, ...], members: Array) -> _Leaf:
        """Its candidate must come from one of its own sizes, since that is the size that it will be tuned at."""
        losses = np.where(np.isin(self._origins, members), self._losses[:, members].sum(1), math.inf)
        best = int(losses.argmin())
        return _Leaf(when, limits, members, losses[best], self._schedules[best], self._points[self._origins[best]])

    def _splits(self, leaf: _Leaf) -> list[tuple[_Leaf, _Leaf]]:
        splits = []
        for axis, extent in enumerate(map(as_expr, self._problem.domain)):
            sizes = self._extents[leaf.members, axis]
            for low, high in itertools.pairwise(np.unique(sizes).tolist()):
                limit = _roundest(low, high)
                limits = *leaf.limits[:axis], limit, *leaf.limits[axis + 1 :]
                below = self._leaf(leaf.when & (extent <= limit), limits, leaf.members[sizes <= limit])
                splits.append(
                    (below, self._leaf(leaf.when & (extent > limit), leaf.limits, leaf.members[sizes > limit]))
                )
        return splits


def _spread(extents: Array, most: int) -> Array:
    """The numbers of up to `most` rows, in order, that lie far apart on a logarithmic scale. The extremes are two."""
    logs = np.log(extents)
    chosen = [int(logs.sum(1).argmax())]
    distances = np.full(len(logs), math.inf)
    while len(chosen) < most:
        distances = np.minimum(distances, np.abs(logs - logs[chosen[-1]]).sum(1))
        if not distances.any():
            break
        chosen.append(int(distances.argmax()))
    return np.array(sorted(chosen))


def _roundest(low: int, high: int) -> int:
    """The number in `range(low, high)` with the most trailing zero bits, where tiles are likeliest to end."""
    bits = ((low - 1) ^ (high - 1)).bit_length() - 1
    return (high - 1) >> bits << bits
