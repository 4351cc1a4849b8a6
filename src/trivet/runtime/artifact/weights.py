"""Weights in the safetensors format. The `safetensors` package copies every tensor both ways; this copies none."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trivet.support.extras import numpy_type

_PADDED = "int2", "uint2", "int4", "uint4", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"
"""These take a byte each, which the format has no names for. They are its bytes, and the metadata has their types."""

DTYPES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **dict.fromkeys(_PADDED, "U8"),
}
"""The types that an artifact can hold: NumPy's name for each, and the format's."""

_NUMPY_NAMES = {code: name for name, code in DTYPES.items() if name not in _PADDED}


def weight_key(array: NDArray[Any]) -> str:
    """A weight's name is a digest of its type and content, so that plans share it."""
    digest = hashlib.sha256(array.dtype.name.encode())
    digest.update(array.ravel().view(np.uint8).data)
    return digest.hexdigest()


def encode(weights: Mapping[str, NDArray[Any]]) -> list[memoryview]:
    """The file in pieces. The format allows no padding, so the widest types go first to keep every tensor aligned."""
    padded = {key: array.dtype.name for key, array in sorted(weights.items()) if array.dtype.name in _PADDED}
    header: dict[str, object] = {"__metadata__": padded} if padded else {}
    pieces, end = [], 0
    for key, array in sorted(weights.items(), key=lambda item: (-item[1].itemsize, item[0])):
        start, end = end, end + array.nbytes
        header[key] = {"dtype": DTYPES[array.dtype.name], "shape": array.shape, "data_offsets": (start, end)}
        pieces.append(array.ravel().view(np.uint8).data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [memoryview(len(text).to_bytes(8, "little") + text), *pieces]


def decode(file: memoryview) -> dict[str, NDArray[Any]]:
    """Views of the tensors in `file`. Raises ValueError if it is malformed."""
    data_start = 8 + int.from_bytes(file[:8], "little")
    data, weights = file[data_start:], {}
    try:
        header = json.loads(bytes(file[8:data_start]))
        padded = header.pop("__metadata__", {})
        for key, entry in header.items():
            start, end = entry["data_offsets"]
            dtype = numpy_type(padded[key] if padded.get(key) in _PADDED else _NUMPY_NAMES[entry["dtype"]])
            weights[key] = np.frombuffer(data[start:end], dtype).reshape(entry["shape"])
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise ValueError("the index of its weights is malformed") from error
    return weights
