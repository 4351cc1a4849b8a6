"""Compares the arrays after a launch with what the spec expects."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from trivet.tools.kernelcheck.launch import ArrayArgument, BoundCase
from trivet.tools.kernelcheck.report import Finding, Line
from trivet.tools.kernelcheck.spec import Array, is_blank, is_float

KINDS = ("wrong-value", "unwritten-output", "changed-input")

_BASE = {"float64": 1e-12, "float32": 2e-5}  # Allows for fast intrinsics. Narrower types get twice their epsilon.
_finfo: Callable[[Any], Any] = ml_dtypes.finfo
_FEW = 32  # With fewer results, their size says nothing about the size of the terms that cancelled in them.


def compare(
    launch: BoundCase, results: Sequence[Array], writer: Callable[[int, int], Line | None] = lambda *_: None
) -> Iterator[Finding]:
    """`writer` gives the line that last wrote an element of a buffer, where that is known."""
    for number, (buffer, result) in enumerate(zip(launch.buffers, results, strict=True)):
        before, after = buffer.data.reshape(-1), result.reshape(-1)
        changed = _bits(before) != _bits(after)
        if buffer.expected is not None:
            with np.errstate(all="ignore"):
                expected = buffer.expected.reshape(-1)
                expected = expected.astype(after.dtype) if is_float(after.dtype) else expected
                wrong = _differs(after, expected, launch)
            masks = {"wrong-value": wrong & changed, "unwritten-output": wrong & ~changed}
        elif buffer.scratch or is_blank(before):
            continue
        else:
            masks = {"changed-input": changed}
        for kind, mask in masks.items():
            if mask.any():
                first = int(mask.argmax())
                line = writer(number, first)
                kind = "wrong-value" if kind == "unwritten-output" and line else kind
                message = _describe(kind, buffer, first, after[first])
                yield Finding(kind, f"{message} ({mask.sum()} of {mask.size} elements)", line, launch.size)


def _describe(kind: str, buffer: ArrayArgument, first: int, found: object) -> str:
    index = np.unravel_index(first, buffer.data.shape or (1,))
    element = f"{buffer.name}[{', '.join(map(str, index))}]"
    if buffer.expected is None:
        return f"{element} changed from {buffer.data.flat[first]!s} to {found!s}, and `expect` does not name it"
    wanted = buffer.expected.flat[first]
    if kind == "unwritten-output":
        return f"{element} was left as it was, and should be {wanted!s}"
    blank = found != found and is_blank(buffer.data)
    return f"{element} is {found!s}, and should be {wanted!s}" + "; was it read before it was set?" * bool(blank)


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}" if array.itemsize in (1, 2, 4, 8) else f"V{array.itemsize}")


def _differs(found: Array, expected: Array, launch: BoundCase) -> Array:
    if found.dtype.names:
        expected = expected.astype(found.dtype)
        masks = [_differs(found[name].reshape(-1), expected[name].reshape(-1), launch) for name in found.dtype.names]
        return np.asarray(np.any([mask.reshape(found.size, -1).any(1) for mask in masks], axis=0))
    inexact = is_float(found.dtype) or found.dtype.kind == "c"
    if not inexact and launch.rtol is None and launch.atol is None:
        return np.asarray(found != expected)
    wide = np.complex128 if "c" in (found.dtype.kind, expected.dtype.kind) else np.float64
    rtol, atol = _tolerances(expected.astype(wide), found.dtype, launch) if inexact else (0.0, 0.0)
    rtol, atol = rtol if launch.rtol is None else launch.rtol, atol if launch.atol is None else launch.atol
    return ~np.isclose(found.astype(wide), expected.astype(wide), rtol, atol, equal_nan=True)


def _tolerances(expected: Array, dtype: np.dtype[np.generic], launch: BoundCase) -> tuple[float, float]:
    """Default rtol and atol. They follow the launch's coarsest type, and grow with the square root of the terms."""
    floats = [buffer.data for buffer in launch.buffers if is_float(buffer.data.dtype)]
    own = _finfo(dtype)
    coarsest = max([own, *(_finfo(array.dtype) for array in floats)], key=lambda info: float(info.eps))
    terms = max(launch.size, *(buffer.data.size // max(expected.size, 1) for buffer in launch.buffers))
    step = float(coarsest.eps)
    rtol = _BASE.get(coarsest.dtype.name, 2 * step) + 4 * min(step, 2**-23) * terms**0.5
    scale = _typical(expected)
    if expected.size < _FEW:
        inputs = [_typical(array) for array in floats if array.size > expected.size]
        scale = max(scale, min(filter(None, inputs), default=0) * terms**0.25)
    return rtol, rtol * scale + float(own.smallest_subnormal)


def _typical(array: Array) -> float:
    """The median magnitude. Unlike a mean, it is not inflated by a few huge values."""
    magnitudes = np.abs(array).astype(np.float64)
    magnitudes = magnitudes[(magnitudes > 0) & (magnitudes < 1e30)]
    return float(np.median(magnitudes)) if magnitudes.size else 0.0
