"""Parsing an ONNX model, and refusing one that can't be compiled before any work is spent on it."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

import onnx
import onnx.shape_inference
from google.protobuf.message import DecodeError, EncodeError

from trivet.compiler.frontend.deciding import deciding_inputs
from trivet.compiler.frontend.inline import Inliner
from trivet.compiler.frontend.outline import Outline
from trivet.compiler.frontend.protos import domain_of, nodes_in, subgraphs
from trivet.compiler.frontend.scopes import separate_scopes
from trivet.compiler.frontend.supported_ops import full_name, refusal
from trivet.compiler.frontend.tensors import dtype_of, external_tensors, location_of
from trivet.errors import ModelError, UnsupportedError
from trivet.runtime.artifact.plan import TensorSpec
from trivet.runtime.artifact.symbols import ANY_RANK

OLDEST_OPSET = 7

_EXPORT = "Export a PyTorch checkpoint with `torch.onnx.export`"
_OTHER_FILES = {
    rb"version https://git-lfs": "a Git LFS pointer, not the model itself. Fetch it with `git lfs pull`",
    rb"PK\x03\x04": f"a zip file, not an ONNX model. {_EXPORT}; give an artifact a name that ends in .trivet",
    rb"\x80[\x02-\x05]": f"a Python pickle, not an ONNX model. {_EXPORT}",
    rb'.{4}\0{4}\{"': f"a safetensors file, which holds weights but no graph. {_EXPORT}",
    rb"\s*<(?i:!doctype|html)": "a web page, not an ONNX model. Download the file itself, not the page that shows it",
}
"""The files that people give by mistake, keyed by a pattern for their first bytes."""


def serialize(proto: object) -> bytes:
    if not isinstance(proto, onnx.ModelProto):
        raise ModelError(f"A {type(proto).__name__} is not a model. Give a path, bytes or an `onnx.ModelProto`.")
    try:
        return proto.SerializeToString()
    except (EncodeError, ValueError) as error:
        raise ModelError("A model over 2 GB must be saved with external data, and given by its path.") from error


def _decode(data: bytes, name: str) -> onnx.ModelProto:
    for start, verdict in _OTHER_FILES.items():
        if re.match(start, data, re.DOTALL):
            raise ModelError(f"{name} is {verdict}.")
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError(f"{name} is not an ONNX model, or is cut short. Copy or export it again.") from error


def parse(data: bytes, name: str) -> tuple[onnx.GraphProto, dict[str, int]]:
    """The model's graph, with its functions inlined, and its opset for each domain."""
    proto = _decode(data, name)
    if not proto.graph.output:
        raise ModelError(f"{name} is empty, or is not an ONNX model: it has no outputs. Copy or export it again.")
    if not proto.opset_import:  # The opsets follow the graph in the file, so a short file loses them first.
        raise ModelError(f"{name} is cut short, or is not an ONNX model: it has no opset. Copy or export it again.")
    _require_utf8(proto, name)
    opsets = {domain_of(entry): entry.version for entry in proto.opset_import}
    imports = [*proto.opset_import, *(entry for function in proto.functions for entry in function.opset_import)]
    if not all(0 <= entry.version < 1 << 31 for entry in imports):
        raise ModelError(f"{name} is damaged: it has an opset that can't exist. Copy or export it again.")
    separate_scopes(proto.graph)
    for function in proto.functions:
        separate_scopes(function)
    if proto.functions:
        Inliner(proto.functions, opsets).inline(proto.graph)
    return proto.graph, opsets


def outline_of(data: bytes, name: str) -> Outline:
    graph, opsets = parse(data, name)
    _require_known_opset(graph, opsets, name)
    _require_known_ops(graph, opsets, name)
    if any(subgraph.sparse_initializer for subgraph in subgraphs(graph)):
        raise UnsupportedError(f"{name} has sparse weights. Export it with dense ones.")
    weights = {tensor.name for tensor in graph.initializer}  # Older models list these among the inputs.
    fed = [value for value in graph.input if value.name not in weights]
    inputs = tuple(_spec(value, ANY_RANK) for value in fed)
    typed = all(value.HasField("type") for value in graph.output)
    declared = graph.output if typed else _infer_types(data, name).graph.output
    outputs = tuple({value.name: _spec(value, ()) for value in declared}.values())
    locations = tuple(sorted({location_of(tensor) for tensor in external_tensors(graph)}))
    return Outline(inputs, outputs, deciding_inputs(nodes_in(graph), inputs), locations)


