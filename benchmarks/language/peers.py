"""Greedy decoding by other runtimes."""

import json
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from benchmarks.language import shapes
from trivet.generation.checkpoint import open_checkpoint
from trivet.runtime.host import cores

_TRANSFORMERS = """
import json, sys, torch, transformers
name, prompts, count = json.load(sys.stdin)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
model.generation_config.eos_token_id = None
answers = [model.generate(torch.tensor([x]), max_new_tokens=count, do_sample=False)[0, len(x):] for x in prompts]
print(json.dumps([answer.tolist() for answer in answers]))
"""


def transformers_greedy(python, model, prompts, count):
    """In fp32, by a Python that has PyTorch and transformers. It goes on past an end token."""
    request = json.dumps([model.removeprefix("hf://"), prompts, count])
    done = subprocess.run([python, "-c", _TRANSFORMERS], input=request, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


class OnnxRuntime:
    """With `exact`, MatMulNBits does not round its input to 8 bits, as the builder's files let it."""

    def __init__(self, folder, *, exact=False):
        path, options = Path(folder, "model.onnx"), onnxruntime.SessionOptions()
        options.intra_op_num_threads = cores()
        self._in_place, source = path.with_name("genai_config.json").exists(), path
        if exact and self._in_place:
            proto = onnx.load(path)
            for attribute in (x for node in proto.graph.node for x in node.attribute if x.name == "accuracy_level"):
                attribute.i = 0
            source = proto.SerializeToString()
        self._session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        self._inputs = {spec.name: spec for spec in open_checkpoint(folder).read_decoder(2).inputs}

    def greedy(self, prompt, count):
        """Yields the tokens. A builder's model has one buffer for past and present, as in onnxruntime-genai."""
        room, binding = (len(prompt) + count) * self._in_place, self._session.io_binding()
        caches = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros((1, x.shape[1], room, x.shape[3]), x.dtype))
            for name, x in self._inputs.items()
            if name.startswith("past_key_values")
        }
        new, length = list(prompt), len(prompt)
        for step in range(count):
            feeds = {"input_ids": [new], "attention_mask": np.ones((1, length)), "use_cache_branch": [step > 0]}
            feeds["position_ids"] = [range(length - len(new), length)]
            for name in feeds.keys() & self._inputs.keys():
                binding.bind_cpu_input(name, np.array(feeds[name], self._inputs[name].dtype))
            binding.bind_output("logits")
            for name, cache in caches.items() if not (step and self._in_place) else ():
                binding.bind_ortvalue_input(name, cache)
                if self._in_place:
                    binding.bind_ortvalue_output(name.replace("past_key_values", "present"), cache)
                else:
                    binding.bind_output(name.replace("past_key_values", "present"))
            self._session.run_with_iobinding(binding)
            logits, *presents = binding.get_outputs()
            new, length = [int(logits.numpy()[0, -1].argmax())], length + 1
            caches = dict(zip(caches, presents, strict=True))
            yield new[0]

    def decoding_speed(self, prompt, count):
        times = [time.perf_counter() for _ in self.greedy(prompt, count + 1)]
        return count / (times[-1] - times[0])


_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}


def gguf_file(root, name):
    """A seeded model of this shape for llama.cpp, with every matrix in F16 or in Q4_0."""
    import gguf

    path, shape = Path(root, f"{name}.gguf"), shapes.shape_of(name)
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    config, writer = shape.config, gguf.GGUFWriter(partial := path.with_suffix(".partial"), "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")

    noise = shapes.Noise()
    for layer, size in shapes.layers(config).items():
        for ours, theirs in _GGUF_NAMES.items():
            layer = layer.replace(ours, theirs)
        if len(size) == 1:
            writer.add_tensor(f"{layer}.weight", noise.gains(*size).astype(np.float32))
        elif shape.bits == 16:
            writer.add_tensor(f"{layer}.weight", noise.halves(size[0] * size[1], -6).reshape(size))
        else:  # A block is its scale, and then 16 bytes of codes.
            count = size[0] * size[1] // shapes.BLOCK
            blocks = noise.bytes(18 * count).view(np.float16).reshape(count, 9)
            blocks[:, 0] = noise.halves(count, -8)
            rows = blocks.view(np.uint8).reshape(size[0], -1)
            writer.add_tensor(f"{layer}.weight", rows, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return partial.rename(path)


def llama_bench(program, path, *, prompt, new, depth, runs):
    """Its back end, and its median tokens a second for a prompt or for new tokens, after `depth` others."""
    options = {"-m": path, "-p": prompt, "-n": new, "-d": depth, "-r": runs, "-fa": 1, "-ngl": 99, "-o": "json"}
    command = [program, *(str(each) for pair in options.items() for each in pair)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{program} failed:\n{done.stderr[-2000:]}")
    (result,) = json.loads(done.stdout)
    return f"{result['backends']} on {result['gpu_info'] or 'the CPU'}", float(np.median(result["samples_ts"]))
