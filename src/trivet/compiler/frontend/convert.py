"""Lowering a model's nodes to the graph, for given input shapes. Arithmetic on shapes folds away as it goes."""

import functools
import graphlib
import math
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from trivet.compiler.frontend.axes import FixAxesError
from trivet.compiler.frontend.deciding import MOST_ELEMENTS
from trivet.compiler.frontend.functions import body_of
from trivet.compiler.frontend.node import LOWERINGS, Node, UnsupportedNodeError
from trivet.compiler.frontend.outline import Outline
from trivet.compiler.frontend.protos import domain_of, name_of, values_read
from trivet.compiler.frontend.supported_ops import full_name, refusal
from trivet.compiler.frontend.tensors import array_of, dtype_of
from trivet.compiler.graph import Graph, Origin, Output, Tensor, assumptions, build, ops
from trivet.compiler.graph.tensor import set_origin, topological
from trivet.compiler.ir import DType, NotStaticError, Shape, symbols_in
from trivet.compiler.ir.semantics import Array
from trivet.errors import InputError, ModelError, UnsupportedError
from trivet.runtime.artifact.plan import TensorSpec


def to_graph(
    graph: onnx.GraphProto,
    opsets: Mapping[str, int],
    files: dict[str, bytes],
    facts: dict[str, Any],
    outline: Outline,
    shapes: Mapping[str, Shape],
    values: Mapping[str, Array],
) -> Graph:
    inputs: dict[str, Tensor | None] = {
        spec.name: _deciding_constant(spec, shapes[spec.name], values)
        if spec.name in outline.deciding
        else build.make(ops.Input(spec.name), [], shapes[spec.name], DType(spec.dtype))
        for spec in outline.inputs
    }
    tensors = _Scope(files, facts, opsets).lower(graph, inputs)
    results = {value.name: tensor for value, tensor in zip(graph.output, tensors, strict=True)}
    for spec in outline.outputs:
        if results[spec.name].dtype.value != spec.dtype:
            raise ModelError(
                f"The output {spec.name!r} is declared as {spec.dtype}, but the graph computes it as "
                f"{results[spec.name].dtype.value}. Export the model again."
            )
    return Graph(tuple(Output(name, tensor, tensor.dtype) for name, tensor in results.items()))


def _deciding_constant(spec: TensorSpec, shape: Shape, values: Mapping[str, Array]) -> Tensor:
    subject = f"The values of input {spec.name!r} decide a shape or a branch"
    if spec.name not in values:
        raise InputError(f"{subject}, so compiling needs them. Give them, or export the model with them as constants.")
    value = np.array(values[spec.name], DType(spec.dtype).numpy)  # A copy, which the caller can't change.
    if value.shape != tuple(shape):
        raise InputError(f"{subject}. They must have the shape {list(shape)}, but have {list(value.shape)}.")
    if value.size > MOST_ELEMENTS:
        raise UnsupportedError(f"{subject}, and there are more than {MOST_ELEMENTS}. Export the model without that.")
    return build.constant(value)


