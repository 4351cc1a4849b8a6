"""AMD's architectures: CDNA from the MI200 on, in wavefronts of 64, and RDNA, in wavefronts of 32."""

from trivet.targets.target import Target
from trivet.targets.units import Digit, LaneLayout, Layouts, MatrixUnit, element, fma, in_bfloat16, lane


def _unit(name: str, lanes: int, depth: tuple[Digit, ...], rows: tuple[Digit, ...]) -> MatrixUnit:
    """Each run of 16 lanes spans the rows of A and B, and the columns of C. Families differ in the other axis."""
    operand = LaneLayout((lane(16),), depth)
    return MatrixUnit(name, 16, 16, 16, lanes, "float16", Layouts(operand, operand, LaneLayout(rows, (lane(16),))))


MFMA = _unit("mfma", 64, depth=(lane(4, 16), element(4)), rows=(lane(4, 16), element(4)))
WMMA_RDNA3 = _unit("wmma_rdna3", 32, depth=(element(16),), rows=(element(8), lane(2, 16)))  # Both halves hold A and B.
WMMA_RDNA4 = _unit("wmma_rdna4", 32, depth=(lane(2, 16), element(8)), rows=(lane(2, 16), element(8)))

# Each family's unit, and the compute units of a typical part of each of its processors.
_FAMILIES: list[tuple[MatrixUnit | None, dict[str, int]]] = [
    (MFMA, {"gfx90a": 104, "gfx942": 304, "gfx950": 256}),
    (None, {"gfx1010": 40, "gfx1012": 22}),
    (None, {"gfx1030": 72, "gfx1031": 40, "gfx1032": 32, "gfx1034": 16, "gfx1035": 12, "gfx1036": 2}),
    (WMMA_RDNA3, {"gfx1100": 96, "gfx1101": 60, "gfx1102": 32, "gfx1103": 12}),
    (WMMA_RDNA3, {"gfx1150": 16, "gfx1151": 40, "gfx1152": 8}),
    (WMMA_RDNA4, {"gfx1200": 32, "gfx1201": 64}),
]


def _architecture(name: str, unit: MatrixUnit | None, processors: int) -> Target:
    lanes = unit.lanes if unit else 32
    return Target(
        name=name,
        backend="rocm",
        isa=name,
        subgroup=lanes,
        max_threads=1024,
        shared_bytes=(160 if name == "gfx950" else 64) * 1024,
        vector_bytes=16,
        registers=224,  # Of 256, or 512 on CDNA: addresses take more here than templates allow for.
        processors=processors,
        units=(unit, in_bfloat16(unit), fma(lanes)) if unit else (fma(lanes),),
    )


AMD = {name: _architecture(name, unit, count) for unit, family in _FAMILIES for name, count in family.items()}


def rocm_targets(architecture: str) -> tuple[Target, ...]:
    """The targets whose code objects run on a device that calls itself, say, "gfx90a:sramecc+:xnack-".

    A code object runs only on the very processor that it names. Ours name no feature, so suit each either way.
    """
    processor = architecture.partition(":")[0]
    return (AMD[processor],) if processor in AMD else ()
