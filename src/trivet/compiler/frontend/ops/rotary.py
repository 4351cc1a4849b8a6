"""Rotary position embeddings, in a form that one kernel computes, with any norm before them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trivet.compiler.frontend.ops.common import along, quotient, unsqueeze
from trivet.compiler.graph import Tensor, build, ops
from trivet.compiler.graph.build import add, mul
from trivet.compiler.ir import Expr, Size, apply


def rotate(
    x: Tensor,
    tables: Sequence[Tensor],
    rotary_dim: Size,
    *,
    interleaved: int,
    gain: Tensor | None = None,
    shared: bool = False,
) -> Tensor:
    """Turn the first features of each head by the angles whose cosines and sines are [batch, sequence, pairs].

    A reversed view swaps the two features of each pair, so that one expression rotates both. Each is first multiplied
    by its `gain`. Tables that many layers have `shared` are stored as one, by one kernel.
    """
    *outer, head_dim = x.shape
    problem = f"its tables do not hold one angle for each pair of {rotary_dim} features"
    build.require(rotary_dim <= head_dim, problem)
    angles = quotient(rotary_dim, 2, problem)
    axis, split = (4, (angles, 2)) if interleaved else (3, (2, angles))
    tables = [build.relabel_axis(table, -1, angles, problem) for table in tables]
    cos, sin = (build.conform(unsqueeze(unsqueeze(table, 1), axis), (*outer, *split)) for table in tables)
    sin = mul(sin, along(build.constant(np.array([-1, 1]), x.dtype.arithmetic), axis, 5))
    if shared:
        both = build.pack(build.elementwise("select", along(build.constant([True, False]), 1, 5), cos, sin))
        cos, sin = (build.narrow(both, 1, number, 1) for number in range(2))

    def parts(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pairs = build.reshape(build.narrow(x, 3, 0, rotary_dim), (*x.shape[:3], *split))
        return pairs, build.take(pairs, axis, range(1, -1, -1)), build.narrow(x, 3, rotary_dim, head_dim - rotary_dim)

    pairs, swapped, rest = map(mul, parts(x), parts(gain)) if gain else parts(x)
    return build.concat([build.reshape(add(mul(pairs, cos), mul(swapped, sin)), (*outer, rotary_dim)), rest], 3)


def divided_by_rms(y: Tensor, x: Tensor, epsilon: float) -> Tensor:
    """An RMS norm of each head of `x`, applied after a linear function that gave `y`."""
    return build.make(_DividedByRms((3,), epsilon), [x, y], x.shape)


@dataclass(frozen=True)
class _DividedByRms(ops.RowOp):
    statistics = 0

    epsilon: float

    def compute(self, row: ops.Row) -> Expr:
        x, y = row.values
        return y * (1 / apply("sqrt", row.mean(x * x) + self.epsilon))
