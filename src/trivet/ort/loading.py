"""The Trivet sessions behind one of ONNX Runtime's: the whole model's, and any that particular runs need."""

from __future__ import annotations

import hashlib
import logging
import threading
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from trivet import api
from trivet.errors import ModelError, UnsupportedError
from trivet.ort import providers
from trivet.ort.capi.onnxruntime_pybind11_state import Fail, InvalidGraph, InvalidProtobuf
from trivet.ort.description import Description, NodeArg
from trivet.ort.failures import as_status
from trivet.ort.options import SessionOptions
from trivet.runtime import DeviceInfo, Session
from trivet.runtime.artifact import Artifact
from trivet.runtime.backends.cpu import thread_limit

if TYPE_CHECKING:
    from trivet.compiler.frontend import Model

_FOLDER_KEY = "session.model_external_initializers_file_folder_path"
_MAX_TRIED_OUTPUTS = 8  # Trying one parses the model.

_log = logging.getLogger("trivet")
_seed: int | None = None


def set_seed(seed: int) -> None:
    """The random ops of later sessions give the same numbers in each process, though not ONNX Runtime's."""
    global _seed
    _seed = seed


def read(source: api.Source, options: SessionOptions) -> Model | Artifact:
    try:
        model: Model | Artifact
        if options._edits or _FOLDER_KEY in options._config:
            from trivet.ort import protos

            model = protos.read_edited(source, options._edits, options._config.get(_FOLDER_KEY))
        else:
            model = api.read_unchecked(source)
        if options.optimized_model_filepath:
            from trivet.ort import protos

            if isinstance(model, Artifact):
                raise Fail("An artifact holds no ONNX model to write. Leave `optimized_model_filepath` empty.")
            protos.save(model, Path(options.optimized_model_filepath))
    except ModelError as error:
        from trivet.ort import protos

        raise as_status(error, InvalidGraph if protos.is_protobuf(source) else InvalidProtobuf) from None
    return model


def describe(model: Model | Artifact) -> Description:
    """It is kept in the cache, so that a warm start need not import `onnx`. An artifact has only its signature."""
    if isinstance(model, Artifact):
        signature = model.ports or model
        return Description(tuple(map(NodeArg._of, signature.inputs)), tuple(map(NodeArg._of, signature.outputs)))
    from trivet.compiler.cache import Cache

    cache = Cache()
    key = hashlib.sha256(f"{model.digest} {cache.fingerprint}".encode()).hexdigest()
    if cached := cache.get("description", key):
        return msgspec.json.decode(cached, type=Description)
    from trivet.ort.protos import description_of

    description = description_of(model)
    cache.put("description", key, msgspec.json.encode(description))
    return description


class Sessions:
    """A run takes the whole model's session, as ONNX Runtime runs the whole graph. There are two exceptions.

    If it overrides initializers, it takes a session in which those are inputs. And if the whole model is not supported,
    it takes one with only the outputs that it asks for.
    """

    def __init__(
        self, model: Model | Artifact, choices: providers.Choices, threads: int, keywords: providers.Options
    ) -> None:
        self._model, self._choices, self._threads, self._keywords = model, choices, threads, keywords
        self._loaded: dict[tuple[frozenset[str], frozenset[str]], Session] = {}
        self._lock, self._seed = threading.Lock(), _seed
        self.is_refused = False  # Whether the whole model has turned out not to be supported.
        try:
            self.get()
        except UnsupportedError as error:
            if isinstance(model, Artifact) or "outputs" in keywords or not _may_run_in_part(model):
                raise
            _log.warning("%s Runs that ask for other outputs may still work.", error)
            self.is_refused = True

    @property
    def device(self) -> DeviceInfo:
        """If no session could be loaded yet, that of a model which does nothing."""
        return (next(iter(self._loaded.values()), None) or self._load(_nothing())).device

    def get(self, overridden: Collection[str] = (), outputs: Sequence[str] = ()) -> Session:
        """With no `outputs`, it has them all."""
        key = frozenset(overridden), frozenset(outputs)
        if session := self._loaded.get(key):
            return session
        with self._lock:
            if key not in self._loaded:
                model = self._model
                if overridden:
                    from trivet.ort.protos import with_inputs

                    assert not isinstance(model, Artifact)
                    model = with_inputs(model, overridden)
                self._loaded[key] = self._load(api.read(model, sorted(key[1]) or None))
            return self._loaded[key]

    def _load(self, model: Model | Artifact) -> Session:
        with thread_limit(self._threads):
            session = providers.load(model, self._choices, self._keywords)
        if self._seed is not None:
            session.seed(self._seed)
        return session


def _nothing() -> Model:
    from onnx import parser

    return api.read_onnx(parser.parse_model('<ir_version: 8, opset_import: ["": 17]> g(float[n] x) => (float[n] x) {}'))


def _may_run_in_part(model: Model) -> bool:
    from trivet.compiler.cache import Cache

    names = [spec.name for spec in (model.ports or model).outputs]
    if len(names) == 1 or len(names) > _MAX_TRIED_OUTPUTS:
        return len(names) > 1
    return any(not model.select([name], Cache()).refused for name in names)
