"""From `-i` options to the arrays that a model takes."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from trivet.artifact import Artifact, TensorSpec
from trivet.cli import shapes
from trivet.cli.inputs import arrays
from trivet.cli.inputs.seeded import seeded_input
from trivet.errors import InputError, UsageError
from trivet.extras import numpy_type
from trivet.runtime.signature import format_shape, undecided

if TYPE_CHECKING:
    from trivet.frontend import Model

Feeds = dict[str, NDArray[Any]]

_IMAGES = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_TEXTS = (".md", ".text", ".txt")
_log = logging.getLogger("trivet")


@dataclass(frozen=True)
class Preprocessing:
    """The options that say how images and text become tensors."""

    model: str  # As the user named it; a tokenizer is looked for there.
    tokenizer: Path | None = None
    mean: str = "0"
    std: str = "1"


def gather_feeds(
    model: Model | Artifact,
    input_options: Sequence[str] | None,
    shape_options: Sequence[str] | None,
    preprocessing: Preprocessing,
    value_options: Sequence[str] | None = None,
) -> Feeds:
    """A checked array for every input: from a file or `--value` where one is given, else seeded."""
    feeds = shapes.only(shapes.parse_values(model.inputs, value_options), "--value")
    known = shapes.only(shapes.parse_variants(shape_options), "--shape")
    known |= {name: array.shape for name, array in feeds.items()}
    files = [_split(option, model.inputs) for option in input_options or ()]
    # Arrays come first, since images and text adapt to the sizes that arrays fix.
    for name, path in sorted(files, key=lambda file: file[1].suffix.lower() not in arrays.SUFFIXES):
        for key, array in _read(name, path, shapes.narrow(model, known), preprocessing).items():
            dtype = shapes.find_input(model.inputs, key).dtype
            if key in feeds:
                raise UsageError(f"Two files give the input {key!r}; the second is {path}. Leave one out.")
            if (array.dtype.name, dtype) == ("void16", "bfloat16"):  # That is how NumPy saves it.
                array = array.view(numpy_type(dtype))
            if array.dtype.name != dtype:
                raise InputError(
                    f"Input {key!r} must have type {dtype}, but {path} holds {array.dtype.name}. "
                    f"Convert it with `.astype({dtype!r})`."
                )
            if known.setdefault(key, array.shape) != array.shape:
                raise InputError(
                    f"--shape makes {key!r} {format_shape(known[key])}, but {path} holds "
                    f"{format_shape(array.shape)}. Leave --shape out."
                )
            feeds[key] = array
    if missing := [name for name in model.deciding if name not in feeds]:
        raise undecided(missing[0])
    bound = shapes.complete(model, known)
    for index, spec in enumerate(model.inputs):
        if spec.name not in feeds:
            feeds[spec.name], how = seeded_input(spec, bound[spec.name], seed=index)
            _log.info("No file gives %r, so it is %s, shaped %s.", spec.name, how, format_shape(bound[spec.name]))
    return feeds


def _split(option: str, specs: Sequence[TensorSpec]) -> tuple[str | None, Path]:
    """Part NAME=FILE. Both may hold "=", so the model's names decide."""
    name = max((spec.name for spec in specs if option.startswith(f"{spec.name}=")), key=len, default=None)
    path = Path(option if name is None else option[len(name) + 1 :]).expanduser()
    if not path.is_file():
        if name is None and "=" in option:
            shapes.find_input(specs, option.partition("=")[0])
        raise InputError(f"There is no file {str(path)!r}. Check the path after -i.")
    return name, path


def _read(name: str | None, path: Path, specs: Sequence[TensorSpec], preprocessing: Preprocessing) -> Feeds:
    def only_input() -> TensorSpec:
        if name is None and len(specs) != 1:
            names = ", ".join(repr(spec.name) for spec in specs) or "none"
            raise UsageError(f"Say which input {path} is, with -i NAME={path}. The model's inputs are: {names}.")
        return specs[0] if name is None else shapes.find_input(specs, name)

    suffix = path.suffix.lower()
    if suffix in arrays.SUFFIXES:
        found = arrays.read_arrays(path)
        if name in found:
            return {name: found[name]}
        if len(found) == 1 and (name is not None or found.keys().isdisjoint(spec.name for spec in specs)):
            return {only_input().name: found.popitem()[1]}
        if name is not None:
            raise InputError(f"{path} holds {', '.join(map(repr, found))}, but no {name!r}. Save it under that name.")
        return found
    if suffix in _IMAGES:
        from trivet.cli.inputs.image import read_image

        spec = only_input()
        return {spec.name: read_image(path, spec, preprocessing.mean, preprocessing.std)}
    if suffix in _TEXTS:
        from trivet.cli.inputs.text import find_tokenizer, read_text

        return read_text(path, name, specs, preprocessing.tokenizer or find_tokenizer(preprocessing.model))
    known = " ".join((*arrays.SUFFIXES, *_IMAGES, *_TEXTS))
    raise InputError(f"Can't tell what {path} holds from its name. An input file ends in one of: {known}")
