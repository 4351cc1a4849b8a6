"""Recording in a plan whether the requests of several callers may share it, as the rows of one batch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from trivet.compiler.frontend import Model
from trivet.compiler.frontend.axes import RangedGraph
from trivet.compiler.graph.assumptions import FixAxesError
from trivet.compiler.graph.control.statements import Measurement
from trivet.compiler.graph.control.trace import Trace
from trivet.compiler.graph.rows import why_dependent
from trivet.compiler.ir import (
    INDEX,
    TRUE,
    Apply,
    Expr,
    Symbol,
    affine,
    apply,
    capacity,
    rewrite,
    substitute,
    symbols_in,
)
from trivet.compiler.ir.semantics import Array
from trivet.errors import ModelError, UnsupportedError
from trivet.runtime.artifact import Plan
from trivet.runtime.signature import batched_inputs

_MOST_ROWS = 1 << 16


def with_batching_facts(plan: Plan, model: Model, ranged: RangedGraph, values: Mapping[str, Array] | None) -> Plan:
    """A plan may be shared if its rows are independent, and each is computed just as in a batch of any other size."""
    if plan.states:
        return replace(plan, why_unbatchable="it has state")
    open_batch = batched_inputs(model.inputs, model.deciding)
    batched = open_batch or _fixed_batch_inputs(plan, model)
    if len(counts := {ranged.shapes[name][0] for name in batched}) != 1:
        return plan
    (count,) = counts
    if capacity(count) < 2:
        return replace(plan, why_unbatchable="")
    statements = ranged.assumptions.definitions
    if steered := [x.node for x in ranged.measures if isinstance(statements.get(x.symbol), Measurement)]:
        return replace(plan, why_unbatchable=f"the data steers {steered[0]}")
    if plan.is_random:  # Callers would share a draw, or get one that depends on their row.
        return replace(plan, why_unbatchable="it draws random numbers")
    if open_batch:
        return replace(plan, why_unbatchable=_why_dependent_at_some_size(model, ranged, values, batched))
    return replace(plan, why_unbatchable=why_dependent(ranged.graph, ranged.assumptions, batched, count))


def _fixed_batch_inputs(plan: Plan, model: Model) -> tuple[str, ...]:
    """The inputs whose first size is the one, other than 1, that the outputs start with. The proof tests this guess."""
    first = {spec.shape[:1] for spec in plan.outputs} - {(), (1,)}
    return tuple(spec.name for spec in model.inputs if {spec.shape[:1]} == first and spec.name not in model.deciding)


def _why_dependent_at_some_size(
    model: Model, ranged: RangedGraph, values: Mapping[str, Array] | None, batched: Sequence[str]
) -> str:
    """Lower the model again for any number of rows, since a caller's own may be fewer or more than the plan takes.

    The plan's graph won't do: its constant or bounded batch size has been folded into whatever used it.
    """
    own, count = ranged.shapes[batched[0]][0], Symbol(len(ranged.axes), "batch", 1, _MOST_ROWS)
    shapes = {name: (count, *shape[1:]) if name in batched else shape for name, shape in ranged.shapes.items()}
    points = ranged.assumptions.points[:, : len(ranged.axes)]
    assumptions = Trace(np.column_stack([points, np.full(len(points), _MOST_ROWS)]))
    try:
        with assumptions.active():
            graph = model.to_graph(shapes, values)
    except (FixAxesError, ModelError, UnsupportedError):
        return f"{assumptions.node} does not take every size of batch"
    renamed: dict[Expr, Expr] = {own: count} if isinstance(own, Symbol) else {}
    checked = {TRUE, *(_cancelled(substitute(guard, renamed), count) for guard in ranged.assumptions.guards)}
    for guard, node in assumptions.guards.items():
        if count in symbols_in(for_one_row := _cancelled(guard, count)):
            return f"{node} depends on the size of the batch"
        if for_one_row not in checked:  # The new graph might not hold wherever the plan does.
            return f"{node} may depend on the size of the batch"
    return why_dependent(graph, assumptions, batched, count)


def _cancelled(guard: Expr, count: Symbol) -> Expr:
    """The same condition, with the batch size and any common factor divided out of each comparison."""

    def cancel(node: Expr) -> Expr:
        match node:
            case Apply("eq" | "lt" as op, (a, b)) if a.dtype is INDEX:
                difference = a - b
                if (for_one_row := affine.exact_quotient(difference, count)) is not None:
                    difference = for_one_row
                return apply(op, difference // max(affine.alignment(difference), 1), 0)
        return node

    return rewrite(guard, cancel)
