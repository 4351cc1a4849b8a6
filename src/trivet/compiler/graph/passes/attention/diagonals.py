"""Constants that depend on the distance from a query to a key: causal and windowed masks, and relative positions."""

from dataclasses import dataclass

import numpy as np

from trivet.compiler.graph import build, ops
from trivet.compiler.graph.passes.attention.bands import MASKED
from trivet.compiler.graph.score import Band
from trivet.compiler.graph.tensor import Tensor
from trivet.compiler.ir.semantics import Array

_Found = tuple[int | None, int | None, float, float | None]


@dataclass(frozen=True)
class Diagonals:
    """A batch of matrices that hold `fill` outside a band of their diagonals."""

    band: Band
    fill: float
    inside: float | None  # The one value within the band, if there is only one.
    table: Tensor | None  # Else, if they are Toeplitz matrices, the value of each diagonal, from the lowest on.


def diagonals_of(constant: ops.Constant) -> Diagonals | None:
    if len(constant.stored) < 2 or min(constant.stored[-2:]) < 2:
        return None
    lower, upper, fill, inside = constant.fact("band", lambda: _band(constant.compact))
    band, table = Band(lower, upper), None
    if inside is None and constant.fact("toeplitz", lambda: _is_toeplitz(constant.compact)):
        table = build.constant(np.concatenate([constant.compact[..., :0:-1, 0], constant.compact[..., 0, :]], -1))
    return Diagonals(band, fill, inside, table) if band or table or inside is not None else None


def _is_toeplitz(x: Array) -> bool:
    return np.array_equal(x[..., 1:, 1:], x[..., :-1, :-1])


def _band(x: Array) -> _Found:
    """The diagonals outside which all is as in a far corner. That counts if the rest is uniform, or if it masks."""
    rows, columns = x.shape[-2:]
    x = x.reshape(-1, rows, columns)
    for fill in x[0, 0, -1], x[0, -1, 0]:
        differs = (x != fill).any(0)
        (varied,) = differs.any(1).nonzero()
        if not varied.size:
            return None, None, fill.item(), fill.item()
        lower = int((differs.argmax(1)[varied] - varied).min())
        upper = int((columns - 1 - differs[:, ::-1].argmax(1)[varied] - varied).max())
        within = x[:, np.tri(rows, columns, upper, bool) & ~np.tri(rows, columns, lower - 1, bool)]
        inside = within.flat[0].item() if (within == within.flat[0]).all() else None
        if inside is not None or fill.item() <= MASKED or x.dtype == bool:
            return None if lower == 1 - rows else lower, None if upper == columns - 1 else upper, fill.item(), inside
    return None, None, 0, None
