"""Small constructions that several families of ops share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trivet.compiler.frontend.node import Node
from trivet.compiler.graph import Tensor, build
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


def stack(pieces: Sequence[Tensor], axis: int = 0) -> Tensor:
    return build.concat([unsqueeze(x, axis) for x in pieces], axis)


def arange(count: int, dtype: DType = I32) -> Tensor:
    return build.constant(np.arange(count), dtype)
