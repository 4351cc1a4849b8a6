"""Checking indices on the host, for plans from files of version 3. Their kernels would only clamp a wrong one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trivet.errors import InputError
from trivet.runtime.artifact import Indices


def check_indices(indices: Indices, array: NDArray[Any]) -> None:
    """This is on the path of every run, so the usual case takes one pass: unsigned, a negative number is vast."""
    if array.view(f"u{array.itemsize}").max(initial=0) < min(*indices.sizes, 1 << 8 * array.itemsize - 1):
        return
    for first, size in enumerate(indices.sizes):
        column, least = array.reshape(-1)[first :: len(indices.sizes)], -size if indices.from_end else 0
        if (wrong := np.flatnonzero((column < least) | (column >= size))).size:
            place = np.unravel_index(first + wrong[0] * len(indices.sizes), array.shape)
            raise InputError(
                f"Input {indices.name!r} holds the index {column[wrong[0]]} at {list(map(int, place))}, but the model "
                f"takes only {least} to {size - 1} there. If these are tokens, check that the tokenizer is the model's."
            )
