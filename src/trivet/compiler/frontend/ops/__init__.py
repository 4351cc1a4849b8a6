"""The lowerings of ONNX's ops, one family to a file. Importing a family registers it."""

from trivet.compiler.frontend.node import LOWERINGS
from trivet.compiler.frontend.ops import (  # noqa: F401
    attention,
    einsum,
    elementwise,
    fourier,
    indexing,
    linear,
    loops,
    norms,
    quantised,
    recurrent,
    reductions,
    resize,
    sampling,
    scans,
    shapes,
    sorting,
    sources,
    windows,
)

__all__ = ["LOWERINGS"]
