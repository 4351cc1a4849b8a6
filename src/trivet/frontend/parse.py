"""Parsing an ONNX model, and refusing one that can't be compiled before any work is spent on it."""

from __future__ import annotations

from collections import Counter

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError, EncodeError

from trivet.artifact.plan import TensorSpec
from trivet.errors import ModelError, UnsupportedError
from trivet.frontend.model import Outline
from trivet.frontend.ops import LOWERINGS
from trivet.frontend.tensors import dtype_of, external_tensors, location_of, subgraphs

OLDEST_OPSET = 7
_DOMAINS = ("", "ai.onnx")


def serialize(proto: object) -> bytes:
    if not isinstance(proto, onnx.ModelProto):
        raise ModelError(f"A {type(proto).__name__} is not a model. Give a path, bytes or an `onnx.ModelProto`.")
    try:
        return proto.SerializeToString()
    except (EncodeError, ValueError) as error:
        raise ModelError("A model over 2 GB must be saved with external data, and given by its path.") from error


def _decode(data: bytes, name: str) -> onnx.ModelProto:
    if data.startswith(b"version https://git-lfs"):
        raise ModelError(f"{name} is a Git LFS pointer, not the model itself. Fetch it with `git lfs pull`.")
    if data.startswith(b"PK\x03\x04"):
        raise ModelError(
            f"{name} is a zip file, not an ONNX model. Export a PyTorch checkpoint with `torch.onnx.export`; "
            "give an artifact a name that ends in .trivet."
        )
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError(f"{name} is not an ONNX model, or is cut short. Copy or export it again.") from error


def parse(data: bytes, name: str) -> tuple[onnx.GraphProto, int]:
    """The model's graph, with its functions inlined, and its opset."""
    proto = _decode(data, name)
    if not proto.graph.output:
        raise ModelError(f"{name} is empty, or is not an ONNX model: it has no outputs. Copy or export it again.")
    if proto.functions:
        proto = _inlined(proto, name)
    _require_known_ops(proto.graph, name)
    newest = onnx.defs.onnx_opset_version()
    opset = next((entry.version for entry in proto.opset_import if entry.domain in _DOMAINS), 0)
    if not OLDEST_OPSET <= opset <= newest:
        raise UnsupportedError(
            f"{name} uses opset {opset}. Export it with one from {OLDEST_OPSET} to {newest}"
            f"{', or upgrade the `onnx` package' if opset > newest else ''}."
        )
    return proto.graph, opset


def outline_of(data: bytes, name: str) -> Outline:
    graph, _ = parse(data, name)
    weights = {tensor.name for tensor in graph.initializer}  # Older models list these among the inputs.
    fed = [value for value in graph.input if value.name not in weights]
    inputs = tuple(map(_spec, fed))
    if shapeless := [value.name for value in fed if not value.type.tensor_type.HasField("shape")]:
        raise UnsupportedError(f"{name} declares no rank for {shapeless}. Export it with a shape for each input.")
    outputs = tuple({value.name: _spec(value) for value in graph.output}.values())
    return Outline(inputs, outputs, tuple(sorted({location_of(tensor) for tensor in external_tensors(graph)})))


def _inlined(proto: onnx.ModelProto, name: str) -> onnx.ModelProto:
    try:
        return onnx.inliner.inline_local_functions(proto)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"The functions of {name} can't be inlined: {error}. Export it again.") from error


def _require_known_ops(graph: onnx.GraphProto, name: str) -> None:
    unknown = Counter(
        node.op_type if node.domain in _DOMAINS else f"{node.domain}.{node.op_type}"
        for subgraph in subgraphs(graph)
        for node in subgraph.node
        if node.domain not in _DOMAINS or node.op_type not in LOWERINGS
    )
    if unknown:
        listed = ", ".join(f"{op} ({count} node{'s' * (count > 1)})" for op, count in sorted(unknown.items()))
        raise UnsupportedError(
            f"{name} uses ops that Trivet does not support: {listed}. "
            "Export it without them, or cut the graph before them with `onnx.utils.extract_model`."
        )


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    if not value.type.HasField("tensor_type"):
        raise UnsupportedError(f"{value.name!r} is not declared as a tensor. Export the model with tensors only.")
    declared = value.type.tensor_type
    shape = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or "?" for d in declared.shape.dim
    )
    return TensorSpec(value.name, dtype_of(declared.elem_type, repr(value.name)).value, shape)
