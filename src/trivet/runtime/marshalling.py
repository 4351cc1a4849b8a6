"""Between the values that a caller gives and gets, and the tensors that stand for them in a plan. See `Port`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trivet.errors import InputError
from trivet.runtime import host
from trivet.runtime.artifact.ports import STRING, Port, Ports
from trivet.runtime.artifact.symbols import ANY_RANK
from trivet.runtime.signature import Values, bind_shapes, check_feeds, missing, refuse_unknown, require_dict
from trivet.support.extras import numpy_type


class Marshaller:
    """It serves one run, in which the inputs' own strings get the numbers that follow the model's."""

    def __init__(self, ports: Ports) -> None:
        self._ports = ports
        self._numbers = {string: number for number, string in enumerate(ports.strings)}

    def pack(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """An optional input may be None, or be left out."""
        require_dict(self._ports.inputs, feeds)
        refuse_unknown(self._ports.inputs, feeds)
        tensors: dict[str, Any] = {}
        for port in self._ports.inputs:
            value = feeds.get(port.name)
            if port.optional:
                tensors[port.present_name] = np.array(value is not None)
            elif port.name not in feeds:
                raise missing(self._ports.inputs, port.name)
            if port.kind == "sequence":
                tensors[port.name], tensors[port.shapes_name] = self._stack(port, value)
            elif port.optional and value is None:
                tensors[port.name] = np.zeros(_emptiest(port), numpy_type(port.tensors[0].dtype))
            else:
                tensors[port.name] = self._numbered(port, value)
        return tensors

    def unpack(self, tensors: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
        return {port.name: self._value(port, tensors) for port in self._ports.outputs}

    def _value(self, port: Port, tensors: Mapping[str, NDArray[Any]]) -> Any:
        if port.optional and not tensors[port.present_name]:
            return None
        data = tensors[port.name]
        if port.dtype == STRING:
            data = np.array([*self._numbers], object)[data.ravel()].reshape(data.shape)
        if port.kind == "maps":
            return [dict(zip(port.keys, row, strict=True)) for row in data.tolist()]
        if port.kind == "sequence":
            shapes = enumerate(tensors[port.shapes_name].tolist())
            return [data[i, *(slice(size) if size >= 0 else 0 for size in shape), ...].copy() for i, shape in shapes]
        return data

    def _numbered(self, port: Port, value: Any) -> Any:
        if port.dtype != STRING:
            return value
        strings = np.asarray(value, object)
        if not all(isinstance(each, str) for each in strings.flat):
            raise InputError(f"Input {port.name!r} must be an array of `str`, but got {value!r:.80}.")
        numbers = [self._numbers.setdefault(each, len(self._numbers)) for each in strings.flat]
        return np.array(numbers, np.int32).reshape(strings.shape)

    def _stack(self, port: Port, value: object) -> tuple[NDArray[Any], NDArray[Any]]:
        items = () if port.optional and value is None else value
        if not isinstance(items, list | tuple):
            raise InputError(f"Input {port.name!r} is a sequence. Give a list of arrays, not {type(items).__name__}.")
        spec = replace(port.tensors[0], shape=port.shape)
        arrays = [check_feeds([spec], {port.name: self._numbered(port, item)})[port.name] for item in items]
        if not all(isinstance(array, np.ndarray) for array in arrays):
            raise InputError(f"Input {port.name!r} is a sequence, which is stacked on the host. Give NumPy arrays.")
        shapes = [bind_shapes([spec], {port.name: array.shape})[port.name] for array in arrays]
        if len(set(map(len, shapes))) > 1:
            raise InputError(f"The arrays of the sequence {port.name!r} differ in rank. Give them all one rank.")
        largest = tuple(map(max, zip(*shapes, strict=True))) if shapes else _emptiest(port)
        host.require_memory(len(arrays) * int(np.prod(largest, dtype=object)) * numpy_type(spec.dtype).itemsize)
        stacked = np.zeros((len(arrays), *largest), numpy_type(spec.dtype))
        for i, array in enumerate(arrays):
            stacked[i, ...][tuple(map(slice, array.shape))] = array
        return stacked, np.array(shapes, np.int64).reshape(len(arrays), len(largest))


def as_arrays(values: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """For files and tables. Each item of a sequence becomes "name/0", and each key of maps a column, "name/key"."""
    arrays: dict[str, NDArray[Any]] = {}
    for name, value in values.items():
        match value:
            case None:
                pass
            case [dict() as first, *_]:
                arrays |= {f"{name}/{key}": np.array([row[key] for row in value], np.float32) for key in first}
            case list():
                arrays |= {f"{name}/{position}": item for position, item in enumerate(value)}
            case _:
                array = np.asarray(value)
                arrays[name] = array.astype(str) if array.dtype == object else array
    return arrays


def require_plain_inputs(ports: Ports | None) -> None:
    """For the commands, whose inputs come from files or over the network."""
    for port in ports.inputs if ports else ():
        if not port.is_plain:
            raise InputError(
                f"Input {port.name!r} has the type {port.type}, and this command gives only tensors of numbers. "
                "Run the model from Python, with `trivet.load`."
            )


def implied_shapes(ports: Iterable[Port], shapes: Mapping[str, Sequence[int]], values: Values) -> dict[str, Any]:
    """`shapes`, and those that follow for the other tensors of a sequence, or for those of an absent value."""
    implied = dict(shapes)
    for port in ports:
        if port.optional and not np.all(values.get(port.present_name, True)):
            implied[port.name] = (0,) * (port.kind == "sequence") + _emptiest(port)
        if port.kind == "sequence" and isinstance(shape := implied.get(port.name), Sequence) and shape:
            implied.setdefault(port.shapes_name, (shape[0], len(shape) - 1))
    return implied


def _emptiest(port: Port) -> tuple[int, ...]:
    return (0,) if port.shape == ANY_RANK else tuple(size if isinstance(size, int) else 0 for size in port.shape)
