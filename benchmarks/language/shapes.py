"""Write seeded checkpoints in the shapes of real models. Speed depends on the shape alone.

python -m benchmarks.language.shapes FOLDER [NAME]...
"""

import argparse
import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trivet.generation.architecture import read_architecture
from trivet.generation.decoder import EMBEDDING, HEAD, MICROSOFT, DecoderWriter
from trivet.generation.safetensors import StoredTensor

BLOCK = 32
CONTEXT = 8192


def _llama(layers, hidden, inner, heads, kv_heads, vocabulary, tied):
    config = dict(model_type="llama", architectures=["LlamaForCausalLM"], max_position_embeddings=CONTEXT)
    config |= dict(num_hidden_layers=layers, hidden_size=hidden, intermediate_size=inner, num_attention_heads=heads)
    config |= dict(num_key_value_heads=kv_heads, vocab_size=vocabulary, tie_word_embeddings=tied)
    return config | dict(rms_norm_eps=1e-5, rope_theta=500000)


@dataclass(frozen=True)
class Shape:
    config: dict
    bits: int


_1B = _llama(16, 2048, 8192, 32, 8, 128256, tied=True)
SHAPES = {
    "135m-fp16": Shape(_llama(30, 576, 1536, 9, 3, 49152, tied=True), 16),  # SmolLM2-135M
    "1b-fp16": Shape(_1B, 16),  # Llama-3.2-1B
    "1b-int4": Shape(_1B, 4),
    "8b-int4": Shape(_llama(32, 4096, 14336, 32, 8, 128256, tied=False), 4),  # Llama-3.1-8B
}
SMALL = {
    f"small-{name}": Shape(_llama(2, 256, 512, 4, 2, 1024, tied=True), n) for name, n in dict(fp16=16, int4=4).items()
}
"""For trying a command out."""


def shape_of(name):
    return (SHAPES | SMALL)[name]


def checkpoint(root, name):
    """The folder of this shape, written if it is new: safetensors for 16 bits, and the builder's files for 4."""
    folder, shape = Path(root, name), shape_of(name)
    if not (done := folder / "tokenizer.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (_write_safetensors if shape.bits == 16 else _write_builder)(folder, shape.config)
        done.write_text(json.dumps(_tokenizer(shape.config["vocab_size"])))
    return folder


def prompt(length, vocabulary, seed=0):
    """A text of exactly this many tokens."""
    return " ".join(f"w{token}" for token in np.random.default_rng(seed).integers(0, vocabulary, length))


def weight_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir() if path.suffix in (".safetensors", ".data"))


class Noise:
    """Raw random bits, which are ten times quicker to draw than numbers with a distribution."""

    def __init__(self):
        self._bits = np.random.SFC64(0)

    def bytes(self, count):
        return self._bits.random_raw(-(-count // 8)).view(np.uint8)[:count]

    def halves(self, count, exponent):
        """Of either sign, and of a magnitude from 2^exponent to twice that."""
        bits = self.bytes(2 * count).view(np.uint16)
        bits &= 0x83FF
        bits |= (15 + exponent) << 10
        return bits.view(np.float16)

    def gains(self, count):
        return 1 + self.halves(count, -4)


def layers(config):
    """The shapes of the norms' gains, and of the matrices."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    layer |= {f"self_attn.{x}_proj": (n, hidden) for x, n in zip("qkvo", (hidden, keys, keys, hidden), strict=True)}
    layer |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
    shapes = dict.fromkeys([EMBEDDING] + [HEAD] * (not config["tie_word_embeddings"]), (config["vocab_size"], hidden))
    shapes |= {f"model.layers.{i}.{x}": shape for i in range(config["num_hidden_layers"]) for x, shape in layer.items()}
    return shapes | {"model.norm": (hidden,)}


def _write_safetensors(folder, config):
    header, end, noise = {}, 0, Noise()
    for name, shape in layers(config).items():
        start, end = end, end + 2 * math.prod(shape)
        header[f"{name}.weight"] = dict(dtype="F16", shape=shape, data_offsets=[start, end])
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for shape in layers(config).values():
            file.write(noise.gains(*shape) if len(shape) == 1 else noise.halves(math.prod(shape), -6))
    (folder / "config.json").write_text(json.dumps(config))


class _BuilderWriter(DecoderWriter):
    """Each matrix is 4-bit codes with a 16-bit scale for each block, drawn as the graph asks for them."""

    def __init__(self, config, file):
        super().__init__(read_architecture(config, "the shape"), {}, "the shape")
        self._file, self._noise = file, Noise()

    def weight(self, name, *shape):
        if name not in self.tensors:
            self._store(name, self._noise.gains(*shape))
        return super().weight(name, *shape)

    def embed(self, ids):
        rows, depth = self.architecture.vocab_size, self.architecture.hidden_size
        codes, scales = self._blocks(EMBEDDING, rows, depth)
        table = self.node("Reshape", EMBEDDING, codes, self.constant("table_shape", np.array([rows, depth // 2])))
        attributes = dict(domain=MICROSOFT, bits=4, block_size=BLOCK, gather_axis=0, quantize_axis=1)
        return self.node("GatherBlockQuantized", EMBEDDING, table, ids, scales, **attributes)

    def multiply(self, name, x, depth, widths):
        rows = sum(widths.values())
        blocks = self._blocks(EMBEDDING if EMBEDDING in widths else name, rows, depth)
        return self.node("MatMulNBits", name, x, *blocks, domain=MICROSOFT, K=depth, N=rows, bits=4, block_size=BLOCK)

    def _blocks(self, name, rows, depth):
        codes, scales, blocks = f"{name}.weight_Q4", f"{name}.weight_scales", depth // BLOCK
        if codes not in self.tensors:
            self._store(codes, self._noise.bytes(rows * depth // 2).reshape(rows, blocks, BLOCK // 2))
            self._store(scales, self._noise.halves(rows * blocks, -8).reshape(rows, blocks))
        return self.weight(codes, rows, blocks, BLOCK // 2), self.weight(scales, rows, blocks)

    def _store(self, name, array):
        self.tensors[name] = StoredTensor("model.onnx.data", self._file.tell(), array.dtype.name, array.shape)
        self._file.write(array)


def _write_builder(folder, config):
    with (folder / "model.onnx.data").open("wb") as file:
        (folder / "model.onnx").write_bytes(_BuilderWriter(config, file).write(CONTEXT).SerializeToString())
    model = dict(type="llama", context_length=CONTEXT, vocab_size=config["vocab_size"])
    (folder / "genai_config.json").write_text(json.dumps({"model": model | {"decoder": {"filename": "model.onnx"}}}))


def _tokenizer(size):
    model = dict(type="WordLevel", vocab={f"w{token}": token for token in range(size)}, unk_token="w0")
    return dict(version="1.0", added_tokens=[], pre_tokenizer=dict(type="WhitespaceSplit"), model=model)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("names", nargs="*", default=SHAPES, help=f"Of {', '.join(SHAPES | SMALL)}.")
    options = parser.parse_args()
    for name in options.names:
        folder = checkpoint(options.folder, name)
        print(f"{folder}: {weight_bytes(folder) / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
