"""Lowering a model's nodes to the graph, for given input shapes. Arithmetic on shapes folds away as it goes."""

from __future__ import annotations

import contextlib
import functools
import graphlib
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from trivet.compiler.frontend.blockers import Blocked, RefusedUse
from trivet.compiler.frontend.deciding import MOST_ELEMENTS
from trivet.compiler.frontend.functions import body_of
from trivet.compiler.frontend.node import LOWERINGS, Node, UnsupportedNodeError, intern
from trivet.compiler.frontend.outline import Contents
from trivet.compiler.frontend.parse import parse
from trivet.compiler.frontend.ports import refusal_of, tensors_from, value_from
from trivet.compiler.frontend.protos import domain_of, name_of, nodes_in, values_read
from trivet.compiler.frontend.pruning import prune
from trivet.compiler.frontend.rounding import Rounding, roundings
from trivet.compiler.frontend.strings import on_strings, strings_in
from trivet.compiler.frontend.supported_ops import full_name, refusal
from trivet.compiler.frontend.tensors import array_of, dtype_of, is_in_large_file, rows_in_file
from trivet.compiler.frontend.values import Value, tensors_in, type_of
from trivet.compiler.graph import Graph, Origin, Output, Tensor, assumptions, build, ops
from trivet.compiler.graph.assumptions import FixAxesError
from trivet.compiler.graph.control.trace import Trace
from trivet.compiler.graph.tensor import set_origin, topological
from trivet.compiler.ir import DType, NotStaticError, Shape, symbols_in
from trivet.compiler.ir.semantics import Array
from trivet.errors import InputError, ModelError
from trivet.runtime.artifact.plan import TensorSpec
from trivet.runtime.artifact.ports import Port
from trivet.runtime.artifact.symbols import ANY_RANK

_TRIAL_SIZE = 64


class Converter:
    """Lowers the part of a model that its outputs need."""

    def __init__(self, model: Contents) -> None:
        self._model = model
        self._graph, opsets = parse(model.data, model.name)
        prune(self._graph, model.selection or [value.name for value in self._graph.output])
        strings = functools.cache(lambda: {string: number for number, string in enumerate(strings_in(self._graph))})
        self._scope = _Scope(model, opsets, strings, rounded=roundings(self._graph, model))
        self._inputs, self._outputs = (
            [spec if isinstance(spec, Port) else Port(**vars(spec)) for spec in specs]
            for specs in ((model.ports or model).inputs, (model.ports or model).outputs)
        )

    @property
    def op_types(self) -> set[str]:
        return {node.op_type for node in nodes_in(self._graph)}

    def to_graph(self, shapes: Mapping[str, Shape], values: Mapping[str, Array]) -> Graph:
        with (assumptions.current() or Trace.exact()).active():
            return self.applied_to({port.name: self._input(port, shapes, values) for port in self._inputs})

    def applied_to(self, inputs: Mapping[str, Value]) -> Graph:
        """The model as a part of a larger graph, which computes its inputs."""
        tensors: dict[str, Tensor] = {}
        try:
            results = self._lower(inputs)
        except Blocked as blocked:
            raise blocked.error(self._model.name) from None
        for port in self._outputs:
            own = tensors_from(port, results.pop(port.name))
            set_origin(own, Origin("Output", port.name))
            tensors |= zip((spec.name for spec in port.tensors), own, strict=True)
        tensors |= {name: x for name, x in results.items() if isinstance(x, Tensor)}  # Those that `verify` adds.
        return Graph(tuple(Output(name, tensor, tensor.dtype) for name, tensor in tensors.items()))

    def refusal(self) -> ModelError:
        """The error for a model that is `refused`. Lowering it at plausible sizes finds what else is in the way."""
        inputs: dict[str, Value | Blocked | None] = {port.name: Blocked() for port in self._inputs}
        for port in self._inputs:
            if port.is_plain and not refusal_of(port) and port.shape != ANY_RANK:
                shape = tuple(n if isinstance(n, int) else _TRIAL_SIZE if i else 1 for i, n in enumerate(port.shape))
                if port.name not in self._model.deciding:
                    inputs[port.name] = self._input(port, {port.name: shape}, {})
        found = [Blocked(error) for port in self._inputs + self._outputs if (error := refusal_of(port))]
        try:
            with Trace.exact().active(), contextlib.suppress(FixAxesError):
                self._lower(inputs)
        except Blocked as blocked:
            found.append(blocked)
        return (Blocked.among(found) or Blocked()).error(self._model.name)

    def _lower(self, inputs: Mapping[str, Value | Blocked | None]) -> dict[str, Value]:
        names = (value.name for value in self._graph.output)
        return dict(zip(names, self._scope.lower(self._graph, inputs), strict=True))

    def _input(self, port: Port, shapes: Mapping[str, Shape], values: Mapping[str, Array]) -> Value:
        tensors = {
            spec.name: _deciding_constant(spec, shapes[spec.name], values)
            if spec.name in values and np.size(values[spec.name]) <= MOST_ELEMENTS  # A longer one is read as data.
            else build.make(ops.Input(spec.name), [], shapes[spec.name], DType(spec.dtype))
            for spec in port.tensors
        }
        try:
            return value_from(port, tensors)
        except build.ShapeError as error:
            raise ModelError(f"{port.shapes_name!r} needs a row for each item of {port.name!r}: {error}.") from error


