"""Weights of 4 bits. No tensor of the graph is that narrow, so they are read as int8, for ops that only dequantise."""

import math

import numpy as np
import onnx
from onnx import TensorProto

from trivet.compiler.frontend.protos import name_of, nodes_in, subgraphs
from trivet.compiler.frontend.tensors import array_of
from trivet.compiler.ir.semantics import Array
from trivet.errors import UnsupportedError

NIBBLES = TensorProto.INT4, TensorProto.UINT4

_READERS = "DequantizeLinear", "GatherBlockQuantized"


def widened(tensor: TensorProto, files: dict[str, bytes]) -> Array:
    """The elements as int8. ONNX stores two in a byte, the first in its low half."""
    count, packed = math.prod(tensor.dims), TensorProto()
    packed.CopyFrom(tensor)
    packed.data_type, packed.dims[:] = TensorProto.UINT8, [(count + 1) // 2]
    high = array_of(packed, files)[:, None] << np.array([4, 0], np.uint8)
    values = (high.view(np.int8) if tensor.data_type == TensorProto.INT4 else high) >> 4
    return values.view(np.int8).reshape(-1)[:count].reshape(tensor.dims)


def require_only_dequantised(graph: onnx.GraphProto) -> None:
    """Any other use would show the wider type. A quantiser, for one, would saturate at the wrong values."""
    names = {x.name for body in subgraphs(graph) for x in body.initializer if x.data_type in NIBBLES}
    others = (node for node in nodes_in(graph) if node.op_type not in _READERS)
    uses = [(name, f"the {node.op_type} node {name_of(node)!r}") for node in others for name in names & {*node.input}]
    uses += [(x.name, "an output") for body in subgraphs(graph) for x in body.output if x.name in names]
    for name, user in uses:
        raise UnsupportedError(
            f"Tensor {name!r} has 4 bits and goes to {user}, but only {' and '.join(_READERS)} can take such weights. "
            "Quantise the rest to 8 bits."
        )
