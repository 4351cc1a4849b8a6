"""The ops of object detectors, whose loops the data decides."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from trivet.compiler.graph.tensor import Op


@dataclass(frozen=True)
class Suppress(Op):
    """One round of non-maximum suppression of (boxes, bounds, progress, limit, threshold).

    Row `r` has the candidates `boxes[bounds[r]:bounds[r + 1]]`, the best first. One is kept unless its intersection
    over union with one that was kept before exceeds the threshold, or the row has reached its limit. A round decides
    the next `panel` candidates of each row.

    A row of `progress`, and of the result, says how many were decided and how many kept, and then lists the positions
    in `boxes` of those kept. The rest of it is undefined.
    """

    DECIDED: ClassVar[int] = 0
    COUNT: ClassVar[int] = 1
    KEPT: ClassVar[int] = 2

    panel: int
    centred: bool  # A box is its centre and its size, and not two opposite corners.


@dataclass(frozen=True)
class RoiAlign(Op):
    """Pools bilinear samples of (images, boxes, the image of each box) as [boxes, rows, columns, channels].

    The images are [batch, height, width, channels], and a box is its left, top, right and bottom in pixels.
    """

    kind: Literal["avg", "max"]
    samples: int  # Along each side of a bin. With 0, each box takes enough to lie at most a pixel apart.
    least_side: float  # Of a box.
