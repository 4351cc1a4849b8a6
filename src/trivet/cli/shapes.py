"""From `--shape` options and the arrays at hand to a concrete shape for every input."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from trivet.artifact import Artifact, Plan, TensorSpec
from trivet.errors import InputError, UsageError
from trivet.runtime.signature import bind_shapes

if TYPE_CHECKING:
    from trivet.frontend import Model

Shapes = dict[str, tuple[int, ...]]
_log = logging.getLogger("trivet")


def parse_variants(options: Sequence[str] | None) -> list[Shapes]:
    """One set of shapes for each time that an input is repeated. An input that is given once belongs to all."""
    given: dict[str, list[tuple[int, ...]]] = {}
    for option in options or ():
        name, _, sizes = option.rpartition("=")
        if not name or not re.fullmatch(r"\d+( *[,x] *\d+)*|", sizes):
            raise UsageError(f"Can't read --shape {option!r}. Write a name and sizes, as in --shape input=1,3,224,224.")
        given.setdefault(name, []).append(tuple(map(int, re.findall(r"\d+", sizes))))
    count = max(map(len, given.values()), default=1)
    for name, shapes in given.items():
        if len(shapes) not in (1, count):
            raise UsageError(
                f"--shape gives {name!r} {len(shapes)} shapes, and another input {count}. Give 1 or {count}."
            )
    return [{name: shapes[index % len(shapes)] for name, shapes in given.items()} for index in range(count)]


def parse_shapes(options: Sequence[str] | None) -> Shapes:
    shapes, *others = parse_variants(options)
    if others:
        raise UsageError("This command runs one set of shapes. Give --shape once for each input.")
    return shapes


def find_input(specs: Sequence[TensorSpec], name: str) -> TensorSpec:
    for spec in specs:
        if spec.name == name:
            return spec
    names = ", ".join(repr(spec.name) for spec in specs) or "none"
    raise InputError(f"The model has no input {name!r}. Its inputs are: {names}.")


def fits(plan: Plan, known: Shapes) -> bool:
    return all(find_input(plan.inputs, name).shape == shape for name, shape in known.items())


def narrow(model: Model | Artifact, known: Shapes) -> tuple[TensorSpec, ...]:
    """The inputs with every size filled in that follows from `known`. An artifact's first plan that fits gives all."""
    for name in known:
        find_input(model.inputs, name)
    for plan in model.plans if isinstance(model, Artifact) else ():
        if fits(plan, known):
            return plan.inputs
    sizes: Mapping[int | str, int] = {
        symbol: size
        for spec in model.inputs
        for symbol, size in zip(spec.shape, known.get(spec.name, ()), strict=False)
        if isinstance(symbol, str) and symbol != "?"
    }
    return tuple(
        replace(spec, shape=known.get(spec.name, tuple(sizes.get(size, size) for size in spec.shape)))
        for spec in model.inputs
    )


def implied(model: Model | Artifact, known: Shapes) -> Shapes:
    """`known`, and the shape of each other input that it leaves in no doubt."""
    return {
        spec.name: cast(tuple[int, ...], spec.shape)
        for spec in narrow(model, known)
        if all(isinstance(size, int) for size in spec.shape)
    }


def complete(model: Model | Artifact, known: Shapes) -> Shapes:
    """A checked shape for every input. What `known` leaves open becomes 1, with a notice."""
    specs = narrow(model, known)
    shapes = {spec.name: tuple(size if isinstance(size, int) else 1 for size in spec.shape) for spec in specs}
    shapes = bind_shapes(model.inputs, shapes)
    if symbols := dict.fromkeys(size for spec in specs for size in spec.shape if isinstance(size, str)):
        _log.info("Using 1 for the symbolic dimensions: %s. Set them with --shape NAME=SIZES.", ", ".join(symbols))
    return shapes
