"""Range analysis: a bound on the magnitude of each tensor's finite elements, whatever the model's inputs are.

A norm bounds its result, and the weights then bound the layers after it. Those need no assertion against overflow.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from trivet.compiler.graph import ops
from trivet.compiler.graph.tensor import Graph, Tensor
from trivet.compiler.graph.weights import rows_of
from trivet.compiler.ir import capacity
from trivet.compiler.ir.semantics import Array
from trivet.support.parallel import Rows, of_rows

_NO_LARGER = "identity neg abs relu silu gelu gelu_tanh max min clip"
_FUNCTIONS: dict[str, Callable[[list[float]], float]] = {
    **dict.fromkeys(_NO_LARGER.split(), max),
    **dict.fromkeys(["add", "sub"], sum),
    **dict.fromkeys(["sigmoid", "tanh", "erf"], lambda _: 1),
    "mul": math.prod,
    "select": lambda bounds: max(bounds[1:]),
}


def magnitudes(graph: Graph) -> dict[Tensor, float]:
    """Each is infinity where nothing is known. Rounding may exceed a bound slightly."""
    bounds: dict[Tensor, float] = {}
    for tensor in graph.tensors():
        bound = _bound(tensor, bounds) if tensor.dtype.is_float else math.inf
        bounds[tensor] = math.inf if math.isnan(bound) else bound
    return bounds


def largest_finite(constant: ops.Constant) -> float:
    """The greatest magnitude among its finite elements."""

    def among_finite() -> float:
        return _greatest(lambda x: float(np.abs(x[np.isfinite(x)]).max(initial=0)), constant.rows)

    return largest if math.isfinite(largest := _largest(constant)) else constant.fact("largest finite", among_finite)


def _largest(op: ops.Constant) -> float:
    def of_piece(x: Array) -> float:
        if x.itemsize == 2 and x.dtype.kind not in "iu":  # NumPy is slow on halves, whose bits sort as they do.
            return float((x.view(np.uint16) & 0x7FFF).max(initial=0).view(x.dtype))
        x = x.astype(np.float32) if x.itemsize < 4 else x
        return max(float(x.max(initial=0)), -float(x.min(initial=0)))

    return op.fact("largest", lambda: _greatest(of_piece, op.rows))


def _row_sum(op: ops.Constant, matrix: Tensor) -> float:
    return op.fact("row sum", lambda: _greatest(lambda x: np.abs(x).sum(-1, np.float64).max(), rows_of(matrix)))


def _greatest(measure: Callable[[Array], float], array: Rows) -> float:
    """A NaN for any of its rows is the result."""
    return float(np.max(of_rows(measure, array)))


def _bound(tensor: Tensor, bounds: Mapping[Tensor, float]) -> float:
    operands = [bounds[x] for x in tensor.inputs]
    match tensor.op:
        case ops.Constant() as op:
            return _largest(op)
        case ops.Padded(fill=fill) if math.isfinite(fill):
            return max(operands[0], abs(fill))
        case ops.View() | ops.Pack() | ops.Gather() | ops.RoiAlign() | ops.Reduce(kind="max" | "min" | "mean"):
            return operands[0]
        case ops.Deposit():
            return operands[0]
        case ops.Updated():  # An earlier run made the same deposit, or else what it left is not read.
            return operands[1]
        case ops.Concat() | ops.InlineConcat():
            return max(operands)
        case ops.Elementwise(function) if function in _FUNCTIONS:
            return _FUNCTIONS[function](operands)
        case ops.Dequantize() if (codes := tensor.inputs[0].dtype) is tensor.inputs[2].dtype and not codes.is_float:
            return (1 << codes.bits) * operands[1]
        case ops.Softmax(log=False):
            return 1
        case ops.Normalize(axes, epsilon) if epsilon > 0:
            return math.sqrt(math.prod(capacity(tensor.shape[axis]) for axis in axes))
        case ops.Standardize(length):
            return math.sqrt(length)
        case ops.Attention(score) if score.weight is None:  # An average of the values.
            return operands[2]
        case ops.MatMul() if math.isfinite(operands[0]) and isinstance(rhs := tensor.inputs[1].op, ops.Constant):
            return operands[0] * _row_sum(rhs, tensor.inputs[1])
    return math.inf
