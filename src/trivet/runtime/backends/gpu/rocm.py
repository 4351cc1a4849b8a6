"""AMD's HIP runtime as a table. The names and numbers are those of `hip_runtime_api.h`."""

import ctypes
from ctypes import POINTER, c_char, c_int, c_uint64

from trivet.errors import DeviceError
from trivet.runtime.backends.gpu.driver import SIGNATURES, Driver, DriverConstants, Vendor
from trivet.support.libraries import DRIVERS
from trivet.targets import Target
from trivet.targets.amd import AMD, rocm_targets


class HipDeviceProp(ctypes.Structure):
    """`hipDeviceProp_tR0600`, whose name fixes its layout."""

    _fields_ = (("before", c_uint64 * 145), ("architecture", c_char * 256), ("after", c_uint64 * 7))


def _targets(driver: Driver, device: int) -> tuple[Target, ...]:
    properties = HipDeviceProp()
    driver.call("device_properties", properties, device)
    architecture = properties.architecture.decode(errors="replace")
    if targets := rocm_targets(architecture):
        return targets
    raise DeviceError(f"Trivet has no target for {architecture}, only for {', '.join(AMD)}. Use the device 'vulkan'.")


ROCM = Vendor(
    backend="rocm",
    name="AMD",
    pci_id=0x1002,
    libraries=DRIVERS["rocm"],
    symbols={
        "init": "hipInit",
        "version": "hipDriverGetVersion",
        "error_name": "hipDrvGetErrorName",
        "device_count": "hipGetDeviceCount",
        "device_get": "hipDeviceGet",
        "device_name": "hipDeviceGetName",
        "device_memory": "hipDeviceTotalMem",
        "device_properties": "hipGetDevicePropertiesR0600",
        "context_get": "hipGetDevice",
        "context_set": "hipSetDevice",
        "context_synchronize": "hipDeviceSynchronize",
        "memory_info": "hipMemGetInfo",
        "memory_allocate": "hipMalloc",
        "memory_free": "hipFree",
        "pinned_allocate": "hipHostMalloc",
        "pinned_free": "hipHostFree",
        "host_register": "hipHostRegister",
        "host_unregister": "hipHostUnregister",
        "fill": "hipMemsetD8Async",
        "upload": "hipMemcpyHtoDAsync",
        "download": "hipMemcpyDtoHAsync",
        "copy": "hipMemcpyDtoDAsync",
        "stream_create": "hipStreamCreateWithFlags",
        "stream_destroy": "hipStreamDestroy",
        "stream_synchronize": "hipStreamSynchronize",
        "stream_wait": "hipStreamWaitEvent",
        "module_load": "hipModuleLoadData",
        "module_unload": "hipModuleUnload",
        "function_get": "hipModuleGetFunction",
        "launch": "hipModuleLaunchKernel",
        "capture_exchange_mode": "hipThreadExchangeStreamCaptureMode",
        "capture_begin": "hipStreamBeginCapture",
        "capture_info": "hipStreamGetCaptureInfo_v2",
        "capture_set_dependencies": "hipStreamUpdateCaptureDependencies",
        "capture_end": "hipStreamEndCapture",
        "graph_destroy": "hipGraphDestroy",
        "graph_instantiate": "hipGraphInstantiateWithFlags",
        "graph_upload": "hipGraphUpload",
        "graph_launch": "hipGraphLaunch",
        "graph_exec_destroy": "hipGraphExecDestroy",
        "event_create": "hipEventCreateWithFlags",
        "event_destroy": "hipEventDestroy",
        "event_record": "hipEventRecord",
        "event_synchronize": "hipEventSynchronize",
        "event_elapsed": "hipEventElapsedTime",
    },
    signatures={
        **SIGNATURES,
        "device_properties": (POINTER(HipDeviceProp), c_int),
        # HIP's contexts are deprecated. A device's number serves as one.
        "context_get": (POINTER(c_int),),
        "context_set": (c_int,),
    },
    constants=DriverConstants(
        stream_non_blocking=1,  # hipStreamNonBlocking
        capture_relaxed=2,  # hipStreamCaptureModeRelaxed
        capture_set_flag=1,  # hipStreamSetCaptureDependencies
        event_disable_timing=2,  # hipEventDisableTiming
        out_of_memory=2,  # hipErrorOutOfMemory
    ),
    oldest_version=60_000_000,
    branch_version=60_300_000,  # Before 6.3, `Graph::GetRunListUtil` drops some edges as it cuts a graph into lists.
    missing="rocm-missing",
    targets=_targets,
)
