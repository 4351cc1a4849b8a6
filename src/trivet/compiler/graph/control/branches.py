"""Branches on the data."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from trivet.compiler.graph.assumptions import decide, require
from trivet.compiler.graph.control.sizes import is_inside, truth, unless_fixed
from trivet.compiler.graph.control.statements import Branch, Edge, Variable
from trivet.compiler.graph.control.trace import Region, current_trace
from trivet.compiler.graph.tensor import Tensor, set_origin
from trivet.compiler.ir import (
    Size,
    as_expr,
    measures_in,
    select,
)

Arm = Callable[[], Sequence[Tensor]]


def branch(
    condition: Tensor, then: Arm, otherwise: Arm, why_invalid: Callable[[Exception], str] = lambda _: ""
) -> list[Tensor]:
    """Only the arm that is taken runs. A condition on axes alone gets a plan for each arm, as do arms of unlike ranks.

    An arm may have no result at these shapes, as `why_invalid` tells from its error. A run that takes it then fails.
    """
    test, arms = truth(condition), (then, otherwise)
    if not measures_in(test):
        return list(arms[not decide(test)]())
    trace, regions, results = current_trace(), list[Region](), list[Sequence[Tensor]]()
    for number, taken in enumerate((test, ~test)):
        regions.append(trace.region.inner(taken))
        try:
            with trace.inside(regions[-1]):
                results.append(arms[number]())
        except Exception as error:
            if not (reason := why_invalid(error)):
                raise
            require(~taken, f"it takes a branch that has no result for these shapes. {reason}".rstrip("."))
            return list(arms[1 - number]())
    require(len(results[0]) == len(results[1]), "its branches differ in their number of results")
    pairs = list(zip(*results, strict=True))
    require(all(a.dtype is b.dtype for a, b in pairs), "its branches differ in their types")
    if any(a.rank != b.rank for a, b in pairs):
        return list(arms[not decide(test)]())
    edges = Edge(), Edge()
    statement = Branch(trace.region, test, list(zip(regions, edges, strict=True)))

    @functools.cache
    def phi(a: Size, b: Size) -> Size:
        if a == b and not is_inside(a, regions[0]):
            return a
        ends = as_expr(a), as_expr(b)
        symbol = trace.new_measure("device", min(x.lo for x in ends), max(x.hi for x in ends), select(test, *ends))
        trace.definitions[symbol] = statement
        for edge, size in zip(edges, ends, strict=True):
            edge.sizes[symbol] = size
        return unless_fixed(symbol)

    merged = []
    set_origin(itertools.chain(*results), trace.node)
    for a, b in pairs:
        variable = Variable()
        edges[0].stores.append(variable.write(a))
        edges[1].stores.append(variable.write(b))
        merged.append(variable.read(tuple(map(phi, a.shape, b.shape)), a.dtype))
    trace.definitions |= dict.fromkeys(merged, statement)
    return merged
