"""Removing from a graph and its bodies all that the wanted outputs don't need."""

from collections.abc import Callable, Collection, Iterable, MutableSequence
from typing import Any

import onnx

from trivet.compiler.frontend.protos import bodies_in, domain_of, name_of


def prune(graph: onnx.GraphProto, outputs: Collection[str]) -> set[str]:
    """Keep only these outputs and what leads to them. Gives the names of the values that are still used."""
    _keep(graph.output, lambda position: graph.output[position].name in outputs)
    used = needed_values(graph, (value.name for value in graph.output))
    _remove_unused(graph, used)
    return used


def needed_values(graph: onnx.GraphProto, wanted: Iterable[str], *, enter_bodies: bool = True) -> set[str]:
    """The `wanted` values and all that they are computed from. Each name must mean one value, in any body."""
    sources: dict[str, list[str]] = {}

    def visit(graph: onnx.GraphProto) -> None:
        for node in graph.node:
            bodies = list(bodies_in(node)) if enter_bodies else []
            sources.update(_sources(node, bodies))
            for body in bodies:
                visit(body)

    visit(graph)
    needed, pending = set(), list(wanted)
    while pending:
        if (name := pending.pop()) and name not in needed:
            needed.add(name)
            pending += sources.get(name, ())
    return needed


def _sources(node: onnx.NodeProto, bodies: list[onnx.GraphProto]) -> dict[str, list[str]]:
    """What each value that the node defines is computed from. An If and a Loop compute each result on its own."""
    results = [[value.name for value in body.output] for body in bodies]
    if bodies and _is_regular(node, "If"):
        return {name: [*node.input, *own] for name, *own in zip(node.output, *results, strict=True)}
    if bodies and _is_regular(node, "Loop"):
        (condition, *own), arguments = results[0], [value.name for value in bodies[0].input[2:]]
        carried = {name: [first, later] for name, first, later in zip(arguments, node.input[2:], own, strict=False)}
        return carried | {
            name: [*node.input[:2], condition, source]
            for name, source in zip(node.output, arguments + own[len(arguments) :], strict=True)
        }
    return dict.fromkeys(node.output, [*node.input, *(name for names in results for name in names)])  # noqa: RUF024


def _is_regular(node: onnx.NodeProto, op_type: str) -> bool:
    """Whether it is such a node, and its bodies match it. The lowering reports one whose bodies don't."""
    if node.op_type != op_type or domain_of(node):
        return False
    counts = [(len(body.input), len(body.output)) for body in bodies_in(node)]
    if op_type == "If":
        return counts == [(0, len(node.output))] * 2
    return counts == [(len(node.input), len(node.output) + 1)] and len(node.output) >= len(node.input) - 2


def _remove_unused(graph: onnx.GraphProto, used: set[str]) -> None:
    _keep(graph.node, lambda position: not used.isdisjoint(graph.node[position].output))
    for node in graph.node:
        _remove_unused_results(node, used)
        for body in bodies_in(node):
            _remove_unused(body, used)


def _remove_unused_results(node: onnx.NodeProto, used: set[str]) -> None:
    live = [name in used for name in node.output]
    if all(live):
        return
    if _is_regular(node, "If"):
        for body in bodies_in(node):
            _keep(body.output, live.__getitem__)
    elif _is_regular(node, "Loop"):
        (body,) = bodies_in(node)
        live[: len(body.input) - 2] = [value.name in used for value in body.input[2:]]
        for values, first in (node.input, 2), (body.input, 2), (body.output, 1):
            _keep(values, [*[True] * first, *live].__getitem__)
    else:
        return
    node.name = name_of(node)
    _keep(node.output, live.__getitem__)


def _keep(items: MutableSequence[Any], wanted: Callable[[int], bool]) -> None:
    for position in reversed(range(len(items))):
        if not wanted(position):
            del items[position]
