"""Strings, such as a classifier's labels. They are interned, so a kernel moves and compares only their numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx

from trivet.compiler.frontend.node import Lowering, Node, UnsupportedNodeError
from trivet.compiler.frontend.protos import subgraphs
from trivet.compiler.frontend.values import Labels, Value
from trivet.compiler.graph import Tensor

_MOVING = """Compress Concat Expand Flatten Gather GatherElements GatherND Reshape Slice Split Squeeze Tile Transpose
    Unsqueeze Where ArrayFeatureExtractor""".split()  # noqa: SIM905
_READING = "Equal", "Shape", "Size"
_DEFAULTS = "", "_Unused"  # What the encoders give for a key that they lack, unless the node says otherwise.


def strings_in(graph: onnx.GraphProto) -> tuple[str, ...]:
    """The table of strings: each one that a tensor or an attribute holds as data."""

    def found() -> Iterator[bytes]:
        for each in subgraphs(graph):
            yield from (string for tensor in each.initializer for string in tensor.string_data)
            for attribute in (attribute for node in each.node for attribute in node.attribute):
                yield from attribute.t.string_data
                if attribute.name.endswith(("_string", "_strings")):
                    yield from (attribute.s, *attribute.strings)

    return tuple(dict.fromkeys([*_DEFAULTS, *(string.decode(errors="replace") for string in found())]))


def on_strings(node: Node, lowering: Lowering) -> Lowering:
    """The lowering itself or, if the node has strings to pass on or compare, one that applies it to their numbers."""
    if node.op_type == "Constant" and any(a.s or a.strings or a.t.string_data for a in node.proto.attribute):
        return lambda node: node.labels(node.attribute(node.proto.attribute[0].name))
    if not any(isinstance(x, Labels) for x in node.inputs):
        return lowering
    if node.op_type == "Cast":
        if node.attribute("to") != onnx.TensorProto.STRING:
            raise UnsupportedNodeError("converting strings to numbers")
        return lambda node: node.value(0)
    if node.op_type not in (*_MOVING, *_READING):
        return lowering

    def lower_numbers(node: Node) -> list[Value]:
        result = lowering(replace(node, inputs=[x.numbers if isinstance(x, Labels) else x for x in node.inputs]))
        results = result if isinstance(result, Sequence) else [result]
        return [Labels(x) if node.op_type in _MOVING and isinstance(x, Tensor) else x for x in results]

    return lower_numbers
