"""ONNX defines many ops as functions of simpler ones. That definition serves for any op that has no lowering."""

from collections.abc import Collection, Mapping
from typing import Any

import onnx

from trivet.compiler.frontend.node import Node, schema_of
from trivet.compiler.frontend.protos import nodes_in
from trivet.compiler.graph import Tensor
from trivet.compiler.graph.assumptions import typical
from trivet.compiler.ir import NotStaticError, Size, as_expr, is_static


def has_body(op_type: str, opset: int, domain: str = "") -> bool:
    if not onnx.defs.has(op_type, opset, domain):
        return False
    schema: Any = schema_of(op_type, opset, domain)
    return bool(schema.has_function or schema.has_context_dependent_function)


def body_of(node: Node) -> tuple[onnx.GraphProto, dict[str, int]]:
    """The graph that computes this node from its inputs, and the opsets that it is written in."""
    function = onnx.FunctionProto.FromString(_definition(node))
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in side] for side in (function.input, function.output))
    graph = onnx.GraphProto(node=function.node, input=inputs, output=outputs[: len(node.proto.output)])
    assert node.schema
    defaults = {name: a.default_value for name, a in node.schema.attributes.items() if a.default_value.type}
    bind_attributes(graph, defaults | {attribute.name: attribute for attribute in node.proto.attribute})
    return graph, {entry.domain: entry.version for entry in function.opset_import}


def _definition(node: Node) -> bytes:
    schema: Any = node.schema
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((version for version in versions if version <= node.opset), default=min(versions))
    if schema.has_function:
        return bytes(schema.get_function_with_opset_version(version))

    def body(known: Collection[Size]) -> bytes:
        types = [_type_of(node.optional(i), known).SerializeToString() for i in range(len(node.inputs))]
        proto = node.proto.SerializeToString()
        return bytes(schema.get_context_dependent_function_with_opset_version(version, proto, types))

    if general := body(()):
        return general
    # It may need some sizes as numbers. The others stay open.
    needed = list(dict.fromkeys(size for x in node.operands for size in x.shape if not is_static(size)))
    if not body(needed):
        raise ValueError("ONNX does not define it for those, with these attributes")
    for extent in needed.copy():
        needed = fewer if body(fewer := [size for size in needed if size is not extent]) else needed
    raise NotStaticError(as_expr(needed[0]))


def _type_of(x: Tensor | None, known: Collection[Size]) -> onnx.TypeProto:
    """Its type. An extent has no value there or, if it is among the `known`, a typical one."""
    if x is None:
        return onnx.TypeProto()
    shape = [typical(size) if is_static(size) or size in known else None for size in x.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(x.dtype.numpy), shape)


def bind_attributes(body: onnx.GraphProto, attributes: Mapping[str, onnx.AttributeProto]) -> None:
    """Replace each reference to an attribute of the function by its value, or drop it if there is none."""
    for node in list(nodes_in(body)):
        for position, attribute in reversed(list(enumerate(node.attribute))):
            name, reference = attribute.name, attribute.ref_attr_name
            if reference and reference in attributes:
                attribute.CopyFrom(attributes[reference])
                attribute.name = name
            elif reference:
                del node.attribute[position]
