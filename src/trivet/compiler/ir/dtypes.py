"""Element types."""

from __future__ import annotations

import functools
from enum import Enum
from typing import Any

import numpy as np

from trivet.support.extras import numpy_type


class DType(Enum):
    """A scalar type, named as NumPy names it.

    `INDEX` is the unbounded integer of address arithmetic; a printer narrows it as far as its bounds allow.
    `TF32` is only ever the type of a matmul's operands: floats that a matrix unit may round to ten bits of fraction.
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
    BF16 = "bfloat16"
    TF32 = "tfloat32"
    F32 = "float32"
    F64 = "float64"
    INDEX = "index"

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        return numpy_type("int64" if self is DType.INDEX else self.storage.value)

    @property
    def storage(self) -> DType:
        """The type that memory and registers hold it as."""
        return DType.F32 if self is DType.TF32 else self

    @functools.cached_property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @property
    def trait(self) -> int:
        """Its part of a problem's signature: its size, or for TF32 its bits, since that has a unit of its own."""
        return 19 if self is DType.TF32 else self.itemsize

    @functools.cached_property
    def is_float(self) -> bool:
        return "float" in self.value

    @functools.cached_property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type; (0, 1) for any other."""
        if self.is_float or self is DType.BOOL:
            return 0, 1
        info = np.iinfo(self.numpy)
        return int(info.min), int(info.max)

    @property
    def is_half(self) -> bool:
        """Whether it is one of the two 16-bit floats."""
        return self is DType.F16 or self is DType.BF16

    @property
    def arithmetic(self) -> DType:
        """The type that values of this type are computed in: halves are only ever stored."""
        return DType.F32 if self.is_half else self.storage

    def __repr__(self) -> str:
        return self.name


BOOL, I32, I64, U32, INDEX = DType.BOOL, DType.I32, DType.I64, DType.U32, DType.INDEX
F16, BF16, TF32, F32, F64 = DType.F16, DType.BF16, DType.TF32, DType.F32, DType.F64