def _infer_types(data: bytes, name: str) -> onnx.ModelProto:
    try:
        return onnx.shape_inference.infer_shapes(data)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ModelError(f"The outputs of {name} have no types, and none fit: {error}. Export it again.") from error


def _require_utf8(proto: onnx.ModelProto, name: str) -> None:
    """Protobuf gives bytes for a string that is not UTF-8."""
    graphs = proto.graph, *(onnx.GraphProto(node=function.node) for function in proto.functions)
    texts: list[object] = [
        text
        for graph in graphs
        for node in nodes_in(graph)
        for text in (node.op_type, node.domain, node.name, *node.input, *node.output)
    ]
    for value in (*proto.graph.input, *proto.graph.output):
        texts += [value.name, *(dimension.dim_param for dimension in value.type.tensor_type.shape.dim)]
    texts += [entry.value for tensor in external_tensors(proto.graph) for entry in tensor.external_data]
    if garbled := [text for text in texts if isinstance(text, bytes)]:
        raise ModelError(f"{name} is damaged: the name {garbled[0]!r} is not UTF-8. Copy or export it again.")


def _require_known_opset(graph: onnx.GraphProto, opsets: Mapping[str, int], name: str) -> None:
    """An opset before `OLDEST_OPSET` is accepted if none of the model's ops changed between the two."""
    newest, opset = onnx.defs.onnx_opset_version(), opsets.get("", 0)
    used = {str(node.op_type) for node in nodes_in(graph) if not domain_of(node)}
    defined = (onnx.defs.get_schema(op, OLDEST_OPSET) for op in used if onnx.defs.has(op, OLDEST_OPSET))
    if opset > newest or (opset < OLDEST_OPSET and any(schema.since_version > opset for schema in defined)):
        raise UnsupportedError(
            f"{name} uses opset {opset}. Export it with one from {OLDEST_OPSET} to {newest}"
            f"{', or upgrade the `onnx` package' if opset > newest else ''}."
        )


def _require_known_ops(graph: onnx.GraphProto, opsets: Mapping[str, int], name: str) -> None:
    refused: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for node in nodes_in(graph):
        if reason := refusal(node, opsets):
            refused[reason][full_name(node)] += 1
    if refused:
        listed = "; ".join(f"{_list_ops(counts)}: {reason}" for reason, counts in sorted(refused.items()))
        raise UnsupportedError(
            f"{name} uses ops that Trivet does not support: {listed}. "
            "Export it without them, or cut the graph before them with `onnx.utils.extract_model`."
        )


def _list_ops(counts: Counter[str]) -> str:
    return ", ".join(f"{op} ({count} node{'s' * (count > 1)})" for op, count in sorted(counts.items()))


def _spec(value: onnx.ValueInfoProto, undeclared: tuple[str, ...]) -> TensorSpec:
    if not value.type.HasField("tensor_type"):
        raise UnsupportedError(f"{value.name!r} is not declared as a tensor. Export the model with tensors only.")
    declared = value.type.tensor_type
    shape = tuple(map(_size, declared.shape.dim)) if declared.HasField("shape") else undeclared
    return TensorSpec(value.name, dtype_of(declared.elem_type, repr(value.name)).value, shape)


def _size(dimension: onnx.TensorShapeProto.Dimension) -> int | str:
    """Exporters write an unknown size in several ways. All become "?", so that none is taken for a shared symbol."""
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return dimension.dim_value
    return "?" if dimension.dim_param in ("", "-1", "None", *ANY_RANK) else dimension.dim_param
