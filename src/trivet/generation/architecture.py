"""What a config.json says of a decoder in Llama's style. Whatever else it says is refused by name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any

import msgspec

from trivet.errors import ModelError, UnsupportedError
from trivet.generation.rotary import Rotary
from trivet.support.records import decode

_Size = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]

_EXPORT = "Export the model to ONNX, with optimum or onnxruntime-genai's builder"


@dataclass(frozen=True)
class _Family:
    name: str
    defaults: Mapping[str, Any]  # Where transformers' defaults for it differ from Llama's.
    fixed: Mapping[str, Any]  # The settings that its code does not read, and what it does instead.


_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
FAMILIES = {
    "llama": _Family("Llama", {}, {"sliding_window": None, "layer_types": None}),
    "mistral": _Family(
        "Mistral",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
        {"attention_bias": False, "mlp_bias": False, "use_sliding_window": True, "max_window_layers": 0},
    ),
    "qwen2": _Family("Qwen2", _QWEN, {"attention_bias": False, "mlp_bias": False}),
    "qwen3": _Family("Qwen3", _QWEN | {"head_dim": 128}, {"mlp_bias": False}),
}

_INERT = re.compile(
    r"_.*|.*(_version|_token_id|dropout|_pdrop)|(unsloth|output_|transformers).*|architectures|(torch_)?dtype|use_cache"
    r"|initializer_range|pretraining_tp|is_llama_config|name(_or_path)?|model_name|organization|max_sequence_length"
    r"|seq_length|model_max_length|id2label|label2id|return_dict|task_specific_params|tokenizer_class|attn_implementation"
    r"|use_flash_attn|gradient_checkpointing|tie_encoder_decoder|chunk_size_feed_forward|is_decoder|use_bfloat16"
    r"|(max|min)_length|do_sample|temperature|top_[kp]|typical_p|\w+_penalty|num_(beams|beam_groups|return_sequences)"
    r"|(max|min)_new_tokens|min_p|no_repeat_ngram_size|bad_words_ids|\w*suppress_tokens|use_return_dict|num_labels"
)
"""Settings that describe a model's training, storage or sampling, and change nothing in its graph."""


@dataclass(frozen=True)
class Architecture:
    """The fields have the names and the defaults that they have in a config.json."""

    model_type: str
    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: _Size
    num_attention_heads: _Size
    rope_parameters: Rotary
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    hidden_act: str = "silu"
    max_position_embeddings: _Size = 2048
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: _Size | None = None
    max_window_layers: int = 28  # The layers before the first that has a window.
    layer_types: tuple[str, ...] | None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias or self.model_type == "qwen2"

    @property
    def qk_norm(self) -> bool:
        return self.model_type == "qwen3"

    @property
    def context_length(self) -> int:
        return max(self.max_position_embeddings, self.rope_parameters.reach)

    def window(self, layer: int) -> int | None:
        """How many keys a query of this layer sees, itself included, if not all."""
        sliding = (
            self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers
        )
        return self.sliding_window if self.use_sliding_window and sliding else None


def is_known(config: Mapping[str, Any]) -> bool:
    kind = config.get("model_type")
    if not (isinstance(kind, str) and kind in FAMILIES):
        return False
    return config.get("architectures") in (None, [f"{FAMILIES[kind].name}ForCausalLM"])


def unknown_architecture(config: Mapping[str, Any], where: str) -> UnsupportedError:
    classes = config.get("architectures")
    named = f" ({classes[0]!s:.80})" if isinstance(classes, list) and classes else ""
    return UnsupportedError(
        f"{where} has the architecture {config.get('model_type')!r:.80}{named}. From safetensors, Trivet builds only "
        f"the causal language models {', '.join(family.name for family in FAMILIES.values())}. {_EXPORT}."
    )


def read_architecture(config: Mapping[str, Any], where: str) -> Architecture:
    if not is_known(config):
        raise unknown_architecture(config, where)
    family = FAMILIES[config["model_type"]]
    settings = {**family.defaults, **config, **family.fixed}
    if settings.pop("quantization_config", None):
        raise UnsupportedError(
            f"{where} has a quantization_config. Use the model's float weights, and `quantize` to make them smaller."
        )
    settings["rope_parameters"] = _gather_rotary(settings, where)
    _require_known(settings, Architecture, where)
    try:
        architecture = decode(settings, Architecture, "config")
        _check(architecture, where)
    except ValueError as error:
        raise ModelError(f"{where} is not valid: {error}. Copy the model again.") from None
    return architecture


def _gather_rotary(settings: dict[str, Any], where: str) -> dict[str, Any]:
    """Older files spread over the top level and `rope_scaling` what newer ones keep in `rope_parameters`."""
    rotary = {name: settings.pop(name) for name in settings.keys() & {"rope_theta", "partial_rotary_factor"}}
    for name in "rope_parameters", "rope_scaling":
        if not isinstance(given := settings.pop(name, None) or {}, dict):
            raise ModelError(f"The {name} of {where} is not an object. Copy the model again.")
        rotary |= {key: value for key, value in given.items() if value is not None}
    rotary.setdefault("rope_type", rotary.pop("type", "default"))
    rotary.setdefault("original_max_position_embeddings", settings.get("max_position_embeddings", 2048))
    if rotary["rope_type"] not in Rotary.TYPES:
        raise _refusal(where, "rope_type", rotary["rope_type"])
    if rotary.get("partial_rotary_factor") == 1:
        del rotary["partial_rotary_factor"]
    _require_known(rotary, Rotary, where)
    return rotary


def _require_known(settings: Mapping[str, Any], record: type, where: str) -> None:
    """A setting that is off or empty asks for nothing."""
    known = {field.name for field in fields(record)}
    for name, value in settings.items():
        if value and name not in known and not _INERT.fullmatch(name):
            raise _refusal(where, name, value, ", or remove that setting from a copy if it changes no result")


def _check(architecture: Architecture, where: str) -> None:
    if architecture.hidden_act not in ("silu", "swish"):
        raise _refusal(where, "hidden_act", architecture.hidden_act)
    if kinds := architecture.layer_types:
        if architecture.model_type == "mistral":
            raise _refusal(where, "layer_types", list(kinds))
        if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
            raise _refusal(where, "layer_types", min(unknown))
        if len(kinds) != architecture.num_hidden_layers:
            raise ValueError("its layer_types must have one entry for each layer")
    if architecture.num_attention_heads % architecture.kv_heads:
        raise ValueError("its num_attention_heads must be a multiple of its num_key_value_heads")
    if architecture.head_size % 2 or not architecture.head_size:
        raise ValueError("its heads must have an even size")


def _refusal(where: str, name: str, value: object, remedy: str = "") -> UnsupportedError:
    return UnsupportedError(f"{where} sets {name:.80} to {value!r:.80}, which Trivet does not know. {_EXPORT}{remedy}.")
