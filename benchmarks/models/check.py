"""Compares a network's outputs with the reference's."""

from collections.abc import Mapping

import numpy as np

Arrays = Mapping[str, np.ndarray]

TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2}

# Under one norm, coordinates in the hundreds would hide any error in scores below one.
_DETECTIONS = {"boxes": np.s_[:, :4], "scores": np.s_[:, 4:]}
_PARTS = {"detections": _DETECTIONS, "output0": _DETECTIONS}  # The second is Ultralytics' name.


class CheckError(Exception):
    """Outputs are not what they should be."""


def relative_errors(actual: Arrays, expected: Arrays) -> dict[str, float]:
    """The relative L2 error of each output, or of each part of one that mixes scales."""
    errors = {}
    for name, reference in expected.items():
        if actual[name].shape != reference.shape:
            raise CheckError(f"{name} has shape {actual[name].shape}, not {reference.shape}")
        difference = np.subtract(actual[name], reference, dtype=np.float32)
        for label, part in _PARTS.get(name, {name: ...}).items():
            errors[label] = float(_norm(difference[part]) / _norm(reference[part]))
    return errors


def same_bits(first: Arrays, second: Arrays) -> bool:
    return all(np.array_equal(array.view(np.uint8), second[name].view(np.uint8)) for name, array in first.items())


def require_agreement(errors: Mapping[str, float], tolerance: float) -> None:
    for name, error in errors.items():
        if not error <= tolerance:  # NaN fails too.
            raise CheckError(f"{name} has a relative error of {error:.1e}; the limit is {tolerance:.0e}")


def require_dependence(outputs: Arrays, other_outputs: Arrays) -> None:
    """A check proves little if the outputs for some other input would pass it."""
    for name, change in relative_errors(other_outputs, outputs).items():
        if not change > max(TOLERANCES.values()):
            raise CheckError(f"{name} hardly depends on the input: another one changes it by {change:.1e}")


def _norm(array: np.ndarray) -> np.float64:
    return np.sqrt(np.square(array, dtype=np.float32).sum(dtype=np.float64))
