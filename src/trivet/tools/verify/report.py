"""What a verification finds, and the one measure of error that it uses."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trivet.compiler.ir.semantics import Array

Kind = Literal["overflow", "underflow", "rounding", "flip", "randomness", "fault"]
Values = dict[str, Array]


@dataclass(frozen=True)
class Comparison:
    name: str
    error: float
    agrees: bool
    quantize_error: float | None = None  # How far rounding the weights moves the reference itself.


@dataclass(frozen=True)
class Discrepancy:
    """Why the outputs differ. A remedy is given only if a run with it has agreed with the reference."""

    kind: Kind
    node: str | None
    op: str | None
    detail: str
    keep_fp32: tuple[str, ...] = ()
    bf16_agrees: bool = False


@dataclass(frozen=True)
class Verification:
    device: str
    precision: str | None
    reference: str
    tolerance: float
    outputs: tuple[Comparison, ...]
    finding: Discrepancy | None = None

    @property
    def agrees(self) -> bool:
        return all(output.agrees for output in self.outputs)


def peak_of(array: Array) -> float:
    """The largest finite magnitude."""
    magnitudes = np.abs(array.astype(np.float64))
    return float(np.max(magnitudes, initial=0, where=np.isfinite(magnitudes)))


def error_of(actual: Array, expected: Array) -> float:
    """The largest difference, as a share of the largest expected value.

    It is infinite unless the shapes, and any integers, infinities and NaNs, are exactly those expected.
    """
    if actual.shape != expected.shape:
        return math.inf
    if "float" not in expected.dtype.name:
        return 0 if np.array_equal(actual, expected) else math.inf
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    differing = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
    if not differing.any():
        return 0
    worst, peak = float(np.abs(actual[differing] - expected[differing]).max()), peak_of(expected)
    return worst / peak if peak and math.isfinite(worst) else math.inf


def matches(actual: Values, expected: Values, tolerance: float) -> bool:
    return all(name in actual and error_of(actual[name], array) <= tolerance for name, array in expected.items())
