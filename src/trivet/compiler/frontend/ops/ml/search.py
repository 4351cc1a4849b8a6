"""Looking numbers up in a constant table."""

import numpy as np

from trivet.compiler.frontend.ops.common import unsqueeze
from trivet.compiler.graph import Tensor, build
from trivet.compiler.ir import I32
from trivet.compiler.ir.semantics import Array

_WAYS = 32  # Each step of a search is a kernel, so it compares with many keys at once.


def search(keys: Array, x: Tensor) -> Tensor:
    """For each element, the position of the last of the ascending keys that does not exceed it, or else 0."""
    table, found = build.constant(keys), build.full(x.shape, 0, I32)
    stride = 1
    while stride * _WAYS < len(keys):
        stride *= _WAYS
    while stride:
        steps = build.constant(np.arange(0, min(stride * _WAYS, len(keys)), stride), I32)
        probes = build.elementwise("min", build.add(unsqueeze(found, -1), steps), len(keys) - 1)
        passed = build.elementwise("le", build.index_select(table, 0, probes), unsqueeze(x, -1))
        found = build.reshape(build.reduce(build.elementwise("select", passed, probes, 0), "max", [-1]), x.shape)
        stride //= _WAYS
    return found
