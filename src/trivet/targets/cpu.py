"""The CPU as a target: a workgroup of one thread, whose shared memory is its cache."""

import contextlib
import functools
import platform
import sys
from pathlib import Path

from trivet.targets.target import Target
from trivet.targets.units import fma, vector_fma

_V3 = {"avx2", "fma", "f16c", "bmi1", "bmi2", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_VECTOR_BYTES = {"x86-64-v4": 64, "x86-64-v3": 32}


def cpu_target(level: str) -> Target:
    """This operating system at an instruction-set level, such as "x86-64-v3" or "aarch64"."""
    vector_bytes = _VECTOR_BYTES.get(level, 16)
    return Target(
        name="cpu",
        backend="cpu",
        isa=f"{sys.platform}-{level}",
        subgroup=1,
        max_threads=1,
        shared_bytes=1 << 20,
        vector_bytes=vector_bytes,
        registers=32 if level in ("x86-64-v4", "aarch64") else 16,
        processors=8,
        units=(vector_fma(vector_bytes // 4), fma(1)),
    )


@functools.cache
def host_targets() -> tuple[Target, ...]:
    """Every CPU target that this machine runs, best first."""
    machine = platform.machine().lower()
    if machine not in ("x86_64", "amd64"):
        return (cpu_target("aarch64" if machine == "arm64" else machine),)
    flags: set[str] = set()
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        flags = set(next((line for line in lines if line.startswith("flags")), "").split())
    levels = {"x86-64-v4": _V4, "x86-64-v3": _V3, "x86-64": set()}
    return tuple(cpu_target(level) for level, needs in levels.items() if needs <= flags)


def portable_cpu() -> Target:
    """What `cpu` means in an artifact: this machine's best level below AVX-512, which many machines lack."""
    return next(target for target in host_targets() if not target.isa.endswith("-v4"))
