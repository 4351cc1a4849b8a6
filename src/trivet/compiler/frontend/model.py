"""A model's bytes and its signature.

Importing `onnx` takes longer than loading a compiled plan, so this module does without it. A model that has been read
before, and whose plan is in the cache, is never parsed.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from trivet.errors import ModelError
from trivet.runtime.artifact.plan import TensorSpec

if TYPE_CHECKING:
    import onnx

    from trivet.compiler.graph import Graph
    from trivet.compiler.ir import Shape
    from trivet.compiler.ir.semantics import Array

Locate = Callable[[str], Path]
"""Gives the file of external data that a model names."""


class Memo(Protocol):
    @property
    def fingerprint(self) -> str:
        """It changes with anything that could change how a model is read."""

    def get(self, kind: str, key: str) -> bytes | None: ...

    def put(self, kind: str, key: str, data: bytes) -> None: ...


@dataclass(frozen=True)
class Outline:
    """What is needed of a model short of compiling it."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    deciding: tuple[str, ...]
    locations: tuple[str, ...]  # Of its external data.


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    data: bytes = field(repr=False)
    files: dict[str, bytes] = field(repr=False)  # Its external data, by location.
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    deciding: tuple[str, ...]  # The inputs whose values, and not only their shapes, a plan is made for.
    digest: str  # Of the graph and all its weights.

    def to_graph(self, shapes: Mapping[str, Shape], values: Mapping[str, Array] | None = None) -> Graph:
        """The graph for these shapes of the inputs, and these values of the deciding ones."""
        from trivet.compiler.frontend.convert import to_graph

        return to_graph(self, shapes, values or {})


def read_model(
    source: str | os.PathLike[str] | bytes | onnx.ModelProto,
    memo: Memo | None = None,
    *,
    name: str | None = None,
    locate: Locate | None = None,
) -> Model:
    """Read a model, refusing one that can't be compiled. External data is beside its file, unless `locate` is given."""
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        data = _read(path, "Give the path of an ONNX file")
        name, locate = name or str(path), locate or functools.partial(_beside, path)
    elif isinstance(source, bytes):
        data = source
    else:
        from trivet.compiler.frontend.parse import serialize

        data = serialize(source)
    name, digest = name or "The model", hashlib.sha256(data)
    outline = _outline(data, name, memo, digest.hexdigest())
    files = {}
    for location in outline.locations:
        if locate is None:
            raise ModelError(f"The model keeps its weights in {location!r}. Give its path, so that they can be found.")
        files[location] = _read(locate(location), "It holds the model's weights: keep it beside the model")
        digest.update(hashlib.sha256(files[location]).digest())
    return Model(name, data, files, outline.inputs, outline.outputs, outline.deciding, digest.hexdigest())


def _beside(model: Path, location: str) -> Path:
    """A link may not lead out of the model's folder, unless to where the model's own link does, as in a hub's cache."""
    path = model.parent / location
    real, folders = Path(os.path.realpath(path)), (model.parent.resolve(), model.resolve().parent)
    if not any(map(real.is_relative_to, folders)):
        raise ModelError(f"{path} is a link to {real}, outside the model's folder. Put the file itself there.")
    if os.path.exists(real) and not real.is_file():  # noqa: PTH110 (`Path.exists` raises for some names)
        raise ModelError(f"{path} should hold the model's weights, but is not a file. Copy the model again.")
    return path


def _read(path: Path, remedy: str) -> bytes:
    try:
        if path.is_char_device():  # Reading one might never end.
            raise OSError(0, "it is a device")
        if (size := path.stat().st_size) > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise ModelError(f"{path} has {size / 2**30:,.1f} GiB, more than this machine's memory. Use a larger one.")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise ModelError(f"Can't read {path}: {getattr(error, 'strerror', error)}. {remedy}.") from error


def _outline(data: bytes, name: str, memo: Memo | None, digest: str) -> Outline:
    key = hashlib.sha256(f"{digest} {memo and memo.fingerprint}".encode()).hexdigest()
    if memo and (kept := memo.get("outline", key)):
        fields = json.loads(kept)
        inputs, outputs = (
            tuple(TensorSpec(spec["name"], spec["dtype"], tuple(spec["shape"])) for spec in fields[side])
            for side in ("inputs", "outputs")
        )
        return Outline(inputs, outputs, tuple(fields["deciding"]), tuple(fields["locations"]))
    from trivet.compiler.frontend.parse import outline_of

    outline = outline_of(data, name)
    if memo:
        memo.put("outline", key, json.dumps(asdict(outline)).encode())
    return outline
