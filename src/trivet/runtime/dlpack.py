"""DLPack's capsules, read and made through ctypes.

No deleter here is written in Python. A ctypes callback loses an exception that is in flight, and crashes once the
interpreter has ended. Tensors are routinely freed at both of those moments.
"""

from __future__ import annotations

import ctypes
import math
import sys
from contextlib import AbstractContextManager, nullcontext
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p, py_object
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trivet.errors import InputError
from trivet.support.extras import numpy_type

DLDevice = tuple[int, int]
"""A device type and a device id."""

DEVICE_TYPES = {"cuda": 2, "rocm": 10}
HOST_DEVICE_TYPES = (1, 3, 11)  # Ordinary memory, and the pinned memory of CUDA and ROCm.
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_BFLOAT = 4
_VERSIONED_OFFSET = 32  # A versioned capsule has its version, manager, deleter and flags before the tensor.

_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


@dataclass(frozen=True)
class DeviceInput:
    """An input that is not in the host's memory."""

    name: str
    source: Any
    device: DLDevice

    def borrow(self, stream: int) -> BorrowedTensor:
        """Get its memory without a copy. The producer makes `stream` wait for the work that fills it."""
        try:
            with self._made_current():
                capsule = self.source.__dlpack__(stream=stream)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise _unexportable(self.name, error) from error
        return borrow(self.name, capsule)[0]

    def _made_current(self) -> AbstractContextManager[Any]:
        """PyTorch exports only from its current device, after the work on that device's current stream.

        It may track its current device apart from the driver, so making the context current is not enough.
        """
        torch = sys.modules.get("torch")
        return torch.cuda.device(self.device[1]) if torch and isinstance(self.source, torch.Tensor) else nullcontext()


@dataclass(frozen=True)
class BorrowedTensor:
    """A dense tensor on a GPU, which lives as long as its `owner`.

    A capsule is never consumed, so its destructor releases the producer's tensor.
    """

    address: int
    shape: tuple[int, ...]
    dtype: str
    owner: object

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * numpy_type(self.dtype).itemsize


def receive(name: str, source: Any) -> NDArray[Any] | DeviceInput:
    """Take an object with `__dlpack__` as an array if it is on the host, and otherwise as a `DeviceInput`."""
    try:
        kind, index = source.__dlpack_device__()
        return (
            np.from_dlpack(source) if kind in HOST_DEVICE_TYPES else DeviceInput(name, source, (int(kind), int(index)))
        )
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise _unexportable(name, error) from error


def borrow(name: str, capsule: object) -> tuple[BorrowedTensor, DLDevice]:
    """The dense tensor in a capsule, and where it is."""
    tensor = tensor_in(capsule)
    shape, dense = tuple(tensor.shape[: tensor.ndim]), 1
    for axis in reversed(range(tensor.ndim if tensor.strides and 0 not in shape else 0)):
        if shape[axis] > 1 and tensor.strides[axis] != dense:
            raise InputError(f"Input {name!r} is not contiguous. Make it so, as `.contiguous()` does.")
        dense *= shape[axis]
    dtype = _TYPE_NAMES.get(tensor.code, f"DLPack type {tensor.code}:") + str(tensor.bits)
    dtype += f"x{tensor.lanes}" if tensor.lanes != 1 else ""
    borrowed = BorrowedTensor(tensor.data + tensor.byte_offset, shape, "bool" if dtype == "bool8" else dtype, capsule)
    return borrowed, (tensor.device_type, tensor.device_id)


def lend(
    owner: object,
    address: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    device: DLDevice,
    version: tuple[int, int] | None,
) -> Any:
    """A capsule that keeps `owner` alive. NumPy makes it and its deleter, from an array that is never read."""
    bfloat = dtype.name == "bfloat16"  # NumPy does not export this type.
    interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": "<f2" if bfloat else dtype.str}
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).__dlpack__(max_version=version)
    tensor = tensor_in(capsule)
    tensor.device_type, tensor.device_id = device
    tensor.code = _BFLOAT if bfloat else tensor.code
    return capsule


def tensor_in(capsule: object) -> DLTensor:
    name = _capsule_name(capsule)
    return DLTensor.from_address(_capsule_pointer(capsule, name) + _VERSIONED_OFFSET * (name == b"dltensor_versioned"))


def describe(device: DLDevice) -> str:
    names = {kind: name for name, kind in DEVICE_TYPES.items()}
    return f"{names[device[0]]}:{device[1]}" if device[0] in names else f"a device of DLPack's kind {device[0]}"


def _unexportable(name: str, error: Exception) -> InputError:
    return InputError(
        f"Can't take input {name!r} through DLPack: {str(error).rstrip('.')}. Give a plain, dense tensor."
    )
