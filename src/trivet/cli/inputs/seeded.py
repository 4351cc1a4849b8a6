"""Seeded values for the inputs that no file gives."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trivet.runtime import host
from trivet.runtime.artifact import TensorSpec
from trivet.support.extras import numpy_type


def seeded_input(spec: TensorSpec, shape: tuple[int, ...], seed: int) -> tuple[NDArray[Any], str]:
    """Values that any model accepts for an input of this name and type, and a few words on what they are."""
    rng, dtype, name = np.random.default_rng(seed), numpy_type(spec.dtype), spec.name.lower()
    host.require_memory(math.prod(shape) * (8 + dtype.itemsize))  # They are drawn in a wide type, then converted.
    values: NDArray[Any]
    if "mask" in name:
        values, how = np.ones(shape), "all ones"
    elif "float" in spec.dtype:
        values, how = rng.standard_normal(shape, np.float32), "seeded random normal values"
    elif "token_type" in name or "segment" in name:
        values, how = np.zeros(shape), "all zeros"
    elif name in ("position_ids", "cache_position") and shape:
        values, how = np.indices(shape)[-1], "the positions 0, 1, 2 and so on"
    elif dtype == np.uint8:
        values, how = rng.integers(256, size=shape), "seeded random bytes"
    else:  # Integers are usually indices, into tables whose sizes the signature does not tell.
        values, how = rng.integers(2, size=shape), "seeded random zeros and ones"
    return np.asarray(values, dtype), how
