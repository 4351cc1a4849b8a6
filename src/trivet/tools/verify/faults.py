"""Finding the node at which a model goes wrong, where halves are not the cause."""

import bisect
from collections.abc import Sequence

import onnx

from trivet.compiler.frontend.protos import name_of, values_read
from trivet.tools.verify.probe import Probe, Values
from trivet.tools.verify.reference import Reference, alone, exposing
from trivet.tools.verify.report import Finding, error_of


def locate_fault(probe: Probe, reference: Reference, precision: str | None, keep_fp32: Sequence[str]) -> Finding:
    """Every node's result is made an output. That undoes fusion, so if it also undoes the fault, fusion is to blame."""
    if precision and not probe.passes(None, ()):
        precision, keep_fp32 = None, ()  # Unfused halves would bring errors of their own.
    nodes = list(reference.proto.graph.node)

    def run(count: int) -> Values:
        return probe.run(probe.graph(precision, keep_fp32, exposing(reference.proto, nodes[:count])))

    actual = run(len(nodes))
    if probe.agrees(actual):
        node = nodes[bisect.bisect_left(range(1, len(nodes)), True, key=lambda count: probe.agrees(run(count)))]
        detail = "The outputs are right once its result is stored apart, so it is fused or rewritten wrongly."
        return Finding("fault", name_of(node), node.op_type, detail)

    expected = reference.run(exposing(reference.proto, nodes), probe.feeds)
    errors = {name: error_of(array, expected[name]) for name, array in actual.items()}
    trail = _trail(nodes, {name for name, error in errors.items() if error > probe.tolerance}, set(probe.expected))
    if not trail:
        return Finding("fault", None, None, "The output that differs is no node's result.")
    known = {**probe.feeds, **actual}
    for node in trail:
        operands = {name: known[name] for name in values_read(node) if name in known}
        results = reference.run(alone(reference.proto, node, operands), operands)
        if (error := max(error_of(actual[name], array) for name, array in results.items())) > probe.tolerance:
            detail = f"Given the same operands, it is off by {error:.2g} from {reference.name}."
            return Finding("fault", name_of(node), node.op_type, detail)
    detail = "Given the same operands each node is right, but this one magnifies tiny differences in them."
    return Finding("rounding", name_of(trail[0]), trail[0].op_type, detail)


def _trail(nodes: list[onnx.NodeProto], wrong: set[str], outputs: set[str]) -> list[onnx.NodeProto]:
    """The nodes from which wrong values lead to a wrong output, in order. Any other difference does no harm."""
    trail, harmful = [], wrong & outputs
    for node in reversed(nodes):
        if not harmful.isdisjoint(node.output):
            trail.append(node)
            harmful |= wrong.intersection(values_read(node))
    return trail[::-1]
