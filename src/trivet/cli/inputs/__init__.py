"""From `-i` options to the arrays that a model takes."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trivet.cli import shapes
from trivet.cli.inputs.seeded import seeded_input
from trivet.errors import InputError, UsageError
from trivet.inputs import Feeds, Preprocessing, kind_of, read_file
from trivet.runtime.artifact import Artifact, TensorSpec
from trivet.runtime.marshalling import require_plain_inputs
from trivet.runtime.signature import format_shape, undecided

if TYPE_CHECKING:
    from trivet.compiler.frontend import Model

__all__ = ["Preprocessing", "gather_feeds"]

_log = logging.getLogger("trivet")


def gather_feeds(
    model: Model | Artifact,
    input_options: Sequence[str] | None,
    shape_options: Sequence[str] | None,
    preprocessing: Preprocessing,
    value_options: Sequence[str] | None = None,
    largest: shapes.Shapes | None = None,
) -> Feeds:
    """A checked array for every input: from a file or `--value` where one is given, else seeded."""
    require_plain_inputs(model.ports)
    feeds = shapes.only(shapes.parse_values(model.inputs, value_options), "--value")
    known = shapes.only(shapes.parse_variants(shape_options), "--shape")
    known |= {name: array.shape for name, array in feeds.items()}
    files = [_split(option, model.inputs) for option in input_options or ()]
    # Arrays come first, since images and text adapt to the sizes that arrays fix.
    for name, path in sorted(files, key=lambda file: kind_of(file[1].name) != "array"):
        specs = shapes.narrow(model, known)
        if kind_of(path.name) == "text":  # Text supplies positions only if no other file does.
            specs = tuple(spec for spec in specs if not (spec.name in feeds and "position" in spec.name))
        for key, array in read_file(name, path, specs, model.inputs, preprocessing).feeds.items():
            if key in feeds:
                raise UsageError(f"Two files give the input {key!r}; the second is {path}. Leave one out.")
            if known.setdefault(key, array.shape) != array.shape:
                raise InputError(
                    f"--shape makes {key!r} {format_shape(known[key])}, but {path} holds "
                    f"{format_shape(array.shape)}. Leave --shape out."
                )
            feeds[key] = array
    if missing := [name for name in model.deciding if name not in feeds]:
        raise undecided(missing[0])
    bound = shapes.complete(model, known, largest=largest)
    for index, spec in enumerate(model.inputs):
        if spec.name not in feeds:
            feeds[spec.name], how = seeded_input(spec, bound[spec.name], seed=index)
            _log.info("No file gives %r, so it is %s, shaped %s.", spec.name, how, format_shape(bound[spec.name]))
    return feeds


def _split(option: str, specs: Sequence[TensorSpec]) -> tuple[str | None, Path]:
    """Split NAME=FILE. Either part may contain "=", so the model's input names decide where."""
    name = max((spec.name for spec in specs if option.startswith(f"{spec.name}=")), key=len, default=None)
    path = Path(option if name is None else option[len(name) + 1 :]).expanduser()
    if not path.is_file():
        if name is None and "=" in option:
            shapes.find_input(specs, option.partition("=")[0])
        raise InputError(f"There is no file {str(path)!r}. Check the path after -i.")
    return name, path
