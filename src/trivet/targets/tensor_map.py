"""The description of a tensor that TMA copies from. The driver encodes it as a `CUtensorMap`, a kernel's argument."""

from dataclasses import dataclass

SWIZZLE_ALIGNMENT = 1024
"""Every swizzle pattern repeats within this many bytes of shared memory, so a box may start at any multiple of it."""


@dataclass(frozen=True)
class TensorMap:
    """A tensor of halves in one of a kernel's arguments, and the box that each copy takes from it.

    Axes go innermost first. A box is written to shared memory as rows of `box[0]` halves, swizzled over that length,
    which is 32, 64 or 128 bytes. Whatever lies outside `shape` reads as zero.

    A map with `steps` is an im2col map of [channels, *image, batch]. Its box is [channels, pixels]: one filter tap of
    that many consecutive windows. Along each axis of the image, the corner of a window moves by `steps` from `lower`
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
