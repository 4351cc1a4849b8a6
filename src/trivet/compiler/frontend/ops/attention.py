"""Attention, in the form that the attention pass fuses, and rotary position embeddings."""

import functools
import math

from trivet.compiler.frontend.node import Node, lowers
from trivet.compiler.frontend.ops.common import along, quotient, table_type
from trivet.compiler.frontend.ops.rotary import rotate
from trivet.compiler.graph import Tensor, build, ops
from trivet.compiler.graph.build import add, arange, elementwise, mul, pad_axis, sub
from trivet.compiler.graph.indices import checked
from trivet.compiler.ir import BOOL, I32, Size, apply, as_expr, capacity, larger


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[batch, sequence, heads * head_dim] as [batch, heads, sequence, head_dim], unless it has four axes already."""
    if x.rank == 4:
        return x
    build.require(x.rank == 3, "its operands need three axes or four")
    head_dim = quotient(x.shape[2], heads, f"it can't part {x.shape[2]} features among {heads} heads")
    return build.move_axis(build.reshape(x, (*x.shape[:2], heads, head_dim)), 2, 1)


def join_heads(x: Tensor, rank: int) -> Tensor:
    batch, heads, sequence, head_dim = x.shape
    return x if rank == 4 else build.reshape(build.move_axis(x, 1, 2), (batch, sequence, heads * head_dim))


def _grouped_matmul(a: Tensor, b: Tensor) -> Tensor:
    """A matmul where a group of `a`'s heads shares one of `b`'s. It keeps all four axes, as the pass needs."""
    problem = "its queries, keys and values do not match"
    quotient(a.shape[1], b.shape[1], problem)
    b = build.relabel(b, (a.shape[0], *b.shape[1:3], a.shape[3]), problem)
    b, shape = build.repeat(b, (*a.shape[:2], *b.shape[2:])), (*a.shape[:3], b.shape[2])
    return build.full(shape, 0, a.dtype) if a.size == 0 else build.make(ops.MatMul(), [a, b], shape)


def scaled_scores(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    """Without a scale, they are divided by the root of the head's width."""
    head_dim = as_expr(larger(q.shape[3], 1), table_type(q.shape[3]))
    return mul(_grouped_matmul(q, k), 1 / apply("sqrt", head_dim) if scale is None else scale)


def soft_capped(scores: Tensor, cap: float) -> Tensor:
    return mul(elementwise("tanh", mul(scores, 1 / cap)), cap) if cap > 0 else scores


def with_masks(scores: Tensor, *masks: Tensor | None) -> Tensor:
    """A boolean mask says which keys a query sees, and any other is added."""
    for mask in (build.conform(mask, scores.shape) for mask in masks if mask):
        scores = elementwise("select", mask, scores, -math.inf) if mask.dtype is BOOL else add(scores, mask)
    return scores


def weights_of(scores: Tensor, *, blind: bool = False) -> Tensor:
    """With `blind`, a query may see no key, and its weights are then zero."""
    weights = build.softmax(scores, [3])
    return elementwise("select", elementwise("isnan", weights), 0, weights) if blind else weights


def weighted_sum(weights: Tensor, v: Tensor) -> Tensor:
    return _grouped_matmul(weights, build.cast(build.move_axis(v, 2, 3), weights.dtype))


@lowers("Attention")
def _attention(node: Node) -> list[Tensor]:
    q = split_heads(node[0], node.attribute("q_num_heads", 0))
    k, v = (split_heads(node[i], node.attribute("kv_num_heads", 0)) for i in (1, 2))
    past: Size = 0
    if node.optional(4) or node.optional(5):
        k, v, past = build.concat([node[4], k], 2), build.concat([node[5], v], 2), node[4].shape[2]

    scores = scaled_scores(q, k, node.attribute("scale"))
    capped = soft_capped(scores, node.attribute("softcap"))
    masked = with_masks(capped, _given_mask(node, k.shape[2]), _position_mask(node, q.shape[2], k.shape[2], past))
    blind = any([node.optional(3), node.optional(6), node.attribute("left_window_size", -1) >= 0])
    weights = weights_of(masked, blind=blind)
    stage = (scores, capped, masked, weights)[node.attribute("qk_matmul_output_mode")]
    return [join_heads(weighted_sum(weights, v), node[0].rank), k, v, stage]


def _given_mask(node: Node, keys: Size) -> Tensor | None:
    """A mask with fewer columns than there are keys hides the remaining keys."""
    if (mask := node.optional(3)) is None:
        return None
    mask = mask if mask.dtype is BOOL else build.cast(mask, node[0].dtype)
    build.require(mask.rank > 0 and mask.shape[-1] <= keys, f"its mask does not fit {keys} keys")
    return pad_axis(mask, -1, 0, keys - mask.shape[-1], 0 if mask.dtype is BOOL else -math.inf)


def _position_mask(node: Node, queries: Size, keys: Size, past: Size) -> Tensor | None:
    """The causal, sliding-window and padding masks as one, or None if every query sees every key."""
    key, query, conditions = arange(keys), along(arange(queries), 0, 2), []
    if lengths := node.optional(6):
        lengths = along(build.cast(checked(lengths, keys + 1, from_end=False), I32), 0, 4)
        conditions.append(elementwise("lt", key, lengths))
    query = add(query, sub(lengths, queries) if lengths else past)
    left, right = node.attribute("left_window_size", -1), node.attribute("right_window_size", -1)
    right = 0 if node.attribute("is_causal") else right
    if 0 <= left < capacity(queries + keys):
        conditions.append(elementwise("ge", key, sub(query, left)))
    if 0 <= right < capacity(queries + keys):
        conditions.append(elementwise("le", key, add(query, right)))
    return functools.reduce(functools.partial(elementwise, "and"), conditions) if conditions else None


@lowers("RotaryEmbedding")
def _rotary_embedding(node: Node) -> Tensor:
    x, tables = split_heads(node[0], node.attribute("num_heads", 0)), [node[1], node[2]]
    if positions := node.optional(3):
        tables = [build.index_select(table, 0, checked(positions, table.shape[0])) for table in tables]
    rotary_dim = node.attribute("rotary_embedding_dim") or x.shape[3]
    return join_heads(rotate(x, tables, rotary_dim, interleaved=node.attribute("interleaved")), node[0].rank)
