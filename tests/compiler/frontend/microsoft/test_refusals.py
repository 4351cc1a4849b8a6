"""No attribute or input of a vendor's op is ignored, and a malformed node is a clear error."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import trivet
from tests.helpers.microsoft import spelt
from tests.helpers.oracle import Case
from trivet.compiler.frontend import read_model
from trivet.errors import ModelError, UnsupportedError

WEIGHTS = dict(
    row=np.ones(16, np.float32),
    w=np.ones((16, 48), np.float32),
    bytes=np.ones((4, 1, 8), np.uint8),
    lengths=np.ones(2, np.int32),
    five=np.ones(5, np.int32),
    total=np.int32(3),
)
GROUPED = "@GroupQueryAttention<num_heads=2, kv_num_heads=2 {}>(x, x, x, _, _, lengths, total {})"


def lower(node, outputs="y"):
    header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]> g (float[2,3,16] x) => (float[] y)'
    model = onnx.parser.parse_model(f"{header} {{ {spelt(f'{outputs} = {node}')} }}")
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in WEIGHTS.items() if name in node)
    return read_model(model).to_graph(dict(x=(2, 3, 16)))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("@Gelu<approximate=1>(x)", "its attribute 'approximate'"),
        ("@Gelu(x, row)", "more than 1 inputs"),
        ('@QuickGelu<alpha="big">(x)', "'big' as its attribute 'alpha'"),
        ("@Attention<num_heads=0>(x, w)", "0 as its attribute 'num_heads'"),
        ("@FusedConv<channels_last=1>(x, x)", "its attribute 'channels_last'"),
        ('@FusedGemm<activation="Cube", transB=1>(w, w)', "the activation 'Cube'"),
        ("@MatMulNBits<K=16, N=4, block_size=16, weight_prepacked=1>(x, bytes, row)", "'weight_prepacked'"),
        ("@MultiHeadAttention<num_heads=2>(x, x, x, _, _, _, _, _, _, lengths)", r"9 \(cache_indirection\)"),
        (GROUPED.format(', k_quant_type="PER_TENSOR"', ""), "'PER_TENSOR' as its attribute"),
        (GROUPED.format("", ", _, _, _, _, _, row"), r"input 12 \(k_scale\)"),
        ("com.microsoft.nchwc.ReorderInput(x)", "one kind of machine. Use the unoptimised"),
        ("com.ms.internal.nhwc.Conv(x, x)", "one kind of machine. Use the unoptimised"),
        ("@EPContext(x)", "one kind of machine. Use the unoptimised"),
    ],
)
def test_what_is_not_honoured_is_refused(node, message):
    with pytest.raises(UnsupportedError, match=message):
        lower(node)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("@BiasGelu(x)", r"input 1 \(bias\) is missing"),
        ("@BiasGelu(x, w)", r"bias needs the shape \[16\]"),
        ("@Gelu(lengths)", r"takes no int32 as input 0 \(x\)"),
        ("@Attention(x, w)", "attribute 'num_heads' is missing"),
        ("@Attention<num_heads=3>(x, w)", "16 features among 3 heads"),
        ("@Attention<num_heads=2, qkv_hidden_sizes=[16,16,8]>(x, w)", "40 features in all"),
        ("@Attention<num_heads=2>(x, w, _, five)", "mask does not fit"),
        ("@MultiHeadAttention<num_heads=2>(x, x)", "needs queries, keys and values"),
        (GROUPED.format(", do_rotary=1", ""), "input 7 is missing"),
        ("@MatMulNBits<K=16, N=5, block_size=16>(x, bytes, row)", "5 rows of 1 blocks"),
        ('@FusedConv<activation="Clip">(x, x)', "needs 2 parameters"),
    ],
)
def test_a_malformed_node(node, message):
    with pytest.raises(ModelError, match=message):
        lower(node)


def test_an_output_that_is_not_computed_is_refused():
    with pytest.raises(UnsupportedError, match="more than 3 of its outputs"):
        lower("@MultiHeadAttention<num_heads=2>(x, x, x)", "t, _, _, y")


def test_a_file_in_onnx_runtimes_own_format(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(Case("y = Relu(x)", dict(x=(2,))).model.SerializeToString(), options)
    with pytest.raises(ModelError, match=r"\.ort format\. Use the unoptimised"):
        trivet.load(tmp_path / "model.ort", "cpu")
