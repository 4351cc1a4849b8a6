"""Checking what a caller feeds against what a model declares."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trivet.artifact import TensorSpec
from trivet.errors import InputError

Shapes = Mapping[str, tuple[int, ...]]


def bind_shapes(specs: Sequence[TensorSpec], shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
    """The shape of every input, in the model's order. Those without symbols need not be given."""
    _refuse_unknown(specs, shapes)
    bound = {}
    symbols: dict[str, tuple[int, str]] = {}  # The size of each, and the input that set it.
    for spec in specs:
        if spec.name not in shapes and any(isinstance(size, str) for size in spec.shape):
            raise InputError(
                f"Input {spec.name!r} has the symbolic shape {format_shape(spec.shape)}. "
                "Give its sizes, with `--shape` or `shapes=`."
            )
        shape = bound[spec.name] = _sizes(spec.name, shapes.get(spec.name, spec.shape))
        if len(shape) != len(spec.shape):
            raise wrong_shape(spec, shape)
        for declared, size in zip(spec.shape, shape, strict=True):
            if isinstance(declared, int) and size != declared:
                raise wrong_shape(spec, shape)
            if isinstance(declared, str) and declared != "?":
                first, origin = symbols.setdefault(declared, (size, spec.name))
                if size != first:
                    raise wrong_shape(spec, shape, f", where {declared} is {first} as in {origin!r}")
    return bound


def check_feeds(specs: Sequence[TensorSpec], feeds: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """A contiguous array of the right type for every input, in the model's order. Shapes are left to the caller."""
    if not isinstance(feeds, Mapping):
        raise InputError(f"Expected a dict from input names to arrays, but got {type(feeds).__name__}. {_list(specs)}")
    _refuse_unknown(specs, feeds)
    arrays = {}
    for spec in specs:
        if spec.name not in feeds:
            raise InputError(f"Input {spec.name!r} is missing. {_list(specs)}")
        value = feeds[spec.name]
        if not isinstance(value, np.ndarray | np.generic):
            raise InputError(
                f"Input {spec.name!r} must be a NumPy array of {spec.dtype}, but got {type(value).__name__}. "
                f"Convert it with `numpy.asarray(value, {spec.dtype!r})`."
            )
        if value.dtype != spec.dtype and value.dtype.name != spec.dtype:  # The second allows either byte order.
            raise InputError(
                f"Input {spec.name!r} must have type {spec.dtype}, but got {value.dtype}. "
                f"Convert it with `.astype({spec.dtype!r})`."
            )
        arrays[spec.name] = np.asarray(value, spec.dtype, order="C")
    return arrays


def wrong_shape(spec: TensorSpec, shape: Sequence[int], condition: str = "") -> InputError:
    return InputError(
        f"Input {spec.name!r} must have shape {format_shape(spec.shape)}{condition}, but got {format_shape(shape)}."
    )


def format_shape(shape: Iterable[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _sizes(name: str, shape: object) -> tuple[int, ...]:
    if isinstance(shape, Sequence | np.ndarray) and all(isinstance(n, int | np.integer) and n >= 0 for n in shape):
        return tuple(map(int, shape))
    raise InputError(f"The shape of {name!r} must be a sequence of whole numbers, none negative, but got {shape!r}.")


def _refuse_unknown(specs: Sequence[TensorSpec], names: Iterable[str]) -> None:
    known = {spec.name for spec in specs}
    for name in names:
        if name not in known:
            raise InputError(f"The model has no input {name!r}. {_list(specs)}")


def _list(specs: Sequence[TensorSpec]) -> str:
    described = ", ".join(f"{spec.name!r} ({spec.dtype} {format_shape(spec.shape)})" for spec in specs)
    return f"The model takes {described or 'no inputs'}."