@dataclass(frozen=True)
class _Scope:
    """The values that a graph's nodes can name. An optional input that a function was not given is None."""

    files: dict[str, bytes]
    facts: dict[str, Any]  # Of the weights.
    opsets: Mapping[str, int]
    values: ChainMap[str, Tensor | None] = field(default_factory=ChainMap)
    in_function: bool = False  # The nodes come from ONNX's definition of an op, so errors name the calling node.

    def lower(self, graph: onnx.GraphProto, inputs: dict[str, Tensor | None]) -> list[Tensor]:
        read = functools.partial(array_of, files=self.files)
        weights = {name: self._initializer(x) for name, x in {x.name: x for x in graph.initializer}.items()}
        inner = replace(self, values=self.values.new_child(weights | inputs))
        for proto in _topological_nodes(graph):
            operands = [inner._find(name) if name else None for name in proto.input]
            node = Node(proto, operands, self.opsets.get(domain_of(proto), 0), read, inner._lower_body)
            results = inner._apply(node) if self.in_function else inner._apply_and_report(node)
            inner.values.update(zip(proto.output, results, strict=False))
        return [x for value in graph.output if (x := inner._find(value.name))]

    def _initializer(self, proto: onnx.TensorProto) -> Tensor:
        read = functools.partial(array_of, proto, self.files)
        if math.prod(proto.dims) < ops.LEAST_WEIGHT:
            return build.constant(read())
        dtype = dtype_of(proto.data_type, f"Tensor {proto.name!r}")
        return Tensor(ops.Weight(repr(proto.name), self.facts, read), (), tuple(proto.dims), dtype)

    def _find(self, name: str) -> Tensor | None:
        if name not in self.values:
            raise ModelError(f"The model uses the value {name!r}, which nothing computes. Export it again.")
        return self.values[name]

    def _lower_body(self, graph: onnx.GraphProto, *arguments: Tensor) -> list[Tensor]:
        build.require(len(graph.input) == len(arguments), f"its body must take {len(arguments)} inputs")
        return self.lower(graph, {value.name: x for value, x in zip(graph.input, arguments, strict=True)})

    def _apply(self, node: Node) -> list[Tensor]:
        if refusal(node.proto, self.opsets):
            raise UnsupportedNodeError(f"the op {full_name(node.proto)}, by which ONNX defines it")
        node.check_inputs()
        result = LOWERINGS.get(full_name(node.proto), self._lower_function_body)(node)
        results = [result] if isinstance(result, Tensor) else list(result)
        if any(node.proto.output[len(results) :]):
            raise UnsupportedNodeError(f"more than {len(results)} of its outputs")
        return results

    def _lower_function_body(self, node: Node) -> list[Tensor]:
        body, opsets = body_of(node)
        # An output that the node skips may be one that the body never computes.
        for value, name in zip(body.output, node.proto.output, strict=False):
            value.name = value.name if name else body.input[0].name
        arguments = {value.name: node.optional(position) for position, value in enumerate(body.input)}
        return _Scope(self.files, self.facts, {**self.opsets, **opsets}, in_function=True).lower(body, arguments)

    def _apply_or_fix_axes(self, node: Node, subject: str) -> list[Tensor]:
        """A node that fails on run-time sizes gets numbers instead. If it fails on those too, that is reported."""
        assumptions.lowering(subject)
        try:
            return self._apply(node)
        except (UnsupportedNodeError, ValueError, TypeError) as error:
            needed = symbols_in(error.expression) if isinstance(error, NotStaticError) else []
            sizes = (size for x in topological(node.operands) for size in (*x.shape, *x.op.extents))
            if symbols := needed or symbols_in(*sizes):
                raise FixAxesError(symbols, subject) from error
            raise

    def _apply_and_report(self, node: Node) -> list[Tensor]:
        name = name_of(node.proto)
        try:
            results = self._apply_or_fix_axes(node, f"the {node.op_type} node {name!r}")
        except UnsupportedNodeError as error:
            raise UnsupportedError(
                f"In the {node.op_type} node {name!r}, Trivet does not support {error}. Export the model without that."
            ) from error
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:  # Invalid operands or attributes.
            operands = ", ".join(f"{x.dtype.value}{list(x.shape)}" for x in node.operands) or "nothing"
            raise ModelError(
                f"The {node.op_type} node {name!r} can't take {operands}: {error}. "
                "Check the shapes of the inputs; if they are right, export the model again."
            ) from error
        except MemoryError as error:
            raise ModelError(
                f"The {node.op_type} node {name!r} makes a constant larger than this machine's memory. "
                "Check the shapes of the inputs; if they are right, export the model again."
            ) from error
        set_origin(results, Origin(node.op_type, name))
        return results


def _topological_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The nodes, each after those it needs. The specification asks for that order, but not every tool keeps it."""
    producers = {name: number for number, node in enumerate(graph.node) for name in node.output if name}
    needs = ([producers[name] for name in values_read(node) if name in producers] for node in graph.node)
    try:
        order = list(graphlib.TopologicalSorter(dict(enumerate(needs))).static_order())
    except graphlib.CycleError as error:
        node = graph.node[error.args[1][0]]
        raise ModelError(f"The graph has a cycle through {node.output[0]!r}. Export the model again.") from error
    return (graph.node[number] for number in order)
