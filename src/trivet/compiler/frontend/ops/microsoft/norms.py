"""Norms that were fused with the residual, the embeddings or the activation beside them."""

from typing import Literal

from trivet.compiler.frontend.node import Node
from trivet.compiler.frontend.ops.microsoft.common import biased, in_layout, per_channel
from trivet.compiler.frontend.ops.microsoft.schemas import (
    Flag,
    Floats,
    Integers,
    Positive,
    defines,
    standard,
    standard_outputs,
)
from trivet.compiler.graph import Tensor, build
from trivet.compiler.graph.build import add, div, elementwise, mul, widen
from trivet.compiler.graph.indices import checked
from trivet.compiler.ir import F32, I32


@defines("SimplifiedLayerNormalization", domain="")
def _rms_norm(
    node: Node, x: Floats, scale: Floats, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> list[Tensor]:
    axes = range(build.axis_of(axis, x.rank), x.rank)
    y = mul(build.cast(build.normalize(x, axes, epsilon, centre=False), scale.dtype), build.conform(scale, x.shape))
    mean_square = build.reduce(mul(wide := widen(x), wide), "mean", axes)
    return [y, build.cast(div(1, elementwise("sqrt", add(mean_square, epsilon))), F32)]


def _with_skip(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    """The bias comes first, as it did in the model that was optimised, so both go in the epilogue of a matmul."""
    return add(biased(x, bias), build.conform(skip, x.shape))


def _layer_norm(node: Node, x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> list[Tensor]:
    parameters = per_channel(gamma, x, "gamma"), beta and per_channel(beta, x, "beta")
    return list(standard_outputs(node, "LayerNormalization", x, *parameters, epsilon=epsilon))


@defines("SkipLayerNormalization")
def _skip_layer_norm(
    node: Node,
    x: Floats,
    skip: Floats,
    gamma: Floats,
    beta: Floats | None,
    bias: Floats | None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = _with_skip(x, skip, bias)
    return [*_layer_norm(node, total, gamma, beta, epsilon), total]


@defines("SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    node: Node, x: Floats, skip: Floats, gamma: Floats, bias: Floats | None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    total = _with_skip(x, skip, bias)
    y, inverse = _rms_norm(node, total, per_channel(gamma, x, "gamma"), epsilon=epsilon)
    return [y, build.full(inverse.shape, 0, F32), inverse, total]


@defines("EmbedLayerNormalization")
def embed_layer_norm(
    node: Node,
    word_ids: Integers,
    segment_ids: Integers | None,
    words: Floats,
    positions: Floats,
    segments: Floats | None,
    gamma: Floats,
    beta: Floats,
    mask: Integers | None,
    position_ids: Integers | None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Flag = 1,  # It only tells shape inference whether the second output is there.
) -> list[Tensor]:
    build.require(word_ids.rank == words.rank == 2, "its ids and its tables need two axes")
    build.require(bool(segment_ids) == bool(segments), "it needs both the segments' ids and their table, or neither")
    batch, sequence = word_ids.shape

    def rows(table: Tensor, ids: Tensor) -> Tensor:
        table = build.relabel(table, (*table.shape[:1], words.shape[1]), "its tables differ in width")
        return build.index_select(table, 0, checked(build.conform(ids, word_ids.shape), table.shape[0], from_end=False))

    total = add(rows(words, word_ids), rows(positions, position_ids or build.arange(sequence)))
    if segments and segment_ids:
        total = add(total, rows(segments, segment_ids))
    if mask:
        tokens = build.cast(elementwise("eq", build.relabel(mask, word_ids.shape), 1), I32)
        lengths = build.reshape(build.reduce(tokens, "sum", [1]), [batch])
    else:
        lengths = build.full([batch], 0, I32)
    return [_layer_norm(node, total, gamma, beta, epsilon)[0], lengths, total]


@defines("GroupNorm")
def _group_norm(
    node: Node,
    x: Floats,
    gamma: Floats,
    beta: Floats,
    *,
    groups: Positive,
    activation: Flag,
    channels_last: Flag = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    def normalised(image: Tensor) -> Tensor:
        parameters = (build.relabel(each, image.shape[1:2]) for each in (gamma, beta))
        return standard(node, "GroupNormalization", image, *parameters, num_groups=groups, epsilon=epsilon)

    y = in_layout(x, channels_last, normalised)
    return elementwise("silu", y) if activation else y


@defines("SkipGroupNorm")
def _skip_group_norm(
    node: Node,
    x: Floats,
    gamma: Floats,
    beta: Floats,
    skip: Floats,
    bias: Floats | None,
    *,
    groups: Positive,
    activation: Flag,
    channels_last: Literal[1] = 1,
    epsilon: float = 1e-5,
) -> list[Tensor]:
    build.require(x.rank == 4 and skip.rank in (2, 4), "it needs an image, and a skip of two axes or four")
    total = _with_skip(x, skip if skip.rank == 4 else build.reshape(skip, (skip.shape[0], 1, 1, skip.shape[1])), bias)
    return [_group_norm(node, total, gamma, beta, groups=groups, activation=activation, epsilon=epsilon), total]
