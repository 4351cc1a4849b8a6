"""A name that a branch or a loop's body defines is its own, even if a graph around it or beside it has the same."""

import itertools
from collections import ChainMap
from collections.abc import Iterable, Iterator

import onnx

from trivet.compiler.frontend.tensors import subgraphs


def separate_scopes(outer: onnx.GraphProto | onnx.FunctionProto) -> None:
    """Rename values inside subgraphs until each name means one value, as the rest of the front end assumes."""
    bodies = list(_bodies(outer.node))
    if not bodies:
        return
    taken = set(_defined(outer))
    reserved = taken | {name for body in bodies for graph in subgraphs(body) for name in _defined(graph)}
    numbers = itertools.count(2)

    def fresh(name: str) -> str:
        return next(new for number in numbers if (new := f"{name}#{number}") not in reserved)

    def enter(body: onnx.GraphProto, around: ChainMap[str, str]) -> None:
        own = {name: fresh(name) if name in taken else name for name in _defined(body)}
        taken.update(own)
        visible = around.new_child(own)
        for values in body.input, body.output, body.initializer:
            for value in values:
                value.name = visible.get(value.name, value.name)
        for node in body.node:
            node.name = node.name or next(filter(None, node.output), "")  # What the user knows it by.
            for names in node.input, node.output:
                names[:] = [visible.get(name, name) for name in names]
        for inner in _bodies(body.node):
            enter(inner, visible)

    for body in bodies:
        enter(body, ChainMap())


def _bodies(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    return (attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g"))


def _defined(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[str]:
    if isinstance(graph, onnx.FunctionProto):
        yield from graph.input
    else:
        yield from (value.name for values in (graph.input, graph.initializer) for value in values)
    yield from (name for node in graph.node for name in node.output if name)
