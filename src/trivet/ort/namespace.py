"""What `import onnxruntime` gives."""

from __future__ import annotations

from trivet.ort import capi
from trivet.ort.binding import IOBinding
from trivet.ort.description import ModelMetadata, NodeArg
from trivet.ort.enums import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtAllocatorType,
    OrtDeviceMemoryType,
    OrtExecutionProviderDevicePolicy,
    OrtHardwareDeviceType,
    OrtMemType,
)
from trivet.ort.importer import VERSION as __version__
from trivet.ort.loading import set_seed
from trivet.ort.options import RunOptions, SessionOptions
from trivet.ort.providers import (
    OrtEpDevice,
    OrtHardwareDevice,
    get_all_providers,
    get_available_providers,
    get_device,
    get_ep_devices,
)
from trivet.ort.session import InferenceSession, set_global_thread_pool_sizes
from trivet.ort.values import OrtDevice, OrtMemoryInfo, OrtValue, copy_tensors
from trivet.support import version

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtEpDevice",
    "OrtExecutionProviderDevicePolicy",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_ep_devices",
    "get_version_string",
    "has_collective_ops",
    "preload_dlls",
    "print_debug_info",
    "register_execution_provider_library",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
    "unregister_execution_provider_library",
]


class OrtArenaCfg:
    """Trivet plans its memory when it compiles, so there is no arena to configure."""

    def __init__(self, *settings: object) -> None:
        self.settings = settings


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"Trivet {version.__version__}, with the API of ONNX Runtime {__version__}"


def print_debug_info() -> None:
    print(get_build_info(), *get_ep_devices(), sep="\n")


def has_collective_ops() -> bool:
    return False


def _needless(*arguments: object, **keywords: object) -> None:
    """Trivet has no such logger, telemetry, allocators or libraries to set up."""


set_default_logger_severity = set_default_logger_verbosity = _needless
enable_telemetry_events = disable_telemetry_events = _needless
create_and_register_allocator = create_and_register_allocator_v2 = _needless
preload_dlls = register_execution_provider_library = unregister_execution_provider_library = _needless
