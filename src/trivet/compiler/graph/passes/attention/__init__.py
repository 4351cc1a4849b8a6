"""Recognise attention: a matmul, any pointwise function of it, a softmax over its columns, and a second matmul.

Reshapes may come anywhere between, as when heads are folded into the batch, or a bias is added over a grid of keys.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.passes.attention.bands import with_band
from trivet.compiler.graph.passes.attention.diagonals import Diagonals, diagonals_of
from trivet.compiler.graph.passes.attention.scores import ScoreBuilder
from trivet.compiler.graph.passes.match import operands_of, unscaled
from trivet.compiler.graph.score import PRODUCT
from trivet.compiler.graph.tensor import Graph, Origin, Tensor
from trivet.compiler.ir import F32, Const, Expr, Index, Size, capacity, ceil_div, coordinates, reshaped, substitute
from trivet.targets import Target

_LONGEST_SCORE = 32  # The most ops between the matmul and the softmax. Quantising and dequantising takes about ten.
_WIDEST_VALUES = 256  # A thread keeps its share of a row of the result in registers.
_MOST_ROUNDED = 256, 128  # Keys, and elements of a value, if probabilities are rounded.
_MOST_STORED_SCORES = 1 << 27


def widest_head(target: Target) -> int:
    """The largest head dimension. A workgroup must hold whole heads of a few queries and keys."""
    return min(512, target.shared_bytes // 256)


def recognise_attention(graph: Graph, target: Target) -> Graph:
    """Too wide a head stays as two matmuls and a softmax."""
    diagonals = functools.cache(diagonals_of)  # All the layers have the same mask.
    return graph.rewrite(lambda tensor: _attention(tensor, target, diagonals))


def _attention(tensor: Tensor, target: Target, diagonals: Callable[[ops.Constant], Diagonals | None]) -> Tensor | None:
    if not isinstance(tensor.op, ops.MatMul) or tensor.dtype.arithmetic is not F32:
        return None
    weights, v = tensor.inputs
    probabilities, weight = _before_rounding(weights) if _takes_all_keys(v, target) else (weights, None)
    softmax, zero_nans = _softmax_under(probabilities)
    if softmax.op != ops.Softmax((softmax.rank - 1,)):
        return None

    @functools.cache
    def find_product(x: Tensor, depth: int) -> Tensor | None:
        """The first matmul that `x` is a pointwise function of, with no broadcasting between."""
        if x.size != weights.size:
            return None
        if isinstance(x.op, ops.MatMul):
            return x if x.dtype.arithmetic is F32 and x.shape[-2:] == weights.shape[-2:] else None
        if not depth or not isinstance(x.op, ops.Pointwise | ops.Reshape):
            return None
        return next(filter(None, (find_product(operand, depth - 1) for operand in x.inputs)), None)

    product = find_product(softmax.inputs[0], _LONGEST_SCORE)
    if product is None or (weight is not None and not _has_keys_like(product.inputs[1], v)):
        return None
    parts = _parts(product.inputs[0].shape[-1], tensor.shape[-1], weights.capacity, widest_head(target))
    if not parts:
        return None

    (q, q_scale), (k, k_scale) = map(_unscaled_view, product.inputs)
    *batch, queries, keys = weights.shape
    q, k = (build.reshape(x, (*batch, *x.shape[-2:])) for x in (q, k))
    if parts > 1:
        batch.append(parts)
        q, k = (
            build.repeat(build.reshape(x, (*batch[:-1], 1, *x.shape[-2:])), (*batch, *x.shape[-2:])) for x in (q, k)
        )
        v = build.reshape(v, (*batch, v.shape[-2] // parts, keys))
    builder = ScoreBuilder((*batch, queries, keys), diagonals, blocks=not target.is_cpu)

    @functools.cache
    def read(x: Tensor, index: Index, depth: int) -> Expr:
        if x is product:
            return PRODUCT * (q_scale * k_scale)
        if isinstance(x.op, ops.Inlinable) and find_product(x, depth) is product:
            return x.op.element(x, index, functools.partial(read, depth=depth - 1))
        return builder.read(x, index)

    *matrix, query, key = coordinates((*batch, queries, keys))
    index = reshaped((*matrix[: weights.rank - 2], query, key), weights.shape, softmax.shape)
    score, band, operands = with_band(*builder.finish(read(softmax.inputs[0], index, _LONGEST_SCORE)))
    origin, shape = Origin("Attention", tensor.origin.node if tensor.origin else ""), (*batch, queries, v.shape[-2])
    result = Tensor(
        ops.Attention(replace(score, weight=weight), band, zero_nans), (q, k, v, *operands), shape, tensor.dtype, origin
    )
    return result if parts == 1 else build.reshape(build.move_axis(result, -3, -2), tensor.shape)


def _parts(head_dim: Size, value_dim: Size, scores: int, widest: int) -> int | None:
    """How many heads to part each head's values among, or None if the attention is not to be fused.

    Each part computes the scores again. So very wide heads are faster unfused, and are fused only to save memory.
    """
    if not (isinstance(head_dim, int) and isinstance(value_dim, int) and max(head_dim, value_dim) <= widest):
        return None
    if max(head_dim, value_dim) > _WIDEST_VALUES and scores <= _MOST_STORED_SCORES:
        return None
    return next(n for n in itertools.count(ceil_div(value_dim, _WIDEST_VALUES)) if value_dim % n == 0)


def _regroups_rows(x: Tensor) -> bool:
    return isinstance(x.op, ops.Reshape) and x.shape[-1:] == x.inputs[0].shape[-1:]


def _takes_all_keys(v: Tensor, target: Target) -> bool:
    """Whether one step can, which rounding the probabilities needs."""
    (value_dim, keys), (most_keys, widest) = map(capacity, v.shape[-2:]), _MOST_ROUNDED
    fits = 4 * (keys + 32) * (value_dim + 16) <= target.shared_bytes * 3 // 4
    return target.cp_async and v.dtype.is_half and keys <= most_keys and value_dim <= widest and fits


def _has_keys_like(k: Tensor, v: Tensor) -> bool:
    return k.dtype is v.dtype and capacity(k.shape[-1]) <= capacity(v.shape[-2])


def _before_rounding(weights: Tensor) -> tuple[Tensor, Expr | None]:
    """What was quantised and dequantised, if anything, and what that makes of an element."""
    steps = []
    x = weights
    for kind in ops.Dequantize, ops.Requantize:
        while _regroups_rows(x):
            (x,) = x.inputs
        variable = [each for each in x.inputs if build.scalar_of(each) is None]
        if not isinstance(x.op, kind) or len(variable) != 1:
            return weights, None
        steps.append(x)
        (x,) = variable
    value: Expr = PRODUCT
    for step in reversed(steps):
        assert isinstance(step.op, ops.Pointwise)
        numbers = ((build.scalar_of(each), each.dtype.arithmetic) for each in step.inputs)
        value = step.op.apply(*(value if number is None else Const(number, dtype) for number, dtype in numbers))
    hides_masked_keys = not substitute(value, {PRODUCT: Const(0, F32)})
    return (x, value) if hides_masked_keys else (weights, None)


def _softmax_under(weights: Tensor) -> tuple[Tensor, bool]:
    """Look through reshapes, casts of halves or fp32 and `where(isnan(x), 0, x)`. Say whether the last was there."""
    zero_nans = False
    while True:
        operands = operands_of(weights, "select")
        source = weights.inputs[0].dtype if isinstance(weights.op, ops.Cast) else None
        if _regroups_rows(weights) or (source and (source.is_half or source is F32)):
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
