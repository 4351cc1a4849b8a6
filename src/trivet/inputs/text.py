"""A text file as token ids, with the inputs that go with them: the mask, token types, positions and an empty past."""

import hashlib
import json
import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import webencodings
from numpy.typing import NDArray

from trivet.errors import InputError
from trivet.runtime.artifact import TensorSpec
from trivet.support.extras import needs, numpy_type

with needs("text", "Reading text"):
    from tokenizers import Tokenizer

_log = logging.getLogger("trivet")
_AUXILIARY_INPUTS = "attention_mask", "token_type_ids", "position_ids", "cache_position"
_PAST = re.compile(r"past(_key_values?)?[._]")
_PADDING = {"direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}


def find_tokenizer(model: str) -> Path:
    """The tokenizer.json beside the model, or in its repository on the hub."""
    if model.startswith("hf://"):
        from trivet.inputs import hub

        path = hub.find_tokenizer(model)
    else:
        path = Path(model).with_name("tokenizer.json")
    if path is None or not path.is_file():
        raise InputError(
            f"Text needs a tokenizer, and there is no tokenizer.json beside {model}. Give --tokenizer FILE."
        )
    return path


class TokenizerFile:
    """A tokenizer.json. Parsing one takes far longer than encoding a text, so it is done once for each length."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._parsed: dict[int | None, tuple[Any, Any]] = {}

    def encode(self, text: str, length: int | None) -> tuple[int, Any]:
        """The number of the text's tokens, and their encoding: at `length`, or else within the tokenizer's limit."""
        try:
            if length not in self._parsed:
                self._parsed[length] = self._parse(length)
            unlimited, fitted = self._parsed[length]
            return len(unlimited.encode(text)), fitted.encode(text)
        except Exception as error:  # Before 1.0, the library raises nothing more specific.
            raise InputError(
                f"Can't read the tokenizer {self._path}: {error}. Give a Hugging Face tokenizer.json."
            ) from error

    def digest(self) -> str:
        """The file's SHA-256. Raises InputError if it holds no tokenizer."""
        self.encode("", None)
        return hashlib.sha256(self._path.read_bytes()).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the path, so that another process parses the file itself."""
        return TokenizerFile, (self._path,)

    def _parse(self, length: int | None) -> tuple[Any, Any]:
        """A tokenizer without limits, and one for `length`. Versions of the library differ in API, so edit the JSON."""
        saved = json.loads(self._path.read_bytes())
        padding, truncation = None, saved.get("truncation")
        if length is not None:
            padding = (saved.get("padding") or _PADDING) | {"strategy": {"Fixed": length}, "pad_to_multiple_of": None}
            truncation = {"direction": "Right", "max_length": length, "strategy": "LongestFirst", "stride": 0}
        unlimited = parse_tokenizer(saved | {"padding": None, "truncation": None})
        return unlimited, parse_tokenizer(saved | {"padding": padding, "truncation": truncation})


def read_text(
    path: Path, name: str | None, specs: Sequence[TensorSpec], encoder: TokenizerFile
) -> tuple[dict[str, NDArray[Any]], str]:
    """The whole file as one sequence, and how it was cut, if it was. It is padded only where the length is fixed."""
    inputs = {spec.name: spec for spec in specs}
    if name in (None, *_AUXILIARY_INPUTS):
        name = specs[0].name if len(specs) == 1 else "input_ids"
    ids = inputs.get(name)
    if ids is None or np.dtype(ids.dtype).kind not in "iu" or len(ids.shape) not in (1, 2):
        raise InputError(
            f"Text needs an input of token ids, with integers shaped [batch, length], and {name!r} is not one. "
            f"Name it with -i NAME={path}. The model's inputs are: {', '.join(map(repr, inputs))}."
        )
    text, length = _decode(path), ids.shape[-1] if isinstance(ids.shape[-1], int) else None
    whole, encoding = encoder.encode(text, length)

    positions = np.maximum(np.cumsum(encoding.attention_mask) - 1, 0)  # Padding on the left takes no position.
    auxiliary = encoding.attention_mask, encoding.type_ids, positions, np.arange(len(encoding))
    rows = dict(zip(_AUXILIARY_INPUTS, auxiliary, strict=True)) | {ids.name: encoding.ids}
    batch = _sizes(ids.shape[:-1], 1)
    feeds = {
        key: np.tile(np.array(row, inputs[key].dtype), (*_sizes(inputs[key].shape[:-1], math.prod(batch)), 1))
        for key, row in rows.items()
        if key in inputs
    }
    for spec in specs:  # A decoder's cache of earlier tokens, of which there are none.
        if _PAST.match(spec.name) and len(spec.shape) > 2 and isinstance(spec.shape[-2], str):
            shape = *_sizes(spec.shape[:-2], math.prod(batch)), 0, *_sizes(spec.shape[-1:], 1)
            feeds[spec.name] = np.zeros(shape, numpy_type(spec.dtype))
    steps = [f"{whole} tokens"]
    if len(encoding) != whole:
        steps.append(f"{'padded' if len(encoding) > whole else 'cut'} to {len(encoding)}")
    steps += [f"repeated {size} times" for size in batch if size != 1]
    _log.info("%s: %s; fills %s.", path, ", ".join(steps), ", ".join(repr(key) for key in inputs if key in feeds))
    return feeds, f"{whole:,} tokens were cut to {len(encoding):,}" if whole > len(encoding) else ""


def _sizes(shape: Sequence[int | str], open_size: int) -> list[int]:
    return [size if isinstance(size, int) else open_size for size in shape]


def _decode(path: Path) -> str:
    """The text with plain newlines, and without those that end the file."""
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", "strict")
    except UnicodeError as error:
        raise InputError(f"Can't read {path} as text: {error}. Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"Can't read {path} as text: it holds NUL characters. Save it as UTF-8.")
    if not text.strip():
        raise InputError(f"{path} is empty. Put the text to run the model on in it.")
    return re.sub("\r\n?", "\n", text).rstrip("\n")


def parse_tokenizer(settings: dict[str, Any]) -> Any:
    """Something that can `encode`, from the contents of a tokenizer.json. From 1.0 on, that takes a second step."""
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
