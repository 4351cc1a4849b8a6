"""`OrtValue`: a tensor in the host's memory or in a GPU's, apart from any session.

To ONNX Runtime's callers "cuda" is the memory of a CUDA or ROCm GPU, whichever device a session runs on. A machine with
neither keeps such values on the host, so that a program which was written for CUDA still runs.
"""

from __future__ import annotations

import ctypes
import functools
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from trivet.errors import InputError
from trivet.ort.enums import OrtAllocatorType, OrtMemType
from trivet.ort.failures import BadBinding
from trivet.runtime import backends, dlpack, host, open_device
from trivet.runtime.artifact.plan import onnx_type
from trivet.runtime.backends.gpu.device import GpuDevice
from trivet.runtime.dlpack import BorrowedTensor
from trivet.support.extras import numpy_type

_CODES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "string": 8,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "bfloat16": 16,
    "float8_e4m3fn": 17,
    "float8_e4m3fnuz": 18,
    "float8_e5m2": 19,
    "float8_e5m2fnuz": 20,
    "float8_e8m0fnu": 24,
}
"""ONNX's number for each type. Those of under 8 bits are left out, since a caller would take them to be packed."""
_NAMES = {code: name for name, code in _CODES.items() if name != "string"}
_DEVICE_TYPES = "cpu", "cuda", "gpu", "dml", "webgpu"
_NVIDIA = 0x10DE
_held_on_host: weakref.WeakSet[OrtValue] = weakref.WeakSet()  # The values whose device has no memory here.


class OrtDevice(NamedTuple):
    name: str
    number: int

    @staticmethod
    @functools.cache
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        if ort_device_name.lower() not in _DEVICE_TYPES:
            raise BadBinding(f"There is no device type {ort_device_name!r}. Choose from: {', '.join(_DEVICE_TYPES)}.")
        return OrtDevice(ort_device_name.lower(), 0 if ort_device_name.lower() == "cpu" else device_id)

    def device_id(self) -> int:
        return self.number

    def device_type(self) -> int:
        return int(self.name != "cpu")

    def device_vendor_id(self) -> int:
        return _NVIDIA if self.name == "cuda" else 0

    def device_mem_type(self) -> int:
        return 0

    @property
    def gpu(self) -> GpuDevice | None:
        return gpu_memory(self.number) if self.name in ("cuda", "gpu") else None


HOST = OrtDevice("cpu", 0)


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType


@functools.cache
def gpu_memory(index: int) -> GpuDevice | None:
    """The device that allocates and copies values for this "cuda" device. None if the machine has no such GPU."""
    for name, backend in backends.BACKENDS.items():
        if name in dlpack.DEVICE_TYPES and any(not info.problem for info in backend.devices()):
            device = open_device(f"{name}:{index}")
            assert isinstance(device, GpuDevice)
            return device
    return None


