"""Turns a CUDA or HIP kernel into host C++. Macros in headers do most of it, and this rewrites the rest."""

import itertools
import re

from trivet.errors import ToolchainError
from trivet.tools.simulator.ptx import replace_asm

_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_SHARED = re.compile(r"extern +__shared__ +(?:__align__\(\d+\) +)?([\w ]+?) +(\w+)\[\];")
_KERNEL = re.compile(
    r"__global__\s+void\s+(?:__launch_bounds__\(\s*(?P<bound>\d+)\s*(?:,\s*(?P<min_blocks>\d+)\s*)?\)\s*)?"
    r"(?:__cluster_dims__\(\s*(?P<cluster>\d+)\s*,\s*1\s*,\s*1\s*\)\s*)?(?P<name>\w+)\s*\((?P<parameters>[^)]*)\)"
)
_MAP = re.compile(r"const\s+__grid_constant__\s+(\w+)\s+")

# Header-free HIP writes out the attributes for which CUDA has keywords. Its vectors of halves become vectors of bits.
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
    """The symbol of a kernel's `trivet::KernelDescriptor`."""
    return f"trivet_kernel_{entry}"


def translate(source: str, backend: str) -> str:
    """A translation unit in which the lines of `source` keep their numbers."""
    source = _STRING_OR_COMMENT.sub(lambda match: match[1] or " " + "\n" * match[0].count("\n"), source)
    header, name = ("hip.h", "kernel.hip") if backend == "rocm" else ("cuda.h", "kernel.cu")
    for pattern, replacement in _FROM_HIP.items():
        source = re.sub(pattern, replacement, source)
    source = _SHARED.sub(r"\1 *const \2 = (\1 *)::trivet::launch.shared[::trivet::rank];", source)
    if re.search(r"\b__shared__\b", source):
        raise ToolchainError("The simulator models only dynamic shared memory: declare it `extern __shared__ T x[];`.")
    body = replace_asm(_MAP.sub(r"const \1 &", source))  # All threads see a grid constant at one address.
    return f'#include "{header}"\n#line 1 "{name}"\n{body}\n{_export(source)}'


def _access(pointer: str) -> str:
    """Read, write, or fault words, which threads may race to write, since any winner reports a true fault."""
    kind, _, name = pointer.partition("*")
    return "r" if "const" in kind.split() else "f" if name.strip() == "faults" else "w"


def _export(source: str) -> str:
    kernels = list(_KERNEL.finditer(source))
    if len(kernels) != 1:
        raise ToolchainError(f"The simulator takes one __global__ function in a source, and found {len(kernels)}.")
    (kernel,) = kernels
    name = kernel["name"]
    parameters = [parameter for parameter in kernel["parameters"].split(",") if parameter.strip()]
    pointers = list(itertools.takewhile(lambda parameter: "*" in parameter, parameters))
    maps = [match[1] for parameter in parameters[len(pointers) :] if (match := _MAP.search(parameter))]
    if len(pointers) + len(maps) != len(parameters):
        raise ToolchainError(
            f"The simulator passes only pointers and then tensor maps, but the kernel {name} takes something else."
        )
    access = "".join(map(_access, pointers))
    casts = [""] * len(pointers) + [f"*(const {kind} *)" for kind in maps]
    arguments = ", ".join(f"{cast}trivet::Pointer{{trivet_arguments[{index}]}}" for index, cast in enumerate(casts))
    limits = f"{kernel['bound'] or 'trivet::MAX_THREADS'}, {kernel['min_blocks'] or 1}, {kernel['cluster'] or 1}"
    return f"""
static void trivet_thread(void *const *trivet_arguments) {{
  trivet::ptx::begin_thread();
  {name}({arguments});
  trivet::ptx::end_thread();
}}
extern "C" __attribute__((visibility("default")))
const trivet::KernelDescriptor {descriptor(name)} = {{trivet_thread, "{access}", {len(maps)}, {limits}}};
"""
