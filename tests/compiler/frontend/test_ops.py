"""Attributes, old opsets and sizes that ONNX's node cases leave out, against ONNX Runtime.

A lowering is the same for every back end, so most cases are folded, some run on the CPU, and a few everywhere.
"""

import math

import numpy as np
import pytest

from tests.helpers.backends import BACKENDS
from tests.helpers.folding import check_folded
from tests.helpers.oracle import FP32_ERROR, Case, assert_close
from tests.helpers.text_models import text_model
from trivet.compiler.frontend import read_model
from trivet.compiler.graph import build
from trivet.errors import ModelError
from trivet.targets import named

rng = np.random.default_rng(0)


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def variants(template, *choices):
    """One node for each choice of attributes, so that they all compile as one model."""
    return "; ".join(f"y{i} = " + template.replace("#", choice) for i, choice in enumerate(choices))


def conv_transpose(attributes, x, w, opset=20):
    group = int(attributes.partition("group=")[2][:1] or 1)
    return f"y = ConvTranspose<{attributes}>(x, w, b)", dict(x=x), dict(w=w, b=(w[1] * group,)), opset


def recurrent(op, attributes, directions, opset=20, lengths=(19, 1, 10), peepholes=False):
    rows, states = {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * 5, ["h", "c"][: 1 + (op == "LSTM")]
    inputs = dict(x=(max(lengths), 3, 6), n=np.int32(lengths), **dict.fromkeys(states, (directions, 3, 5)))
    shapes = dict(w=(rows, 6), r=(rows, 5), b=(2 * rows,), **({"p": (15,)} if peepholes else {}))
    weights = {name: np.float32(rng.normal(0, 0.4, (directions, *shape))) for name, shape in shapes.items()}
    outputs, operands = ", ".join(f"y{i}" for i in range(1 + len(states))), ", ".join(states + ["p"] * peepholes)
    return f"{outputs} = {op}<hidden_size=5, {attributes}>(x, w, r, b, n, {operands})", inputs, weights, opset


CASES = {
    "transposed 2x2": conv_transpose("strides=[2,2]", (1, 8, 5, 6), (8, 4, 2, 2), opset=7),
    "transposed 3x3": conv_transpose("strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]", (2, 3, 5, 4), (3, 5, 3, 3)),
    "transposed dilated": conv_transpose(
        "strides=[3,1], dilations=[2,3], pads=[4,0,1,2], group=2", (1, 4, 4, 5), (4, 3, 3, 2)
    ),
    "transposed depthwise": conv_transpose("strides=[2,2], pads=[1,1,1,1], group=4", (1, 4, 3, 5), (4, 1, 4, 4)),
    "transposed with gaps": conv_transpose("strides=[4], output_padding=[3]", (2, 3, 5), (3, 2, 2)),
    "transposed same": conv_transpose('strides=[2,1,2], auto_pad="SAME_LOWER"', (1, 2, 3, 2, 3), (2, 2, 3, 2, 4)),
    "transposed to a shape": conv_transpose("strides=[2,3], output_shape=[8,11]", (1, 2, 4, 4), (2, 2, 3, 5)),
    "depthwise multiplier": ("y = Conv<group=3, pads=[1,0,1,2]>(x, w)", dict(x=(2, 3, 5, 6)), dict(w=(6, 1, 3, 3))),
    "grouped 3-D": ("y = Conv<group=2, strides=[1,2,1]>(x, w)", dict(x=(1, 4, 4, 5, 3)), dict(w=(6, 2, 2, 3, 2))),
    "pooling indices": (
        """y0, y1 = MaxPool<kernel_shape=[3,2], pads=[1,1,1,1], strides=[2,1], dilations=[1,2]>(x)
        y2, y3 = MaxPool<kernel_shape=[2,3], strides=[2,2], ceil_mode=1, storage_order=1>(x)
        top, at = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
        y4 = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(top, at)""",
        dict(x=np.float32(rng.integers(-3, 0, (2, 3, 6, 8)))),
    ),
    "norms": (
        """y0 = LpPool<p=3, kernel_shape=[2,3], pads=[1,0,0,1]>(x); y1 = GlobalLpPool<p=1>(x)
        y2 = LRN<size=5, alpha=0.5, beta=0.6>(x); y3 = LpNormalization<axis=1, p=1>(x); y4 = Hardmax<axis=2>(x)""",
        dict(x=(2, 7, 4, 5)),
        {},
        11,
    ),
    "col2im": (
        "y = Col2Im<strides=[2,1], dilations=[1,2], pads=[1,0,2,1]>(x, image, block)",
        dict(x=(2, 18, 20)),
        dict(image=[7, 6], block=[3, 2]),
    ),
    "resize": (
        variants(
            "Resize<#>(x, , , sizes)",
            'mode="cubic", coordinate_transformation_mode="align_corners"',
            'mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5, coordinate_transformation_mode="asymmetric"',
            'mode="linear", antialias=1',
            'mode="cubic", antialias=1, exclude_outside=1',
        ),
        dict(x=(1, 2, 23, 5)),
        dict(sizes=[1, 2, 4, 12]),
    ),
    "crop": (
        variants(
            'Resize<coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=7.0, mode="#">'
            "(x, roi, , sizes)",
            "linear",
            "nearest",
        ),
        dict(x=(1, 2, 6, 5)),
        dict(roi=np.float32([0, 0, -0.3, 0.1, 1, 1, 0.8, 1.3]), sizes=[1, 2, 8, 7]),
        13,
    ),
    "upsample 7": (
        variants('Upsample<mode="#", scales=[1.0,1.0,2.0,1.5]>(x)', "nearest", "linear"),
        dict(x=(1, 2, 3, 4)),
        {},
        7,
    ),
    "resize 10": (
        variants('Resize<mode="#">(x, s)', "nearest", "linear"),
        dict(x=(1, 2, 7, 4)),
        dict(s=np.float32([1, 1, 0.6, 2.5])),
        10,
    ),
    "attributes of opset 7": (
        """y0 = Pad<pads=[0,1,2,0,-1,1], value=1.5>(x); y1 = Pad<mode="reflect", pads=[0,2,0,1,1,3]>(x)
        y2 = Slice<starts=[1], ends=[-1], axes=[2]>(x); y3 = Clip<min=-0.5>(x); y4 = Softmax<axis=1>(x)
        y5, y6 = Split<axis=2, split=[1,3]>(x); y7 = ReduceSum<axes=[0,2], keepdims=0>(x); y8 = Dropout(x)
        y9 = BatchNormalization<spatial=0>(x, a, b, a, v)""",
        dict(x=(2, 3, 4)),
        dict(a=(3, 4), b=(3, 4), v=np.float32(rng.uniform(1, 2, (3, 4)))),
        7,
    ),
    "values from inputs": (
        "y0 = Pad(x, pads, fill); y1 = Trilu<upper=0>(x, k); y2 = OneHot<axis=0>(i, depth, values)",
        dict(x=(2, 3, 4), fill=2.5, k=-1, i=[[0, -1], [7, 2]], values=(2,)),
        dict(pads=[0, 1, -1, 0, 0, 2], depth=4),
    ),
    "einsum": (
        """y0 = Einsum<equation="bhqd,bhkd->bhkq">(a, b); y1 = Einsum<equation="...ij,...kj,ik->j...">(a, b, c)
        y2 = Einsum<equation="qk,ib">(c, d); y3 = Einsum<equation="ii,bhid->d">(d, a)
        y4 = Einsum<equation="...q,...q->...">(e, d); y5 = Einsum<equation="ii">(d)""",
        dict(a=(2, 3, 4, 5), b=(2, 3, 6, 5), c=(4, 6), d=(4, 4), e=(1, 4)),
    ),
    "grid sample": (
        variants(
            "GridSample<#>(x, grid)",
            'mode="linear"',
            'mode="cubic", padding_mode="reflection"',
        ),
        dict(x=(2, 3, 5, 6), grid=np.float32(rng.normal(0, 2, (2, 4, 7, 2)))),
    ),
    "stft": ("y = STFT(x, step, window)", dict(x=(2, 1500, 1)), dict(step=200, window=(1024,)), 17),
    "rnn": recurrent(
        "RNN", 'direction="bidirectional", activations=["LeakyRelu", "Softsign"], activation_alpha=[0.3]', 2, opset=7
    ),
    "gru": recurrent("GRU", 'direction="reverse", clip=0.8', 1),
    "gru as in PyTorch": recurrent("GRU", "linear_before_reset=1", 1),
    "lstm": recurrent("LSTM", 'direction="bidirectional", clip=0.9', 2, peepholes=True),
    "coupled lstm": recurrent(
        "LSTM",
        'input_forget=1, activations=["HardSigmoid", "Tanh", "Relu"], activation_alpha=[0.3], activation_beta=[0.4]',
        1,
        lengths=(0, 2, 1),
    ),
    "quantised": (
        """y0 = QuantizeLinear<axis=0>(x, s, z); y1 = DequantizeLinear<axis=-2>(y0, s, z)
        y2 = QuantizeLinear<block_size=4>(x, blocks); y3 = DequantizeLinear<block_size=4>(y2, blocks)
        y4, y5, y6 = DynamicQuantizeLinear(x); y7 = MatMulInteger(y4, w, y6, columns)""",
        dict(x=(3, 301)),
        dict(
            s=np.float32([0.01, 0.1, 0.03]),
            z=np.int8([-5, 0, 100]),
            blocks=np.float32(rng.uniform(0.01, 0.1, (3, 76))),
            w=integers(np.uint8, 301, 5),
            columns=integers(np.uint8, 5),
        ),
        21,
    ),
    "quantised convolution": (
        """y0 = ConvInteger<pads=[1,1,1,1], group=2>(x, w, zero, zero)
        y1 = QLinearConv<pads=[0,1,2,1], group=2, strides=[2,1]>(x, s, zero, w, each, zeros, s, zero, b)""",
        dict(x=integers(np.uint8, 2, 4, 5, 6)),
        dict(
            w=integers(np.uint8, 6, 2, 3, 3),
            zero=np.uint8(120),
            zeros=np.full(6, 131, np.uint8),
            s=0.5,
            each=np.float32(rng.uniform(1e-3, 3e-3, 6)),
            b=np.int32(rng.integers(-9999, 9999, 6)),
        ),
    ),
    "grouped attention": (
        """r = RotaryEmbedding<num_heads=4, interleaved=1>(q, cos, sin, at)
        y0, y1, y2 = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1, softcap=3.0>(r, k, v, , old_k, old_v)""",
        dict(
            q=(2, 5, 64),
            k=(2, 5, 32),
            v=(2, 5, 16),
            old_k=(2, 2, 3, 16),
            old_v=(2, 2, 3, 8),
            at=rng.integers(0, 9, (2, 5)),
        ),
        dict(cos=(9, 8), sin=(9, 8)),
        23,
    ),
    "one head": (
        "y = Attention(q, k, v, mask)",
        dict(q=(1, 1, 5, 16), k=(1, 1, 7, 16), v=(1, 1, 7, 16), mask=rng.random((5, 7)) < 0.7),
        {},
        23,
    ),
}
EVERYWHERE = ["grid sample", "quantised convolution"]
COMPILED = ["transposed dilated", "pooling indices", "norms", "attributes of opset 7", "values from inputs"]
COMPILED += ["coupled lstm", "grouped attention", "one head", "quantised"]


@pytest.mark.parametrize("name", sorted(CASES.keys() - EVERYWHERE - set(COMPILED)))
def test_lowering_of_constants(name):
    check_folded(*CASES[name])


@pytest.mark.parametrize("name", COMPILED)
def test_lowering(name):
    Case(*CASES[name]).check(BACKENDS["cpu"])


@pytest.mark.parametrize("name", EVERYWHERE)
def test_lowering_on_every_back_end(name, backend):
    Case(*CASES[name]).check(backend)


@pytest.mark.parametrize("name", ["grouped attention", "one head"])
def test_attention_never_stores_its_scores(name):
    templates = [template for template, *_ in Case(*CASES[name]).kernels("fp16")]
    assert templates.count("attention") == 1
    assert "contract" not in templates


def test_long_transforms_are_made_of_short_ones():
    """ONNX Runtime is too rough an oracle for a length that is no power of two."""
    pairs = np.random.default_rng(0).standard_normal((2, 6000, 2), np.float32)
    case = Case("y0 = DFT(x); y1 = DFT<inverse=1>(x, n)", {}, dict(x=pairs, n=2 * 521))
    x, outputs = pairs @ [1, 1j], read_model(case.model).to_graph({}).outputs
    for output, expected in zip(outputs, (np.fft.fft(x), np.fft.ifft(x, 2 * 521)), strict=True):
        assert_close(
            build.value_of(output.tensor), np.float32(np.stack([expected.real, expected.imag], -1)), FP32_ERROR
        )


def test_the_scale_of_a_dynamic_quantisation_survives_fp16():
    nodes = """h = MatMul(x, eye); q, step, zero = DynamicQuantizeLinear(h); total = MatMulInteger(q, w, zero)
        real = Cast<to=1>(total); scale = Mul(step, tiny); y = Mul(real, scale)"""
    weights = dict(eye=np.eye(16, dtype=np.float32), w=integers(np.uint8, 16, 8), tiny=2e-5)
    Case(nodes, dict(x=np.float32(integers(np.int8, 4, 16) / 64)), weights).check(BACKENDS["cpu"], "fp16")


def test_a_longer_sequence_needs_no_more_kernels():
    def kernels(steps):
        case = Case("y = LSTM<hidden_size=4>(x, w, r)", dict(x=(steps, 2, 3)), dict(w=(1, 16, 3), r=(1, 16, 4)))
        return len({launch.binary for launch in case.check(BACKENDS["cpu"]).launches})

    assert kernels(4000) <= kernels(40) < 25


def test_a_transposed_convolution_multiplies_no_zeros():
    case = Case(*conv_transpose("strides=[2,2], pads=[0,0,0,0]", (1, 16, 20, 20), (16, 8, 2, 2)))
    (sizes,) = (task.problem.sizes for task in case.tasks(named("sm_90")) if task.problem.template == "contract")
    assert math.prod(sizes) == 20 * 20 * (16 * 8 * 2 * 2)


@pytest.mark.parametrize(
    ("node", "error", "cause"),
    [
        ('Einsum<equation="abc->a">(x)', ModelError, "does not name 4 axes"),
        ('Einsum<equation="abcd->z">(x)', ModelError, "can't be its result"),
        ('Einsum<equation="aacd->c">(x)', ModelError, "differ"),
        ('GridSample<padding_mode="wrap">(x, x)', ModelError, "none of zeros, border, reflection"),
        ("ConvTranspose<group=0>(x, x)", ModelError, "groups"),
        ("QuantizeLinear(x, x)", ModelError, "scales"),
        ("LSTM(x, x, x)", ModelError, "three axes"),
        ("RoiAlign(x, x, i)", ModelError, "four coordinates"),
    ],
)
def test_an_invalid_node_is_refused_with_its_cause(node, error, cause):
    model = text_model("(float[2,3,4,5] x, int64[2] i) => (float y)", f"y = {node}", 20)
    with pytest.raises(error, match=cause):
        read_model(model).to_graph({"x": (2, 3, 4, 5), "i": (2,)})


def test_a_scatter_to_every_position_in_order_is_its_updates():
    inputs, everywhere = dict(x=(3, 4, 2), u=(3, 4, 2)), np.moveaxis(np.indices((3, 4)), 0, -1)
    for indices, buffers in (everywhere, 2), (everywhere[::-1], 3):
        case = Case("t = ScatterND(x, i, u); y = Neg(t)", inputs, dict(i=indices))
        (launch,) = case.check(BACKENDS["cpu"]).launches
        assert min(len(launch.arguments), 3) == buffers
