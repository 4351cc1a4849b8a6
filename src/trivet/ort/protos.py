"""The parts of the API that read or change a model's protobuf. Importing `onnx` is slow, so they stand apart."""

from __future__ import annotations

import functools
import hashlib
import math
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from trivet import api
from trivet.compiler.cache import Cache
from trivet.compiler.frontend import Model, read_model
from trivet.compiler.frontend.model import locate_beside, read_file
from trivet.compiler.frontend.parse import decode, outline_of, serialize
from trivet.compiler.frontend.protos import subgraphs
from trivet.compiler.frontend.tensors import array_of, external_tensors, location_of
from trivet.errors import ModelError
from trivet.ort.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from trivet.ort.description import Description, ModelMetadata, NodeArg
from trivet.ort.options import ModelEdits
from trivet.support.files import atomic_write

_SHAPE_ELEMENTS = 1024  # A larger weight decides no shape, so inference does without its data.


def description_of(model: Model) -> Description:
    proto = decode(model.data, model.name)
    graph, weights = proto.graph, {tensor.name for tensor in proto.graph.initializer}
    return Description(
        tuple(_node_arg(value) for value in graph.input if value.name not in weights),
        tuple(_inferred_outputs(proto)),
        tuple(_node_arg(value) for value in graph.input if value.name in weights and proto.ir_version >= 4),
        ModelMetadata(
            producer_name=_text(proto.producer_name),
            graph_name=_text(graph.name),
            graph_description=_text(graph.doc_string),
            domain=_text(proto.domain),
            description=_text(proto.doc_string),
            version=proto.model_version if proto.HasField("model_version") else 2**63 - 1,  # As ONNX Runtime has it.
            custom_metadata_map={_text(entry.key): _text(entry.value) for entry in proto.metadata_props},
        ),
    )


def is_protobuf(source: object) -> bool:
    try:
        with suppress(OSError):
            data = Path(source).read_bytes() if isinstance(source, str | os.PathLike) else source
            onnx.ModelProto.FromString(data if isinstance(data, bytes) else b"")
    except DecodeError:
        return False
    return True


def read_edited(source: api.Source, edits: ModelEdits, folder: str | None) -> Model:
    """The model with the changes that a session's options ask for. `folder` holds its external data."""
    name, path = "The model", Path(folder, "model.onnx") if folder else None
    if isinstance(source, str | os.PathLike) and not (name := os.fspath(source)).startswith("hf://"):
        data = api.read_onnx(source).data if name.endswith(".trivet") else read_file(Path(name), "Give an ONNX file")
        path = path or Path(name)
    elif isinstance(source, bytes | onnx.ModelProto):
        data = source if isinstance(source, bytes) else serialize(source)
    else:
        data = api.read_onnx(source).data
    proto = decode(data, name)
    _fix_sizes(proto.graph, edits)
    for tensor in (each for graph in subgraphs(proto.graph) for each in graph.initializer):
        if (array := edits.initializers.get(tensor.name)) is not None:
            given = numpy_helper.from_array(array, tensor.name)
            if (given.data_type, given.dims) != (tensor.data_type, tensor.dims):
                raise InvalidArgument(
                    f"The value for the initializer {tensor.name!r} is {array.dtype} {list(array.shape)}. Give one of "
                    f"the model's type and shape: {_element(tensor.data_type)} {list(tensor.dims)}."
                )
            tensor.CopyFrom(given)
    for tensor in list(external_tensors(proto.graph)):
        if location_of(tensor) in edits.files:
            tensor.CopyFrom(numpy_helper.from_array(array_of(tensor, edits.files), tensor.name))
    return read_model(proto, Cache(), name=name, locate=functools.partial(locate_beside, path) if path else None)


