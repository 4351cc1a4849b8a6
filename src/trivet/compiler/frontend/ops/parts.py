"""Small constructions that several families of ops share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trivet.compiler.frontend.node import Node
from trivet.compiler.graph import Tensor, build, ops
from trivet.compiler.ir import I32, DType


def choice(node: Node, name: str, choices: Sequence[str], default: str | None = None) -> Any:
    """An attribute that names one of several modes. Some exporters write an empty string for the default."""
    value = node.attribute(name) or default
    build.require(value in choices, f"its {name} is {value!r}, which is none of {', '.join(choices)}")
    return value


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """`x`, shaped so that it broadcasts against a tensor of `rank` from `axis` on."""
    return build.reshape(x, x.shape + (1,) * (rank - axis - x.rank))


def unsqueeze(x: Tensor, axis: int) -> Tensor:
    axis = build.axis_of(axis, x.rank + 1)
    return build.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def item(x: Tensor, axis: int, position: int) -> Tensor:
    """One slice of `x`, without that axis."""
    axis = build.axis_of(axis, x.rank)
    build.require(position < x.shape[axis], f"axis {axis} of the shape {list(x.shape)} is too short")
    return build.reshape(build.take(x, axis, range(position, position + 1)), x.shape[:axis] + x.shape[axis + 1 :])


def pad_axis(x: Tensor, axis: int, before: int, after: int, fill: float = 0) -> Tensor:
    first, last = [0] * x.rank, [0] * x.rank
    first[axis], last[axis] = before, after
    return build.pad(x, first, last, fill)


def arange(count: int, dtype: DType = I32) -> Tensor:
    return build.constant(np.arange(count), dtype)


def stored(x: Tensor) -> Tensor:
    """`x`, computed once and kept in memory: for a small tensor that a large one would otherwise compute again."""
    return build.make(ops.Pack(), [x], x.shape)
