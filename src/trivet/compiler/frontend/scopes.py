"""Making the names of values unique. A branch or a loop's body may reuse a name from a graph around or beside it."""

import itertools
from collections import ChainMap
from collections.abc import Iterator

import onnx

from trivet.compiler.frontend.protos import bodies_in, name_of, rename_values, subgraphs


def separate_scopes(outer: onnx.GraphProto | onnx.FunctionProto) -> None:
    """Rename values inside subgraphs until each name means one value, as the rest of the front end assumes."""
    bodies = list(bodies_in(*outer.node))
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
        for node in body.node:
            node.name = name_of(node)  # Users go on knowing it by its output's old name.
        rename_values(body, lambda name: visible.get(name, name))
        for inner in bodies_in(*body.node):
            enter(inner, visible)

    for body in bodies:
        enter(body, ChainMap())


def _defined(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[str]:
    if isinstance(graph, onnx.FunctionProto):
        yield from graph.input
    else:
        yield from (value.name for values in (graph.input, graph.initializer) for value in values)
    yield from (name for node in graph.node for name in node.output if name)
