"""Attention and MultiHeadAttention, as the optimiser writes them for BERT, GPT-2, T5 and Whisper."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from trivet.compiler.frontend.node import Node
from trivet.compiler.frontend.ops.attention import (
    join_heads,
    scaled_scores,
    split_heads,
    weighted_sum,
    weights_of,
    with_masks,
)
from trivet.compiler.frontend.ops.common import along, item, quotient, stack, table_type, unsqueeze
from trivet.compiler.frontend.ops.linear import numpy_matmul
from trivet.compiler.frontend.ops.microsoft.common import biased
from trivet.compiler.frontend.ops.microsoft.dynamic import integer_matmul
from trivet.compiler.frontend.ops.microsoft.schemas import Bytes, Flag, Floats, Integers, Positive, defines
from trivet.compiler.frontend.ops.rotary import rotate
from trivet.compiler.graph import Tensor, build, control
from trivet.compiler.graph.assumptions import always, decide
from trivet.compiler.graph.build import add, arange, elementwise, mul
from trivet.compiler.graph.indices import checked
from trivet.compiler.ir import F32, I32, Size, equal, larger, smaller, static

_FILL = -10000.0


@defines("Attention")
def _attention(
    node: Node,
    x: Floats,
    weights: Floats,
    bias: Floats | None,
    mask: Integers | None,
    past: Floats | None,
    attention_bias: Floats | None,
    past_length: Integers | None,
    *,
    num_heads: Positive,
    qkv_hidden_sizes: Sequence[Positive] = (),
    unidirectional: Flag = 0,
    scale: float = 0,
    mask_filter_value: float = _FILL,
    do_rotary: Flag = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: Flag = 0,
) -> list[Tensor]:
    build.require(bool(past_length) == past_present_share_buffer, "only a shared buffer has a length, and needs one")
    q, k, v = _parted(biased(numpy_matmul(x, weights), bias), qkv_hidden_sizes, num_heads)
    cache = _Cache(past and item(past, 0, 0), past and item(past, 0, 1), k, past_length)
    if do_rotary:
        rotary_dim = rotary_embedding_dim or static(q.shape[3])
        tables = _rotary_tables(cache.length, q.shape[2], rotary_dim)
        q, k = (rotate(each, tables, rotary_dim, interleaved=0) for each in (q, k))
    k, v = cache.extended(k, v)
    y = _attend(q, k, v, mask, attention_bias, scale, mask_filter_value, cache.length if unidirectional else None)
    return [y, stack(cache.present(k, v))] if any(node.proto.output[1:]) else [y]  # Values may be wider than keys.


@defines("QAttention")
def _quantised_attention(
    node: Node,
    x: Bytes,
    weights: Bytes,
    bias: Floats,
    x_scale: Floats,
    weight_scale: Floats,
    mask: Integers | None,
    x_zero: Bytes | None,
    weight_zero: Bytes | None,
    past: Floats | None,
    *,
    num_heads: Positive,
    unidirectional: Flag = 0,
    scale: float = 0,
    mask_filter_value: float = _FILL,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
) -> list[Tensor]:
    projected = integer_matmul(node, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    q, k, v = _parted(projected, (), num_heads)
    cache = _Cache(past and item(past, 0, 0), past and item(past, 0, 1), k)
    k, v = cache.extended(k, v)
    y = _attend(q, k, v, mask, None, scale, mask_filter_value, cache.length if unidirectional else None)
    return [y, stack([k, v])]


@defines("MultiHeadAttention")
def _multi_head_attention(
    node: Node,
    q: Floats,
    k: Floats | None,
    v: Floats | None,
    bias: Floats | None,
    mask: Integers | None,
    attention_bias: Floats | None,
    past_k: Floats | None,
    past_v: Floats | None,
    past_length: Integers | None,
    cache_indirection: None,
    *,
    num_heads: Positive,
    unidirectional: Flag = 0,
    scale: float = 0,
    mask_filter_value: float = _FILL,
) -> list[Tensor]:
    operands = [each for x in (q, k, v) if x for each in _unpacked(x)]
    build.require(len(operands) == 3, "it needs queries, keys and values, which may be packed together")
    if bias:  # Keys and values that have their heads already were kept from an earlier run, with their bias.
        biases = _split(bias, [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in operands])
        operands = [add(x, each) if x.rank == 3 else x for x, each in zip(operands, biases, strict=True)]
    q, k, v = (split_heads(x, num_heads) for x in operands)
    cache = _Cache(past_k, past_v, k, past_length)
    k, v = cache.extended(k, v)
    y = _attend(q, k, v, mask, attention_bias, scale, mask_filter_value, cache.length if unidirectional else None)
    return [y, *cache.present(k, v)]


def _unpacked(x: Tensor) -> list[Tensor]:
    """The operands that [batch, sequence, heads, operands, head_dim] holds."""
    if x.rank != 5:
        return [x]
    batch, sequence, heads, count, head_dim = x.shape
    return [build.reshape(item(x, 3, i), (batch, sequence, heads * head_dim)) for i in range(static(count))]


def _split(x: Tensor, widths: Sequence[Size]) -> list[Tensor]:
    x = build.relabel_axis(x, -1, sum(widths), f"its queries, keys and values need {sum(widths)} features in all")
    return [build.narrow(x, -1, *part) for part in zip(itertools.accumulate([0, *widths]), widths, strict=False)]


def _parted(qkv: Tensor, widths: Sequence[Size], heads: int) -> list[Tensor]:
    build.require(qkv.rank == 3 and len(widths) in (0, 3), "it needs an input of three axes, and three hidden sizes")
    widths = widths or [quotient(qkv.shape[2], 3, "its weights do not part into three")] * 3
    return [split_heads(x, heads) for x in _split(qkv, widths)]


def _rotary_tables(start: Size, count: Size, rotary_dim: int) -> list[Tensor]:
    """GPT-NeoX's cosines and sines, for these positions."""
    dtype = table_type(start, count)
    frequencies = build.constant(10000.0 ** (-np.arange(0, rotary_dim, 2) / rotary_dim), dtype)
    angles = unsqueeze(mul(along(build.cast(add(arange(count), start), dtype), 0, 2), frequencies), 0)
    return [build.cast(elementwise(function, angles), F32) for function in ("cos", "sin")]


