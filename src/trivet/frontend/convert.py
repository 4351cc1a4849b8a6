"""Lowering a model's nodes to the graph, for given input shapes. Arithmetic on shapes folds away as it goes."""

from __future__ import annotations

import functools
import graphlib
from collections import ChainMap
from collections.abc import Iterator, Mapping

import onnx

from trivet.errors import ModelError, UnsupportedError
from trivet.frontend.model import Model
from trivet.frontend.node import LOWERINGS, Node, UnsupportedNodeError
from trivet.frontend.parse import parse
from trivet.frontend.tensors import array_of, subgraphs
from trivet.graph import Graph, Origin, Output, Tensor, build, ops
from trivet.graph.tensor import claim
from trivet.ir import DType, Shape

_Scope = ChainMap[str, Tensor]


def to_graph(model: Model, shapes: Mapping[str, Shape]) -> Graph:
    inputs = {
        spec.name: build.make(ops.Input(spec.name), [], shapes[spec.name], DType(spec.dtype)) for spec in model.inputs
    }
    graph, opset = parse(model.data, model.name)
    tensors = _lower(model.files, opset, ChainMap(inputs), graph)
    results = {value.name: tensor for value, tensor in zip(graph.output, tensors, strict=True)}
    for spec in model.outputs:
        if results[spec.name].dtype.value != spec.dtype:
            raise ModelError(
                f"The output {spec.name!r} is declared as {spec.dtype}, but the graph computes it as "
                f"{results[spec.name].dtype.value}. Export the model again."
            )
    return Graph(tuple(Output(name, tensor, tensor.dtype) for name, tensor in results.items()))


def _lower(files: dict[str, bytes], opset: int, outer: _Scope, graph: onnx.GraphProto) -> list[Tensor]:
    read = functools.partial(array_of, files=files)
    scope = outer.new_child({tensor.name: build.constant(read(tensor)) for tensor in graph.initializer})

    def find(name: str) -> Tensor:
        if name not in scope:
            raise ModelError(f"The model uses the value {name!r}, which nothing computes. Export it again.")
        return scope[name]

    for proto in _in_order(graph):
        inputs = [find(name) if name else None for name in proto.input]
        results = _lower_node(Node(proto, inputs, opset, read, functools.partial(_lower, files, opset, scope)))
        scope.update(zip(proto.output, results, strict=False))
    return [find(value.name) for value in graph.output]


def _lower_node(node: Node) -> list[Tensor]:
    name = node.proto.name or "".join(node.proto.output[:1])
    try:
        node.check_inputs()
        result = LOWERINGS[node.op_type](node)
        results = [result] if isinstance(result, Tensor) else list(result)
        if any(node.proto.output[len(results) :]):
            raise UnsupportedNodeError(f"more than {len(results)} of its outputs")
    except UnsupportedNodeError as error:
        raise UnsupportedError(
            f"In the {node.op_type} node {name!r}, Trivet does not support {error}. Export the model without that."
        ) from error
    except (ValueError, TypeError, IndexError, OverflowError) as error:  # Operands or attributes that make no sense.
        operands = ", ".join(f"{x.dtype.value}{list(x.shape)}" for x in node.operands) or "nothing"
        raise ModelError(
            f"The {node.op_type} node {name!r} can't take {operands}: {error}. "
            "Check the shapes of the inputs; if they are right, export the model again."
        ) from error
    except MemoryError as error:
        raise ModelError(f"The {node.op_type} node {name!r} makes a constant too large for this machine.") from error
    claim(results, Origin(node.op_type, name))
    return results


def _in_order(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The nodes, each after those it needs. The specification asks for that order, but not every tool keeps it."""
    producers = {name: number for number, node in enumerate(graph.node) for name in node.output if name}

    def needs(node: onnx.NodeProto) -> list[int]:
        inner = (g for attribute in node.attribute if attribute.HasField("g") for g in subgraphs(attribute.g))
        captured = (
            name for g in inner for names in (*(n.input for n in g.node), (v.name for v in g.output)) for name in names
        )
        return [producers[name] for name in (*node.input, *captured) if name in producers]

    try:
        order = list(graphlib.TopologicalSorter(dict(enumerate(map(needs, graph.node)))).static_order())
    except graphlib.CycleError as error:
        node = graph.node[error.args[1][0]]
        raise ModelError(f"The graph has a cycle through {node.output[0]!r}. Export the model again.") from error
    return (graph.node[number] for number in order)
