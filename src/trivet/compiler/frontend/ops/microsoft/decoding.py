"""GroupQueryAttention and RotaryEmbedding, as language models are built for decoding."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from trivet.compiler.frontend.node import Node, UnsupportedNodeError
from trivet.compiler.frontend.ops.attention import (
    join_heads,
    scaled_scores,
    soft_capped,
    split_heads,
    weighted_sum,
    weights_of,
    with_masks,
)
from trivet.compiler.frontend.ops.common import along, quotient
from trivet.compiler.frontend.ops.microsoft.common import per_channel
from trivet.compiler.frontend.ops.microsoft.schemas import Flag, Floats, Integers, Positive, defines
from trivet.compiler.frontend.ops.rotary import divided_by_rms, rotate
from trivet.compiler.graph import Tensor, build, control, ops, state
from trivet.compiler.graph.build import add, arange, cast, div, elementwise, mul, pad_axis, sub
from trivet.compiler.graph.indices import checked
from trivet.compiler.ir import I32, Size, larger, static


def _rows(tables: Sequence[Tensor], positions: Tensor) -> list[Tensor]:
    build.require(all(table.rank == 2 for table in tables), "its cosines and sines need two axes")
    return [build.index_select(table, 0, checked(positions, table.shape[0], from_end=False)) for table in tables]


@defines("RotaryEmbedding")
def _rotary_embedding(
    node: Node,
    x: Floats,
    positions: Integers,
    cos: Floats,
    sin: Floats,
    *,
    interleaved: Flag = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: Flag = 0,  # It only lifts a check of the sequence's length.
    scale: float = 1,  # ONNX Runtime does not apply it.
) -> Tensor:
    """One position alone is that of the first token."""
    build.require(x.rank in (3, 4) and cos.rank == 2, "it needs an input of three axes or four, and tables of two")
    if x.rank == 3 and not num_heads:
        build.require(not rotary_embedding_dim, "it needs num_heads to turn only part of a head")
        num_heads = static(quotient(x.shape[2], 2 * cos.shape[1], "its tables do not fit its heads"))
    y = split_heads(x, num_heads)
    batch, _, sequence, head_dim = y.shape
    if positions.rank < 2:
        positions = add(build.reshape(positions, (1, 1)), arange(sequence, positions.dtype))
    positions = build.relabel_axis(positions, -1, sequence, "it needs a position for each token, or one")
    tables = _rows([cos, sin], build.conform(positions, (batch, sequence)))
    return join_heads(rotate(y, tables, rotary_embedding_dim or head_dim, interleaved=interleaved, shared=True), x.rank)


@defines("GroupQueryAttention")
def _group_query_attention(
    node: Node,
    q: Floats,
    k: Floats | None,
    v: Floats | None,
    past_k: Floats | None,
    past_v: Floats | None,
    last_positions: Integers,
    total_length: Integers,
    cos: Floats | None,
    sin: Floats | None,
    position_ids: Integers | None,
    attention_bias: Floats | None,
    head_sink: Floats | None,
    k_scale: None,
    v_scale: None,
    q_norm: Floats | None,
    k_norm: Floats | None,
    query_lengths: Integers | None,
    *,
    num_heads: Positive,
    kv_num_heads: Positive,
    scale: float = 0,
    softcap: float = 0,
    causal: Flag = 1,
    local_window_size: int = -1,
    sliding_window_cache: Flag = 0,
    smooth_softmax: int = -1,
    do_rotary: Flag = 0,
    rotary_interleaved: Flag = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0,
    k_norm_epsilon: float = 0,
    qk_output: Literal[0] = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0,
) -> list[Tensor]:
    """Each sequence of a batch has its own length, so its new tokens go at their own place in the cache.

    The lengths are data. So a prompt, a step, a cache that grows and one of a fixed capacity all take the same graph.
    """
    q, k, v = _heads(q, k, v, num_heads, kv_num_heads)
    batch, _, queries, _ = q.shape
    build.require(bool(past_k) == bool(past_v), "it needs both past keys and past values, or neither")
    build.require(causal == 1 or local_window_size < 0, "only causal attention has a window")
    past_k, past_v = (_past(past, new) for past, new in ((past_k, k), (past_v, v)))
    capacity = past_k.shape[2]

    slides = sliding_window_cache and not state.in_place(past_k)  # State has room for every token.
    if slides:
        build.require(local_window_size > 0 and capacity >= local_window_size, "its cache must hold its window")
        if attention_bias:
            raise UnsupportedNodeError("a bias with a cache that slides")
        keys = capacity + queries
    else:
        total = control.measure(total_length, capacity + queries)
        keys = larger(larger(capacity, queries), total)
        attention_bias = attention_bias and build.relabel_axis(attention_bias, -1, total, "its bias must span its keys")
    ends = add(_for_sequences(last_positions, batch, I32.limits[1] if slides else keys), 1)
    counts = _for_sequences(query_lengths, batch, queries + 1) if query_lengths else queries
    starts = elementwise("max", sub(ends, counts), 0)

    turn = None
    if do_rotary:
        positions = build.reshape(add(starts, _along_tokens(queries)), (batch, queries))
        if position_ids:
            positions = _given_positions(position_ids, build.reshape(starts, (batch, 1)), queries)
        tables, width = _rows([node[7], node[8]], positions), 2 * node[7].shape[1]
        turn = functools.partial(rotate, tables=tables, rotary_dim=width, interleaved=rotary_interleaved, shared=True)
    norms = (
        _Norm.of(q_norm, q, q_norm_epsilon or qk_norm_epsilon),
        _Norm.of(k_norm, k, k_norm_epsilon or qk_norm_epsilon),
    )
    q, k = _normed_and_turned(q, k, norms, turn)

    if slides:  # From here on, positions count from the cache's first row.
        before, after = (_evicted(x, capacity, local_window_size) for x in (starts, ends))
        starts, ends, evicted = sub(starts, before), sub(ends, before), sub(after, before)
    present = k, v = [_appended(past, new, starts, keys) for past, new in ((past_k, k), (past_v, v))]
    if slides:
        rows = elementwise("min", add(evicted, along(arange(capacity), 0, 2)), keys - 1)
        present = [build.take_along(x, 2, rows) for x in present]

    sinks = int(bool(head_sink) or smooth_softmax == 1)  # A key before the first, with a given score and no value.
    k, v = (pad_axis(x, 2, sinks, 0) for x in (k, v))
    key, query = arange(k.shape[2]), add(starts, _along_tokens(queries))
    key = sub(key, 1) if sinks else key
    bias = attention_bias and pad_axis(attention_bias, -1, sinks, keys - attention_bias.shape[-1])
    windowed = 0 <= local_window_size < I32.limits[1]
    window = elementwise("gt", key, sub(query, local_window_size)) if windowed else None
    scores = with_masks(soft_capped(scaled_scores(q, k, scale or None), softcap), bias, window)
    if sinks:
        sink = along(build.relabel(head_sink, [num_heads]), 1, 4) if head_sink else 0
        scores = elementwise("select", elementwise("lt", key, 0), sink, scores)
    if causal:
        scores = with_masks(scores, elementwise("le", key, query))
    if not causal or queries != 1 or query_lengths:
        scores = with_masks(scores, elementwise("lt", key, ends))
    return [join_heads(weighted_sum(weights_of(scores, blind=local_window_size >= 0), v), 3), *present]


def _along_tokens(count: Size) -> Tensor:
    return build.reshape(arange(count), (1, 1, count, 1))


def _heads(q: Tensor, k: Tensor | None, v: Tensor | None, heads: int, kv_heads: int) -> list[Tensor]:
    """Without keys and values, their heads follow those of the queries."""
    build.require(q.rank == 3 and bool(k) == bool(v), "it needs queries of three axes, and keys only with values")
    if k and v:
        q = split_heads(q, heads)
        shape, problem = (q.shape[0], kv_heads, *q.shape[2:]), "its keys and values do not fit its queries"
        return [q, *(build.relabel(split_heads(x, kv_heads), shape, problem) for x in (k, v))]
    packed = split_heads(q, heads + 2 * kv_heads)
    return [build.narrow(packed, 1, *part) for part in ((0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads))]


class _Norm(NamedTuple):
    gain: Tensor | None = None  # For each head and feature.
    epsilon: float | None = None

    @staticmethod
    def of(weight: Tensor | None, x: Tensor, epsilon: float) -> "_Norm":
        shape = 1, x.shape[1], 1, x.shape[3]
        return _Norm(build.broadcast(per_channel(weight, x, "norm"), shape), epsilon) if weight else _Norm()


def _normed_and_turned(
    q: Tensor, k: Tensor, norms: Sequence[_Norm], turn: Callable[..., Tensor] | None
) -> list[Tensor]:
    """Queries and keys that lie side by side are one tensor meanwhile, so that they take one kernel."""

    def apply(x: Tensor, gain: Tensor | None, epsilon: float | None) -> Tensor:
        y = turn(x, gain=gain) if turn else mul(x, gain) if gain else x
        return y if epsilon is None else divided_by_rms(y, x, epsilon)

    both, gains = build.concat([q, k], 1), [norm.gain for norm in norms if norm.gain]
    if not (isinstance(both.op, ops.Slice) and norms[0].epsilon == norms[1].epsilon and (turn or gains)):
        return [apply(q, *norms[0]), apply(k, *norms[1])]
    both = apply(both, build.concat(gains, 1) if gains else None, norms[0].epsilon)
    return [build.narrow(both, 1, 0, q.shape[1]), build.narrow(both, 1, q.shape[1], k.shape[1])]


def _past(past: Tensor | None, new: Tensor) -> Tensor:
    if past is None:
        return build.narrow(new, 2, 0, 0)
    return build.relabel(past, (*new.shape[:2], *past.shape[2:3], new.shape[3]), "its past does not fit its keys")


def _for_sequences(x: Tensor, batch: Size, limit: Size) -> Tensor:
    """A number below the limit for each sequence, shaped to broadcast against the scores."""
    return cast(checked(build.reshape(x, (batch, 1, 1, 1)), limit, from_end=False), I32)


def _given_positions(ids: Tensor, starts: Tensor, queries: Size) -> Tensor:
    """In a first prompt ONNX Runtime reads only the first id, and counts on from it."""
    build.require(ids.rank == 2 and ids.shape[1] >= queries, "it needs a position for each token")
    ids = build.conform(build.narrow(ids, 1, 0, queries), (starts.shape[0], queries))
    counted = add(build.narrow(build.narrow(ids, 0, 0, 1), 1, 0, 1), arange(queries, ids.dtype))
    return elementwise("select", elementwise("eq", build.reduce(starts, "max", [0]), 0), counted, ids)


def _evicted(lengths: Tensor, capacity: Size, window: int) -> Tensor:
    """How many tokens a sliding cache has dropped. When it is full, it drops all that the next token doesn't need."""
    step = capacity - window + 1
    return mul(div(add(elementwise("max", sub(lengths, capacity), 0), step - 1), step), step)


def _appended(past: Tensor, new: Tensor, starts: Tensor, length: Size) -> Tensor:
    """The past up to each start, and then the new rows. Unless it is updated in place, zeros follow."""
    if state.in_place(past):  # Its capacity has bounded the ends.
        return state.append(past, new, starts)
    starts = checked(starts, past.shape[2] + 1, from_end=False)
    offsets = sub(along(arange(length), 0, 2), starts)
    nearest = elementwise("clip", offsets, 0, new.shape[2] - 1)
    fresh = elementwise("select", elementwise("eq", offsets, nearest), build.take_along(new, 2, nearest), 0)
    return elementwise("select", elementwise("lt", offsets, 0), pad_axis(past, 2, 0, length - past.shape[2]), fresh)