def _deciding_constant(spec: TensorSpec, shape: Shape, values: Mapping[str, Array]) -> Tensor:
    subject = f"The values of input {spec.name!r} decide a shape or a branch"
    value = np.array(values[spec.name], DType(spec.dtype).numpy)  # A copy, which the caller can't change.
    if value.shape != tuple(shape):
        raise InputError(f"{subject}. They must have the shape {list(shape)}, but have {list(value.shape)}.")
    return build.constant(value)


@dataclass(frozen=True)
class _Scope:
    """The values that a graph's nodes can name. An optional input that a function was not given is None."""

    model: Contents
    opsets: Mapping[str, int]
    strings: Callable[[], Mapping[str, int]]
    values: ChainMap[str, Value | Blocked | None] = field(default_factory=ChainMap)
    in_function: bool = False  # The nodes come from ONNX's definition of an op, so errors name the calling node.
    rounded: Mapping[str, Rounding] = field(default_factory=dict)  # The initializers that `quantize` rounds.

    def lower(self, graph: onnx.GraphProto, inputs: Mapping[str, Value | Blocked | None]) -> list[Value]:
        """The values of the graph's outputs. Raises `Blocked` if any of them is."""
        weights = {name: self._initializer(x) for name, x in {x.name: x for x in graph.initializer}.items()}
        inner = replace(self, values=self.values.new_child({**weights, **inputs}))
        for proto in _topological_nodes(graph):
            inner.values.update(zip(proto.output, inner._results(proto), strict=False))
        results = [inner._find(value.name) for value in graph.output]
        if blocked := Blocked.among(results):
            raise blocked
        return [x for x in results if x and not isinstance(x, Blocked)]

    def _initializer(self, proto: onnx.TensorProto) -> Value | Blocked:
        read = functools.partial(array_of, proto, self.model.files)
        try:
            if proto.data_type == onnx.TensorProto.STRING:
                return intern(read(), self.strings())
            if math.prod(proto.dims) < ops.LEAST_WEIGHT:
                return build.constant(read())
            dtype = dtype_of(proto.data_type, f"Tensor {proto.name!r}")
        except ModelError as error:
            return Blocked(error)
        shape, transient = tuple(proto.dims), is_in_large_file(proto, self.model.files)
        load = functools.partial(rows_in_file, proto, self.model.files) if transient else read
        op = ops.Weight(repr(proto.name), self.model.facts, load, shape if transient else None, transient=transient)
        weight = Tensor(op, (), shape, dtype)
        return self.rounded[proto.name].apply(weight) if proto.name in self.rounded else weight

    def _find(self, name: str) -> Value | Blocked | None:
        if name not in self.values:
            return Blocked(ModelError(f"The model uses the value {name!r}, which nothing computes. Export it again."))
        return self.values[name]

    def _lower_body(self, graph: onnx.GraphProto, *arguments: Value) -> list[Value]:
        build.require(len(graph.input) == len(arguments), f"its body must take {len(arguments)} inputs")
        return self.lower(graph, {value.name: x for value, x in zip(graph.input, arguments, strict=True)})

    def _results(self, proto: onnx.NodeProto) -> Sequence[Value | Blocked]:
        found = [self._find(name) if name else None for name in proto.input]
        operands = [x for x in found if not isinstance(x, Blocked)]
        read = functools.partial(array_of, files=self.model.files)
        node = Node(proto, operands, self.opsets.get(domain_of(proto), 0), read, self._lower_body, self.strings)
        if self.in_function:
            return self._apply(node)
        if blocked := self._blocked(proto, found):
            return [blocked] * len(proto.output)
        try:
            results = self._apply_and_report(node)
        except (Blocked, ModelError) as error:
            return [error if isinstance(error, Blocked) else Blocked(error)] * len(proto.output)
        lacking = RefusedUse(node.op_type, f"more than {len(results)} of its outputs", name_of(proto))
        return [*results, *[Blocked(lacking)] * (len(proto.output) - len(results))]

    def _blocked(self, proto: onnx.NodeProto, operands: Sequence[object]) -> Blocked | None:
        """A node that waits on a refusal is never lowered, so all the ops in its bodies count as in the way."""
        blocked = Blocked.among([*operands, Blocked.by_ops([proto], self.opsets)])
        if not (blocked and blocked.is_refusal):
            return blocked
        inner = Blocked.by_ops(nodes_in(onnx.GraphProto(node=[proto])), self.opsets)
        return Blocked.among([blocked, inner, *map(self.values.get, values_read(proto))])

    def _apply(self, node: Node) -> list[Value]:
        if refusal(node.proto, self.opsets):
            raise UnsupportedNodeError(f"the op {full_name(node.proto)}, by which ONNX defines it")
        node.check_inputs()
        result = on_strings(node, LOWERINGS.get(full_name(node.proto), self._lower_function_body))(node)
        return list(result) if isinstance(result, Sequence) else [result]

    def _lower_function_body(self, node: Node) -> list[Value]:
        body, opsets = body_of(node)
        # An output that the node skips may be one that the body never computes.
        for value, name in zip(body.output, node.proto.output, strict=False):
            value.name = value.name if name else body.input[0].name
        arguments = {value.name: node.optional(position) for position, value in enumerate(body.input)}
        return _Scope(self.model, {**self.opsets, **opsets}, self.strings, in_function=True).lower(body, arguments)

    def _apply_or_fix_axes(self, node: Node, origin: Origin) -> list[Value]:
        """A node that fails on run-time sizes gets numbers instead. If it fails on those too, that is reported."""
        assumptions.lowering(origin)
        try:
            return self._apply(node)
        except (UnsupportedNodeError, ValueError, TypeError) as error:
            needed = symbols_in(error.expression) if isinstance(error, NotStaticError) else []
            operands = (x for value in node.inputs for x in tensors_in(value))
            sizes = (size for x in topological(operands) for size in (*x.shape, *x.op.extents))
            if symbols := needed or symbols_in(*sizes):
                raise FixAxesError(symbols, str(origin), asked=bool(needed)) from error
            raise

    def _apply_and_report(self, node: Node) -> list[Value]:
        name = name_of(node.proto)
        try:
            results = self._apply_or_fix_axes(node, Origin(node.op_type, name))
        except UnsupportedNodeError as error:
            raise Blocked(RefusedUse(node.op_type, str(error), name)) from error
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:  # Invalid operands or attributes.
            raise ModelError(
                f"The {node.op_type} node {name!r} can't take {_describe(node.inputs)}: {error}. "
                "Check the shapes of the inputs; if they are right, export the model again."
            ) from error
        except MemoryError as error:
            raise ModelError(
                f"The {node.op_type} node {name!r} makes a constant larger than this machine's memory. "
                "Check the shapes of the inputs; if they are right, export the model again."
            ) from error
        set_origin((x for value in results for x in tensors_in(value)), Origin(node.op_type, name))
        return results


def _describe(values: Sequence[Value | None]) -> str:
    described = (f"{x.dtype.value}{list(x.shape)}" if isinstance(x, Tensor) else type_of(x) for x in values if x)
    return ", ".join(described) or "nothing"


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
