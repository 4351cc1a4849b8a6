"""Element types."""

from __future__ import annotations

import functools
from enum import Enum
from typing import Any

import numpy as np


class DType(Enum):
    """A scalar type, named as NumPy names it.

    `INDEX` is the unbounded integer of address arithmetic; a code writer narrows it as far as its bounds allow.
    """

    BOOL = "bool"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    U8 = "uint8"
    U16 = "uint16"
    U32 = "uint32"
    U64 = "uint64"
    F16 = "float16"
    F32 = "float32"
    F64 = "float64"
    INDEX = "index"

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype("int64" if self is DType.INDEX else self.value)

    @functools.cached_property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @functools.cached_property
    def is_float(self) -> bool:
        return self.numpy.kind == "f"

    @functools.cached_property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type; (0, 1) for any other."""
        if self.numpy.kind not in "iu":
            return 0, 1
        info = np.iinfo(self.numpy)
        return int(info.min), int(info.max)

    @property
    def arithmetic(self) -> DType:
        """The type that values of this type are computed in: fp16 is only ever stored."""
        return DType.F32 if self is DType.F16 else self

    def __repr__(self) -> str:
        return self.name


BOOL, I32, I64, INDEX = DType.BOOL, DType.I32, DType.I64, DType.INDEX
F16, F32, F64 = DType.F16, DType.F32, DType.F64
