"""Inference requests and responses in the Open Inference Protocol, with its binary tensor extension."""

import functools
import itertools
import json
import math
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from trivet.runtime.artifact import TensorSpec
from trivet.runtime.artifact.ports import STRING
from trivet.runtime.artifact.symbols import ANY_RANK
from trivet.runtime.padding import Arrays
from trivet.runtime.signature import format_shape
from trivet.support.extras import numpy_type

VERSION = "1"
JSON_LENGTH = "Inference-Header-Content-Length"

_MOST_SIZE = 2**31
_MOST_CACHED_BYTES = 4096
_NOTHING: dict[str, Any] = {}

_brief = reprlib.Repr()  # A client's value may be vast, or deeply nested.
_brief.maxstring, _brief.maxlevel = 100, 2
_quoted = _brief.repr


class RequestError(Exception):
    """A request that gets this status and cause in place of an answer."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


@dataclass(slots=True)
class _BinaryInput:
    """An input that follows the JSON."""

    shape: list[int]
    dtype: np.dtype[Any]
    offset: int

    def view(self, body: bytes, start: int) -> NDArray[Any]:
        array = np.ndarray(self.shape, self.dtype, body, start + self.offset)
        return np.asarray(array.view(np.uint8) != 0) if self.dtype.kind == "b" else array  # Kernels take only 0 and 1.


@dataclass(slots=True)
class InferRequest:
    """What a request's JSON says."""

    inputs: dict[str, NDArray[Any] | _BinaryInput]
    binary_bytes: int
    outputs: dict[str, bool]  # Those that are wanted, and whether in binary.
    id: str | None
    seconds: float  # How long the client will wait.


def datatype(dtype: str) -> str:
    """The protocol's name for NumPy's."""
    return dtype.replace(STRING, "bytes").replace("bfloat", "bf").replace("float", "fp").upper()


class Codec:
    """Reads and writes one model's messages. It checks all of a request but the sizes of its axes."""

    def __init__(
        self, name: str, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], strings: Sequence[str] = ()
    ) -> None:
        self._name, self._strings = name, strings
        self._inputs = {spec.name: (spec, datatype(spec.dtype), numpy_type(spec.dtype)) for spec in inputs}
        self._outputs = {spec.name: datatype(spec.dtype) for spec in outputs}
        self._read_cached = functools.lru_cache(maxsize=256)(self._read)

    def decode(self, body: bytes, json_length: str | None) -> tuple[InferRequest, Arrays]:
        """What is asked, and the inputs in the model's order. Binary ones are views of the body."""
        length = len(body) if json_length is None else _length(json_length, len(body))
        # The JSON in front of binary tensors is mostly the same in every request, so its parse is cached.
        request = (self._read_cached if length < min(len(body), _MOST_CACHED_BYTES) else self._read)(body[:length])
        if len(body) - length != request.binary_bytes:
            raise _malformed(
                f"The inputs' binary_data_size add up to {request.binary_bytes}, but {len(body) - length} bytes follow "
                f"the JSON. Check the header {JSON_LENGTH}."
            )
        return request, {
            name: given.view(body, length) if isinstance(given, _BinaryInput) else given
            for name, given in request.inputs.items()
        }

    def encode(self, request: InferRequest, results: Arrays) -> tuple[bytes, list[memoryview]]:
        """The JSON, and the binary tensors that follow it."""
        tensors, binary = [], []
        for name, in_binary in request.outputs.items():
            array = results[name]
            tensor: dict[str, Any] = {"name": name, "datatype": self._outputs[name], "shape": array.shape}
            flat = array.reshape(-1)
            texts = [self._strings[number] for number in flat.tolist()] if tensor["datatype"] == "BYTES" else None
            if in_binary:
                binary.append(flat.view(np.uint8).data if texts is None else _with_lengths(texts))
                tensor["parameters"] = {"binary_data_size": binary[-1].nbytes}
            else:
                tensor["data"] = _as_json(flat) if texts is None else texts
            tensors.append(tensor)
        document: dict[str, Any] = {"model_name": self._name, "model_version": VERSION, "outputs": tensors}
        if request.id is not None:
            document["id"] = orjson.Fragment(json.dumps(request.id))  # orjson refuses a lone surrogate.
        return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY), binary

    def _read(self, text: bytes) -> InferRequest:
        document = _parse(text)
        if type(document) is not dict or type(tensors := document.get("inputs")) is not list:
            raise _malformed('The request must be a JSON object with a list of "inputs".')
        inputs: dict[str, NDArray[Any] | _BinaryInput] = {}
        offset = 0
        for tensor in tensors:
            name = _name(tensor, "input", self._inputs, inputs)
            inputs[name], offset = self._input(name, tensor, offset)
        if len(inputs) < len(self._inputs):
            raise _malformed(f"The request lacks the input {_listed(self._inputs.keys() - inputs)}.")
        parameters = _parameters(document)
        microseconds, binary = (
            _field(parameters, "timeout", int, 0),
            _field(parameters, "binary_data_output", bool, False),
        )
        return InferRequest(
            {name: inputs[name] for name in self._inputs},
            offset,
            self._wanted(_field(document, "outputs", list, None), binary),
            _field(document, "id", str, None),
            microseconds / 1e6 if 0 < microseconds < 2**63 else math.inf,
        )

    def _input(self, name: str, tensor: dict[str, Any], offset: int) -> tuple[NDArray[Any] | _BinaryInput, int]:
        """An input, and where the next one's binary data starts."""
        (spec, declared, dtype), shape = self._inputs[name], tensor.get("shape")
        if tensor.get("datatype") != declared:
            raise _malformed(
                f"Input {name!r} must have the datatype {declared}, but has {_quoted(tensor.get('datatype'))}."
            )
        any_rank = spec.shape == ANY_RANK
        if type(shape) is not list or not (any_rank or len(shape) == len(spec.shape)) or not all(map(_is_size, shape)):
            raise _malformed(
                f"Input {name!r} must have the shape {format_shape(spec.shape)}, but has {_quoted(shape)}."
            )
        nbytes, expected = _parameters(tensor).get("binary_data_size"), math.prod(shape) * dtype.itemsize
        if (nbytes is None) == (tensor.get("data") is None):
            raise _malformed(f'Input {name!r} must have either "data" or the parameter "binary_data_size".')
        if not expected and math.prod(filter(None, shape)) > _MOST_SIZE:
            raise _malformed(f"Input {name!r} has the shape {shape}, which is too large even for an empty tensor.")
        if nbytes is None:
            return _from_json(name, tensor["data"], shape, dtype), offset
        if nbytes != expected:
            raise _malformed(
                f"Input {name!r} has a binary_data_size of {_quoted(nbytes)}, but {shape} takes {expected}."
            )
        return _BinaryInput(shape, dtype, offset), offset + expected

    def _wanted(self, outputs: list[Any] | None, binary: bool) -> dict[str, bool]:
        if not outputs:
            return dict.fromkeys(self._outputs, binary)
        wanted: dict[str, bool] = {}
        for output in outputs:
            name = _name(output, "output", self._outputs, wanted)
            wanted[name] = _field(_parameters(output), "binary_data", bool, binary)
        return wanted


