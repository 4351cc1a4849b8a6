"""The nodes that round to codes, and which of their roundings may go either way."""

import copy
from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import TensorProto

from trivet.compiler.frontend.protos import bodies_in, nodes_in
from trivet.compiler.frontend.tensors import dtype_of
from trivet.compiler.ir.semantics import Array
from trivet.tools.verify.reference import Reference, single_node_model
from trivet.tools.verify.report import Values, error_of, peak_of

OF_FLOATS = "QuantizeLinear", "DynamicQuantizeLinear", "Cast"  # The others take codes, and scales for them.
WITH_QUANTISERS = "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"


def is_quantiser(node: onnx.NodeProto) -> bool:
    match node.op_type:
        case "QGemm":
            return any(node.input[7:])
        case "Cast":
            to = next(each.i for each in node.attribute if each.name == "to")
            return to > TensorProto.BFLOAT16 and dtype_of(to, f"The result of Cast {node.name!r}").is_narrow
    return node.op_type in OF_FLOATS or node.op_type.startswith("QLinear")


def has_quantisers(*nodes: onnx.NodeProto) -> bool:
    inner = (node for body in bodies_in(*nodes) for node in nodes_in(body))
    return any(is_quantiser(node) or node.op_type in WITH_QUANTISERS for node in (*nodes, *inner))


def settle(
    oracle: Reference, node: onnx.NodeProto, known: Mapping[str, Array], own: Values, actual: Values, tolerance: float
) -> Values:
    """A node's `own` results in the reference, but with any `actual` code that an error of `tolerance` would give."""
    if not is_quantiser(node) or any(actual[name].shape != array.shape for name, array in own.items()):
        return own
    if all(np.array_equal(actual[name], array) for name, array in own.items()):
        return own
    operands = oracle.weights(node) | {each: known[each] for each in node.input if each in known}
    if node.op_type == "DynamicQuantizeLinear":
        return _settle_dynamic(node, operands[node.input[0]], own, actual, tolerance)
    ((name, theirs),) = own.items()
    ours, reachable = actual[name], [theirs]
    for position, moved in _moved_operands(node, operands, theirs, tolerance):
        other = copy.deepcopy(node)
        other.input[position] = aside(node.input[position])
        given = {each: known[each] for each in other.input if each in known} | {other.input[position]: moved}
        reachable.append(oracle.run(single_node_model(oracle.proto, other, given), given)[name])
    ends, code = np.array([x.astype(np.float64) for x in reachable]), ours.astype(np.float64)
    return {name: np.where((ends.min(0) <= code) & (code <= ends.max(0)), ours, theirs)}


def _moved_operands(
    node: onnx.NodeProto, operands: Values, codes: Array, tolerance: float
) -> Iterator[tuple[int, Array]]:
    """An operand's position, and its value with the error that it may have, one way and then the other."""
    for position, name in enumerate(node.input[:1] if node.op_type in OF_FLOATS else node.input):
        if name and "float" in (x := operands[name]).dtype.name:
            wide, levels, peak = x.astype(np.float64), codes.astype(np.float64), 0.0
            if node.op_type in OF_FLOATS:  # What saturates, such as a mask, says nothing of the others' errors.
                peak = peak_of(wide[(levels > np.nanmin(levels)) & (levels < np.nanmax(levels))])
            for sign in -1, 1:
                with np.errstate(all="ignore"):
                    moved = np.asarray(wide + sign * tolerance * np.maximum(abs(wide), peak)).astype(x.dtype)
                yield position, moved


def _settle_dynamic(node: onnx.NodeProto, x: Array, own: Values, actual: Values, tolerance: float) -> Values:
    """Its zero point is a rounding too, and the codes follow from whichever Trivet chose."""
    codes, scale, zero = node.output
    if not (scale and zero) or error_of(actual[scale], own[scale]) > tolerance:
        return own
    steps, most = x.astype(np.float64) / actual[scale], np.iinfo(own[codes].dtype).max
    unrounded = {zero: -steps.min(initial=0), codes: np.clip(steps + actual[zero], 0, most)}
    near = {name: abs(actual[name] - value) <= 0.5 + tolerance * peak_of(steps) for name, value in unrounded.items()}
    return own | {name: np.where(is_near, actual[name], own[name]) for name, is_near in near.items()}


def aside(name: str) -> str:
    """A name for a value that only the reference has."""
    return f"{name}/in the reference"


def count_differing(a: Array, b: Array) -> int:
    return int(np.count_nonzero((a != b) & (b == b)))  # A NaN stays as it is.
