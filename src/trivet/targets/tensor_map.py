"""What a copy engine is told about an array. A kernel takes one as an argument, which the driver encodes."""

from dataclasses import dataclass

SWIZZLE_BYTES = 1024
"""Every swizzle repeats in this many bytes of shared memory, so a box may start at any multiple of it."""


@dataclass(frozen=True)
class TensorMap:
    """Halves that lie in one of a kernel's arguments, and the box that each copy takes of them.

    Axes go innermost first. A box lands in shared memory as lines of `box[0]` halves, swizzled over that length, which
    is 32, 64 or 128 bytes. Whatever lies outside `shape` reads as zero.

    A map with `steps` slides windows over [channels, *image, batch]. Its box is [channels, windows]: one tap of each
    of that many consecutive windows. Along each axis of the image, the corner of a window goes by `steps` from `lower`
    to the last pixel plus `upper`.
    """

    argument: int
    offset: int  # In bytes, as are `strides`, which leave out the first axis.
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...] = ()
    lower: tuple[int, ...] = ()
    upper: tuple[int, ...] = ()
