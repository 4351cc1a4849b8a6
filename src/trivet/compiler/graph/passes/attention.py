"""Recognise attention: a matmul, any pointwise function of it, a softmax over its columns, and a second matmul.

Reshapes may come anywhere between, as when heads are folded into the batch, so long as they keep each row whole.
"""

import functools

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.passes.match import operands_of, unscaled
from trivet.compiler.graph.score import PRODUCT, Band, Score
from trivet.compiler.graph.tensor import Graph, Origin, Tensor
from trivet.compiler.ir import F32, Const, Expr, Shape, Var, coordinates

_LONGEST_SCORE = 32  # The most ops between the matmul and the softmax. Quantising and dequantising takes about ten.


def recognise_attention(graph: Graph, widest_head: int) -> Graph:
    """Wider heads than the template can hold stay as two matmuls and a softmax."""
    return graph.rewrite(lambda tensor: _attention(tensor, widest_head))


def _attention(tensor: Tensor, widest_head: int) -> Tensor | None:
    if not isinstance(tensor.op, ops.MatMul) or tensor.dtype.arithmetic is not F32:
        return None
    weights, v = tensor.inputs
    softmax, zero_nans = _softmax_under(weights)
    if softmax.op != ops.Softmax((softmax.rank - 1,)):
        return None

    @functools.cache
    def find_product(x: Tensor, depth: int) -> Tensor | None:
        """The first matmul that `x` is a pointwise function of, with no broadcasting between."""
        if x.size != weights.size:
            return None
        if isinstance(x.op, ops.MatMul):
            return x if x.dtype.arithmetic is F32 and x.shape[-2:] == weights.shape[-2:] else None
        if not depth or not (isinstance(x.op, ops.Pointwise) or _regroups_rows(x)):
            return None
        return next(filter(None, (find_product(operand, depth - 1) for operand in x.inputs)), None)

    product = find_product(softmax.inputs[0], _LONGEST_SCORE)
    if product is None:
        return None
    head_dims = product.inputs[0].shape[-1], tensor.shape[-1]
    if not all(isinstance(size, int) and size <= widest_head for size in head_dims):
        return None

    (q, q_scale), (k, k_scale) = map(_unscaled_view, product.inputs)
    q, k = (build.reshape(x, (*tensor.shape[:-2], *x.shape[-2:])) for x in (q, k))
    parameters = {product: PRODUCT}

    @functools.cache
    def score(x: Tensor, shape: Shape, depth: int) -> Expr:
        """An element of `x`, which is broadcast to `shape`."""
        if x is product:
            return parameters[x] * (q_scale * k_scale)
        if (value := build.scalar_of(x)) is not None:
            return Const(value, x.dtype.arithmetic)
        if find_product(x, depth) is product:
            operands = [score(operand, x.shape, depth - 1) for operand in x.inputs]
            return x.op.apply(*operands) if isinstance(x.op, ops.Pointwise) else operands[0]
        if shape != weights.shape:  # Not folded: a constant mask would be copied for every head.
            x = Tensor(ops.Reshape(), (build.broadcast(x, shape),), weights.shape, x.dtype)
        return parameters.setdefault(x, Var(f"operand{len(parameters)}", dtype=x.dtype.arithmetic))

    expression = score(softmax.inputs[0], softmax.shape, _LONGEST_SCORE)
    index = coordinates(weights.shape)
    elements = tuple((var, ops.broadcast_index(index, x.shape)) for x, var in parameters.items() if x is not product)
    op = ops.Attention(Score(weights.shape, elements, expression), Band(), zero_nans)
    origin = Origin("Attention", tensor.origin.node if tensor.origin else "")
    return Tensor(op, (q, k, v, *list(parameters)[1:]), tensor.shape, tensor.dtype, origin)


def _regroups_rows(x: Tensor) -> bool:
    return isinstance(x.op, ops.Reshape) and x.shape[-1:] == x.inputs[0].shape[-1:]


def _softmax_under(weights: Tensor) -> tuple[Tensor, bool]:
    """Look through reshapes, changes of float type and `where(isnan(x), 0, x)`, and say whether the last was there."""
    zero_nans = False
    while True:
        operands = operands_of(weights, "select")
        if _regroups_rows(weights) or (isinstance(weights.op, ops.Cast) and weights.inputs[0].dtype.arithmetic is F32):
            (weights,) = weights.inputs
        elif operands and operands_of(operands[0], "isnan") == operands[2:] and build.scalar_of(operands[1]) == 0:
            if operands[2].shape != weights.shape:
                return weights, zero_nans
            weights, zero_nans = operands[2], True
        else:
            return weights, zero_nans


def _unscaled_view(x: Tensor) -> tuple[Tensor, float]:
    """Take a constant factor off Q or K, so that it costs nothing and they stay views of their projections."""
    scale = 1.0

    def strip(base: Tensor) -> Tensor:
        nonlocal scale
        base, scale = unscaled(base)
        return base

    return build.under_views(x, strip, through=ops.Bijection), scale
