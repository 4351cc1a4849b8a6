"""A model's inputs and outputs: their declarations as ports, and their values to and from a plan's tensors."""

from collections.abc import Mapping
from dataclasses import replace

import onnx

from trivet.compiler.frontend import stacking
from trivet.compiler.frontend.tensors import type_name
from trivet.compiler.frontend.values import Labels, Listed, Maybe, Packed, Stacked, Value, Zipped, maybe, type_of
from trivet.compiler.graph import Tensor, build
from trivet.compiler.ir import DType, static
from trivet.errors import ModelError, UnsupportedError
from trivet.runtime.artifact.ports import STRING, Port
from trivet.runtime.artifact.symbols import ANY_RANK

_NUMBERS = {dtype.value for dtype in DType if dtype not in (DType.INDEX, DType.TF32)}


def port_of(value: onnx.ValueInfoProto, undeclared: tuple[str, ...], graph: onnx.GraphProto) -> Port:
    """Any declaration gives a port. One that is not supported has a `dtype` that says what it is."""
    declared, optional = value.type, value.type.HasField("optional_type")
    declared = declared.optional_type.elem_type if optional else declared
    sequence = declared.HasField("sequence_type")
    declared = declared.sequence_type.elem_type if sequence else declared
    if sequence and declared.HasField("map_type") and (keys := _zipped_keys(value.name, graph)):
        return Port(value.name, "float32", (), "maps", optional, keys)
    tensor, kind = declared.tensor_type, declared.WhichOneof("value") or "undefined"
    dtype = type_name(tensor.elem_type) if kind == "tensor_type" else kind.removesuffix("_type")
    shape = tuple(map(_size, tensor.shape.dim)) if tensor.HasField("shape") else undeclared
    return Port(value.name, dtype, shape, "sequence" if sequence else "tensor", optional)


def _size(dimension: onnx.TensorShapeProto.Dimension) -> int | str:
    """Exporters write an unknown size in several ways. All become "?", so that none is taken for a shared symbol."""
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return dimension.dim_value
    return "?" if dimension.dim_param in ("", "-1", "None", *ANY_RANK) else dimension.dim_param


def _zipped_keys(name: str, graph: onnx.GraphProto) -> tuple[int | str, ...]:
    """The keys of the ZipMap that a value comes from, if it does."""
    producers = {node.output[0]: node for node in graph.node if node.output and node.input}
    while (node := producers.pop(name, None)) and node.op_type == "Identity":
        name = node.input[0]
    attributes = node.attribute if node and node.op_type == "ZipMap" else ()
    strings = (string.decode(errors="replace") for each in attributes for string in each.strings)
    return (*(number for each in attributes for number in each.ints), *strings)


def refusal_of(port: Port) -> UnsupportedError | None:
    if port.dtype in _NUMBERS or (port.dtype == STRING and port.kind == "tensor"):
        return None
    held = f"is a sequence of {port.dtype}" if port.kind == "sequence" else f"has the type {port.dtype}"
    known = ", ".join(dtype.value for dtype in DType if dtype.value in _NUMBERS)
    return UnsupportedError(f"{port.name!r} {held}. Export the model with these types only: {known}.")


def value_from(port: Port, tensors: Mapping[str, Tensor]) -> Value:
    """An input's value."""
    if port.optional:
        return maybe(tensors[port.present_name], value_from(replace(port, optional=False), tensors))
    data = tensors[port.name]
    if port.kind != "sequence":
        return Labels(data) if port.dtype == STRING else data
    if data.shape[0] == 0:
        return Listed((), data.dtype)
    rank = data.rank - 1
    table = build.relabel(tensors[port.shapes_name], (data.shape[0], rank))
    declared = ("?",) * rank if port.shape == ANY_RANK else port.shape
    columns = (build.reshape(build.narrow(table, 1, axis, 1), data.shape[:1]) for axis in range(rank))
    return Stacked(data, tuple(None if isinstance(size, int) else x for size, x in zip(declared, columns, strict=True)))


def tensors_from(port: Port, value: Value) -> list[Tensor]:
    """An output's tensors, in the order of `port.tensors`."""
    inner, present = (value.value, value.present) if isinstance(value, Maybe) else (value, build.constant(True))
    dtype = DType(port.tensors[0].dtype)
    tensors: list[Tensor] = []
    match inner:
        case None if port.kind != "sequence":
            tensors = [build.constant([], dtype)]
        case None | Listed() | Stacked() | Packed() if port.kind == "sequence":
            stacked = stacking.stacked(inner or Listed((), dtype))
            tensors = [stacked.padded, stacking.table_of(stacked)]
        case Zipped(rows) if port.kind == "maps" and static(rows.shape[1]) == len(port.keys):
            tensors = [rows]
        case Labels(numbers) if port.dtype == STRING:
            tensors = [numbers]
        case Tensor() if port.kind == "tensor" and port.dtype != STRING:
            tensors = [inner]
    if not tensors or tensors[0].dtype is not dtype or (isinstance(value, Maybe) and not port.optional):
        declared = port.dtype if port.is_plain else port.type
        computed = value.dtype.value if isinstance(value, Tensor) else type_of(value)
        raise ModelError(
            f"The output {port.name!r} is declared as {declared}, but the graph computes it as {computed}. "
            "Export the model again."
        )
    return tensors + [present] * port.optional
