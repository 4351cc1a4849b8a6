"""AMD's architectures: CDNA from the MI200 on, in wavefronts of 64, and RDNA, in wavefronts of 32."""

from trivet.targets.target import Target
from trivet.targets.units import (
    FP8,
    FP8_FNUZ,
    INT8,
    Digit,
    FragmentLayouts,
    LaneLayout,
    MatrixUnit,
    dot_product,
    element,
    fma,
    in_bfloat16,
    in_pairs,
    lane,
)


def _unit(name: str, lanes: int, k: tuple[Digit, ...], m: tuple[Digit, ...], dtype: str = "float16") -> MatrixUnit:
    """Lane l holds row l % 16 of A and B, and that column of C. Families differ in A's and B's `k`, and C's `m`."""
    operand = LaneLayout((lane(16),), k)
    layouts = FragmentLayouts(operand, operand, LaneLayout(m, (lane(16),)))
    return MatrixUnit(name, 16, 16, operand.shape[1], lanes, dtype, layouts)


MFMA = _unit("mfma", 64, k=(lane(4, 16), element(4)), m=(lane(4, 16), element(4)))
MFMA_I8 = _unit("mfma_i8", 64, k=(lane(4, 16), element(4)), m=(lane(4, 16), element(4)), dtype="int8")
MFMA_K32 = _unit("mfma_k32", 64, k=(lane(4, 16), element(8)), m=(lane(4, 16), element(4)), dtype="int8")
MFMA_XF32 = _unit("mfma_xf32", 64, k=(lane(4, 16), element(2)), m=(lane(4, 16), element(4)), dtype="tfloat32")
WMMA_RDNA3 = _unit("wmma_rdna3", 32, k=(element(16),), m=(element(8), lane(2, 16)))  # Each half-wave holds all A and B.
WMMA_RDNA4 = _unit("wmma_rdna4", 32, k=(lane(2, 16), element(8)), m=(lane(2, 16), element(8)))

# Each family's matrix unit, and for each of its architectures the compute units of a typical GPU.
_FAMILIES: list[tuple[MatrixUnit | None, dict[str, int]]] = [
    (MFMA, {"gfx90a": 104, "gfx942": 304, "gfx950": 256}),
    (None, {"gfx1010": 40, "gfx1012": 22}),
    (None, {"gfx1030": 72, "gfx1031": 40, "gfx1032": 32, "gfx1034": 16, "gfx1035": 12, "gfx1036": 2}),
    (WMMA_RDNA3, {"gfx1100": 96, "gfx1101": 60, "gfx1102": 32, "gfx1103": 12}),
    (WMMA_RDNA3, {"gfx1150": 16, "gfx1151": 40, "gfx1152": 8}),
    (WMMA_RDNA4, {"gfx1200": 32, "gfx1201": 64}),
]


def _byte_units(name: str, unit: MatrixUnit | None) -> tuple[MatrixUnit, ...]:
    """MFMA's integers are always signed. CDNA 3 has fp8 types of its own, and later chips have the standard ones."""
    if unit is MFMA:
        family = {"gfx942": FP8_FNUZ, "gfx950": FP8}.get(name)
        return (MFMA_K32, *in_pairs(MFMA_K32, family)) if family else (MFMA_I8,)
    if unit:
        return in_pairs(unit, INT8) + (in_pairs(unit, FP8) if unit is WMMA_RDNA4 else ())
    return () if name == "gfx1010" else (dot_product(32),)


def _architecture(name: str, unit: MatrixUnit | None, processors: int) -> Target:
    lanes = unit.lanes if unit else 32
    xf32 = (MFMA_XF32,) if name == "gfx942" else ()  # Its successor dropped it.
    floats = (unit, in_bfloat16(unit), *xf32) if unit else ()
    return Target(
        name=name,
        backend="rocm",
        isa=name,
        subgroup=lanes,
        max_threads=1024,
        shared_bytes=(160 if name == "gfx950" else 64) * 1024,
        vector_bytes=16,
        registers=224,  # Fewer than the 256 (512 on CDNA), since addresses take more than the templates expect.
        processors=processors,
        units=(*floats, *_byte_units(name, unit), fma(lanes)),
    )


AMD = {name: _architecture(name, unit, count) for unit, family in _FAMILIES for name, count in family.items()}


def rocm_targets(architecture: str) -> tuple[Target, ...]:
    """The targets whose code objects run on a device that calls itself, say, "gfx90a:sramecc+:xnack-".

    A code object runs only on the exact architecture that it names. Trivet's leave the features `sramecc` and `xnack`
    unspecified, so they run with either setting.
    """
    processor = architecture.partition(":")[0]
    return (AMD[processor],) if processor in AMD else ()
