"""What the estimators share: their parameters, their samples, and their need for fp32."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from trivet.compiler.frontend.node import Lowering, Node
from trivet.compiler.frontend.values import Value, tensors_in
from trivet.compiler.graph import Tensor, build
from trivet.compiler.graph.tensor import topological
from trivet.compiler.ir import F32, DType
from trivet.compiler.ir.semantics import Array


def keep_fp32(*results: Tensor) -> None:
    """Keep these tensors, and all that leads to them, in fp32 at any precision.

    An estimator's features may have any scale, and a feature that is rounded across a threshold takes the wrong branch.
    """
    for x in topological(results, lambda x: not x.keep_fp32):
        x.keep_fp32 = bool(x.inputs)


def exact(lowering: Lowering) -> Lowering:
    """The lowering, with `keep_fp32` for its results."""

    @functools.wraps(lowering)
    def lower(node: Node) -> Value | Sequence[Value]:
        results = lowering(node)
        for value in results if isinstance(results, Sequence) else [results]:
            keep_fp32(*tensors_in(value))
        return results

    return lower


def vector(node: Node, name: str, dtype: DTypeLike = np.float32) -> Array:
    """An attribute that lists numbers. It is empty if it is missing."""
    return np.asarray(node.attribute(name, ()), dtype).reshape(-1)


def parameters(node: Node, name: str, *shape: int) -> Array:
    """An attribute that lists the floats of an array of this shape."""
    values, count = vector(node, name), math.prod(shape)
    build.require(values.size == count, f"its {name} has {values.size} values, and should have {count}")
    return values.reshape(shape)


def samples(x: Tensor, dtype: DType = F32) -> Tensor:
    """`x` as [samples, features]. A vector is one sample."""
    build.require(x.rank in (1, 2), "it takes one sample or a matrix of them")
    return build.cast(build.reshape(x, (1, *x.shape)[-2:]), dtype)
