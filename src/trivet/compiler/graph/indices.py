"""Indices that a model's user can put out of range."""

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.tensor import Tensor


def checked(indices: Tensor, size: int, *, from_end: bool = True) -> Tensor:
    """`indices`, with a check that each is in range for an axis of this size.

    Constants are checked now. Any other position is checked by the kernel that reads it.
    """
    build.require(indices.dtype.numpy.kind in "iu", f"its indices have the type {indices.dtype.value}")
    valid = range(-size * from_end, size)
    if (known := build.value_of(indices)) is not None:
        fits = known.size == 0 or (valid.start <= known.min() and known.max() < valid.stop)
        build.require(fits, f"an index is out of range for an axis of size {size}")
        return indices
    build.require(size > 0 or indices.size == 0, "an index is out of range for an axis of size 0")
    return build.make(ops.Checked(valid), [indices], indices.shape)
