"""The ONNX graph of a decoder in Llama's style, in the form that onnxruntime-genai's builder gives it.

Its weights are external data that point into the checkpoint's own files. It computes in fp32, whatever they hold.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from trivet.errors import ModelError, UnsupportedError
from trivet.generation.architecture import Architecture
from trivet.generation.safetensors import StoredTensor
from trivet.support.extras import numpy_type

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
MICROSOFT = "com.microsoft"


class DecoderWriter:
    def __init__(self, architecture: Architecture, tensors: Mapping[str, StoredTensor], where: str) -> None:
        self.architecture, self.tensors, self._where = architecture, tensors, where
        self._graph = onnx.GraphProto(name="decoder")
        self._weights: dict[str, str] = {}

    def write(self, max_length: int) -> onnx.ModelProto:
        """The model, with rotary tables for this many positions."""
        config = self.architecture
        self._graph.input.extend(
            [
                helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch_size", "sequence_length"]),
                helper.make_tensor_value_info(
                    "attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"]
                ),
            ]
        )
        self._graph.output.append(_floats("logits", "batch_size", "sequence_length", config.vocab_size))
        cos, sin = config.rope_parameters.tables(config.head_size, max_length)
        positions = [*self._lengths(), self.constant("cos_cache", cos), self.constant("sin_cache", sin)]

        residual, update = self.embed("input_ids"), None
        for layer in range(config.num_hidden_layers):
            name = f"model.layers.{layer}"
            x, residual = self._norm(f"{name}.input_layernorm", residual, update)
            update = self._attention(f"{name}.self_attn", layer, x, positions)
            x, residual = self._norm(f"{name}.post_attention_layernorm", residual, update)
            update = self._mlp(f"{name}.mlp", x)
        x, _ = self._norm("model.norm", residual, update)
        self.multiply(
            HEAD, x, config.hidden_size, {EMBEDDING if config.tie_word_embeddings else HEAD: config.vocab_size}
        )
        self._graph.node[-1].output[0] = "logits"

        self._require_all_used()
        opsets = helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)
        return helper.make_model(self._graph, opset_imports=opsets, ir_version=10, producer_name="trivet")

    def embed(self, ids: str) -> str:
        table = self.weight(f"{EMBEDDING}.weight", self.architecture.vocab_size, self.architecture.hidden_size)
        return self.node("Gather", EMBEDDING, table, ids)

    def multiply(self, name: str, x: str, depth: int, widths: Mapping[str, int]) -> str:
        """The product of `x` with the weights of one or more linear layers, side by side."""
        matrix = self._joined(f"{name}/weight", [self.weight(f"{each}.weight", n, depth) for each, n in widths.items()])
        return self.node("MatMul", name, x, self.node("Transpose", name, matrix))

    def node(self, op: str, scope: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any) -> str:
        """Add a node, and give the name of its first result."""
        name = f"{scope}/{op}"
        self._graph.node.append(helper.make_node(op, inputs, [name, *outputs], name, **attributes))
        return name

    def constant(self, name: str, array: NDArray[Any]) -> str:
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def weight(self, name: str, *shape: int) -> str:
        """A tensor of the checkpoint. A float of 16 bits is widened."""
        if name not in self._weights:
            stored = self.tensors.get(name)
            if stored is None or stored.shape != shape:
                found = "has no such tensor" if stored is None else f"has the shape {list(stored.shape)}"
                raise ModelError(
                    f"By its config.json, {self._where} needs {name!r} of shape {list(shape)}, but it {found}. "
                    "Check that the config.json and the weights are of one model."
                )
            kind = helper.np_dtype_to_tensor_dtype(numpy_type(stored.dtype))
            tensor = self._graph.initializer.add(name=name, data_type=kind, dims=shape)
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in ("location", stored.location), ("offset", stored.offset), ("length", stored.nbytes):
                tensor.external_data.add(key=key, value=str(value))
            narrow = kind in (TensorProto.FLOAT16, TensorProto.BFLOAT16)
            self._weights[name] = self.node("Cast", name, name, to=TensorProto.FLOAT) if narrow else name
        return self._weights[name]

    def _lengths(self) -> tuple[str, str]:
        """The position of each sequence's last token, and the length of the longest."""
        one = self.constant("one", np.array([1]))
        last = self.node("Sub", "lengths", self.node("ReduceSum", "lengths", "attention_mask", one, keepdims=0), one)
        shape = self.node("Shape", "total", "attention_mask")
        total = self.node("Gather", "total", shape, self.constant("axis", np.array(1)))
        return (
            self.node("Cast", "lengths", last, to=TensorProto.INT32),
            self.node("Cast", "total", total, to=TensorProto.INT32),
        )

    def _norm(self, name: str, residual: str, update: str | None) -> tuple[str, str]:
        """The RMS norm of the residual plus the update, and that sum."""
        gain, epsilon = self.weight(f"{name}.weight", self.architecture.hidden_size), self.architecture.rms_norm_eps
        if update is None:
            return self.node("SimplifiedLayerNormalization", name, residual, gain, epsilon=float(epsilon)), residual
        total, op = f"{name}/sum", "SkipSimplifiedLayerNormalization"
        normed = self.node(
            op, name, residual, update, gain, outputs=["", "", total], domain=MICROSOFT, epsilon=float(epsilon)
        )
        return normed, total

    def _attention(self, name: str, layer: int, x: str, positions: Sequence[str]) -> str:
        config = self.architecture
        queries, keys = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size
        widths = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        qkv = self._linear(f"{name}.qkv_proj", x, config.hidden_size, widths, config.qkv_bias)

        past, present = ([f"{kind}.{layer}.key", f"{kind}.{layer}.value"] for kind in ("past_key_values", "present"))
        heads = "batch_size", config.kv_heads
        self._graph.input.extend(_floats(each, *heads, "past_sequence_length", config.head_size) for each in past)
        self._graph.output.extend(_floats(each, *heads, "total_sequence_length", config.head_size) for each in present)

        inputs = [qkv, "", "", *past, *positions]
        attributes: dict[str, Any] = {"num_heads": config.num_attention_heads, "kv_num_heads": config.kv_heads}
        attributes |= {"scale": config.head_size**-0.5, "local_window_size": config.window(layer) or -1, "do_rotary": 1}
        if config.qk_norm:
            inputs += [""] * 5 + [self.weight(f"{name}.{each}_norm.weight", config.head_size) for each in "qk"]
            attributes["qk_norm_epsilon"] = float(config.rms_norm_eps)
        mixed = self.node("GroupQueryAttention", name, *inputs, outputs=present, domain=MICROSOFT, **attributes)
        output = f"{name}.o_proj"
        return self._linear(output, mixed, queries, {output: config.hidden_size}, config.attention_bias)

    def _mlp(self, name: str, x: str) -> str:
        config = self.architecture
        gate, up = (
            self._linear(each, x, config.hidden_size, {each: config.intermediate_size}, config.mlp_bias)
            for each in (f"{name}.gate_proj", f"{name}.up_proj")
        )
        silu = self.node("Mul", f"{name}.act_fn", gate, self.node("Sigmoid", f"{name}.act_fn", gate))
        gated, down = self.node("Mul", name, silu, up), f"{name}.down_proj"
        return self._linear(down, gated, config.intermediate_size, {down: config.hidden_size}, config.mlp_bias)

    def _linear(self, name: str, x: str, depth: int, widths: Mapping[str, int], biased: bool) -> str:
        product = self.multiply(name, x, depth, widths)
        if not biased:
            return product
        bias = self._joined(f"{name}/bias", [self.weight(f"{each}.bias", n) for each, n in widths.items()])
        return self.node("Add", name, product, bias)

    def _joined(self, scope: str, parts: Sequence[str]) -> str:
        return self.node("Concat", scope, *parts, axis=0) if len(parts) > 1 else parts[0]

    def _require_all_used(self) -> None:
        """A tensor that is left over belongs to a layer that this graph lacks. Some files repeat what is implied."""
        for name in sorted(self.tensors.keys() - self._weights.keys()):
            if name != f"{HEAD}.weight" and not name.endswith(".rotary_emb.inv_freq"):
                raise UnsupportedError(
                    f"{self._where} has the tensor {name!r:.200}, which its config.json gives no use for. "
                    "Export the model to ONNX, with optimum or onnxruntime-genai's builder."
                )


def _floats(name: str, *shape: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
