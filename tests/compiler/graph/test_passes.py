"""The passes that only rearrange work: what they change, what they must leave, and that the answers stay."""

import numpy as np
import pytest

from tests.helpers.backends import BACKENDS
from tests.helpers.oracle import Case
from trivet.targets import named

CPU, HOPPER = BACKENDS["cpu"], BACKENDS["sm_90"]


def sizes(case, template, precision=None):
    return [task.problem.sizes for task in case.tasks(named("sm_90"), precision) if task.problem.template == template]


READ = "; y0 = Softmax(a); y1 = Softmax(b)"
SIBLINGS = {  # Each with how many matmuls it should take.
    "bare": (1, "a = MatMul(x, w); b = MatMul(x, v)" + READ),
    "of different widths": (1, "a = MatMul(x, w); b = MatMul(x, narrow)" + READ),
    "like epilogues": (1, "p = Gemm(x, w, c); a = Mul(p, two); q = Gemm(x, v, d); b = Mul(q, three)" + READ),
    "constants by head": (
        1,
        "p = MatMul(x, w); h = Reshape(p, heads); a = Sub(by_head, h); q = MatMul(x, v); t = Sub(d, q)"
        "; b = Transpose(t)" + READ,
    ),
    "unlike epilogues": (2, "p = MatMul(x, w); a = Relu(p); q = MatMul(x, v); b = Tanh(q)" + READ),
    "operands the other way round": (2, "p = MatMul(x, w); a = Sub(p, c); q = MatMul(x, v); b = Sub(c, q)" + READ),
    "constants by row": (2, "p = MatMul(x, w); a = Add(p, by_row); q = MatMul(x, v); b = Add(q, by_row)" + READ),
    "another operand": (2, "a = MatMul(x, w); b = MatMul(z, v)" + READ),
    "an odd width": (2, "a = MatMul(x, odd); b = MatMul(x, v)" + READ),
    "one is an output": (2, "a = MatMul(x, w); b = MatMul(x, v); y2 = Identity(b)" + READ),
    "an output on the way": (2, "y2 = MatMul(x, w); a = Relu(y2); q = MatMul(x, v); b = Relu(q)" + READ),
    "a gate": (2, "a = MatMul(x, w); b = MatMul(x, v); y = Mul(a, b)"),
    "joined": (2, "a = MatMul(x, w); b = MatMul(x, v); y = Concat<axis=0>(a, b)"),
}


@pytest.mark.parametrize("name", SIBLINGS)
def test_sibling_matmuls(name):
    count, nodes = SIBLINGS[name]
    weights = dict(w=(7, 16), v=(7, 16), narrow=(7, 8), odd=(7, 5), c=(16,), d=(16,), by_head=(2, 1), by_row=(5, 1))
    case = Case(nodes, dict(x=(5, 7), z=(5, 7)), weights | dict(two=2.0, three=3.0, heads=[5, 2, 8]))
    assert len(sizes(case, "contract")) == count
    if count == 1:
        case.check(CPU)


def test_an_expanded_mask_is_converted_once_though_its_stages_are_outputs():
    nodes = """y0 = Expand(mask, shape); f = Cast<to=1>(y0); y1 = Sub(one, f); p = Mul(y1, rows)
        s = Add(x, p); y2 = Softmax(s); t = Add(z, p); y3 = Softmax(t)"""
    weights = dict(shape=[2, 5, 7], one=1.0, rows=np.tile(-np.arange(7, dtype=np.float32), (5, 1)))
    case = Case(nodes, dict(mask=np.tri(2, 7, 3, np.int64)[:, None], x=(2, 5, 7), z=(2, 5, 7)), weights)
    case.check(CPU)
    assert sorted(sizes(case, "map")) == [(14,), (70,), (70,)]


def test_what_only_looks_like_a_broadcast_is_kept():
    nodes = """r = Resize(x, "", scales); y0 = Add(r, nearly); y1 = Div(x, zeros)"""
    nearly = np.ones((4, 6), np.float32)
    nearly[3, 5] = 2
    zeros = np.float32([[0.0], [-0.0]])
    Case(nodes, dict(x=(2, 3)), dict(scales=np.float32([2, 2]), nearly=nearly, zeros=zeros)).check(CPU)


FEW_CHANNELS = [
    ("strides=[2,2], pads=[3,3,3,3]", (1, 3, 13, 11), (8, 3, 7, 7)),
    ("strides=[2,2], pads=[0,0,1,1]", (2, 1, 9, 10), (5, 1, 3, 3)),
    ("strides=[1,2], pads=[2,5,0,4]", (1, 4, 3, 1), (16, 4, 2, 4)),
    ("strides=[2,2], dilations=[1,2], pads=[1,1,1,1]", (1, 5, 7, 9), (8, 5, 3, 3)),
    ("strides=[4,3]", (2, 3, 8, 9), (8, 3, 4, 3)),
]


@pytest.mark.parametrize(("attributes", "image", "filters"), FEW_CHANNELS)
def test_convolutions_of_few_channels(attributes, image, filters):
    Case(f"y = Conv<{attributes}>(x, w)", dict(x=image), dict(w=filters)).check(HOPPER, "fp16")


def test_an_image_of_few_channels_that_is_also_an_output():
    attributes, image, filters = FEW_CHANNELS[0]
    Case(f"y0 = Tanh(x); y1 = Conv<{attributes}>(y0, w)", dict(x=image), dict(w=filters)).check(HOPPER, "fp16")


def test_attention_writes_its_heads_side_by_side_and_can_still_be_an_output():
    nodes = """s = MatMul(q, k); p = Softmax(s); y0 = MatMul(p, v); t = Transpose<perm=[0,2,1,3]>(y0)
        r = Reshape(t, hidden); y1 = MatMul(r, w)"""
    case = Case(nodes, dict(q=(2, 3, 5, 8), k=(2, 3, 8, 9), v=(2, 3, 9, 8)), dict(hidden=[2, 5, 24], w=(24, 7)))
    assert [launch.template for launch in case.check(HOPPER, "fp16").launches][-2:] == ["attention", "contract"]


@pytest.mark.parametrize(("shape", "to"), [((3, 48, 1, 7), 10), ((5, 3, 2, 32), 1), ((17, 2, 3, 19), 7)])
def test_a_transposing_map_of_any_size_and_width(shape, to):
    nodes = f"t = Transpose<perm=[2,0,3,1]>(x); y0 = Cast<to={to}>(t); y1 = Neg(t)"
    x = np.random.default_rng(0).integers(-999, 999, shape).astype(np.float16 if to == 1 else np.float32)
    Case(nodes, dict(x=x)).check(HOPPER)


@pytest.mark.parametrize(
    ("op", "image", "filters"),
    [
        ("Conv<group=5, pads=[0,3], strides=[3]>(x, w)", (2, 5, 17), (5, 1, 4)),
        ("Conv<group=4, pads=[1,0,1,0,1,1]>(x, w)", (1, 4, 3, 4, 5), (4, 1, 2, 3, 2)),
        ("Conv<group=3, pads=[1,1,1,1]>(x, w)", (1, 3, 5, 7), (6, 1, 3, 3)),
    ],
)
def test_depthwise_geometry(op, image, filters):
    Case(f"y0 = {op}; y1 = Relu(y0)", dict(x=image), dict(w=filters)).check(HOPPER, "fp16")
