"""Vulkan profiles. A profile's name says all that it asks of a device, so names and records convert both ways.

- `vulkan` asks for no more than Vulkan 1.1 on a phone: no subgroup operations, and no 8-, 16- or 64-bit types.
- `vulkan-wave32-48k` adds shuffles in subgroups of that width, and that much shared memory.
- `vulkan-wave32-48k-16x16x16` adds fp16 cooperative matrices of that shape, which accumulate in fp32.

Any of them may end in an extension for int8: `+dot` for the integer dot product or, after fp16 cooperative matrices,
such as `+16x16x32` for int8 ones of that shape.
"""

import re
from dataclasses import replace

from trivet.targets.target import Target
from trivet.targets.units import MatrixUnit, dot_product, fma

SUBGROUPS = (8, 16, 32, 64)
SHARED_KIB = (64, 48, 32)
ALLOCATION_BYTES = 1 << 30
"""The least that Vulkan lets a device limit one allocation to."""
GRID_WIDTH = 65535
"""The most workgroups that every device takes along one axis. A larger grid is dispatched in rows of this many."""

_SHAPE = r"(\d\d?)x(\d\d?)x(\d\d?)"
_NAME = re.compile(rf"vulkan-wave(\d\d?)-(\d\d)k(?:-{_SHAPE})?")

PLAIN = Target(
    name="vulkan",
    backend="vulkan",
    isa="vulkan",
    subgroup=16,
    max_threads=128,
    shared_bytes=16 << 10,
    vector_bytes=16,
    registers=96,
    processors=16,
    units=(fma(16),),
    subgroup_ops=False,
    binding_bytes=128 << 20,
    allocation_bytes=ALLOCATION_BYTES,
)


def supports_matrix_shape(subgroup: int, shape: tuple[int, int, int]) -> bool:
    """Whether the templates can divide the elements of a cooperative matrix of this shape among a subgroup's lanes."""
    return all(size in (8, 16, 32) for size in shape) and subgroup <= shape[0] * shape[1] <= 256


def profile(subgroup: int, shared_kib: int, shape: tuple[int, int, int] | None = None) -> Target:
    """A profile with more than 32 KiB of shared memory is for desktop GPUs, and assumes their large bindings."""
    name = f"vulkan-wave{subgroup}-{shared_kib}k" + (f"-{'x'.join(map(str, shape))}" if shape else "")
    cooperative = (MatrixUnit("cooperative", *shape, subgroup, "float16"),) if shape else ()
    desktop = shared_kib > 32
    return Target(
        name=name,
        backend="vulkan",
        isa=name,
        subgroup=subgroup,
        max_threads=256,
        shared_bytes=shared_kib << 10,
        vector_bytes=16,
        registers=255 if desktop else 96,
        processors=132 if desktop else 16,
        units=(*cooperative, fma(subgroup)),
        workgroups_per_processor=4 if desktop else 1,
        binding_bytes=ALLOCATION_BYTES if desktop else 128 << 20,
        allocation_bytes=ALLOCATION_BYTES,
    )


def with_int8(base: Target, shape: tuple[int, int, int] | None = None) -> Target:
    """The profile with cooperative matrices of int8 or, without a shape, with the integer dot product."""
    name = f"{base.name}+{'x'.join(map(str, shape)) if shape else 'dot'}"
    unit = MatrixUnit("cooperative_s8", *shape, base.subgroup, "int8") if shape else dot_product(base.subgroup)
    return replace(base, name=name, isa=name, units=(*base.units[:-1], unit, base.units[-1]))


def named(name: str) -> Target | None:
    stem, plus, extension = name.partition("+")
    if not (base := _named_base(stem)) or not plus:
        return base
    if match := re.fullmatch(_SHAPE, extension):
        m, n, k = map(int, match.groups())
        valid = base.units[0].instruction and supports_matrix_shape(base.subgroup, (m, n, k))
        return with_int8(base, (m, n, k)) if valid else None
    return with_int8(base) if extension == "dot" else None


def _named_base(name: str) -> Target | None:
    if not (match := _NAME.fullmatch(name)):
        return PLAIN if name == PLAIN.name else None
    subgroup, shared_kib, m, n, k = (int(number or 0) for number in match.groups())
    shape = (m, n, k) if match[3] else None
    valid = (
        subgroup in SUBGROUPS and shared_kib in SHARED_KIB and (shape is None or supports_matrix_shape(subgroup, shape))
    )
    return profile(subgroup, shared_kib, shape) if valid else None
