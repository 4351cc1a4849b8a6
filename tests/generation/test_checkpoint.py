"""Checkpoints are opened, the graphs that are written for them compute what NumPy does, and the rest are refused."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import save_file

from tests.helpers.language_models import END, FAMILIES, TEMPLATE, VOCABULARY, seeded_model
from trivet.errors import ModelError, UnsupportedError
from trivet.generation.checkpoint import open_checkpoint
from trivet.generation.options import Options

TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 40)
YARN = dict(rope_type="yarn", factor=4, original_max_position_embeddings=256)


def logits_of(folder):
    """By ONNX Runtime, so that only the graph is on trial."""
    decoder = open_checkpoint(folder).read_decoder(64)
    (folder / "written.onnx").write_bytes(decoder.data)
    feeds = dict(input_ids=TOKENS[None], attention_mask=np.ones_like(TOKENS)[None])
    feeds |= {past.name: np.zeros((1, past.shape[1], 0, past.shape[3]), np.float32) for past in decoder.inputs[2:]}
    return onnxruntime.InferenceSession(folder / "written.onnx").run(["logits"], feeds)[0][0]


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES if family != "qwen3"),  # On a CPU, ONNX Runtime lacks its norms.
        ("llama", dict(attention_bias=True, mlp_bias=True, dtype=np.float16, shards=3)),
        ("llama", dict(rope_scaling=dict(rope_type="linear", factor=2), num_key_value_heads=4, dtype=np.float32)),
        ("mistral", dict(sliding_window=None, unsloth_fixed=True, attention_dropout=0.1, rope_interleaved=False)),
        ("qwen2", dict(use_sliding_window=False, rope_scaling=YARN)),
    ],
)
def test_the_written_graph_computes_the_model(tmp_path, family, settings):
    model = seeded_model(tmp_path, family, **settings)
    np.testing.assert_allclose(logits_of(tmp_path), model.logits(TOKENS), atol=1e-4)


def test_the_graph_points_into_the_files_and_holds_a_tied_embedding_once(tmp_path):
    model = seeded_model(tmp_path, shards=2)
    graph = onnx.load_from_string(open_checkpoint(tmp_path).read_decoder(8).data).graph
    assert sorted(tensor.name for tensor in graph.initializer if tensor.external_data) == sorted(model.weights)


def test_the_conventions_come_from_the_files_beside_the_weights(tmp_path, caplog):
    seeded_model(tmp_path)
    conventions = open_checkpoint(tmp_path).conventions
    assert (conventions.context_length, conventions.vocabulary_size) == (128, VOCABULARY)
    assert (conventions.end_tokens, conventions.sampling) == ((END,), {"temperature": 0})
    assert conventions.chat_template == TEMPLATE
    assert conventions.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}

    edit(tmp_path / "generation_config.json", do_sample=True, top_p=0.9, eos_token_id=[1, 2], min_p=0.1, num_beams=1)
    (tmp_path / "chat_template.jinja").write_text("newer")
    conventions = open_checkpoint(tmp_path).conventions
    assert (conventions.end_tokens, conventions.sampling) == ((1, 2, 257), {"temperature": 1, "top_p": 0.9})
    assert conventions.chat_template == "newer"
    assert ["min_p=0.1" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("dtype", "backend", "asked", "chosen"),
    [
        (np.float16, "vulkan", None, "fp16"),
        (np.float16, "vulkan", "fp32", None),
        (np.float16, "cpu", None, None),
        (np.float32, "cuda", None, None),
        (np.float32, "cuda", "bf16", "bf16"),
    ],
)
def test_by_default_a_gpu_keeps_weights_of_16_bits_at_that_size(tmp_path, dtype, backend, asked, chosen):
    seeded_model(tmp_path, dtype=dtype)
    assert Options(asked).for_engine(open_checkpoint(tmp_path), backend)["precision"] == chosen


@pytest.mark.parametrize("kind", ["optimum", "onnx/", "builder", "named"])
def test_an_exported_decoder_is_taken_as_it_is(tmp_path, kind):
    seeded_model(tmp_path)
    data = open_checkpoint(tmp_path).read_decoder(8).data
    graph = tmp_path / {"optimum": "model.onnx", "onnx/": "onnx/model.onnx"}.get(kind, "other.onnx")
    graph.parent.mkdir(exist_ok=True)
    graph.write_bytes(data)
    (tmp_path / "model.safetensors").rename(graph.parent / "model.safetensors")
    if kind == "builder":
        model = dict(context_length=99, vocab_size=VOCABULARY, eos_token_id=[END], decoder=dict(filename=graph.name))
        edit(tmp_path / "genai_config.json", model=model, search=dict(do_sample=False, top_k=50))
    elif kind != "named":
        edit(tmp_path / "config.json", model_type="gpt2", max_position_embeddings=None, n_positions=99)
    checkpoint = open_checkpoint(graph if kind == "named" else tmp_path)
    assert checkpoint.read_decoder(64).data == data
    assert checkpoint.conventions.context_length == (128 if kind == "named" else 99)
    assert checkpoint.conventions.end_tokens == (END,)


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        (dict(model_type="gemma2", architectures=["Gemma2ForCausalLM"]), UnsupportedError, "'gemma2' .Gemma2For"),
        (dict(architectures=["LlamaForSequenceClassification"]), UnsupportedError, "LlamaForSequenceClassification"),
        (dict(hidden_act="gelu"), UnsupportedError, "hidden_act to 'gelu'"),
        (dict(rope_scaling=dict(type="dynamic", factor=2)), UnsupportedError, "rope_type to 'dynamic'"),
        (dict(rope_scaling=YARN | dict(mscale=2)), UnsupportedError, "mscale to 2"),
        (dict(partial_rotary_factor=0.5), UnsupportedError, "partial_rotary_factor to 0.5"),
        (dict(attn_logit_softcapping=50), UnsupportedError, "attn_logit_softcapping to 50"),
        (dict(quantization_config=dict(quant_method="gptq")), UnsupportedError, "quantization_config"),
        (dict(is_encoder_decoder=True), UnsupportedError, "is_encoder_decoder"),
        (dict(num_hidden_layers=1), UnsupportedError, "the tensor 'model.layers.1."),
        (dict(num_hidden_layers=10**9), ModelError, "needs 'model.layers.2.*no such tensor"),
        (dict(intermediate_size=96), ModelError, r"\[96, 64\], but it has the shape \[128, 64\]"),
        (dict(tie_word_embeddings=False), ModelError, "needs 'lm_head.weight'"),
        (dict(hidden_size="wide"), ModelError, "hidden_size is malformed"),
        (dict(num_key_value_heads=3), ModelError, "multiple of its num_key_value_heads"),
        (dict(rope_scaling=dict(rope_type="linear")), ModelError, "needs a factor"),
        (dict(eos_token_id="</s>"), ModelError, "end_tokens"),
        (dict(top_k=-1, bad_words_ids=[[1]]), ModelError, "settings of .* are not valid: `top_k`"),
    ],
)
def test_what_is_not_known_is_refused_by_name(tmp_path, settings, error, words):
    seeded_model(tmp_path)
    edit(tmp_path / "config.json", **settings)
    with pytest.raises(error, match=words):
        open_checkpoint(tmp_path).read_decoder(8)


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", lambda data: data[:-1], "is not JSON"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("model.safetensors.index.json", None, "no model.safetensors.index.json and no model.onnx"),
        ("model.safetensors.index.json", lambda data: data.replace(b"model-0", b"../model-0"), "files beside it"),
        ("model-0.safetensors", None, "Can't read"),
        ("model-0.safetensors", lambda data: data[:-1], "is cut short"),
        ("model-0.safetensors", lambda data: data[:20], "its header is cut short"),
        ("model-0.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, name, damage, words):
    seeded_model(tmp_path, shards=2)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).unlink()
    if damage:
        (tmp_path / name).write_bytes(damage(data))
    with pytest.raises(ModelError, match=words):
        open_checkpoint(tmp_path).read_decoder(8)


def test_weights_that_are_no_floats_are_refused(tmp_path):
    weights = seeded_model(tmp_path).weights
    save_file(weights | {"model.norm.weight": np.ones(64, np.int8)}, tmp_path / "model.safetensors")
    with pytest.raises(UnsupportedError, match=r"stores 'model\.norm\.weight' as I8"):
        open_checkpoint(tmp_path).read_decoder(8)


def test_links_may_lead_to_the_blobs_of_a_hub_cache_and_nowhere_else(tmp_path):
    blobs, snapshot = seeded_model(tmp_path / "blobs").folder, tmp_path / "snapshot"
    snapshot.mkdir()
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(blob)
    assert open_checkpoint(snapshot).read_decoder(8).digest == open_checkpoint(blobs).read_decoder(8).digest
    (blobs / "model.safetensors").rename(tmp_path / "elsewhere")
    (blobs / "model.safetensors").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ModelError, match="outside the model's folder"):
        open_checkpoint(snapshot).read_decoder(8)
