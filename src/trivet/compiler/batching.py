"""Recording in a plan whether the requests of several callers may share it, as the rows of one batch."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from trivet.compiler.frontend import Model
from trivet.compiler.graph import Graph, rows
from trivet.compiler.ir import Shape
from trivet.compiler.ir.semantics import Array
from trivet.errors import ModelError
from trivet.runtime.artifact import Plan
from trivet.runtime.signature import batched_inputs


def with_batching_facts(
    plan: Plan, model: Model, graph: Graph, shapes: Mapping[str, Shape], values: Mapping[str, Array] | None
) -> Plan:
    """A plan may be shared if its rows are independent, and each is computed just as in a batch of one."""
    open_batch = batched_inputs(model.inputs, model.deciding)
    batched = open_batch or _fixed_batch_inputs(plan, model)
    if len(counts := {shapes[name][0] for name in batched}) != 1:
        return plan
    (count,) = counts
    why_unbatchable, fingerprint = rows.analyse(graph, batched, count)
    if open_batch and count > 1 and not why_unbatchable:
        with suppress(ModelError):  # Exporters leave the axis open in models that fix its size.
            single = model.to_graph({**shapes, **{name: (1, *shapes[name][1:]) for name in batched}}, values)
            if rows.analyse(single, batched, 1) != ("", fingerprint):
                why_unbatchable = "its results depend on the size of the batch"
    return replace(plan, why_unbatchable=why_unbatchable, row_fingerprint=fingerprint)


def _fixed_batch_inputs(plan: Plan, model: Model) -> tuple[str, ...]:
    """The inputs whose first size is the one, other than 1, that the outputs start with. The proof tests this guess."""
    first = {spec.shape[:1] for spec in plan.outputs} - {(), (1,)}
    return tuple(spec.name for spec in model.inputs if {spec.shape[:1]} == first and spec.name not in model.deciding)
