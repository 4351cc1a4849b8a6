"""Lowering a model for ranges of shapes.

Each run-time axis becomes a symbol, and the model is lowered with those for sizes. That may show that an axis has a
narrower range, that it equals another, or that a node needs it as a number. The model is then lowered again with what
is now known, which gives simpler sizes and smaller buffers.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trivet.compiler.graph import Graph
from trivet.compiler.graph.assumptions import Assumptions, FixAxesError
from trivet.compiler.graph.control.blocks import Program, blocks_in, partition
from trivet.compiler.graph.control.rooms import adjust_rooms, lessen_room
from trivet.compiler.graph.control.trace import Measure, Trace
from trivet.compiler.ir import Apply, Expr, NotStaticError, Shape, Size, Symbol, as_size, symbols_in
from trivet.compiler.ir.semantics import Array
from trivet.compiler.ir.sizes import tabulate
from trivet.errors import ModelError, UnsupportedError
from trivet.runtime.artifact import Axis

MOST_PLANS = 8
"""For one set of ranges. A model that branches on its sizes needs one for each way through it."""

_RANDOM_POINTS, _SWEPT_POINTS = 2048, 2048


@dataclass(frozen=True)
class RangedGraph:
    """A graph, and the sizes that it holds for. An axis that was found to equal another has no places left."""

    graph: Graph
    program: Program  # The same, cut into blocks.
    shapes: Mapping[str, Shape]
    axes: tuple[Axis, ...]  # By the number of their symbols.
    assumptions: Trace

    @property
    def measures(self) -> list[Measure]:
        defined = {symbol for block in blocks_in(self.program) for symbol in block.defined}
        return [measure for symbol, measure in self.assumptions.measures.items() if symbol in defined]

    @property
    def symbols(self) -> list[Symbol]:
        return symbols_in(*itertools.chain(*self.shapes.values())) + [measure.symbol for measure in self.measures]

    @property
    def guards(self) -> dict[Expr, str]:
        """Those that the ranges don't imply, each with its node."""
        return {guard: node for guard, node in self.assumptions.guards.items() if not _holds_throughout(guard)}

    def sample(self) -> Array:
        """Valid sizes from the least to the greatest, with a column for each of the symbols."""
        typical = self.assumptions.points[:1, : len(self.axes)]
        sampled = Trace(_sample(self.axes, typical) if self.axes else typical)
        for guard in self.guards:
            sampled.assume(guard, sampled.values(guard))
        for measure in self.assumptions.measures.values():
            sampled.adopt(measure)
        points = sampled.points[::-1, [symbol.number for symbol in self.symbols]]
        full = (points[:, [symbol.source == "axis" for symbol in self.symbols]] > 0).all(1)
        return points[full] if full.any() else points


def _holds_throughout(guard: Expr) -> bool:
    with contextlib.suppress(NotStaticError):
        return bool(tabulate(guard)[1].all())
    return False


def lower_ranges(
    lower: Callable[[Mapping[str, Shape]], Graph],
    shapes: Mapping[str, Sequence[int]],
    axes: Sequence[Axis],
    *,
    exhaustive: bool,
    seen: Mapping[str, int] | None = None,
    limits: Mapping[str, int] | None = None,
) -> Iterator[RangedGraph]:
    """A graph that serves `shapes`. If `exhaustive`, further ones follow until all the valid sizes are served.

    They also follow for the other values of the measures, unless some were `seen`.
    """
    typical = np.array([[shapes[name][position] for (name, position), *_ in (axis.places for axis in axes)]], np.int64)
    points, errors = _sample(axes, typical) if exhaustive and axes else typical, []
    columns: Mapping[str, int] = {}
    for count in range(1 if seen else MOST_PLANS):
        trace = Trace(points, seen, limits, columns)
        try:
            yield _refine(lower, shapes, list(axes), trace)
        except (ModelError, UnsupportedError) as error:
            errors.append(error)
        points, columns = trace.deferred, trace.columns
        if len(errors) > count and (seen or not len(points)):
            raise errors[0]
        if not len(points):
            break


