"""DLPack's capsules, read and made through ctypes.

No deleter here is written in Python. A ctypes callback loses an exception that is in flight, and crashes once the
interpreter has ended. Tensors are routinely freed at both of those moments.
"""

from __future__ import annotations

import ctypes
import math
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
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
_UINT = 1
_KINDS = {0: "int", _UINT: "uint", 2: "float", 5: "complex"}
_NOT_IN_NUMPY = {
    "bfloat16": (4, 16),
    **{f"float8_{name}": (10 + i, 8) for i, name in enumerate(["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"])},
}
"""The code and the bits of each type that NumPy neither takes nor exports. Those go through it as unsigned integers."""
_NAMES = {(6, 8): "bool", **{pair: name for name, pair in _NOT_IN_NUMPY.items()}}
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
        return _array_of(source) if kind in HOST_DEVICE_TYPES else DeviceInput(name, source, (int(kind), int(index)))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise _unexportable(name, error) from error


def _array_of(source: Any) -> NDArray[Any]:
    with suppress(BufferError, RuntimeError):
        return np.from_dlpack(source)
    tensor = tensor_in(capsule := source.__dlpack__())
    if (name := _type_name(tensor)) not in _NOT_IN_NUMPY:
        raise TypeError(f"it holds {name}")
    tensor.code = _UINT
    exported: Any = SimpleNamespace(__dlpack__=lambda **_: capsule)
    return np.from_dlpack(exported).view(numpy_type(name))


def _type_name(tensor: DLTensor) -> str:
    """DLPack packs elements of under 8 bits, so they are not those of a plan, which take a byte each."""
    kind = _KINDS.get(tensor.code, f"DLPack type {tensor.code}:")
    name: str = "packed " * (tensor.bits < 8) + _NAMES.get((tensor.code, tensor.bits), f"{kind}{tensor.bits}")
    return name if tensor.lanes == 1 else f"{name}x{tensor.lanes}"


def borrow(name: str, capsule: object) -> tuple[BorrowedTensor, DLDevice]:
    """The dense tensor in a capsule, and where it is."""
    tensor = tensor_in(capsule)
    shape, dense = tuple(tensor.shape[: tensor.ndim]), 1
    for axis in reversed(range(tensor.ndim if tensor.strides and 0 not in shape else 0)):
        if shape[axis] > 1 and tensor.strides[axis] != dense:
            raise InputError(f"Input {name!r} is not contiguous. Make it so, as `.contiguous()` does.")
        dense *= shape[axis]
    borrowed = BorrowedTensor(tensor.data + tensor.byte_offset, shape, _type_name(tensor), capsule)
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
    foreign = _NOT_IN_NUMPY.get(dtype.name)
    if dtype.kind == "V" and not foreign:
        raise BufferError(f"DLPack packs {dtype.name}, and this has a byte for each. Give the inputs as NumPy arrays.")
    typestr = f"<u{dtype.itemsize}" if foreign else dtype.str
    interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": typestr}
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).__dlpack__(max_version=version)
    tensor = tensor_in(capsule)
    tensor.device_type, tensor.device_id = device
    tensor.code = foreign[0] if foreign else tensor.code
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
