"""Builds a user's kernel for an NVIDIA GPU, with NVRTC and NVIDIA's own headers."""

import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from trivet.compiler.codegen.nvrtc import Nvrtc
from trivet.support import libraries
from trivet.targets import Target
from trivet.tools.kernelcheck.declarations import TranslationUnit, flatten
from trivet.tools.kernelcheck.source import NATIVE, Source, render
from trivet.tools.kernelcheck.tokens import erase

_DEVICE_HEADERS = re.compile(
    r"cuda_(fp\d+|bf16|pipeline\w*)\.h|(mma|math_constants|cuComplex|curand_kernel)\.h|cooperative_groups[\w/]*\.h"
    r"|cuda/[\w/]+|cub/[\w/]+\.cuh"
)
_PARTS_OF_CUB = [f"cub/{part}.cuh" for part in ("block/block_reduce", "block/block_scan", "warp/warp_reduce")]
_ASSERT = """#ifndef assert
#define assert(condition) ((condition) ? (void)0 : __trap())
#endif"""


@dataclass(frozen=True)
class Cubin:
    binary: bytes
    entry: bytes
    symbols: dict[str, bytes]  # Mangled names, by the names that the spec uses.


def defines(target: Target) -> dict[str, int]:
    architecture = 10 * int(target.isa.removeprefix("sm_"))
    versions = {"CUDART_VERSION": 12080, "CUDA_VERSION": 12080, "__CUDACC_VER_MAJOR__": 12, "__CUDACC_VER_MINOR__": 8}
    return {"__CUDACC__": 1, "__NVCC__": 1, "__CUDA_ARCH__": architecture, **versions}


def build(source: Source, unit: TranslationUnit, kernel: str, target: Target, symbols: Iterable[str] = ()) -> Cubin:
    """Raises `ProgramError` if the kernel does not compile."""
    nvrtc, tokens, symbols = Nvrtc(target), flatten(unit.needed_by([kernel])), sorted(symbols)
    # NVRTC lacks nvcc's extended lambdas, and a lambda in a kernel is the device's anyway.
    erase([mark for before, mark in itertools.pairwise(tokens) if (before.text, mark.text) == ("]", "__device__")])
    code, headers = render(tokens), sorted(filter(_DEVICE_HEADERS.fullmatch, source.system_headers))
    if "cub/cub.cuh" in headers:  # The umbrella header needs host code, which NVRTC can't compile.
        headers = [*(header for header in headers if header != "cub/cub.cuh"), *_PARTS_OF_CUB]
    headers += ["cuda_fp16.h"] * bool(re.search(r"\b(__)?half2?\b", code) and "cuda_fp16.h" not in headers)
    text = "\n".join([*(f"#include <{header}>" for header in headers), '#include "standard.h"', _ASSERT, code])
    options = ["-lineinfo", "-w", "-default-device", *(f"-I{folder}" for folder in (NATIVE, *_header_folders(nvrtc)))]
    binary, (entry, *found) = nvrtc.build_with_symbols(
        text, target, [f"&{name}" for name in (kernel, *symbols)], options
    )
    return Cubin(binary, entry, dict(zip(symbols, found, strict=True)))


def _header_folders(nvrtc: Nvrtc) -> list[str]:
    """The folders of CUDA's headers. If several versions are installed, NVRTC's own comes first."""
    major = nvrtc.version[0]
    folders = libraries.in_wheels("nvidia", "cuda_runtime/include" if major == 12 else f"cu{major}/include")
    for part in "cudart", "nvcc", "cccl", "curand":
        # cuda.pathfinder may be missing or old. NVRTC then names any header that it can't find.
        with suppress(ImportError, RuntimeError):
            from cuda.pathfinder import find_nvidia_header_directory

            folders.append(find_nvidia_header_directory(part))
    return list(filter(None, folders))
