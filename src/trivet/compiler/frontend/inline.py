"""Inlining a model's own functions. `onnx.inliner` drops their attributes' defaults, which changes the results."""

import itertools
from collections.abc import Iterable, Mapping

import onnx

from trivet.compiler.frontend.functions import bind_attributes
from trivet.compiler.frontend.protos import domain_of, nodes_in, rename_values, subgraphs
from trivet.errors import ModelError, UnsupportedError

MOST_NODES = 1_000_000
_DEEPEST = 100

_Key = tuple[str, str, str]


class Inliner:
    """Functions may use domains that the model does not, so this adds to `opsets`."""

    def __init__(self, functions: Iterable[onnx.FunctionProto], opsets: dict[str, int]) -> None:
        self._functions = {(function.domain, function.name, function.overload): function for function in functions}
        self._opsets = opsets
        self._sizes: dict[_Key, int] = {}
        self._calls = itertools.count()

    def inline(self, graph: onnx.GraphProto) -> None:
        if self._size(graph, 0) > MOST_NODES:
            raise UnsupportedError(f"The model's functions come to over {MOST_NODES:,} nodes. Export a smaller one.")
        for subgraph in subgraphs(graph):  # The walk is lazy, so it also enters the bodies of the nodes inlined here.
            nodes = [inner for node in subgraph.node for inner in self._expanded(node)]
            del subgraph.node[:]
            subgraph.node.extend(nodes)

    def _size(self, graph: onnx.GraphProto, depth: int) -> int:
        """How many nodes inlining would give. Each function that is called is checked here, once."""
        keys = [_callee(node) for node in nodes_in(graph)]
        for key in keys:
            if (function := self._functions.get(key)) and key not in self._sizes:
                if depth == _DEEPEST:
                    raise ModelError(f"The function {function.name!r} is recursive. Export the model without that.")
                body = onnx.GraphProto(node=function.node)
                self._merge_opsets(function, body)
                self._sizes[key] = 1 + self._size(body, depth + 1)
        return sum(self._sizes.get(key, 1) for key in keys)

    def _merge_opsets(self, function: onnx.FunctionProto, body: onnx.GraphProto) -> None:
        theirs = {domain_of(entry): entry.version for entry in function.opset_import}
        self._opsets |= theirs | self._opsets
        for node in nodes_in(body):
            if _version(node, self._opsets | theirs) != _version(node, self._opsets):
                raise ModelError(
                    f"The function {function.name!r} and the model use opsets that differ on {node.op_type}. "
                    "Export the model again, with one opset."
                )

    def _expanded(self, call: onnx.NodeProto) -> list[onnx.NodeProto]:
        function = self._functions.get(_callee(call))
        if function is None:
            return [call]
        body, prefix = onnx.GraphProto(node=function.node), f"{call.name or call.op_type}#{next(self._calls)}/"
        results = [(inner, outer) for inner, outer in zip(function.output, call.output, strict=False) if outer]
        arguments = dict.fromkeys(["", *function.input], "") | dict(zip(function.input, call.input, strict=False))
        given = dict(results) | arguments
        _rename(body, given, prefix)
        # A result that is also an argument or another result has a name already, so an Identity gives it its second.
        body.node.extend(onnx.helper.make_node("Identity", [given[a]], [b]) for a, b in results if given[a] != b)
        bind_attributes(body, {a.name: a for a in (*function.attribute_proto, *call.attribute)})
        return [inner for node in body.node for inner in self._expanded(node)]


def _callee(node: onnx.NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


def _version(node: onnx.NodeProto, opsets: Mapping[str, int]) -> int | None:
    """The version of the node's op that these opsets select."""
    op = node.op_type, opsets.get(domain_of(node), 0), domain_of(node)
    return onnx.defs.get_schema(*op).since_version if onnx.defs.has(*op) else None


def _rename(body: onnx.GraphProto, given: Mapping[str, str], prefix: str) -> None:
    for graph in subgraphs(body):
        rename_values(graph, lambda name: given.get(name, prefix + name))
        for node in graph.node:
            node.name = node.name and prefix + node.name
