"""Where ONNX Runtime trades accuracy for speed in quantised products, a reference must not."""

import functools

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from trivet.compiler.frontend.protos import nodes_in, subgraphs
from trivet.compiler.frontend.tensors import array_of

_PRODUCTS = {
    "MatMulInteger": (2, 1, 3),
    "MatMulIntegerToFloat": (4, 1, 5),
    "DynamicQuantizeMatMul": (0, 1, 3),
    "QAttention": (6, 1, 7),
    **dict.fromkeys(["QLinearConv", "QLinearMatMul", "QGemm"], (2, 3, 5)),
}
"""The positions of three operands: one that is int8 if the activation is, the weight, and the weight's zero point."""


def make_exact(proto: onnx.ModelProto, files: dict[str, bytes]) -> None:
    """MatMulNBits no longer rounds its activation, and no weight is int8 beside a uint8 activation.

    On x86 without VNNI, ONNX Runtime adds pairs of those products in 16 bits, with saturation.
    """
    weights = {x.name: x for graph in subgraphs(proto.graph) for x in graph.initializer}
    signed = {name for name, x in weights.items() if x.data_type == TensorProto.INT8}
    unsigned, inferred = {}, functools.cache(lambda: _unsigned_values(proto))
    for node in nodes_in(proto.graph):
        for attribute in node.attribute:
            if (node.op_type, attribute.name) == ("MatMulNBits", "accuracy_level"):
                attribute.i = 0
        if positions := _PRODUCTS.get(node.op_type):
            inputs = [*node.input, *[""] * (positions[-1] + 1 - len(node.input))]
            witness, weight, zero = (inputs[i] for i in positions)
            is_signed_weight = weight in signed and (not zero or zero in signed)
            if is_signed_weight and (witness not in signed if witness else inputs[0] in inferred()):
                for position, name in zip(positions[1:], (weight, zero), strict=True):
                    codes = array_of(weights[name], files) if name else np.zeros((), np.int8)
                    inputs[position] = f"{name}/unsigned"
                    unsigned[inputs[position]] = np.asarray(codes.view(np.uint8) ^ 128)
                node.input[:] = inputs
    proto.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in unsigned.items())


def _unsigned_values(proto: onnx.ModelProto) -> set[str]:
    """Those known to be uint8. An activation without a zero point shows its type no other way."""
    graphs = subgraphs(onnx.shape_inference.infer_shapes(proto).graph)
    values = (x for graph in graphs for x in (*graph.input, *graph.value_info, *graph.output))
    return {x.name for x in values if x.type.tensor_type.elem_type == TensorProto.UINT8}
