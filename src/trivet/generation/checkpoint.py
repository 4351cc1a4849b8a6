"""A language model as it is published: by onnxruntime-genai's builder, by optimum, or as safetensors."""

import logging
import os
import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any

import msgspec

from trivet.compiler.cache import Cache
from trivet.compiler.frontend import Model, read_model
from trivet.errors import ModelError, TrivetError, UnsupportedError, UsageError
from trivet.generation import safetensors
from trivet.generation.architecture import Architecture, is_known, read_architecture, unknown_architecture
from trivet.generation.conventions import Conventions
from trivet.generation.folders import Folder, fetch_weights, open_folder, read_json, read_text
from trivet.generation.sampling import Sampling
from trivet.generation.text import Tokenizer
from trivet.runtime.artifact import TensorSpec
from trivet.support.records import decode

_log = logging.getLogger("trivet")

_BUILDER, _CONFIG = "genai_config.json", "config.json"
_ONNX_FILES = [f"{folder}{name}.onnx" for name in ("model", "decoder_model_merged") for folder in ("", "onnx/")]
_CONTEXT_LENGTHS = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length"
_SAMPLING = "temperature", "top_k", "top_p", "repetition_penalty"
_NOT_APPLIED = {
    "num_beams": 1,
    "typical_p": 1,
    **dict.fromkeys(("min_p", "no_repeat_ngram_size", "min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
}
"""Ways of choosing tokens that Trivet lacks, each with the value that turns it off."""


@dataclass(frozen=True)
class Checkpoint:
    conventions: Conventions
    tokenizer: Tokenizer
    read_decoder: Callable[[int], Model] = field(repr=False)  # Given the longest sequence. Only this reads the weights.
    is_half: Callable[[], bool] = field(repr=False)  # Whether that graph widens weights which were saved in 16 bits.


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Open a folder or an `hf://` address. Either may name the ONNX file to take."""
    files = _Files(*open_folder(source))
    opened = _open_builder(files, builder) if (builder := files.find(_BUILDER)) else _open_transformers(files)
    if not (path := files.find("tokenizer.json")):
        raise ModelError(f"{files} has no tokenizer.json. Save one there, with transformers' `save_pretrained`.")
    tokenizer = Tokenizer(read_text(files.folder, path).encode(), str(files))
    tokenizer_config = files.json("tokenizer_config.json")
    special_tokens = _special_tokens(files.json("special_tokens_map.json")) | _special_tokens(tokenizer_config)
    document = {
        "context_length": opened.context_length,
        "vocabulary_size": opened.vocabulary_size,
        "end_tokens": _end_tokens(opened.generation, tokenizer.id_of(special_tokens.get("eos_token", ""))),
        "sampling": _default_sampling(opened.generation, str(files)),
        "chat_template": _chat_template(files, tokenizer_config) or None,
        "special_tokens": special_tokens,
    }
    try:
        conventions = decode(document, Conventions, "model")
        Sampling(**dict[str, Any](conventions.sampling.items()))
    except (ValueError, UsageError) as error:
        reason = str(error).rstrip(".")
        raise ModelError(f"The settings of {files} are not valid: {reason}. Correct its JSON files.") from None
    return Checkpoint(conventions, tokenizer, opened.read_decoder, opened.is_half)


def is_language_repository(address: str) -> bool:
    """Whether a command that takes any model should take this for a language model. An ONNX file by name never is."""
    try:
        files = _Files(*open_folder(address))
        if files.onnx_file:
            return False
        classes = str(files.json(_CONFIG).get("architectures"))
        return "ForCausalLM" in classes or "LMHeadModel" in classes or files.find(_BUILDER) is not None
    except TrivetError:  # Reading it as an ONNX model reports the same, unless the hub's cache has that model.
        return False


@dataclass(frozen=True)
class _Files:
    folder: Folder
    within: str
    onnx_file: str | None

    def __str__(self) -> str:
        return self.folder.address(self.within)

    def beside(self, name: str) -> str | None:
        path = posixpath.join(self.within, name)
        return path if self.folder.has(path) else None

    def find(self, name: str) -> str | None:
        """The file beside the model, else the one at the top."""
        return self.beside(name) or (name if self.within and self.folder.has(name) else None)

    def json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder, found) if (found := self.find(name)) else {}


@dataclass(frozen=True)
class _BuilderDecoder:
    filename: Annotated[str, msgspec.Meta(pattern=r"^[^/\\\x00]+$")]
    num_key_value_heads: int | None = None
    head_size: int | None = None
    pipeline: Any = None


@dataclass(frozen=True)
class _BuilderModel:
    decoder: _BuilderDecoder
    context_length: int
    vocab_size: int
    eos_token_id: int | list[int] | None = None
    encoder: Any = None
    embedding: Any = None


@dataclass(frozen=True)
class _BuilderConfig:
    model: _BuilderModel
    search: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Sizes:
    """What a model's settings say of the axes that its exporter may have left as symbols."""

    kv_heads: object
    head_size: object
    vocabulary: object

    def settle(self, spec: TensorSpec) -> TensorSpec:
        known: dict[int, object] = {}
        if spec.name == "logits":
            known = {len(spec.shape) - 1: self.vocabulary}
        elif spec.name.startswith(("past_key_values.", "present.")):
            known = {1: self.kv_heads, 3: self.head_size}
        shape = list(spec.shape)
        for axis, size in enumerate(shape):
            if isinstance(size, str) and isinstance(number := known.get(axis), int) and number > 0:
                shape[axis] = number
        return replace(spec, shape=tuple(shape))


@dataclass(frozen=True)
class _Opened:
    """What one kind of checkpoint gives. Its settings have yet to be checked."""

    context_length: object
    vocabulary_size: object
    generation: Mapping[str, Any]
    read_decoder: Callable[[int], Model]
    is_half: Callable[[], bool] = bool


def _open_builder(files: _Files, path: str) -> _Opened:
    where = files.folder.address(path)
    try:
        config = decode(read_json(files.folder, path), _BuilderConfig, "config")
    except ValueError as error:
        raise ModelError(f"{where} is not valid: {error}. Build the model again.") from None
    model = config.model
    for part, given in ("encoder", model.encoder), ("embedding", model.embedding), ("pipeline", model.decoder.pipeline):
        if given:
            raise UnsupportedError(f"{where} has the setting {part!r}. Use a model that is one decoder of text.")
    generation = config.search | {"eos_token_id": model.eos_token_id}
    graph = posixpath.join(files.within, files.onnx_file or model.decoder.filename)
    sizes = _Sizes(model.decoder.num_key_value_heads, model.decoder.head_size, model.vocab_size)
    return _Opened(model.context_length, model.vocab_size, generation, partial(_read_onnx, files.folder, graph, sizes))


def _open_transformers(files: _Files) -> _Opened:
    if not (path := files.find(_CONFIG)):
        raise ModelError(f"{files} has no {_CONFIG} and no {_BUILDER}. Give the folder of a language model.")
    config, where = read_json(files.folder, path), files.folder.address(path)
    if config.get("is_encoder_decoder"):
        raise UnsupportedError(f"{where} sets is_encoder_decoder. Use a model that is one decoder of text.")
    generation = files.json("generation_config.json") or config
    if generation.get("eos_token_id") is None:
        generation = generation | {"eos_token_id": config.get("eos_token_id")}

    def has_safetensors() -> bool:
        return any(files.folder.has(posixpath.join(posixpath.dirname(path), name)) for name in safetensors.NAMES)

    if not files.onnx_file and is_known(config) and has_safetensors():
        architecture = read_architecture(config, where)
        write, is_half = partial(_write, files.folder, path, architecture), partial(_is_half, files.folder, path)
        return _Opened(architecture.context_length, architecture.vocab_size, generation, write, is_half)
    if graph := next(filter(None, map(files.beside, [files.onnx_file] if files.onnx_file else _ONNX_FILES)), None):
        if not (context_length := next((config[name] for name in _CONTEXT_LENGTHS if config.get(name)), 0)):
            raise ModelError(f"{where} does not say how long the context is. Set its max_position_embeddings.")
        sizes = _Sizes(config.get("num_key_value_heads"), config.get("head_dim"), config.get("vocab_size"))
        return _Opened(context_length, sizes.vocabulary, generation, partial(_read_onnx, files.folder, graph, sizes))
    if not files.onnx_file and not is_known(config):
        raise unknown_architecture(config, where)
    wanted = files.onnx_file or f"{safetensors.SINGLE}, no {safetensors.INDEX} and no model.onnx"
    raise ModelError(f"{files} has no {wanted}. Save its weights as safetensors, or name its ONNX file.")


def _read_onnx(folder: Folder, path: str, sizes: _Sizes, max_length: int) -> Model:
    locate = partial(fetch_weights, folder, path)
    model = read_model(folder.fetch(path), Cache(), name=folder.address(path), locate=locate)
    return replace(
        model, inputs=tuple(map(sizes.settle, model.inputs)), outputs=tuple(map(sizes.settle, model.outputs))
    )


def _write(folder: Folder, config: str, architecture: Architecture, max_length: int) -> Model:
    from trivet.generation.decoder import DecoderWriter

    where = folder.address(posixpath.dirname(config))
    proto = DecoderWriter(architecture, safetensors.stored_tensors(folder, config), where).write(max_length)
    return read_model(proto, Cache(), name=where, locate=partial(fetch_weights, folder, config))


def _is_half(folder: Folder, config: str) -> bool:
    return all(x.dtype != "float32" for x in safetensors.stored_tensors(folder, config).values() if len(x.shape) > 1)


def _end_tokens(generation: Mapping[str, Any], tokenizers: int | None) -> list[object]:
    """A model that was tuned for chat often names its new end token in its tokenizer's settings alone."""
    ends = given if isinstance(given := generation.get("eos_token_id"), list) else [given]
    return [token for token in (*ends, *[tokenizers] * (tokenizers not in ends)) if token is not None]


def _default_sampling(generation: Mapping[str, Any], where: str) -> dict[str, Any]:
    for name, off in _NOT_APPLIED.items():
        if generation.get(name) and generation[name] != off:
            _log.warning(
                "%s suggests %s=%.80r for generating, which Trivet does not apply.", where, name, generation[name]
            )
    given = {name: generation[name] for name in _SAMPLING if generation.get(name) is not None}
    return {"temperature": 1} | given if generation.get("do_sample") else given | {"temperature": 0}


def _chat_template(files: _Files, tokenizer_config: Mapping[str, Any]) -> Any:
    if path := files.find("chat_template.jinja"):
        return read_text(files.folder, path)
    template = tokenizer_config.get("chat_template")
    if isinstance(template, list):  # The others are for tools and documents.
        return next((t.get("template") for t in template if isinstance(t, dict) and t.get("name") == "default"), None)
    return template


def _special_tokens(tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    tokens = {name: token for name, token in tokenizer_config.items() if name.endswith("_token")}
    tokens = {name: token.get("content") if isinstance(token, dict) else token for name, token in tokens.items()}
    return {name: token for name, token in tokens.items() if isinstance(token, str)}
