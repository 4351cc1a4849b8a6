"""Parsing an ONNX model, and working out its outline."""

import re
from collections.abc import Mapping, Sequence

import onnx
import onnx.shape_inference
from google.protobuf.message import DecodeError, EncodeError

from trivet.compiler.frontend import ops  # noqa: F401 (importing them registers their lowerings)
from trivet.compiler.frontend.deciding import deciding_inputs
from trivet.compiler.frontend.inline import Inliner
from trivet.compiler.frontend.outline import Outline
from trivet.compiler.frontend.ports import port_of, refusal_of
from trivet.compiler.frontend.protos import domain_of, nodes_in, subgraphs
from trivet.compiler.frontend.pruning import needed_values, prune
from trivet.compiler.frontend.scopes import separate_scopes
from trivet.compiler.frontend.strings import strings_in
from trivet.compiler.frontend.supported_ops import full_name, refusal
from trivet.compiler.frontend.tensors import external_tensors, location_of
from trivet.errors import ModelError, UnsupportedError
from trivet.runtime.artifact.ports import STRING, Ports, tensors_of
from trivet.runtime.artifact.symbols import ANY_RANK

OLDEST_OPSET = 7

_EXPORT = "Export a PyTorch checkpoint with `torch.onnx.export`"
_UNOPTIMISED = "Use the unoptimised .onnx file that it was made from"
_PRIVATE_DOMAINS = "com.microsoft.nchwc", "com.ms.internal.nhwc"
_OTHER_FILES = {
    rb".{4}ORTM": f"in ONNX Runtime's own .ort format. {_UNOPTIMISED}",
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


def decode(data: bytes, name: str) -> onnx.ModelProto:
    for start, verdict in _OTHER_FILES.items():
        if re.match(start, data, re.DOTALL):
            raise ModelError(f"{name} is {verdict}.")
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError(f"{name} is not an ONNX model, or is cut short. Copy or export it again.") from error


def parse(data: bytes, name: str) -> tuple[onnx.GraphProto, dict[str, int]]:
    """The model's graph, with its functions inlined, and its opset for each domain."""
    proto = decode(data, name)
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


def outline_of(data: bytes, name: str, selection: Sequence[str] = ()) -> Outline:
    """With a `selection` of its outputs, the inputs that those don't need are left out."""
    graph, opsets = parse(data, name)
    locations = tuple(sorted({location_of(tensor) for tensor in external_tensors(graph)}))
    typed = all(value.HasField("type") for value in graph.output)
    declared = graph.output if typed else _infer_types(data, name).graph.output
    every = {value.name: port_of(value, (), graph) for value in declared}
    outputs = tuple(every[output] for output in selection or every)
    used = prune(graph, selection or every)
    _require_known_opset(graph, opsets, name)
    _require_portable(graph, name)
    if any(each.values.name in used for subgraph in subgraphs(graph) for each in subgraph.sparse_initializer):
        raise UnsupportedError(f"{name} has sparse weights. Export it with dense ones.")
    weights = {tensor.name for tensor in graph.initializer}  # Older models list these among the inputs.
    fed = [port_of(value, ANY_RANK, graph) for value in graph.input if value.name not in weights]
    inputs = tuple(port for port in fed if port.name in used or not (selection or refusal_of(port)))
    both = inputs + outputs
    steering = deciding_inputs(nodes_in(graph), [port.tensors[0] for port in inputs if port.is_plain])
    presences = [port.present_name for port in inputs if port.optional]
    certain = needed_values(graph, (port.name for port in outputs), enter_bodies=False)
    nodes = (node for node in graph.node if not certain.isdisjoint(node.output))
    strings = strings_in(graph) if any(port.dtype == STRING for port in both) else ()
    return Outline(
        inputs=tensors_of(inputs),
        outputs=tensors_of(outputs),
        deciding=tuple(spec.name for spec in tensors_of(inputs) if spec.name in (*steering, *presences)),
        locations=locations,
        ports=None if all(port.is_plain for port in both) else Ports(inputs, outputs, strings),
        selection=tuple(selection),
        refused=any(map(refusal_of, both)) or any(refusal(node, opsets) for node in nodes),
    )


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


def _require_portable(graph: onnx.GraphProto, name: str) -> None:
    for node in nodes_in(graph):
        if node.domain in _PRIVATE_DOMAINS or full_name(node) == "com.microsoft.EPContext":
            raise UnsupportedError(
                f"{name} has the op {full_name(node)}, so ONNX Runtime saved it for one kind of machine. "
                f"{_UNOPTIMISED}."
            )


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