def _length(text: str, most: int) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= most):
        raise _malformed(f"{JSON_LENGTH} must be a number up to the body's {most} bytes, but is {_quoted(text)}.")
    return int(text)


def _parse(text: bytes) -> Any:
    try:
        try:
            return orjson.loads(text)
        except orjson.JSONDecodeError:
            return json.loads(text)  # It also reads NaN, Infinity, a byte order mark and UTF-16.
    except (ValueError, RecursionError) as error:
        raise _malformed(
            f"The request is not JSON: {error}. If binary tensors follow it, give its length in {JSON_LENGTH}."
        ) from None


def _name(tensor: object, side: str, known: dict[str, Any], seen: dict[str, Any]) -> str:
    if type(tensor) is not dict or type(name := tensor.get("name")) is not str:
        raise _malformed(f'Each {side} must be a JSON object with a "name".')
    if name not in known:
        raise _malformed(f"The model has no {side} {_quoted(name)}. Its {side}s are: {_listed(known) or 'none'}.")
    if name in seen:
        raise _malformed(f"The {side} {name!r} is given twice.")
    return name


def _parameters(owner: dict[str, Any]) -> dict[str, Any]:
    parameters: dict[str, Any] = _field(owner, "parameters", dict, _NOTHING)
    if "shared_memory_region" in parameters or parameters.get("classification"):
        raise _malformed("This server has neither the shared memory nor the classification extension.")
    return parameters


def _field(owner: dict[str, Any], key: str, kind: type, default: object) -> Any:
    value = owner.get(key)
    if value is None:
        return default
    if type(value) is not kind:
        noun = {dict: "an object", list: "a list", str: "a string", int: "a whole number", bool: "true or false"}[kind]
        raise _malformed(f'"{key}" must be {noun}, but is {_quoted(value)}.')
    return value


def _is_size(size: object) -> bool:
    return type(size) is int and 0 <= size < _MOST_SIZE


def _from_json(name: str, data: object, shape: list[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The data is flat, or nested as the shape is."""
    values: list[Any] = data if type(data) is list else [data]
    types = set(map(type, values))
    for size in shape[1:]:
        if types != {list} or set(map(len, values)) != {size}:
            break
        values = list(itertools.chain.from_iterable(values))
        types = set(map(type, values))
    if list in types or len(values) != math.prod(shape):
        raise _malformed(f"The data of input {name!r} must be {math.prod(shape)} values, flat or nested as {shape}.")
    if types <= {int, bool if dtype.kind == "b" else float}:
        try:
            with np.errstate(over="raise", invalid="ignore"):
                array = np.array(values, dtype)
            if "float" in dtype.name or (types == {int} and dtype.kind in "iu") or array.tolist() == values:
                return array.reshape(shape)
        except (ArithmeticError, TypeError, ValueError):
            pass
    raise _malformed(f"The data of input {name!r} holds a value that is not of the datatype {datatype(dtype.name)}.")


def _with_lengths(texts: Iterable[str]) -> memoryview:
    return memoryview(b"".join(len(data).to_bytes(4, "little") + data for data in map(str.encode, texts)))


def _as_json(flat: NDArray[Any]) -> object:
    """JSON has no NaN or Infinity. They are written by those names, which the protocol's clients read."""
    if flat.dtype.kind in "biu":
        return flat
    flat = flat.astype(np.float32 if "float" in flat.dtype.name else np.int8) if flat.itemsize < 4 else flat
    return flat if np.isfinite(flat).all() else orjson.Fragment(json.dumps(flat.tolist()))


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, sorted(names)))


def _malformed(cause: str) -> RequestError:
    return RequestError(400, cause)
