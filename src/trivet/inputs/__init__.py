"""From a file to the arrays that a model takes. The file's suffix decides how it is read."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trivet.errors import InputError, UsageError
from trivet.inputs import arrays
from trivet.runtime.artifact import TensorSpec
from trivet.support.extras import numpy_type

if TYPE_CHECKING:
    from trivet.inputs.text import TokenizerFile

Feeds = dict[str, NDArray[Any]]

_IMAGES = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_TEXTS = (".md", ".text", ".txt")
KINDS = dict.fromkeys(arrays.SUFFIXES, "array") | dict.fromkeys(_IMAGES, "image") | dict.fromkeys(_TEXTS, "text")


@dataclass(frozen=True)
class Preprocessing:
    """The options that say how images and text become tensors."""

    model: str  # As the user named it; a tokenizer is looked for there.
    tokenizer: Path | None = None
    mean: str = "0"
    std: str = "1"

    @functools.cached_property
    def encoder(self) -> TokenizerFile:
        from trivet.inputs.text import TokenizerFile, find_tokenizer

        return TokenizerFile(self.tokenizer or find_tokenizer(self.model))


class FileInputs(NamedTuple):
    feeds: Feeds
    cut: str = ""  # What was left out of a text that is too long.


def kind_of(name: str) -> str | None:
    """What a file of this name holds: an "array", an "image", "text", or None for anything else."""
    return KINDS.get(name[name.rfind(".") :].lower())


def read_file(
    name: str | None,
    path: Path,
    specs: Sequence[TensorSpec],
    declared: Sequence[TensorSpec],
    preprocessing: Preprocessing,
) -> FileInputs:
    """The inputs that the file gives, with their types checked. `name` is one of them, if the user said which.

    An image or a text is fitted to the `specs`, which are the model's `declared` inputs with some sizes filled in.
    """
    inputs = {spec.name: spec for spec in specs}
    kind, cut = kind_of(path.suffix), ""
    if kind == "array":
        feeds = _read_arrays(name, path, inputs)
    elif kind == "image":
        from trivet.inputs.image import read_image

        spec = _only_input(name, path, inputs)
        (original,) = (each for each in declared if each.name == spec.name)
        feeds = {spec.name: read_image(path, spec, original, preprocessing.mean, preprocessing.std)}
    elif kind == "text":
        from trivet.inputs.text import read_text

        feeds, cut = read_text(path, name, specs, preprocessing.encoder)
    else:
        raise InputError(f"Can't tell what {path} holds from its name. An input file ends in one of: {' '.join(KINDS)}")
    for key, array in feeds.items():
        if key not in inputs:
            raise InputError(f"The model has no input {key!r}. Its inputs are: {_names(inputs)}.")
        dtype = inputs[key].dtype
        if arrays.is_registered(wanted := numpy_type(dtype)) and array.dtype == np.dtype(f"V{wanted.itemsize}"):
            feeds[key] = array.view(wanted)
        elif array.dtype != wanted:
            raise InputError(
                f"Input {key!r} must have type {dtype}, but {path} holds {array.dtype.name}. "
                f"Convert it with `.astype({dtype!r})`."
            )
    return FileInputs(feeds, cut)


def _read_arrays(name: str | None, path: Path, inputs: dict[str, TensorSpec]) -> Feeds:
    found = arrays.read_arrays(path)
    if name in found:
        return {name: found[name]}
    if len(found) == 1 and (name is not None or found.keys().isdisjoint(inputs)):
        return {_only_input(name, path, inputs).name: found.popitem()[1]}
    if name is not None:
        raise InputError(f"{path} holds {_names(found)}, but no {name!r}. Save it under that name.")
    return found


def _only_input(name: str | None, path: Path, inputs: dict[str, TensorSpec]) -> TensorSpec:
    if name is None and len(inputs) != 1:
        raise UsageError(f"Say which input {path} is, with -i NAME={path}. The model's inputs are: {_names(inputs)}.")
    return inputs[next(iter(inputs)) if name is None else name]


def _names(named: dict[str, Any]) -> str:
    return ", ".join(map(repr, named)) or "none"
