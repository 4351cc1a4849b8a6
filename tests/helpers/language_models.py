"""Small seeded language models as transformers saves them, and what they compute, in NumPy."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

BEGIN, END, VOCABULARY = 256, 257, 272
"""Tokens below 256 are bytes. The last few have no text, as in a model whose vocabulary was padded."""

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)

_LLAMA3 = dict(rope_type="llama3", factor=8, low_freq_factor=1, high_freq_factor=4, original_max_position_embeddings=32)
FAMILIES = {
    "llama": dict(tie_word_embeddings=True, rope_theta=500, rope_scaling=_LLAMA3),
    "mistral": dict(sliding_window=6, head_dim=32),
    "qwen2": dict(use_sliding_window=True, sliding_window=5, max_window_layers=1),
    "qwen3": dict(head_dim=32, rope_parameters=dict(rope_type="default", rope_theta=1000)),
}
"""Each has what is particular to it."""


@dataclass
class SeededModel:
    folder: Path
    config: dict
    weights: dict

    def logits(self, tokens):
        """For each position, in float64."""
        config, w = self.config, {name: array.astype(np.float64) for name, array in self.weights.items()}
        count, heads, kv_heads = len(tokens), config["num_attention_heads"], config["num_key_value_heads"]

        def linear(x, name):
            return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

        def norm(x, name):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * w[f"{name}.weight"]

        x = w["model.embed_tokens.weight"][list(tokens)]
        age = np.arange(count)[:, None] - np.arange(count)
        for layer in range(config["num_hidden_layers"]):
            name = f"model.layers.{layer}"
            h = norm(x, f"{name}.input_layernorm")
            q, k, v = (
                linear(h, f"{name}.self_attn.{each}_proj").reshape(count, n, -1).swapaxes(0, 1)
                for each, n in zip("qkv", (heads, kv_heads, kv_heads), strict=True)
            )
            if config["model_type"] == "qwen3":
                q, k = norm(q, f"{name}.self_attn.q_norm"), norm(k, f"{name}.self_attn.k_norm")
            q, k = self._turned(q), self._turned(k)
            visible = (age >= 0) & (age < self._window(layer))
            mixed = []
            for head in range(heads):
                group = head * kv_heads // heads
                scores = np.where(visible, q[head] @ k[group].T / math.sqrt(q.shape[-1]), -np.inf)
                odds = np.exp(scores - scores.max(-1, keepdims=True))
                mixed.append(odds @ v[group] / odds.sum(-1, keepdims=True))
            x = x + linear(np.hstack(mixed), f"{name}.self_attn.o_proj")
            h = norm(x, f"{name}.post_attention_layernorm")
            gate, up = linear(h, f"{name}.mlp.gate_proj"), linear(h, f"{name}.mlp.up_proj")
            x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{name}.mlp.down_proj")
        return linear(norm(x, "model.norm"), "model.embed_tokens" if config.get("tie_word_embeddings") else "lm_head")

    def greedy(self, prompt, count):
        """The likeliest tokens after the prompt, end tokens or not."""
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return tokens[len(prompt) :]

    def _window(self, layer):
        config = self.config
        slides = config["model_type"] == "mistral" or config.get("use_sliding_window")
        return (slides and layer >= config.get("max_window_layers", 0) and config["sliding_window"]) or math.inf

    def _turned(self, x):
        """Channel i and channel i + half are one complex number."""
        rope = {"rope_theta": self.config.get("rope_theta", 10000)}
        rope |= self.config.get("rope_parameters") or self.config.get("rope_scaling") or {}
        half = x.shape[-1] // 2
        speeds = np.array([_speed(pair, half, **rope) for pair in range(half)])
        z = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * np.arange(x.shape[1])[:, None] * speeds)
        z *= 0.1 * math.log(rope["factor"]) + 1 if rope.get("rope_type") == "yarn" else 1
        return np.concatenate([z.real, z.imag], -1)


def _speed(pair, pairs, rope_theta, rope_type="default", factor=1, original_max_position_embeddings=0, **rest):
    speed, trained = rope_theta ** (-pair / pairs), original_max_position_embeddings
    if rope_type == "llama3":
        low, high = rest["low_freq_factor"], rest["high_freq_factor"]
        return np.interp(trained * speed / math.tau, [low, high], [speed / factor, speed])
    if rope_type == "yarn":
        fast, slow = (pairs * math.log(trained / math.tau / turns) / math.log(rope_theta) for turns in (32, 1))
        return np.interp(pair, [max(math.floor(fast), 0), math.ceil(slow)], [speed, speed / factor])
    return speed / factor


def seeded_model(folder, family="llama", *, dtype=ml_dtypes.bfloat16, shards=1, seed=0, **settings):
    """Write a checkpoint. `settings` go in its config.json."""
    config = dict(model_type=family, architectures=[f"{family.title()}ForCausalLM"], vocab_size=VOCABULARY)
    config |= dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
    config |= dict(num_key_value_heads=2, max_position_embeddings=128, rms_norm_eps=1e-5, eos_token_id=END)
    config |= FAMILIES[family] | settings
    rng, weights = np.random.default_rng(seed), {}
    for name, shape in _shapes(config).items():
        mean, spread = (1, 0.2) if "norm" in name else (0, 1.5 / math.sqrt(shape[-1]))
        weights[name] = rng.normal(mean, spread, shape).astype(dtype)

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        name: f"model-{i % shards}.safetensors" if shards > 1 else "model.safetensors" for i, name in enumerate(weights)
    }
    for file in set(files.values()):
        save_file({name: array for name, array in weights.items() if files[name] == file}, folder / file)
    documents = {"config": config, "tokenizer": byte_tokenizer()}
    documents["tokenizer_config"] = dict(bos_token="<s>", eos_token={"content": "</s>"}, chat_template=TEMPLATE)
    if shards > 1:
        documents["model.safetensors.index"] = {"weight_map": files}
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    return SeededModel(folder, config, weights)


def _shapes(config):
    family, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = config["vocab_size"], hidden
    attention = dict(q=(queries, hidden), k=(keys, hidden), v=(keys, hidden), o=(hidden, queries))
    layer = {f"self_attn.{name}_proj.weight": shape for name, shape in attention.items()}
    for name in "qkv" if family == "qwen2" else "qkvo" if config.get("attention_bias") else "":
        layer[f"self_attn.{name}_proj.bias"] = attention[name][:1]
    for name, shape in dict(gate=(inner, hidden), up=(inner, hidden), down=(hidden, inner)).items():
        layer[f"mlp.{name}_proj.weight"] = shape
        if config.get("mlp_bias"):
            layer[f"mlp.{name}_proj.bias"] = shape[:1]
    layer |= {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    if family == "qwen3":
        layer |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
    layers = range(config["num_hidden_layers"])
    return shapes | {f"model.layers.{i}.{name}": shape for i in layers for name, shape in layer.items()}


def byte_tokenizer():
    """A tokenizer.json whose tokens are the bytes of UTF-8, after one that begins the text."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
    level = dict(type="ByteLevel", add_prefix_space=False, trim_offsets=False, use_regex=False)
    flags = dict(single_word=False, lstrip=False, rstrip=False, normalized=False, special=True)
    first, text = {"SpecialToken": dict(id="<s>", type_id=0)}, {"Sequence": dict(id="A", type_id=0)}
    return dict(
        version="1.0",
        added_tokens=[dict(id=BEGIN, content="<s>", **flags), dict(id=END, content="</s>", **flags)],
        pre_tokenizer=level,
        decoder=level,
        post_processor=dict(
            type="TemplateProcessing",
            single=[first, text],
            pair=[first, text, {"Sequence": dict(id="B", type_id=1)}],
            special_tokens={"<s>": dict(id="<s>", ids=[BEGIN], tokens=["<s>"])},
        ),
        model=dict(type="BPE", vocab=vocabulary, merges=[]),
    )
