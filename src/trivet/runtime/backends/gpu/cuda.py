"""NVIDIA's driver API as a table. The names and numbers are those of `cuda.h`."""

from ctypes import POINTER, c_int, c_uint32, c_uint64, c_void_p
from dataclasses import replace

from trivet.errors import DeviceError
from trivet.runtime.backends.gpu.driver import SIGNATURES, Driver, DriverConstants, Vendor
from trivet.support.libraries import DRIVERS
from trivet.targets import Target, cuda_targets

_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MULTIPROCESSORS = 75, 76, 16
# The parameters that both functions for encoding a tensor map start and end with.
_TENSOR = (c_void_p, c_int, c_uint32, c_void_p, POINTER(c_uint64), POINTER(c_uint64))
_TRAVERSAL = (POINTER(c_uint32), c_int, c_int, c_int, c_int)


def _targets(driver: Driver, device: int) -> tuple[Target, ...]:
    major, minor = (driver.get("device_attribute", key, device) for key in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR))
    if targets := cuda_targets(major, minor, divmod(driver.version // 10, 100)):
        processors = driver.get("device_attribute", _MULTIPROCESSORS, device)  # It sizes persistent kernels' grids.
        return tuple(replace(target, processors=processors) for target in targets)
    raise DeviceError(
        f"Trivet has no target for compute capability {major}.{minor}. "
        "Use a GPU from Turing (7.5) to Blackwell (12.x), or the device 'cpu'."
    )


CUDA = Vendor(
    backend="cuda",
    name="NVIDIA",
    pci_id=0x10DE,
    libraries=DRIVERS["cuda"],
    symbols={
        "init": "cuInit",
        "version": "cuDriverGetVersion",
        "error_name": "cuGetErrorName",
        "device_count": "cuDeviceGetCount",
        "device_get": "cuDeviceGet",
        "device_name": "cuDeviceGetName",
        "device_memory": "cuDeviceTotalMem_v2",
        "device_attribute": "cuDeviceGetAttribute",
        "context_retain": "cuDevicePrimaryCtxRetain",
        "context_release": "cuDevicePrimaryCtxRelease_v2",
        "context_get": "cuCtxGetCurrent",
        "context_set": "cuCtxSetCurrent",
        "context_synchronize": "cuCtxSynchronize",
        "memory_info": "cuMemGetInfo_v2",
        "memory_allocate": "cuMemAlloc_v2",
        "memory_free": "cuMemFree_v2",
        "pinned_allocate": "cuMemHostAlloc",
        "pinned_free": "cuMemFreeHost",
        "host_register": "cuMemHostRegister_v2",
        "host_unregister": "cuMemHostUnregister",
        "fill": "cuMemsetD8Async",
        "upload": "cuMemcpyHtoDAsync_v2",
        "download": "cuMemcpyDtoHAsync_v2",
        "copy": "cuMemcpyDtoDAsync_v2",
        "stream_create": "cuStreamCreate",
        "stream_destroy": "cuStreamDestroy_v2",
        "stream_synchronize": "cuStreamSynchronize",
        "stream_wait": "cuStreamWaitEvent",
        "module_load": "cuModuleLoadData",
        "module_unload": "cuModuleUnload",
        "function_get": "cuModuleGetFunction",
        "function_set": "cuFuncSetAttribute",
        "launch": "cuLaunchKernel",
        "launch_ex": "cuLaunchKernelEx",
        "tensor_map_tiled": "cuTensorMapEncodeTiled",
        "tensor_map_im2col": "cuTensorMapEncodeIm2col",
        "capture_exchange_mode": "cuThreadExchangeStreamCaptureMode",
        "capture_begin": "cuStreamBeginCapture_v2",
        "capture_info": "cuStreamGetCaptureInfo_v2",  # The later versions of these two need CUDA 12.3.
        "capture_set_dependencies": "cuStreamUpdateCaptureDependencies",
        "capture_end": "cuStreamEndCapture",
        "graph_destroy": "cuGraphDestroy",
        "graph_instantiate": "cuGraphInstantiateWithFlags",
        "graph_upload": "cuGraphUpload",
        "graph_launch": "cuGraphLaunch",
        "graph_exec_destroy": "cuGraphExecDestroy",
        "event_create": "cuEventCreate",
        "event_destroy": "cuEventDestroy_v2",
        "event_record": "cuEventRecord",
        "event_synchronize": "cuEventSynchronize",
        "event_elapsed": "cuEventElapsedTime",  # Only recent drivers have its _v2.
    },
    signatures={
        **SIGNATURES,
        "tensor_map_tiled": (*_TENSOR, POINTER(c_uint32), *_TRAVERSAL),
        "tensor_map_im2col": (*_TENSOR, POINTER(c_int), POINTER(c_int), c_uint32, c_uint32, *_TRAVERSAL),
    },
    constants=DriverConstants(
        stream_non_blocking=1,  # CU_STREAM_NON_BLOCKING
        capture_relaxed=2,  # CU_STREAM_CAPTURE_MODE_RELAXED
        capture_set_flag=1,  # CU_STREAM_SET_CAPTURE_DEPENDENCIES
        event_disable_timing=2,  # CU_EVENT_DISABLE_TIMING
        function_shared_limit=8,  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        programmatic_serialization=6,  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        out_of_memory=2,  # CUDA_ERROR_OUT_OF_MEMORY
    ),
    oldest_version=12000,
    dependent_launch_version=12030,
    missing="driver-missing",
    targets=_targets,
)
