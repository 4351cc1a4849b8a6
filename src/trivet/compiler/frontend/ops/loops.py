"""If, Loop and Scan."""

import functools
from collections.abc import Iterator, Sequence
from typing import TypeVar

from trivet.compiler.frontend.blockers import Blocked
from trivet.compiler.frontend.node import Node, UnsupportedNodeError, lowers
from trivet.compiler.graph import Tensor, build, control
from trivet.compiler.ir import I64, Size

_Item = TypeVar("_Item")
_Iteration = tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]


@lowers("If")
def _if(node: Node) -> list[Tensor]:
    then, otherwise = (functools.partial(node.call, node.attribute(name)) for name in ("then_branch", "else_branch"))
    return control.branch(node[0], then, otherwise, _why_invalid)


def _why_invalid(error: Exception) -> str:
    """What is wrong with a branch at these shapes, if that is why it could not be lowered."""
    return str(error.error("")) if isinstance(error, Blocked) and error.blockers and not error.is_refusal else ""


@lowers("Loop")
def _loop(node: Node) -> list[Tensor]:
    """As in ONNX Runtime, the body's condition counts even if the node has none."""
    body, limit, state = node.attribute("body"), node.optional(0), [node[i] for i in range(2, len(node.inputs))]

    def iteration(counter: Size, condition: Tensor, *carried: Tensor) -> _Iteration:
        again, *results = node.call(body, build.scalar(counter, I64), condition, *carried)
        return again, results[: len(state)], results[len(state) :]

    trips = limit and control.measure(limit, control.MOST_TRIPS)
    try:
        finals, stacked = control.loop(trips, node.optional(1), state, iteration)
    except control.CannotRollError:
        raise UnsupportedNodeError(
            "iterations that differ in more than their sizes, unless their number is known and small"
        ) from None
    return finals + stacked


@lowers("Scan")
def _scan(node: Node) -> list[Tensor]:
    if node.opset < 9:
        raise UnsupportedNodeError("the batched form of opset 8")
    body, count = node.attribute("body"), node.attribute("num_scan_inputs")
    state, scanned = node.operands[:-count], _with_axis_and_step(node, "input", node.operands[-count:])
    sequences = [_directed(build.move_axis(x, axis, 0), step) for x, axis, step in scanned]
    trips = sequences[0].shape[0]
    sequences = [build.relabel_axis(x, 0, trips, "its sequences differ in length") for x in sequences]

    def iteration(counter: Size, condition: Tensor, *carried: Tensor) -> _Iteration:
        items = (build.reshape(build.narrow(x, 0, counter, 1), x.shape[1:]) for x in sequences)
        results = node.call(body, *carried, *items)
        return condition, results[: len(state)], results[len(state) :]

    finals, stacked = control.loop(trips, None, state, iteration)
    outputs = _with_axis_and_step(node, "output", stacked)
    return finals + [build.move_axis(_directed(x, step), 0, axis) for x, axis, step in outputs]


def _with_axis_and_step(node: Node, side: str, items: Sequence[_Item]) -> Iterator[tuple[_Item, int, int]]:
    """Each of a Scan's sequences with its axis, and 1 or -1 for its direction."""
    axes, backwards = (node.attribute(f"scan_{side}_{name}", [0] * len(items)) for name in ("axes", "directions"))
    return zip(items, axes, (-1 if backward else 1 for backward in backwards), strict=True)


def _directed(x: Tensor, step: int) -> Tensor:
    return x if step > 0 else build.narrow(x, 0, x.shape[0] - 1, x.shape[0], -1)
