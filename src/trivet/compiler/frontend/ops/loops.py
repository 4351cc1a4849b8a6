"""The ops that have bodies: If, Loop, Scan and SequenceMap."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from trivet.compiler.frontend import stacking
from trivet.compiler.frontend.blockers import Blocked
from trivet.compiler.frontend.carrying import Carrier
from trivet.compiler.frontend.node import Node, UnsupportedNodeError, lowers
from trivet.compiler.frontend.tensors import dtype_of
from trivet.compiler.frontend.values import Items, Listed, Value
from trivet.compiler.graph import Tensor, build, control
from trivet.compiler.ir import I64, Size, equal, measures_in

_Item = TypeVar("_Item")
_Iteration = tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]


@lowers("If")
def _if(node: Node) -> list[Value]:
    carrier, bodies = Carrier(), [node.attribute(name) for name in ("then_branch", "else_branch")]
    then, otherwise = (lambda body=body: carrier.flatten(node.call(body)) for body in bodies)
    try:
        return carrier.rebuild(carrier.settle(lambda: control.branch(node[0], then, otherwise, _why_invalid)))
    except Blocked as blocked:
        if blocked.is_refusal and measures_in(control.truth(node[0])):  # Either branch may be taken.
            try:
                node.call(bodies[1])
            except Blocked as more:
                raise Blocked(*blocked.blockers, *more.blockers) from None
        raise


def _why_invalid(error: Exception) -> str:
    """What is wrong with a branch at these shapes, if that is why it could not be lowered."""
    return str(error.error("")) if isinstance(error, Blocked) and error.blockers and not error.is_refusal else ""


@lowers("Loop")
def _loop(node: Node) -> list[Value]:
    """As in ONNX Runtime, the body's condition counts even if the node has none."""
    body, limit = node.attribute("body"), node.optional(0)
    state = [node.value(position) for position in range(2, len(node.inputs))]
    trips = control.measure(limit, control.MOST_TRIPS) if limit else None
    return _iterate(trips, node.optional(1), state, functools.partial(node.call, body))


def _iterate(
    trips: Size | None, condition: Tensor | None, state: Sequence[Value], body: Callable[..., Sequence[Value]]
) -> list[Value]:
    """ONNX's Loop. The body takes the counter, the condition and the state, and gives those two and scan outputs."""
    carrier = Carrier()

    def iteration(counter: Size, condition: Tensor, *carried: Tensor) -> _Iteration:
        again, *results = body(build.scalar(counter, I64), condition, *carrier.rebuild(carried))
        again, *outputs = _tensors([again, *results[len(state) :]])
        return again, carrier.flatten(results[: len(state)]), outputs

    try:
        finals, stacked = carrier.settle(lambda: control.loop(trips, condition, carrier.flatten(state), iteration))
    except control.CannotRollError:
        raise UnsupportedNodeError(
            "iterations that differ in more than their sizes, unless their number is known and small"
        ) from None
    return [*carrier.rebuild(finals), *stacked]


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    tensors = [x for x in values if isinstance(x, Tensor)]
    if len(tensors) < len(values):
        raise UnsupportedNodeError("collecting results that are not tensors of numbers")
    return tensors


@lowers("SequenceMap")
def _sequence_map(node: Node) -> Sequence[Value]:
    body, operands = node.attribute("body"), [node.value(position) for position in range(len(node.inputs))]
    length, *others = (x.length for x in operands if isinstance(x, Items))
    for other in others:
        build.require(equal(length, other), "its sequences differ in length")

    def step(position: Tensor, condition: Tensor, *results: Items) -> list[Value]:
        items = (stacking.item_at(x, position) if isinstance(x, Items) else x for x in operands)
        return [condition, *map(stacking.appended, results, _tensors(node.call(body, *items)))]

    types = (dtype_of(value.type.tensor_type.elem_type, f"The result {value.name!r}") for value in body.output)
    return _iterate(length, None, [Listed((), dtype) for dtype in types], step)


@lowers("Scan")
def _scan(node: Node) -> list[Tensor]:
    if node.opset >= 9:
        return _scanned(node, node.operands)
    if node.optional(0):
        raise UnsupportedNodeError("the sequence lengths of opset 8")

    def row(counter: Size, condition: Tensor) -> _Iteration:  # Everything then had a batch axis.
        return condition, [], _scanned(node, [_at(x, counter) for x in node.operands])

    batch = node[1].shape[0]
    for x in node.operands:
        build.require(equal(x.shape[0], batch), "its inputs differ in their batch size")
    return control.loop(batch, None, [], row)[1]


def _scanned(node: Node, operands: Sequence[Tensor]) -> list[Tensor]:
    body, count = node.attribute("body"), node.attribute("num_scan_inputs")
    state, scanned = operands[:-count], _with_axis_and_step(node, "input", operands[-count:])
    sequences = [_directed(build.move_axis(x, axis, 0), step) for x, axis, step in scanned]
    trips = sequences[0].shape[0]
    sequences = [build.relabel_axis(x, 0, trips, "its sequences differ in length") for x in sequences]

    def iteration(counter: Size, condition: Tensor, *carried: Tensor) -> _Iteration:
        results = _tensors(node.call(body, *carried, *(_at(x, counter) for x in sequences)))
        return condition, results[: len(state)], results[len(state) :]

    finals, stacked = control.loop(trips, None, state, iteration)
    outputs = _with_axis_and_step(node, "output", stacked)
    return finals + [build.move_axis(_directed(x, step), 0, axis) for x, axis, step in outputs]


def _at(x: Tensor, counter: Size) -> Tensor:
    return build.reshape(build.narrow(build.non_empty(x, 0) if x.shape[0] == 0 else x, 0, counter, 1), x.shape[1:])


def _with_axis_and_step(node: Node, side: str, items: Sequence[_Item]) -> Iterator[tuple[_Item, int, int]]:
    """Each of a Scan's sequences with its axis, and 1 or -1 for its direction."""
    axes, backwards = (node.attribute(f"scan_{side}_{name}", [0] * len(items)) for name in ("axes", "directions"))
    backwards = node.attribute("directions", backwards) if side == "input" else backwards  # Its name in opset 8.
    return zip(items, axes, (-1 if backward else 1 for backward in backwards), strict=True)


def _directed(x: Tensor, step: int) -> Tensor:
    return x if step > 0 else build.narrow(x, 0, x.shape[0] - 1, x.shape[0], -1)