def _refine(
    lower: Callable[[Mapping[str, Shape]], Graph], given: Mapping[str, Sequence[int]], axes: list[Axis], trace: Trace
) -> RangedGraph:
    while True:
        shapes, before = _symbolic_shapes(given, axes), axes.copy()
        trace.restart()
        try:
            with trace.active():
                graph = lower(shapes)
        except FixAxesError as error:
            if not error.asked and lessen_room(trace):
                continue
            for symbol in error.symbols:
                number, size = symbol.number, int(trace.points[0, symbol.number])
                if symbol.source != "axis":
                    trace.fixed[symbol.name] = size
                    continue
                trace.points = trace.points[trace.points[:, number] == size]
                axes[number] = replace(axes[number], least=size, most=size, fixed_by=error.node)
            continue
        _learn_from_guards(axes, trace)
        if axes == before and not adjust_rooms(program := partition(graph, trace), trace):
            return RangedGraph(graph, program, shapes, tuple(axes), trace)


def _symbolic_shapes(given: Mapping[str, Sequence[int]], axes: Sequence[Axis]) -> dict[str, Shape]:
    shapes: dict[str, list[Size]] = {name: list(shape) for name, shape in given.items()}
    for number, axis in enumerate(axes):
        for name, position in axis.places:
            shapes[name][position] = as_size(Symbol(number, axis.name, axis.least, axis.most))
    return {name: tuple(shape) for name, shape in shapes.items()}


def _learn_from_guards(axes: list[Axis], assumptions: Assumptions) -> None:
    for guard, node in assumptions.guards.items():
        match guard, symbols_in(guard):
            case Apply("eq", (Symbol(), Symbol())), [first, second]:
                a, b = axes[first.number], axes[second.number]
                if a.places and b.places:
                    least, most = max(a.least, b.least), min(a.most, b.most)
                    axes[first.number] = replace(a, places=a.places + b.places, least=least, most=most)
                    axes[second.number] = replace(b, places=())
            case _, [symbol]:
                try:
                    grid, holds = tabulate(guard)
                except NotStaticError:
                    continue
                axis, sizes = axes[symbol.number], grid[symbol][holds]
                least, most = max(axis.least, int(sizes[0])), min(axis.most, int(sizes[-1]))
                forced = max(axis.least, 1) < axis.most and 0 < least == most and not len(assumptions.deferred)
                axes[symbol.number] = replace(axis, least=least, most=most, fixed_by=node if forced else axis.fixed_by)


def _sample(axes: Sequence[Axis], typical: Array) -> Array:
    """Points from all over the ranges, the largest first. Models go wrong at small sizes and need equal ones."""
    rng, least, most = np.random.default_rng(0), *np.array([(axis.least, axis.most) for axis in axes]).T
    shape = _RANDOM_POINTS, len(axes)
    anywhere = np.exp(rng.uniform(np.log1p(least), np.log(most + 2), shape)).astype(np.int64) - 1
    shared = np.broadcast_to(anywhere[np.arange(shape[0]), rng.integers(len(axes), size=shape[0])][:, None], shape)
    kinds = [anywhere, shared, rng.integers(5, size=shape), np.ones(shape, np.int64), np.broadcast_to(most, shape)]
    parts = [typical, *kinds[:3], np.choose(rng.integers(len(kinds), size=shape), kinds)]
    for number, base in itertools.product(range(len(axes)), (typical[0], np.ones_like(most))):
        sizes = np.linspace(least[number], most[number], _SWEPT_POINTS).round().astype(np.int64)
        parts.append(np.where(np.arange(len(axes)) == number, sizes[:, None], base))
    points = np.unique(np.concatenate(parts).clip(least, most), axis=0)
    return points[np.argsort(-np.log1p(points).sum(1), kind="stable")]
