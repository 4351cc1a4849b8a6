"""Norms, activations, and fused products and convolutions."""

import numpy as np
import pytest

from tests.helpers.backends import Cpu
from tests.helpers.microsoft import Model, below, floats

X, IMAGE = ("b", "s", 24), ("b", "s", 5, 24)
AFFINE = dict(gamma=(24,), beta=floats(24)[::-1], bias=floats(25)[1:])

_GROUP_NORM = """first = Transpose<perm=[0,3,1,2]>({}); grouped = Reshape(first, groups)
    unit = InstanceNormalization(grouped, ones, zeros); shape = Shape(first); back = Reshape(unit, shape)
    last = Transpose<perm=[0,2,3,1]>(back); scaled = Mul(last, gamma); shifted = Add(scaled, beta)"""
_GROUPS = AFFINE | dict(groups=[0, 4, -1], ones=np.ones(4, np.float32), zeros=np.zeros(4, np.float32), middle=[1, 2])

MODELS = {
    "activations": Model(
        """y1 = @Gelu(x); y2 = @BiasGelu(x, bias); y3 = @FastGelu(x); y4 = @FastGelu(x, bias); y5 = @QuickGelu(x)
        y6 = @QuickGelu<alpha=1.0>(x)""",
        dict(x=X),
        AFFINE,
    ),
    "diffusion's activations": Model(
        "y1 = @BiasSplitGelu(x, bias); y2 = @BiasAdd(x, bias, skip)",
        dict(x=X, skip=X),
        AFFINE,
        meaning="""t = Add(x, bias); a, b = Split<axis=2, num_outputs=2>(t); g = Gelu(b); y1 = Mul(a, g)
        y2 = Add(t, skip)""",
    ),
    "skip": Model(
        """y1, y2, y3, y4 = @SkipLayerNormalization<epsilon=0.1>(x, skip, gamma, beta, bias)
        y5 = @SkipLayerNormalization(x, shared, gamma)""",
        dict(x=X, skip=X, shared=("s", 24)),
        AFFINE,
    ),
    "simplified": Model(
        """y1, y2, y3, y4 = @SkipSimplifiedLayerNormalization(small, small, gamma, tiny)
        y5, y6 = SimplifiedLayerNormalization(small, gamma); y7 = SimplifiedLayerNormalization<axis=2>(image, plane)
        small = Mul(x, milli)""",
        dict(x=X, image=IMAGE),
        AFFINE | dict(plane=(5, 24), milli=1e-3, tiny=floats(24, deviation=1e-3)),
    ),
    "embeddings": Model(
        """y1, y2, y3 = @EmbedLayerNormalization(ids, kinds, words, places, segments, gamma, beta, mask)
        y4, y5 = @EmbedLayerNormalization<epsilon=0.1>(ids, _, words, places, _, gamma, beta, _, at)""",
        dict(ids=below(50, "b", "s"), kinds=below(2, "b", "s"), mask=below(2, "b", "s"), at=below(12, 1, "s")),
        AFFINE | dict(words=(50, 24), places=(12, 24), segments=(2, 24)),
    ),
    "group norm": Model(
        """y1 = @GroupNorm<groups=4, activation=0>(x, gamma, beta); first = Transpose<perm=[0,3,1,2]>(x)
        y2 = @GroupNorm<groups=4, activation=0, channels_last=0>(first, gamma, beta)""",
        dict(x=IMAGE),
        _GROUPS,
        meaning=_GROUP_NORM.format("x") + "; y1 = Identity(shifted); y2 = Transpose<perm=[0,3,1,2]>(shifted)",
    ),
    "skip and group norm": Model(
        "y2, y1 = @SkipGroupNorm<groups=4, activation=1>(x, gamma, beta, skip, bias)",
        dict(x=IMAGE, skip=("b", 24)),
        _GROUPS,
        meaning="wide = Unsqueeze(skip, middle); y1 = Sum(x, wide, bias); "
        + _GROUP_NORM.format("y1")
        + "; gate = Sigmoid(shifted); y2 = Mul(shifted, gate)",
    ),
    "convolutions": Model(
        """y1 = @FusedConv<activation="Relu", pads=[1,1,1,1]>(x, f, bias, x)
        y2 = @FusedConv<activation="Clip", activation_params=[0.0,6.0], group=8, auto_pad="SAME_UPPER">(x, depthwise)
        y3 = @FusedConv<activation="HardSigmoid", activation_params=[0.1,0.4], strides=[2,2]>(x, point, bias)
        y4 = @FusedConv<activation="LeakyRelu", activation_params=[0.3]>(x, point)""",
        dict(x=("b", 8, "s", 6)),
        dict(f=(8, 8, 3, 3), depthwise=(8, 1, 3, 3), point=(8, 8, 1, 1), bias=(8,)),
    ),
    "channels last": Model(
        "y = @NhwcConv<pads=[1,0,1,0]>(x, f, bias)",
        dict(x=IMAGE),
        dict(f=(8, 3, 2, 24), bias=(8,)),
        meaning="""a = Transpose<perm=[0,3,1,2]>(x); g = Transpose<perm=[0,3,1,2]>(f)
        c = Conv<pads=[1,0,1,0]>(a, g, bias); y = Transpose<perm=[0,2,3,1]>(c)""",
    ),
    "gemm": Model(
        """y1 = @FusedGemm<activation="LeakyRelu", activation_alpha=0.2, transB=1, beta=0.5>(x, w, bias)
        y2 = @FusedGemm<activation="HardSigmoid", activation_alpha=0.02, activation_beta=0.4, transA=1>(x, x)""",
        dict(x=("s", 24)),
        dict(w=(16, 24), bias=(16,)),
    ),
    "matmul": Model(
        """y1 = @FusedMatMul<alpha=0.5, transB=1>(x, x); y2 = @FusedMatMul<transA=1>(x, x)
        y3 = @FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(image, image)
        y4 = @FusedMatMul<transB=1>(x, gamma)""",
        dict(x=X, image=IMAGE),
        AFFINE,
    ),
}
RANGED = "embeddings", "matmul"


def test_exact_shapes(model):
    model.check(Cpu())


def test_run_time_axes(ranged):
    ranged.check_ranges(Cpu())


@pytest.mark.dealt(4)
def test_every_back_end(backend):
    MODELS["skip"].check(backend)


def test_a_bias_a_gelu_and_a_residual_go_in_their_matmuls():
    nodes = """t = MatMul(x, w); u = @FastGelu(t, bias); v = MatMul(u, w)
        y = @SkipLayerNormalization(v, x, gamma, beta, bias)"""
    layer = Model(nodes, dict(x=X), AFFINE | dict(w=(24, 24)))
    assert [template for template, *_ in layer.at(layer.sizes[0]).kernels()] == ["contract", "contract", "reduce"]