class OrtValue:
    """`_data` is an array, a tensor on a GPU, a list or, for no value, None."""

    def __init__(self, data: Any, device: OrtDevice = HOST) -> None:
        self._data, self._device = data, device
        on_gpu = isinstance(data, BorrowedTensor)  # I/O binding compares these two for every run.
        self._layout: object = (device, data.shape, data.dtype) if on_gpu else None
        self._address: int = data.address if on_gpu else 0

    @classmethod
    def ortvalue_from_numpy(
        cls, array: NDArray[Any], /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """On the host it shares the array's memory, if that is contiguous."""
        if not isinstance(array, np.ndarray):
            raise BadBinding(f"An OrtValue is made from a NumPy array, not from a {type(array).__name__}.")
        dtype, device = _dtype(array.dtype), OrtDevice.make(device_type, device_id)
        if device == HOST:
            return cls(np.asarray(array, dtype, order="C"))
        value = cls._empty(array.shape, dtype, device)
        value.update_inplace(array)
        return value

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: NDArray[Any], /, onnx_element_type: int) -> Self:
        """The array's bits, as another type of the same width."""
        if (dtype := _dtype(onnx_element_type)).itemsize != data.itemsize:
            raise BadBinding(f"An array of {data.dtype} can't hold {dtype}. Give one whose elements are as wide.")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> Self:
        if memory_info:
            device_type, device_id = "cuda" if memory_info.name == "Cuda" else "cpu", memory_info.device_id
        return cls._empty(_shape(shape), _dtype(element_type), OrtDevice.make(device_type, device_id))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        """Share the memory of another library's tensor, or of its capsule."""
        try:
            tensor, (kind, index) = dlpack.borrow("data", data.__dlpack__() if hasattr(data, "__dlpack__") else data)
        except (BufferError, InputError, ValueError) as error:
            raise BadBinding(f"Can't make an OrtValue of this {type(data).__name__}. {error}") from None
        device = OrtDevice("cuda", index) if kind in dlpack.DEVICE_TYPES.values() else HOST
        if device == HOST and kind not in dlpack.HOST_DEVICE_TYPES:
            raise BadBinding(f"This tensor is on {dlpack.describe((kind, index))}. Copy it to the host first.")
        return cls._at(tensor.address, tensor.shape, tensor.dtype, device, tensor)

    @classmethod
    def _empty(cls, shape: tuple[int, ...], dtype: np.dtype[Any], device: OrtDevice) -> Self:
        if gpu := device.gpu:
            return cls(gpu.interop.empty(shape, dtype), device)
        value = cls(host.empty(shape, dtype), device)
        if device != HOST:
            _held_on_host.add(value)
        return value

    @classmethod
    def _at(cls, address: int, shape: Sequence[int], element_type: Any, device: OrtDevice, owner: Any = None) -> Self:
        """A value in memory that is the caller's."""
        shape, dtype = _shape(shape), _dtype(element_type)
        nbytes = math.prod(shape) * dtype.itemsize
        if not isinstance(address, int) or address < 0 or (nbytes and not address):
            raise BadBinding(f"{address!r} is not the address of a tensor. Give what its `data_ptr()` returns.")
        if device.gpu:
            return cls(BorrowedTensor(address, shape, _name(dtype), owner), device)
        if nbytes and device != HOST:
            owner = next((x for x in _held_on_host if 0 <= address - x.data_ptr() <= x._data.nbytes - nbytes), None)
            if owner is None:
                raise BadBinding(
                    f"This tensor is said to be on {device.name}:{device.number}, but Trivet can reach no such memory. "
                    "`trivet devices` says why. Give the tensor on the host."
                )
        memory: Any = (ctypes.c_byte * nbytes).from_address(address) if nbytes else (ctypes.c_byte * 0)()
        memory.owner = owner
        return cls(np.ndarray(shape, dtype, memory), device)

    def has_value(self) -> bool:
        return self._data is not None

    def is_tensor(self) -> bool:
        return isinstance(self._data, np.ndarray | BorrowedTensor)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._data, list) and not any(isinstance(each, dict) for each in self._data)

    def is_sparse_tensor(self) -> bool:
        return False

    def data_ptr(self) -> int:
        tensor = self._tensor
        return tensor.address if isinstance(tensor, BorrowedTensor) else tensor.ctypes.data

    def device_name(self) -> str:
        return self._device.name

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_type(self) -> str:
        if self.is_tensor_sequence() and self._data:
            return f"seq({OrtValue(self._data[0]).data_type()})"
        return onnx_type(self._type_name)

    def element_type(self) -> int:
        return _CODES[self._type_name]

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self._tensor.shape) * self._dtype.itemsize

    def numpy(self) -> NDArray[Any]:
        """The array itself for a value on the host, and otherwise a copy."""
        tensor = self._tensor
        if isinstance(tensor, np.ndarray):
            return tensor if self._device == HOST else tensor.copy()
        array = host.empty(tensor.shape, self._dtype)
        self._gpu.interop.transfer(array, tensor)
        return array

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        """Overwrite it with as many bytes, so that its address stays the same."""
        source = data if isinstance(data, OrtValue) else self.ortvalue_from_numpy(data)
        if (source._dtype, source.tensor_size_in_bytes()) != (self._dtype, self.tensor_size_in_bytes()):
            raise BadBinding(f"Can't update {self!r} with {source!r}. Give as many elements, of the same type.")
        target = self._tensor
        if isinstance(target, np.ndarray):
            target[...] = source._on_host().reshape(target.shape)
        else:
            self._gpu.interop.transfer(target, source._tensor if source._device == self._device else source._on_host())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack_device__(self) -> dlpack.DLDevice:
        return self._gpu.interop.device if isinstance(self._tensor, BorrowedTensor) else (1, 0)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        """Whatever wrote the value has ended, so no stream need wait."""
        device = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError("An OrtValue is only lent where it lies. Take it there, then copy it.")
        return dlpack.lend(self, self.data_ptr(), self._tensor.shape, self._dtype, device, max_version)

    def __repr__(self) -> str:
        held = f"{self._type_name} {self.shape()}" if self.is_tensor() else type(self._data).__name__
        return f"OrtValue({held} on {self._device.name})"

    def _on_host(self) -> Any:
        """What `run` takes or gives for it."""
        return self.numpy() if isinstance(self._data, BorrowedTensor) else self._data

    def _moved(self, device: OrtDevice) -> OrtValue:
        """Only a tensor of numbers can leave the host."""
        if device == self._device or not self.is_tensor() or self._type_name == "string":
            return self
        moved = self._empty(self._tensor.shape, self._dtype, device)
        moved.update_inplace(self)
        return moved

    @property
    def _tensor(self) -> NDArray[Any] | BorrowedTensor:
        if not isinstance(self._data, np.ndarray | BorrowedTensor):
            raise BadBinding("This OrtValue holds no tensor. Ask `has_value()` and `is_tensor()` first.")
        return self._data

    @property
    def _dtype(self) -> np.dtype[Any]:
        dtype = self._tensor.dtype
        return numpy_type(dtype) if isinstance(dtype, str) else dtype

    @property
    def _type_name(self) -> str:
        return "string" if self._dtype.kind in "OU" else _name(self._dtype)

    @property
    def _gpu(self) -> GpuDevice:
        gpu = self._device.gpu
        assert gpu
        return gpu


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    if len(src) != len(dst):
        raise BadBinding(f"Give one destination for each source. There are {len(dst)} for {len(src)}.")
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


@functools.cache
def _name(dtype: np.dtype[Any]) -> str:
    """NumPy takes microseconds to spell it."""
    return dtype.name


@functools.cache
def _dtype(element_type: Any) -> np.dtype[Any]:
    """NumPy's type, from one of its own or from ONNX's number."""
    try:
        name = _NAMES[element_type] if isinstance(element_type, int) else np.dtype(element_type).name
    except (KeyError, TypeError):
        name = str(element_type)  # NumPy knows the names of ml_dtypes only once that is imported.
    if name not in _NAMES.values() or element_type is None:
        raise BadBinding(
            f"An OrtValue can't hold the type {element_type!r}. Choose from: {', '.join(_NAMES.values())}."
        )
    return numpy_type(name)


def _shape(shape: Sequence[int]) -> tuple[int, ...]:
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
        raise BadBinding(f"A shape is a sequence of whole numbers, none negative, but got {shape!r}.")
    return tuple(map(int, shape))
