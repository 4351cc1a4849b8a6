"""Finding the node at which a model goes wrong, where halves are not the cause."""

import bisect
from collections.abc import Sequence

import onnx

from trivet.compiler.frontend.protos import name_of, values_read
from trivet.tools.verify.experiment import Experiment
from trivet.tools.verify.noise import Noise
from trivet.tools.verify.quantisers import has_quantisers, is_quantiser, settle
from trivet.tools.verify.reference import Reference, single_node_model, with_outputs_of
from trivet.tools.verify.report import Discrepancy, Values, error_of


def locate_fault(
    experiment: Experiment, oracle: Reference, precision: str | None, keep_fp32: Sequence[str]
) -> Discrepancy:
    """Every node's result is made an output. That undoes fusion, so if it also undoes the fault, fusion is to blame."""
    if precision and not experiment.passes(None, ()):
        precision, keep_fp32 = None, ()  # Unfused halves would bring errors of their own.
    proto, tolerance = onnx.ModelProto.FromString(experiment.model.data), experiment.tolerance
    nodes, weights = [], set(oracle.rounded)
    for node in proto.graph.node:
        if len(node.input) == 1 and node.input[0] in weights:  # A weight that reaches an output is not rounded.
            weights.update(node.output)
        else:
            nodes.append(node)

    def run(count: int) -> Values:
        return experiment.outputs(precision, keep_fp32, with_outputs_of(proto, nodes[:count]))[0]

    actual = run(len(nodes))
    if experiment.agrees(actual):
        node = nodes[bisect.bisect_left(range(1, len(nodes)), True, key=lambda count: experiment.agrees(run(count)))]
        detail = "The outputs are right once its result is stored apart, so it is fused or rewritten wrongly."
        return Discrepancy("fault", name_of(node), node.op_type, detail)

    expected = oracle.run(with_outputs_of(proto, proto.graph.node), experiment.feeds)
    wrong = {name for name, x in actual.items() if name in expected and error_of(x, expected[name]) > tolerance}
    unseen = {name for node in nodes for name in node.output if name and name not in actual}  # Such as sequences.
    path = _path_of_errors(nodes, wrong | unseen, {value.name for value in proto.graph.output})
    if not path:
        return Discrepancy("fault", None, None, "The output that differs is no node's result.")
    known = {**experiment.feeds, **{name: expected[name] for name in weights & expected.keys()}, **actual}
    checkable = [node for node in path if unseen.isdisjoint([*node.output, *values_read(node)])]
    for node in checkable:
        operands = {name: known[name] for name in values_read(node) if name in known}
        alone = single_node_model(proto, node, operands)
        results = settle(oracle, node, known, oracle.run(alone, operands), actual, tolerance)
        if (error := max(error_of(actual[name], array) for name, array in results.items())) > tolerance:
            hides_flips = has_quantisers(node) and not is_quantiser(node)
            if hides_flips and Noise(oracle, alone, operands, tolerance).covers(actual):
                continue
            detail = f"Given the same operands, it is off by {error:.2g} from {oracle.name}."
            if is_quantiser(node):
                detail = f"Given the same operands, it gives other codes than {oracle.name}, far from any tie."
            return Discrepancy("fault", name_of(node), node.op_type, detail)
    if len(checkable) < len(path):
        detail = "It arises at a node that takes or gives other values than tensors, which can't be checked alone."
        return Discrepancy("fault", None, None, detail)
    detail = "Given the same operands each node is right, but this one magnifies tiny differences in them."
    return Discrepancy("rounding", name_of(path[0]), path[0].op_type, detail)


def _path_of_errors(nodes: list[onnx.NodeProto], wrong: set[str], outputs: set[str]) -> list[onnx.NodeProto]:
    """The nodes from which wrong values lead to a wrong output, in order. Any other difference does no harm."""
    path, harmful = [], wrong & outputs
    for node in reversed(nodes):
        if not harmful.isdisjoint(node.output):
            path.append(node)
            harmful |= wrong.intersection(values_read(node))
    return path[::-1]
