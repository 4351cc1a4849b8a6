"""Which of a model's weights `quantize` rounds: the large ones of matmuls, and the embeddings of a language model."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from trivet.compiler.frontend.outline import Contents
from trivet.compiler.frontend.parse import parse
from trivet.compiler.frontend.protos import domain_of, nodes_in, subgraphs
from trivet.compiler.frontend.tensors import array_of
from trivet.compiler.graph import Tensor, build, ops
from trivet.compiler.graph.rounding import BLOCK, rounded
from trivet.compiler.graph.weights import constants_of
from trivet.compiler.ir import DType
from trivet.compiler.ir.semantics import Array

_LEAST = 1 << 14  # Elements.
_FLOATS = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16
_VOCABULARY = 4  # A table with more than so many rows for each column is one of tokens, and not of positions.

_Matrices = dict[str, tuple[int, tuple[int, int]]]
"""By name, the axis that is K, and the shape as (N, K)."""

_log = logging.getLogger("trivet")


class Rounding(NamedTuple):
    axis: int  # The blocks run along it.
    bits: int

    def apply(self, weight: Tensor) -> Tensor:
        return build.move_axis(rounded(build.move_axis(weight, self.axis, 1), self.bits), 1, self.axis)


def roundings(graph: onnx.GraphProto, model: Contents) -> dict[str, Rounding]:
    """For each initializer that is rounded. One with any use but as a matmul's weight or a table stays as it is.

    An output layer has the shape of a table of tokens. It always gets 8 bits, since its errors cost the most, and so
    does a table that may be the same matrix. Only such tables are rounded.
    """
    if not model.quantize:
        return {}
    layers, tables = _matrices(graph)
    tokens = {(n, k) for _, (n, k) in tables.values() if n > _VOCABULARY * k}
    outputs = {shape: axis for axis, shape in layers.values() if shape in tokens}
    bits = DType(model.quantize).bits
    found = {name: Rounding(axis, 8 if shape in outputs else bits) for name, (axis, shape) in layers.items()}
    for name, (axis, shape) in tables.items():
        if shape in outputs:  # Exporters store a tied matrix a second time only to transpose it.
            found.setdefault(name, Rounding(axis, bits if axis == outputs[shape] else 8))
    if not found:
        _log.warning("%s has no large float weights of matmuls, so `quantize` changes nothing.", model.name)
    return found


def _matrices(graph: onnx.GraphProto) -> tuple[_Matrices, _Matrices]:
    """Those that are multiplied, and those that are gathered from."""
    users: dict[str, list[onnx.NodeProto]] = defaultdict(list)
    for node in nodes_in(graph):
        for name in set(node.input):
            users[name].append(node)
    for value in (value for body in subgraphs(graph) for value in body.output):
        users[value.name].append(onnx.NodeProto())
    layers: _Matrices = {}
    tables: _Matrices = {}
    for x in (x for body in subgraphs(graph) for x in body.initializer):
        if x.data_type in _FLOATS and len(x.dims) == 2 and math.prod(x.dims) >= _LEAST:
            uses = set(_uses(x.name, users))
            axis, *others = {axis for _, axis in uses} or [None]
            if axis is not None and not others and x.dims[axis] >= BLOCK:
                for op_type, _ in uses:
                    (tables if op_type == "Gather" else layers)[x.name] = axis, (x.dims[1 - axis], x.dims[axis])
    return layers, tables


def _uses(name: str, users: Mapping[str, list[onnx.NodeProto]], swap: int = 0) -> Iterator[tuple[str, int | None]]:
    """Each op that a matrix reaches, with the axis along which it takes the matrix whole, if it is one that does."""
    for node in users.get(name, ()):
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        positions = [position for position, operand in enumerate(node.input) if operand == name]
        match "" if domain_of(node) else node.op_type, positions:
            case "Identity" | "Cast", [0] if attributes.get("to", TensorProto.FLOAT) in _FLOATS and node.output:
                yield from _uses(node.output[0], users, swap)
            case "Transpose", [0] if node.output:
                yield from _uses(node.output[0], users, swap ^ (attributes.get("perm") != [0, 1]))
            case "MatMul" | "Gemm", [1]:
                yield node.op_type, swap ^ bool(attributes.get("transB"))
            case "Gather", [0] if attributes.get("axis", 0) == 0:
                yield node.op_type, swap ^ 1
            case _:
                yield node.op_type, None


def rounded_initializers(model: Contents) -> Iterator[tuple[str, Array]]:
    """The floats that each rounded initializer stands for, so that a reference can compute with the same weights."""
    graph, _ = parse(model.data, model.name)
    found = roundings(graph, model)
    for proto in (x for body in subgraphs(graph) for x in body.initializer if x.name in found):
        weight, (axis, bits) = build.constant(array_of(proto, model.files)), found[proto.name]
        if isinstance((matrix := rounded(build.move_axis(weight, axis, 1), bits)).op, ops.Dequantize):
            codes, *parameters = (op.array.astype(np.float32) for op in constants_of(matrix.inputs))
            scales, zeros = (x.repeat(BLOCK, 1)[:, : codes.shape[1]] for x in np.broadcast_arrays(*parameters))
            yield proto.name, np.moveaxis((codes - zeros) * scales, 1, axis).astype(weight.dtype.numpy)
