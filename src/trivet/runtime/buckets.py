"""Padding named axes with zeros up to the next of a few sizes, and trimming the results."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trivet.errors import InputError, UsageError
from trivet.runtime.artifact import Plan, TensorSpec
from trivet.runtime.artifact.symbols import ANY_RANK, is_named, named_sizes
from trivet.runtime.signature import Shapes

Arrays = dict[str, NDArray[Any]]


class Buckets:
    """The sizes that some of a model's symbols are rounded up to."""

    def __init__(
        self, inputs: Sequence[TensorSpec], deciding: Sequence[str], sizes: Mapping[str, Sequence[int]]
    ) -> None:
        if not isinstance(sizes, Mapping):
            raise UsageError(f"Buckets are a dict such as {{'length': [32, 64, 128]}}, but got {sizes!r}.")
        self._inputs, self._deciding = inputs, deciding
        self._symbols = dict.fromkeys(_symbols(spec for spec in inputs if spec.name not in deciding))
        self._padded_axes: dict[str, list[tuple[int, str]]] = {}  # For each output, its padded axes and their symbols.
        self.sizes = {axis: self._valid_sizes(axis, each) for axis, each in sizes.items()}
        if shared := self.sizes.keys() & _symbols(spec for spec in inputs if spec.name in deciding):
            raise UsageError(
                f"The axis {min(shared)!r} belongs to an input that decides a shape, so it can't be padded."
            )

    def spread(self, shapes: Mapping[str, Sequence[int]]) -> Iterator[Mapping[str, Sequence[int]]]:
        """These shapes in every bucket, the largest first. Other symbols that they leave open are 1."""
        known = dict(named_sizes(self._inputs, shapes))
        filled = {
            spec.name: shapes.get(spec.name, _resized(spec, _ones(spec), known))
            for spec in self._inputs
            if spec.name not in self._deciding and spec.shape != ANY_RANK
        }
        for chosen in itertools.product(*map(reversed, self.sizes.values())):
            sizes = dict(zip(self.sizes, chosen, strict=True))
            yield {**shapes} | {
                spec.name: _resized(spec, filled[spec.name], sizes) for spec in self._inputs if spec.name in filled
            }

    def learn(self, outputs: Sequence[TensorSpec], plans: Sequence[Plan]) -> None:
        """Find the output axes that need trimming by comparing the plans, since exporters often rename output axes."""
        groups: dict[object, list[Plan]] = {}
        for plan in plans:
            unpadded = [
                size
                for spec, bound in zip(self._inputs, plan.inputs, strict=True)
                for symbol, size in itertools.zip_longest(spec.shape, bound.shape)
                if symbol not in self.sizes
            ]
            groups.setdefault((plan.isa, plan.values, *unpadded), []).append(plan)
        for group in groups.values():
            sizes = [self.measure({spec.name: tuple(map(int, spec.shape)) for spec in plan.inputs}) for plan in group]
            for index, spec in enumerate(outputs):
                axes = zip(*(plan.outputs[index].shape for plan in group), strict=False)
                symbols = [self._padded_symbol(spec, axis, found, sizes) for axis, found in enumerate(axes)]
                self._padded_axes[spec.name] = [(axis, symbol) for axis, symbol in enumerate(symbols) if symbol]

    def measure(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """The size of each padded axis in these shapes."""
        sizes: dict[str, int] = {}
        for axis, size in named_sizes(self._inputs, shapes):
            if axis in self.sizes and sizes.setdefault(axis, size) != size:
                raise InputError(
                    f"The axis {axis!r} has buckets, so it must have one size, but has both {sizes[axis]} and {size}. "
                    "Check the inputs, or run without buckets on that axis."
                )
        return sizes

    def round_up(self, shapes: Shapes) -> Shapes:
        sizes = {axis: self._bucket(axis, size) for axis, size in self.measure(shapes).items()}
        return {spec.name: _resized(spec, shapes[spec.name], sizes) for spec in self._inputs}

    def trim(self, results: Arrays, given: Shapes) -> Arrays:
        """Cut the padding off the results of a run whose inputs had the `given` shapes."""
        sizes, trimmed = self.measure(given), {}
        for name, array in results.items():
            window = [slice(None)] * array.ndim
            for axis, symbol in self._padded_axes[name]:
                if array.shape[axis] != self._bucket(symbol, sizes[symbol]):
                    raise _untrimmable(name, axis)
                window[axis] = slice(sizes[symbol])
            trimmed[name] = np.asarray(array[tuple(window)], order="C")
        return trimmed

    def _valid_sizes(self, axis: str, sizes: Sequence[int]) -> tuple[int, ...]:
        if axis not in self._symbols:
            known = ", ".join(map(repr, self._symbols)) or "none"
            raise UsageError(f"No input has an axis named {axis!r}, so it can't have buckets. The named axes: {known}.")
        listed = list(sizes) if isinstance(sizes, Sequence | np.ndarray) else []
        if not listed or not all(isinstance(size, int | np.integer) and size > 0 for size in listed):
            raise UsageError(f"The buckets of {axis!r} must be a list of sizes, each 1 or more, but got {sizes!r}.")
        return tuple(sorted(set(map(int, listed))))

    def _bucket(self, axis: str, size: int) -> int:
        for bucket in self.sizes[axis]:
            if size <= bucket:
                return bucket
        raise InputError(
            f"The axis {axis!r} has size {size}, and its largest bucket is {self.sizes[axis][-1]}. "
            "Shorten the input, or add a larger bucket."
        )

    def _padded_symbol(
        self, output: TensorSpec, axis: int, found: Sequence[int | str], sizes: Sequence[Mapping[str, int]]
    ) -> str | None:
        """The symbol whose size this axis has in every plan, or None if padding leaves it alone."""
        declared = output.shape[axis] if axis < len(output.shape) else "?"
        varied = [symbol for symbol, buckets in self.sizes.items() if len(buckets) > 1]
        for symbol in self.sizes:
            if (symbol == declared or symbol in varied) and list(found) == [each[symbol] for each in sizes]:
                return symbol
        named = declared not in self.sizes and (isinstance(declared, int) or declared in self._symbols)
        if len(set(found)) == 1 and (named or len(varied) == len(self.sizes)):
            return None
        raise _untrimmable(output.name, axis)


def pad(array: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    if array.shape == shape:
        return array
    padded = np.zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def _symbols(specs: Iterable[TensorSpec]) -> list[str]:
    return [size for spec in specs for size in spec.shape if is_named(size)]


def _ones(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(1 if isinstance(size, str) else size for size in spec.shape)


def _resized(spec: TensorSpec, shape: Sequence[int], sizes: Mapping[Any, int]) -> tuple[int, ...]:
    """Replace the sizes of these symbols. A shape of the wrong rank is left for `bind` to report."""
    return tuple(map(sizes.get, spec.shape, shape) if len(shape) == len(spec.shape) else shape)


def _untrimmable(name: str, axis: int) -> UsageError:
    return UsageError(
        f"Can't tell how to trim axis {axis} of the output {name!r}: it must have the size of a padded axis, or the "
        "same size in each of two or more buckets. Run this model without buckets."
    )
