"""Each vendor's table of signatures, constants and structures, against that vendor's own header."""

import ctypes
from ctypes import POINTER, c_int, c_size_t, c_void_p
from dataclasses import replace

import pytest

from tests.helpers import mocks
from tests.helpers.vendor_headers import check
from trivet.diagnosis import ranking
from trivet.diagnosis.signatures import signatures as error_signatures
from trivet.runtime.backends.gpu.cuda import CUDA
from trivet.runtime.backends.gpu.driver import LaunchAttribute, LaunchConfig
from trivet.runtime.backends.gpu.rocm import ROCM, HipDeviceProp

CUDA_FACTS = {
    "CU_STREAM_NON_BLOCKING": CUDA.constants.stream_non_blocking,
    "CU_STREAM_CAPTURE_MODE_RELAXED": CUDA.constants.capture_relaxed,
    "CU_STREAM_SET_CAPTURE_DEPENDENCIES": CUDA.constants.capture_set_flag,
    "CU_EVENT_DISABLE_TIMING": CUDA.constants.event_disable_timing,
    "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": CUDA.constants.function_shared_limit,
    "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION": CUDA.constants.programmatic_serialization,
    "CUDA_ERROR_OUT_OF_MEMORY": CUDA.constants.out_of_memory,
    "sizeof(CUlaunchAttribute)": ctypes.sizeof(LaunchAttribute),
    "offsetof(CUlaunchAttribute, value)": LaunchAttribute.value.offset,
    "offsetof(CUlaunchConfig, attrs)": LaunchConfig.attributes.offset,
}
HIP_FACTS = {
    "hipStreamNonBlocking": ROCM.constants.stream_non_blocking,
    "hipStreamCaptureModeRelaxed": ROCM.constants.capture_relaxed,
    "hipStreamSetCaptureDependencies": ROCM.constants.capture_set_flag,
    "hipEventDisableTiming": ROCM.constants.event_disable_timing,
    "hipErrorOutOfMemory": ROCM.constants.out_of_memory,
    "alignof(hipDeviceProp_t)": ctypes.alignment(HipDeviceProp),
    "offsetof(hipDeviceProp_t, gcnArchName)": HipDeviceProp.architecture.offset,
    "sizeof(hipDeviceProp_t::gcnArchName)": HipDeviceProp.architecture.size,
}
HIP_CAUSES = {
    "out-of-memory": ["OutOfMemory"],
    "amdgpu-too-old": ["InsufficientDriver"],
    "amd-no-device": ["NoDevice", "InvalidDevice"],
    "rocm-target": ["InvalidDeviceFunction", "NoBinaryForGpu"],
    "amd-image-rejected": ["InvalidImage", "InvalidKernelFile", "SharedObjectInitFailed"],
    "kernel-fault": ["IllegalAddress", "LaunchFailure"],
    "device-assert": ["Assert"],
}


def check_hip(facts, signatures=None):
    options = [*mocks.hip_options(), "-D__HIP_DISABLE_CPP_FUNCTIONS__"]
    check("hip/hip_runtime_api.h", options, ROCM, facts, signatures)


def test_cuda():
    """The headers keep only typedefs for a function's older versions."""
    older = {"capture_info": "cuStreamGetCaptureInfo", "capture_set_dependencies": "cuStreamUpdateCaptureDependencies"}
    symbols = {**CUDA.symbols, **{key: f"PFN_{name}_v11030()" for key, name in older.items()}}
    check("cudaTypedefs.h", mocks.cuda_options(), replace(CUDA, symbols=symbols), CUDA_FACTS)


def test_hip():
    known = sorted(number for each in error_signatures() for number in each.get("status", {}).get("rocm", ()))
    statuses = {}
    for cause, names in HIP_CAUSES.items():
        numbers = [number for number in known if ranking.explain_status("rocm", "", number).id == cause]
        statuses |= zip((f"hipError{name}" for name in names), numbers, strict=True)
    assert len(statuses) == len(known)
    check_hip(HIP_FACTS | statuses)


@pytest.mark.parametrize("wrong", [(c_void_p,), (c_void_p, c_int), (POINTER(c_int), c_size_t)])
def test_a_wrong_signature_would_show(wrong):
    with pytest.raises(AssertionError, match=r"static.assert|non-constant"):
        check_hip({}, {"memory_allocate": wrong})
