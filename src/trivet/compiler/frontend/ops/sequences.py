"""Sequences of tensors. One that is `Listed` costs nothing, and stays so while its positions are known."""

import itertools
from collections.abc import Sequence

from trivet.compiler.frontend import stacking
from trivet.compiler.frontend.node import Node, UnsupportedNodeError, lowers
from trivet.compiler.frontend.ops.common import stack
from trivet.compiler.frontend.tensors import dtype_of
from trivet.compiler.frontend.values import Items, Listed, Packed, type_of
from trivet.compiler.graph import Tensor, build, symbolic
from trivet.compiler.graph.assumptions import always
from trivet.compiler.graph.build import arange, elementwise
from trivet.compiler.graph.indices import checked
from trivet.compiler.ir import I64, Size, ceil_div, equal, is_static, larger, static


def _sequence(node: Node, position: int) -> Items:
    if not isinstance(value := node.value(position), Items):
        raise UnsupportedNodeError(f"a {type_of(value)} as its input {position}")
    return value


@lowers("SequenceEmpty")
def _sequence_empty(node: Node) -> Listed:
    return Listed((), dtype_of(node.attribute("dtype", 1), f"The result of SequenceEmpty {node.proto.name!r}"))


@lowers("SequenceConstruct")
def _sequence_construct(node: Node) -> Listed:
    build.require(len({x.dtype for x in node.operands}) == 1, "its inputs differ in type")
    return Listed(tuple(node.operands), node[0].dtype)


@lowers("SequenceLength")
def _sequence_length(node: Node) -> Tensor:
    return build.of_sizes([_sequence(node, 0).length], shape=())


@lowers("SequenceAt")
def _sequence_at(node: Node) -> Tensor:
    sequence = _sequence(node, 0)
    return stacking.item_at(sequence, _position(node[1], sequence.length))


@lowers("SequenceInsert")
def _sequence_insert(node: Node) -> Items:
    sequence, x, given = _sequence(node, 0), node[1], node.optional(2)
    appended = stacking.appended(sequence, x)
    if given is None:
        return appended
    position = _position(given, sequence.length, past_end=True)
    if isinstance(sequence, Listed) and (at := build.scalar_of(position)) is not None:
        return Listed((*sequence.items[: int(at)], x, *sequence.items[int(at) :]), x.dtype)
    i = arange(appended.length, I64)
    others = build.sub(i, build.cast(elementwise("gt", i, position), I64))
    order = elementwise("select", elementwise("eq", i, position), sequence.length, others)
    return stacking.taken(stacking.stacked(appended), order)


@lowers("SequenceErase")
def _sequence_erase(node: Node) -> Items:
    sequence = _sequence(node, 0)
    position = _position(node.optional(1) or build.constant(-1), sequence.length)
    if isinstance(sequence, Listed) and (at := build.scalar_of(position)) is not None:
        return Listed(sequence.items[: int(at)] + sequence.items[int(at) + 1 :], sequence.dtype)
    i = arange(larger(sequence.length - 1, 0), I64)
    return stacking.taken(stacking.stacked(sequence), build.add(i, build.cast(elementwise("ge", i, position), I64)))


def _position(given: Tensor, length: Size, *, past_end: bool = False) -> Tensor:
    """A checked position, from the start."""
    position = build.cast(build.reshape(given, ()), I64)
    position = position if past_end else checked(position, length)
    position = elementwise("select", elementwise("lt", position, 0), build.add(position, length), position)
    return checked(position, length + 1, from_end=False) if past_end else position


@lowers("ConcatFromSequence")
def _concat_from_sequence(node: Node) -> Tensor:
    sequence, new_axis = _sequence(node, 0), node.attribute("new_axis")
    build.require(sequence.length != 0, "the sequence is empty")
    if isinstance(sequence, Listed):
        axis = node.axis(sequence.items[0].rank + bool(new_axis))
        return stack(sequence.items, axis) if new_axis else build.concat(sequence.items, axis)
    if isinstance(sequence, Packed) and not new_axis and node.axis(sequence.rows.rank) == sequence.axis:
        return build.move_axis(sequence.rows, 0, sequence.axis)
    sequence = stacking.stacked(sequence)
    axis = node.axis(len(sequence.sizes) + bool(new_axis))
    return build.move_axis(stacking.dense(sequence), 0, axis) if new_axis else stacking.concatenated(sequence, axis)


@lowers("SplitToSequence")
def _split_to_sequence(node: Node) -> Items:
    x, axis, split = node[0], node.axis(node[0].rank), node.optional(1)
    size = x.shape[axis]
    if split is None or split.rank == 0:
        step = node.required_sizes(1)[0] if split else 1
        build.require(step > 0, "its parts must not be empty")
        if step == 1 and not node.attribute("keepdims"):  # ONNX Runtime does so for a given `split` too.
            return stacking.uniform(build.move_axis(x, axis, 0))
        return _even_parts(x, axis, ceil_div(size, step), step)
    build.require(split.rank == 1, "its sizes must be a scalar or a vector")
    if (common := build.scalar_of(split)) and common > 0:
        build.require(equal(split.size * int(common), size), f"the parts do not add up to {size}")
        return _even_parts(x, axis, split.size, int(common))
    if symbolic.is_known(split) and is_static(split.size):
        return _listed_parts(x, axis, node.required_sizes(1))
    return _computed_parts(x, axis, build.cast(split, I64))


def _even_parts(x: Tensor, axis: int, count: Size, step: Size) -> Items:
    """The last part may be shorter."""
    size = x.shape[axis]
    if not (whole := always(equal(count * step, size))) and is_static(size, step) and count <= symbolic.MOST_ELEMENTS:
        return _listed_parts(x, axis, [min(static(step), static(size - i * step)) for i in range(count)])
    x = x if whole else build.pad_axis(x, axis, 0, count * step - size)
    parts = build.move_axis(build.reshape(x, (*x.shape[:axis], count, step, *x.shape[axis + 1 :])), axis, 0)
    if whole:
        return stacking.uniform(parts)
    return stacking.ragged(parts, axis, elementwise("min", build.sub(size, build.mul(arange(count, I64), step)), step))


def _listed_parts(x: Tensor, axis: int, sizes: Sequence[Size]) -> Listed:
    for condition in equal(sum(sizes), x.shape[axis]), *(part >= 0 for part in sizes):
        build.require(condition, f"the parts {list(sizes)} do not add up to {x.shape[axis]}")
    parts = zip(itertools.accumulate([0, *sizes]), sizes, strict=False)
    return Listed(tuple(build.narrow(x, axis, *part) for part in parts), x.dtype)


def _computed_parts(x: Tensor, axis: int, sizes: Tensor) -> Packed:
    sizes = checked(sizes, x.shape[axis] + 1, from_end=False)
    excess = stacking.zero_checked(build.sub(build.reduce(sizes, "sum", [0]), x.shape[axis]))
    return Packed(build.move_axis(x, axis, 0), axis, build.add(sizes, excess))
