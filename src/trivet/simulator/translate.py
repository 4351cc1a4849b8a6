"""Turns a CUDA or HIP kernel into host C++. Headers supply nearly all; only what no macro can do is rewritten."""

import re

from trivet.errors import ToolchainError
from trivet.simulator.ptx import replace_asm

_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_SHARED = re.compile(r"extern +__shared__ +(?:__align__\(\d+\) +)?([\w ]+?) +(\w+)\[\];")
_KERNEL = re.compile(
    r"__global__\s+void\s+(?:__launch_bounds__\(\s*(?P<bound>\d+)[^)]*\)\s*)?(?P<name>\w+)\s*\((?P<parameters>[^)]*)\)"
)

# Header-free HIP spells out the attributes for which CUDA has keywords. Its vectors of halves become vectors of bits.
_FROM_HIP = {
    r"__attribute__\(\(global, amdgpu_flat_work_group_size\(\d+, (\d+)\)\)\) void": (
        r"__global__ void __launch_bounds__(\1)"
    ),
    r"__attribute__\(\(shared, aligned\((\d+)\)\)\)": r"__shared__ __align__(\1)",
    r"__attribute__\(\(device, always_inline\)\)": "__device__",
    r'asm volatile\("" :: "v"[^;]*;': ";",  # It only guides the optimiser.
    r"_Float16(?= \w+ __attribute__\(\(vector_size)": "unsigned short",
}


def descriptor(entry: str) -> str:
    """The symbol of a kernel's `trivet::Kernel`."""
    return f"trivet_kernel_{entry}"


def translate(source: str, backend: str) -> str:
    """A translation unit in which the lines of `source` keep their numbers."""
    source = _STRING_OR_COMMENT.sub(lambda match: match[1] or " " + "\n" * match[0].count("\n"), source)
    header, name = ("hip.h", "kernel.hip") if backend == "rocm" else ("cuda.h", "kernel.cu")
    for pattern, replacement in _FROM_HIP.items():
        source = re.sub(pattern, replacement, source)
    source = _SHARED.sub(r"\1 *const \2 = (\1 *)::trivet::launch.shared;", source)
    if re.search(r"\b__shared__\b", source):
        raise ToolchainError("The simulator models only dynamic shared memory: declare it `extern __shared__ T x[];`.")
    return f'#include "{header}"\n#line 1 "{name}"\n{replace_asm(source)}\n{_export(source)}'


def _export(source: str) -> str:
    kernels = list(_KERNEL.finditer(source))
    if len(kernels) != 1:
        raise ToolchainError(f"The simulator takes one __global__ function in a source, and found {len(kernels)}.")
    name, bound = kernels[0]["name"], kernels[0]["bound"] or "trivet::MAX_THREADS"
    parameters = [parameter for parameter in kernels[0]["parameters"].split(",") if parameter.strip()]
    if not all("*" in parameter for parameter in parameters):
        raise ToolchainError(f"The simulator passes only pointers, but the kernel {name} takes something else.")
    access = "".join("r" if "const" in parameter.partition("*")[0].split() else "w" for parameter in parameters)
    arguments = ", ".join(f"trivet::Pointer{{trivet_arguments[{index}]}}" for index in range(len(parameters)))
    return f"""
static void trivet_thread(void *const *trivet_arguments) {{
  trivet::ptx::begin_thread();
  {name}({arguments});
  trivet::ptx::end_thread();
}}
extern "C" __attribute__((visibility("default")))
const trivet::Kernel {descriptor(name)} = {{trivet_thread, "{access}", {bound}}};
"""
