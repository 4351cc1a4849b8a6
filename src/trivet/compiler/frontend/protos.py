"""Walking and editing ONNX's protobuf messages. A *body* is a graph inside a node, such as a branch of an If."""

from collections.abc import Callable, Iterator

import onnx


def name_of(node: onnx.NodeProto) -> str:
    """The name that users know a node by: its own, or else that of its first output."""
    return node.name or next(filter(None, node.output), "")


def domain_of(entry: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    """The standard domain is written as "" or as "ai.onnx". This gives "" for both."""
    return "" if entry.domain == "ai.onnx" else entry.domain


def bodies_in(*nodes: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g"))


def subgraphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """A graph and then all its bodies, at any depth."""
    yield graph
    for body in bodies_in(*graph.node):
        yield from subgraphs(body)


def nodes_in(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    return (node for subgraph in subgraphs(graph) for node in subgraph.node)


def values_read(node: onnx.NodeProto) -> list[str]:
    """The names of a node's inputs, and of all the values that its bodies use."""
    names = list(node.input)
    for body in bodies_in(node):
        names += [name for inner in body.node for name in values_read(inner)] + [value.name for value in body.output]
    return [name for name in names if name]


def rename_values(graph: onnx.GraphProto, new_name: Callable[[str], str]) -> None:
    """Rename every value that a graph mentions, outside its bodies."""
    for values in graph.input, graph.output, graph.initializer:
        for value in values:
            value.name = new_name(value.name)
    for node in graph.node:
        for names in node.input, node.output:
            names[:] = [new_name(name) for name in names]
