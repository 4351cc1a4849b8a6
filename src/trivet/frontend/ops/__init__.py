"""The lowerings of ONNX's ops, one family to a file. Importing a family registers it."""

from trivet.frontend.node import LOWERINGS
from trivet.frontend.ops import (
    elementwise,
    indexing,
    linear,
    loops,
    norms,
    reductions,
    resize,
    shapes,
    sources,
    windows,
)

__all__ = [
    "LOWERINGS", "elementwise", "indexing", "linear", "loops", "norms", "reductions", "resize", "shapes", "sources",
    "windows",
]  # fmt: skip