def with_inputs(model: Model, names: Collection[str]) -> Model:
    """The model in which these overridable initializers are ordinary inputs."""
    proto = decode(model.data, model.name)
    for index in reversed(range(len(proto.graph.initializer))):
        if proto.graph.initializer[index].name in names:
            del proto.graph.initializer[index]
    data, digest = serialize(proto), hashlib.sha256(repr((model.digest, sorted(names))).encode()).hexdigest()
    return replace(model, **vars(outline_of(data, model.name)), data=data, digest=digest, facts={})


def save(model: Model, path: Path) -> None:
    """Write the model as it is, with its external data beside it under new names."""
    if path.suffix == ".ort":
        raise Fail(f"Trivet can't write {path} in the ORT format. End the name in .onnx, or use `trivet compile`.")
    proto = decode(model.data, model.name)
    names = {location: f"{path.name}.{index}.data" for index, location in enumerate(model.files)}
    for tensor in external_tensors(proto.graph):
        name = names[location_of(tensor)]
        next(entry for entry in tensor.external_data if entry.key == "location").value = name
    try:
        for name, data in {**{names[each]: model.files[each] for each in names}, path.name: serialize(proto)}.items():
            with atomic_write(path.with_name(name)) as file:
                file.write(bytes(data))
    except OSError as error:
        raise Fail(f"Can't write {path}: {error.strerror or error}. Change `optimized_model_filepath`.") from error


def _fix_sizes(graph: onnx.GraphProto, edits: ModelEdits) -> None:
    for value in graph.input:
        for axis in value.type.tensor_type.shape.dim:
            size = edits.sizes_by_name.get(axis.dim_param, edits.sizes_by_denotation.get(axis.denotation.lower()))
            if size is None:
                continue
            if size < 0 or (axis.HasField("dim_value") and axis.dim_value not in (size, -1)):
                raise ModelError(f"An axis of {value.name!r} can't have the size {size}. Correct its override.")
            axis.dim_value = size


def _inferred_outputs(proto: onnx.ModelProto) -> Iterable[NodeArg]:
    """The declared outputs, completed by shape inference. This spoils the model."""
    declared = [_node_arg(value) for value in proto.graph.output]
    ranked = [value.type.tensor_type.HasField("shape") for value in proto.graph.output]
    symbols = {size for each in (*declared, *map(_node_arg, proto.graph.input)) for size in each.shape}
    for graph in subgraphs(proto.graph):
        symbols |= {size for value in graph.value_info for size in _node_arg(value).shape}
        for tensor in graph.initializer:
            if math.prod(tensor.dims) > _SHAPE_ELEMENTS:
                tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
    for value in proto.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    try:
        outputs = onnx.shape_inference.infer_shapes(serialize(proto)).graph.output
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return declared

    def complete(given: NodeArg, has_rank: bool, value: onnx.ValueInfoProto) -> NodeArg:
        found = _node_arg(value)
        sizes = [None if isinstance(size, str) and size not in symbols else size for size in found.shape]
        if not has_rank:
            return NodeArg(given.name, given.type or found.type, tuple(sizes))
        if len(sizes) != len(given.shape):
            return given
        if any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(given.shape, sizes, strict=True)):
            shape = tuple(a if a == b else None for a, b in zip(given.shape, sizes, strict=True))  # It is stale.
        else:
            shape = tuple(b if isinstance(b, int) or a is None else a for a, b in zip(given.shape, sizes, strict=True))
        return NodeArg(given.name, given.type, shape)

    return map(complete, declared, ranked, outputs)


def _node_arg(value: onnx.ValueInfoProto) -> NodeArg:
    kind = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
    return NodeArg(value.name, _type_name(value.type), tuple(map(_size, kind.tensor_type.shape.dim)))


def _size(axis: onnx.TensorShapeProto.Dimension) -> int | str | None:
    return axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else _text(axis.dim_param) or None


def _type_name(kind: onnx.TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({_element(kind.tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_type_name(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element(kind.map_type.key_type)},{_type_name(kind.map_type.value_type)})"
    return ""


def _element(code: int) -> str:
    return TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else str(code)


def _text(text: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return text.decode(errors="replace") if isinstance(text, bytes) else text
