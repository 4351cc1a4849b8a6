"""The CPU as a target: a workgroup of one thread, whose shared memory is its cache."""

import contextlib
import functools
import platform
import sys
from collections.abc import Iterable
from pathlib import Path

from trivet.targets.target import Target
from trivet.targets.units import MatrixUnit, fma, vector_fma

_V3 = {"avx2", "fma", "f16c", "bmi1", "bmi2", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_X86_LEVELS = {
    "x86-64-v4+vnni": _V4 | {"avx512_vnni"},
    "x86-64-v4": _V4,
    "x86-64-v3+vnni": _V3 | {"avx_vnni"},
    "x86-64-v3": _V3,
    "x86-64": set(),
}
"""The flags that each needs, best first. What follows a plus sign is an extension, which only 8-bit products use."""

_VECTOR_BYTES = {"x86-64-v4": 64, "x86-64-v3": 32}
_BYTE_PAIRS = ("uint8", "int8"), ("int8", "int8"), ("int8", "uint8")


def cpu_target(level: str) -> Target:
    """This operating system at an instruction-set level, such as "x86-64-v3", "x86-64-v4+vnni" or "aarch64"."""
    base, _, extension = level.partition("+")
    vector_bytes = _VECTOR_BYTES.get(base, 16)
    return Target(
        name="cpu",
        backend="cpu",
        isa=f"{sys.platform}-{level}",
        subgroup=1,
        max_threads=1,
        shared_bytes=1 << 20,
        vector_bytes=vector_bytes,
        registers=32 if base in ("x86-64-v4", "aarch64") else 16,
        processors=8,
        units=(vector_fma(vector_bytes // 4), *_dot_products(base, extension, vector_bytes // 4), fma(1)),
    )


def _dot_products(base: str, extension: str, lanes: int) -> list[MatrixUnit]:
    """Each lane of a register of int32 adds `k` products. If that is 2, the bytes are first widened to 16 bits.

    AVX2's `vpmaddubsw` would take them as they are, but its sums of two saturate.
    """

    def unit(name: str, k: int, lhs: str, rhs: str) -> MatrixUnit:
        return MatrixUnit(name, 1, lanes, k, lanes=1, operand=lhs, rhs_operand=rhs)

    if extension == "vnni":
        return [unit("vpdpbusd", 4, *_BYTE_PAIRS[0]), *(unit("vpdpwssd", 2, *pair) for pair in _BYTE_PAIRS[1:])]
    return [unit("vpmaddwd" if base in _VECTOR_BYTES else "pairwise_dot", 2, *pair) for pair in _BYTE_PAIRS]


def isa_needed(target: Target, units: Iterable[MatrixUnit] = ()) -> str:
    """What code for any target needs if it has these units. That leaves out an extension that they don't belong to."""
    return target.isa if any("int" in str(unit.operand) for unit in units) else target.isa.partition("+")[0]


@functools.cache
def host_targets() -> tuple[Target, ...]:
    """Every CPU target that this machine runs, best first."""
    machine = platform.machine().lower()
    if machine not in ("x86_64", "amd64"):
        return (cpu_target("aarch64" if machine == "arm64" else machine),)
    flags: set[str] = set()
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        flags = set(next((line for line in lines if line.startswith("flags")), "").split())
    return tuple(cpu_target(level) for level, needs in _X86_LEVELS.items() if needs <= flags)


def portable_cpu() -> Target:
    """What `cpu` means in an artifact: this machine's best level without AVX-512 or VNNI, which many machines lack."""
    return next(target for target in host_targets() if "+" not in target.isa and not target.isa.endswith("-v4"))
