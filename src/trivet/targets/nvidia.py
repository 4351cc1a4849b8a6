"""NVIDIA's architectures, from Turing to Blackwell."""

from dataclasses import replace

from trivet.support.cubins import Version, cubin_runs
from trivet.targets.target import Target
from trivet.targets.units import (
    FP8,
    INT8,
    MMA_M8N8K16,
    MMA_M16N8K8,
    MMA_M16N8K8_TF32,
    MMA_M16N8K16,
    MMA_M16N8K32,
    fma,
    in_bfloat16,
    in_pairs,
)

_TURING_UNITS = MMA_M16N8K8, *in_pairs(MMA_M8N8K16, INT8)
_AMPERE_UNITS = MMA_M16N8K16, in_bfloat16(MMA_M16N8K16), MMA_M16N8K8_TF32, *in_pairs(MMA_M16N8K32, INT8)
_ADA_UNITS = *_AMPERE_UNITS, *in_pairs(replace(MMA_M16N8K32, reduced_precision=True), FP8)
_DATA_CENTRE = 80, 90, 100, 103  # TF32 has over seven times the rate of FMA on these, and on a GeForce card no more.


def _architecture(number: int, shared_kib: int, processors: int) -> Target:
    return Target(
        name=f"sm_{number}",
        backend="cuda",
        isa=f"sm_{number}",
        subgroup=32,
        max_threads=1024,
        shared_bytes=shared_kib * 1024,
        vector_bytes=16,
        registers=255,
        processors=processors,
        units=(*(_ADA_UNITS if number >= 89 else _AMPERE_UNITS if number >= 80 else _TURING_UNITS), fma(32)),
        cp_async=number >= 80,
        dependent_launch=number >= 90,
        warpgroups=number == 90,
        tf32x3=number in _DATA_CENTRE,
    )


NVIDIA = {
    number: _architecture(number, shared_kib, processors)
    for number, shared_kib, processors in [
        (75, 64, 40),
        # A cubin for sm_80 also runs on sm_86 and sm_89, so it keeps to their shared memory.
        (80, 99, 108),
        (86, 99, 68),
        (87, 99, 16),
        (89, 99, 76),
        (90, 227, 132),
        (100, 227, 148),
        (103, 227, 148),
        (110, 227, 20),
        (120, 99, 84),
    ]
}


def cuda_targets(major: int, minor: int, driver_cuda: Version = ()) -> tuple[Target, ...]:
    """The targets whose cubins run at this compute capability, under a driver for this release of CUDA. Best first."""
    return tuple(NVIDIA[n] for n in reversed(NVIDIA) if cubin_runs(divmod(n, 10), (major, minor), driver_cuda))
