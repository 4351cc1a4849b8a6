"""The symbolic dimensions in a model's signature."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeGuard

from trivet.runtime.artifact.plan import TensorSpec

ANY_RANK = ("...",)
"""The shape of an input that declares none."""


def is_named(size: int | str) -> TypeGuard[str]:
    return isinstance(size, str) and size not in ("?", *ANY_RANK)


def named_sizes(specs: Iterable[TensorSpec], shapes: Mapping[str, Sequence[int]]) -> Iterator[tuple[str, int]]:
    """Each named axis of these shapes, with its size. Exporters reuse names, so one may come with several sizes."""
    for spec in specs:
        for symbol, size in zip(spec.shape, shapes.get(spec.name, ()), strict=False):
            if is_named(symbol):
                yield symbol, size
