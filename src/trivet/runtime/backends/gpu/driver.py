"""A GPU vendor's driver library, bound through a table, so that one device serves every API shaped like CUDA's."""

import ctypes
import functools
from collections.abc import Callable, Mapping
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from dataclasses import dataclass, replace
from typing import Any, Self

from trivet.errors import DeviceError
from trivet.runtime import advice
from trivet.support import libraries
from trivet.targets import Target


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


_HANDLE = c_void_p
_HANDLES = POINTER(_HANDLE)
_ADDRESS = c_uint64  # Of device memory.

SIGNATURES: Mapping[str, tuple[Any, ...]] = {
    "init": (c_uint,),
    "version": (POINTER(c_int),),
    "error_name": (c_int, POINTER(c_char_p)),
    "device_count": (POINTER(c_int),),
    "device_get": (POINTER(c_int), c_int),
    "device_name": (c_char_p, c_int, c_int),
    "device_memory": (POINTER(c_size_t), c_int),
    "device_attribute": (POINTER(c_int), c_int, c_int),
    "context_retain": (POINTER(_HANDLE), c_int),
    "context_release": (c_int,),
    "context_get": (POINTER(_HANDLE),),
    "context_set": (_HANDLE,),
    "context_synchronize": (),
    "memory_info": (POINTER(c_size_t), POINTER(c_size_t)),
    "memory_allocate": (POINTER(_ADDRESS), c_size_t),
    "memory_free": (_ADDRESS,),
    "pinned_allocate": (POINTER(c_void_p), c_size_t, c_uint),
    "pinned_free": (c_void_p,),
    "host_register": (c_void_p, c_size_t, c_uint),
    "host_unregister": (c_void_p,),
    "fill": (_ADDRESS, c_ubyte, c_size_t, _HANDLE),
    "upload": (_ADDRESS, c_void_p, c_size_t, _HANDLE),
    "download": (c_void_p, _ADDRESS, c_size_t, _HANDLE),
    "copy": (_ADDRESS, _ADDRESS, c_size_t, _HANDLE),
    "stream_create": (POINTER(_HANDLE), c_uint),
    "stream_destroy": (_HANDLE,),
    "stream_synchronize": (_HANDLE,),
    "stream_wait": (_HANDLE, _HANDLE, c_uint),
    "module_load": (POINTER(_HANDLE), c_char_p),
    "module_unload": (_HANDLE,),
    "function_get": (POINTER(_HANDLE), _HANDLE, c_char_p),
    "function_set": (_HANDLE, c_int, c_int),
    "launch": (_HANDLE, *[c_uint] * 7, _HANDLE, POINTER(c_void_p), POINTER(c_void_p)),
    "launch_ex": (POINTER(LaunchConfig), _HANDLE, POINTER(c_void_p), POINTER(c_void_p)),
    "capture_exchange_mode": (POINTER(c_int),),
    "capture_begin": (_HANDLE, c_int),
    "capture_info": (_HANDLE, POINTER(c_int), POINTER(c_uint64), _HANDLES, POINTER(_HANDLES), POINTER(c_size_t)),
    "capture_set_dependencies": (_HANDLE, _HANDLES, c_size_t, c_uint),
    "capture_end": (_HANDLE, POINTER(_HANDLE)),
    "graph_destroy": (_HANDLE,),
    "graph_instantiate": (POINTER(_HANDLE), _HANDLE, c_uint64),
    "graph_upload": (_HANDLE, _HANDLE),
    "graph_launch": (_HANDLE, _HANDLE),
    "graph_exec_destroy": (_HANDLE,),
    "event_create": (POINTER(_HANDLE), c_uint),
    "event_destroy": (_HANDLE,),
    "event_record": (_HANDLE, _HANDLE),
    "event_synchronize": (_HANDLE,),
    "event_elapsed": (POINTER(c_float), _HANDLE, _HANDLE),
}
"""The parameters of every function that the runtime calls. Each returns a status, which is 0 for success."""


@dataclass(frozen=True)
class DriverConstants:
    stream_non_blocking: int
    capture_relaxed: int
    capture_set_flag: int
    event_disable_timing: int
    out_of_memory: int
    function_shared_limit: int | None = None  # None: a kernel has all of shared memory without asking.
    programmatic_serialization: int | None = None


@dataclass(frozen=True)
class Vendor:
    """All that differs between two such APIs."""

    backend: str
    name: str
    pci_id: int
    libraries: tuple[str, ...]  # Best first.
    symbols: Mapping[str, str]  # By the keys of `signatures`.
    signatures: Mapping[str, tuple[Any, ...]]
    constants: DriverConstants
    oldest_version: int
    missing: str  # The id of the cause, in the catalogue, for a missing driver.
    targets: Callable[["Driver", int], tuple[Target, ...]]  # Of a device. Raises DeviceError if there are none.
    dependent_launch_version: int | None = None  # The first whose graphs keep programmatic dependent launch.
    branch_version: int = 0  # The first that keeps every edge of a graph with branches.

    def extended(self, symbols: Mapping[str, str], signatures: Mapping[str, tuple[Any, ...]]) -> Self:
        """A copy with more functions, for tools that call more than the runtime does."""
        return replace(self, symbols={**self.symbols, **symbols}, signatures={**self.signatures, **signatures})


class DriverError(DeviceError):
    """A call into the driver failed."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Driver:
    """The loaded and initialised library."""

    def __init__(self, vendor: Vendor) -> None:
        self.vendor = vendor
        try:
            self._library = libraries.load(vendor.libraries)
        except OSError as error:
            raise advice.MissingDriverError(f"The {vendor.name} driver is missing ({error})", vendor.missing) from None
        self._function = functools.cache(self._bind)
        self.version: int = self.get("version")
        self.call("init", 0)
        if self.version < vendor.oldest_version:
            raise self._too_old()

    def call(self, name: str, *arguments: object) -> None:
        if status := self._function(name)(*arguments):
            raise self._failure(name, status)

    def get(self, name: str, *arguments: object) -> Any:
        """Call a function whose first parameter receives its result."""
        result = self.vendor.signatures[name][0]._type_()
        self.call(name, result, *arguments)
        return result.value

    def _bind(self, name: str) -> Callable[..., int]:
        try:
            function = self._library[self.vendor.symbols[name]]
        except AttributeError as error:
            raise self._too_old() from error
        function.argtypes = self.vendor.signatures[name]
        return function

    def _too_old(self) -> DeviceError:
        return DeviceError(f"The {self.vendor.name} driver is too old. {advice.remedy(self.vendor.missing)}")

    def _failure(self, name: str, status: int) -> DriverError:
        text = c_char_p()
        known = self._function("error_name")(status, text) == 0 and text.value
        cause = f"{self.vendor.symbols[name]} failed with {known.decode() if known else f'error {status}'}"
        explanation = advice.explanation(self.vendor.backend, cause, status)
        return DriverError(f"The {self.vendor.name} driver's {cause}. {explanation}", status)
