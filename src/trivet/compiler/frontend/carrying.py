"""Carrying values of any kind through a branch or a loop, which take only tensors.

All the values that meet in one place must flatten alike. The first one sets the *form*. If a later one does not fit it,
the form is widened and the statement is lowered again. A form can only widen a few times.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from trivet.compiler.frontend import stacking
from trivet.compiler.frontend.values import (
    Items,
    Labels,
    Listed,
    Maybe,
    Packed,
    Stacked,
    Value,
    Zipped,
    absent,
    maybe,
    tensors_in,
)
from trivet.compiler.graph import Tensor, assumptions, build
from trivet.compiler.graph.control.trace import Trace
from trivet.compiler.ir import F32, DType, Shape, measures_in

_T = TypeVar("_T")


@dataclass(frozen=True)
class _Form:
    kind: type | None = None  # None while it has held only absent values.
    optional: bool = False
    dtype: DType = F32
    shapes: tuple[Shape, ...] = ()  # For a blank: of each tensor or, if it is `Stacked`, of an item once there is one.
    ragged: frozenset[int] = frozenset()  # The axes along which items may differ.
    mixed: bool = False

    @property
    def packed_axis(self) -> int | None:
        """Items that differ along only one axis are carried without padding."""
        return min(self.ragged) if len(self.ragged) == 1 and not self.mixed else None


class _WidenedError(Exception):
    pass


class Carrier:
    def __init__(self) -> None:
        self._forms: list[_Form] = []
        trace = assumptions.current()
        self._outside = set(
            trace.measures if isinstance(trace, Trace) else ()
        )  # Only these can be in the shape of a blank.
        self._in_use = False

    def settle(self, lower: Callable[[], _T]) -> _T:
        """`lower()`, as often as it takes for all that it flattens to fit the forms."""
        while True:
            self._in_use = False
            with contextlib.suppress(_WidenedError):
                return lower()

    def flatten(self, values: Sequence[Value]) -> list[Tensor]:
        before = self._forms or [_Form()] * len(values)
        build.require(len(before) == len(values), "its bodies have the wrong number of results")
        self._forms = list(map(self._widened, before, values))
        if self._in_use and self._forms != before:
            raise _WidenedError
        self._in_use = True
        return [x for form, value in zip(self._forms, values, strict=True) for x in _flatten(form, value)]

    def rebuild(self, tensors: Sequence[Tensor]) -> list[Value]:
        remaining = iter(tensors)
        return [_rebuild(form, remaining) for form in self._forms]

    def _widened(self, form: _Form, value: Value | None) -> _Form:
        if isinstance(value, Maybe):
            return replace(self._widened(form, value.value), optional=True)
        if value is None:
            return form
        if form.kind is None and not isinstance(value, Stacked | Packed):
            tensors = tensors_in(value)
            dtype = value.dtype if isinstance(value, Listed) else tensors[0].dtype
            return replace(form, kind=type(value), dtype=dtype, shapes=tuple(self._blank(x.shape) for x in tensors))
        if not isinstance(value, Items):
            build.require(form.kind is type(value), "its bodies give a value of another kind")
            return form
        build.require(form.kind in (None, Listed, Stacked), "its bodies give a value of another kind")
        if form.kind is Listed is type(value) and [x.rank for x in value.items] == list(map(len, form.shapes)):
            return form
        if form.kind is not Stacked:
            form = _Form(Stacked, form.optional, value.dtype)
        if value.length == 0:
            return form
        if isinstance(value, Packed):
            others = value.rows.shape[1:]
            shape, axes, mixed = self._blank((*others[: value.axis], 0, *others[value.axis :])), {value.axis}, False
        else:
            value = stacking.stacked(value)
            shape, mixed = self._blank(value.padded.shape[1:]), value.mixed
            axes = {axis for axis, sizes in enumerate(value.sizes) if sizes}
        known = form.shapes[0] if form.shapes else shape
        least, most = sorted([len(known), len(shape)])
        ragged = form.ragged.union(axes, range(least, most))
        mixed = form.mixed or mixed or least < most
        return replace(form, shapes=(known + shape[len(known) :],), ragged=ragged, mixed=mixed)

    def _blank(self, shape: Shape) -> Shape:
        """A blank keeps all the sizes that it can, so that those stay the same on either way."""
        return tuple(size if self._outside.issuperset(measures_in(size)) else 0 for size in shape)


def _flatten(form: _Form, value: Value) -> list[Tensor]:
    inner, present = (value.value, value.present) if isinstance(value, Maybe) else (value, build.constant(True))
    tensors = tensors_in(inner) if inner else [build.full(shape, 0, form.dtype) for shape in form.shapes]
    if form.kind is Stacked:
        shape = form.shapes[0] if form.shapes else ()
        empty = stacking.uniform(build.full((0, *shape), 0, form.dtype))
        items = inner if isinstance(inner, Items) and inner.length != 0 else empty
        if (axis := form.packed_axis) is not None:
            tensors = tensors_in(stacking.packed(items, axis))
        else:
            sequence = stacking.with_rank(stacking.stacked(items), len(shape))
            tensors = [sequence.padded, *(stacking.sizes_along(sequence, axis) for axis in sorted(form.ragged))]
    return tensors + [present] * form.optional


def _rebuild(form: _Form, tensors: Iterator[Tensor]) -> Value:
    value: Value
    if form.kind is None:
        next(tensors)
        return absent()
    if form.kind is Listed:
        value = Listed(tuple(itertools.islice(tensors, len(form.shapes))), form.dtype)
    elif (packed_axis := form.packed_axis) is not None:
        value = Packed(next(tensors), packed_axis, next(tensors))
    elif form.kind is Stacked:
        padded = next(tensors)
        sizes = (next(tensors) if axis in form.ragged else None for axis in range(padded.rank - 1))
        value = Stacked(padded, tuple(x and build.relabel(x, padded.shape[:1]) for x in sizes), form.mixed)
    else:
        x = next(tensors)
        value = Labels(x) if form.kind is Labels else Zipped(x) if form.kind is Zipped else x
    return maybe(next(tensors), value) if form.optional else value