class _Cache:
    """The past keys and values. With a `length`, they only start a buffer that the present shares."""

    def __init__(self, k: Tensor | None, v: Tensor | None, new: Tensor, length: Tensor | None = None) -> None:
        self._buffers = [x for x in (k, v) if x]
        build.require([x.rank for x in self._buffers] in ([], [4, 4]), "it needs past keys and values, each by heads")
        self._shared, self.length = bool(length), k.shape[2] if k else 0
        if length:
            build.require((room := self.length - new.shape[2]) >= 0, "its buffer has no room for its keys")
            self.length = control.measure(checked(length, room + 1, from_end=False), larger(room, 0))

    def extended(self, *new: Tensor) -> Sequence[Tensor]:
        pasts = (build.narrow(x, 2, 0, self.length) if self._shared else x for x in self._buffers)
        return [build.concat(pair, 2) for pair in zip(pasts, new, strict=False)] or new

    def present(self, *extended: Tensor) -> Sequence[Tensor]:
        if not self._shared:
            return extended
        end = extended[0].shape[2]
        rests = (build.narrow(x, 2, end, x.shape[2] - end) for x in self._buffers)
        return [build.concat(pair, 2) for pair in zip(extended, rests, strict=True)]


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    scale: float,
    fill: float,
    causal_from: Size | None,
) -> Tensor:
    """Padding only adds `fill` to a score, so a row that is all padding acts as if it had none."""
    batch, _, queries, _ = q.shape
    keys, causal = k.shape[2], None
    if causal_from is not None:
        last_seen = add(query := along(arange(queries), 0, 2), causal_from)
        if not always(equal(causal_from + queries, keys)):  # As in ONNX Runtime, the last query sees every key.
            last_seen = elementwise("select", elementwise("eq", query, queries - 1), keys, last_seen)
        causal = elementwise("le", arange(keys), last_seen)
    padding = mask and elementwise("select", _kept(mask, batch, queries, keys), build.constant(0, F32), fill)
    scores = with_masks(scaled_scores(q, k, scale or None), bias, padding, causal)
    return join_heads(weighted_sum(weights_of(scores), v), 3)


def _kept(mask: Tensor, batch: Size, queries: Size, keys: Size) -> Tensor:
    """Which scores are not padding, by any of the forms of mask."""
    problem = f"its mask does not fit a batch of {batch}, with {queries} queries and {keys} keys"
    match mask.shape:
        case [count]:  # Where each sequence ends, and perhaps where each starts. A third form adds running totals.
            starts = not decide(equal(count, batch)) and decide(equal(count, 2 * batch))
            build.require(starts or equal(count, batch) | equal(count, 3 * batch + 2), problem)
            bounds = (along(build.cast(build.narrow(mask, 0, at, batch), I32), 0, 4) for at in (0, batch))
            kept = elementwise("lt", arange(keys), next(bounds))
            return elementwise("and", kept, elementwise("ge", arange(keys), next(bounds))) if starts else kept
        case [_, 1]:
            mask = along(mask, 0, 4)
        case [_, _]:
            mask = build.reshape(build.relabel(mask, (batch, keys), problem), (batch, 1, 1, keys))
        case [_, _, _]:
            mask = unsqueeze(build.relabel(mask, (batch, queries, keys), problem), 1)
        case _:  # Megatron's, for the longest sequence.
            build.require(mask.rank == 4 and smaller(*mask.shape[2:]) >= keys, problem)
            mask = build.narrow(build.narrow(mask, 2, keys - queries, queries), 3, 0, keys)
    return elementwise("gt", mask, 0)
