"""CUDA to HIP, token by token. Comments, strings and line numbers stay as they are."""

import re

from trivet.tools.kernelcheck.source import Source, included
from trivet.tools.kernelcheck.tokens import Token, arguments, closing, erase, join, tokenize

RUNTIME = "hip/hip_runtime.h"
HEADERS = {
    **dict.fromkeys(("cuda.h", "cuda_runtime.h", "device_launch_parameters.h", "device_functions.h"), RUNTIME),
    "cuda_runtime_api.h": "hip/hip_runtime_api.h",
    "cuda_fp16.h": "hip/hip_fp16.h",
    "cuda_bf16.h": "hip/hip_bf16.h",
    "cooperative_groups.h": "hip/hip_cooperative_groups.h",
    "math_constants.h": "hip/hip_math_constants.h",
    "vector_types.h": "hip/hip_vector_types.h",
}
MASKED = re.compile(r"__(shfl(_up|_down|_xor)?|ballot|any|all)_sync|__syncwarp")
"""Warp intrinsics whose mask is dropped. HIP's forms act on the active lanes, and work on older ROCm too."""

# The names that translate by replacing the prefix `cuda` with `hip`, without that prefix.
_SAME = re.compile(
    r"""Success|Error_t|Error(InvalidValue|InvalidDevice|InvalidConfiguration|NoDevice|NotReady|IllegalAddress|Unknown)
    |Get(LastError|ErrorString|ErrorName|Device|DeviceCount|DeviceProperties|SymbolAddress|SymbolSize)|PeekAtLastError
    |SetDevice(Flags)?|Device(Synchronize|Reset|GetAttribute|CanAccessPeer|EnablePeerAccess|SetCacheConfig|SetLimit)
    |(Driver|Runtime)GetVersion|Malloc(Managed|Async|Pitch)?|Free(Async)?|Host(Register(Default)?|Unregister|GetDevicePointer)
    |Memcpy(2D|Peer|ToSymbol|FromSymbol)?(Async)?|Memcpy(Kind|Default|(Host|Device)To(Host|Device))|Memset(2D)?(Async)?
    |Mem(GetInfo|PrefetchAsync|Advise|AttachGlobal)|CpuDeviceId
    |Event(_t|Create(WithFlags)?|Destroy|Record|Synchronize|ElapsedTime|Query|Default|DisableTiming|BlockingSync)
    |Stream(_t|Create(WithFlags|WithPriority)?|Destroy|Synchronize|WaitEvent|Query|Default|NonBlocking|PerThread)
    |Stream(BeginCapture|EndCapture|CaptureMode(Global|ThreadLocal|Relaxed))
    |Graph(_t|Exec_t|Instantiate|Launch|Destroy|ExecDestroy)|Launch(Cooperative)?Kernel
    |Func(Attributes|GetAttributes|SetAttribute|AttributeMaxDynamicSharedMemorySize|SetCacheConfig|CachePrefer\w+)
    |OccupancyMax(ActiveBlocksPerMultiprocessor|PotentialBlockSize)""",
    re.VERBOSE,
)
RENAMED = {
    "cudaError": "hipError_t",
    "cudaDeviceProp": "hipDeviceProp_t",
    "cudaErrorMemoryAllocation": "hipErrorOutOfMemory",
    "cudaThreadSynchronize": "hipDeviceSynchronize",
    "cudaMallocHost": "hipHostMalloc",
    "cudaHostAlloc": "hipHostMalloc",
    "cudaFreeHost": "hipHostFree",
    **{f"cudaHostAlloc{flag}": f"hipHostMalloc{flag}" for flag in ("Default", "Portable", "Mapped", "WriteCombined")},
    **{
        f"cudaDevAttr{x}": f"hipDeviceAttribute{x}"
        for x in ("WarpSize", "MaxThreadsPerBlock", "MaxSharedMemoryPerBlock")
    },
    "cudaDevAttrMultiProcessorCount": "hipDeviceAttributeMultiprocessorCount",
    **{f"{lead}nv_bfloat16{pair}": f"__hip_bfloat16{pair}" for lead in ("", "__") for pair in ("", "2")},
    **{f"CUDART_{name}": f"HIP_{name}" for name in ("INF_F", "NAN_F", "PI_F", "PI")},
    "__CUDACC__": "__HIPCC__",
    "__float2bfloat16_rn": "__float2bfloat16",
    "__trap": "__builtin_trap",
    **dict.fromkeys(("__ldca", "__ldcg", "__ldcs"), "__ldg"),
}
_TAKE_A_FUNCTION = ("cudaFuncSetAttribute", "cudaFuncSetCacheConfig")


def hip_name(name: str) -> str | None:
    return RENAMED.get(name) or (f"hip{name[4:]}" if name.startswith("cuda") and _SAME.fullmatch(name[4:]) else None)


def translate(text: str) -> str:
    tokens = tokenize(text)
    for index, token in enumerate(tokens[:-1]):
        called = tokens[index + 1].text == "("
        if (header := included(token)) in HEADERS:
            token.text = f"#include <{HEADERS[header or '']}>"
        elif token.kind != "name":
            continue
        elif called and MASKED.fullmatch(token.text):
            _drop_mask(tokens, index)
        elif called and token.text == "__activemask":
            token.text, tokens[index + 1].text = "__ballot", "(1"
        else:
            if called and token.text in _TAKE_A_FUNCTION:  # HIP has no template that takes a function.
                tokens[index + 1].text += "(const void *)"
            token.text = hip_name(token.text) or token.text
    return join(tokens)


def single_file(source: Source) -> str:
    """Join the translated files into one. Each local header is inlined where it is first included."""
    seen = {0}

    def expand(number: int) -> str:
        file, tokens = source.files[number], tokenize(source.files[number].text)
        for token in tokens:
            if (header := file.includes.get(included(token) or "")) is not None:
                fresh = header not in seen
                seen.add(header)
                token.text = f"// {token.text}" + (f"\n{expand(header)}\n// End of {included(token)}" if fresh else "")
            elif token.kind == "directive" and not included(token):
                token.text = ""  # #pragma once
        return join(tokens)

    text = expand(0)
    first = next((token for token in tokenize(text) if (included(token) or "hip/").startswith("hip/")), None)
    return text if first and included(first) == RUNTIME else f"#include <{RUNTIME}>\n{text}"


def _drop_mask(tokens: list[Token], index: int) -> None:
    name, (mask, *rest) = tokens[index], arguments(tokens, index + 1)
    if name.text == "__syncwarp":
        name.text = "(__threadfence_block(), __builtin_amdgcn_wave_barrier"
        tokens[closing(tokens, index + 1)].text += ")"
    elif rest and rest[0]:
        name.text = name.text.removesuffix("_sync")
        rest[0][0].before = rest[0][0].before.removeprefix(" ")
    else:
        return
    erase(mask)
