"""The quantised ops. Integer results must be ONNX Runtime's exactly."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from tests.helpers.backends import Cpu
from tests.helpers.microsoft import Filled, Model, below, floats, integers

U8, I8 = np.uint8, np.int8


def unsigned(*shape):
    return below(256, *shape, dtype=U8)


def signed(*shape):
    return Filled(shape, lambda rng, shape, _: rng.integers(-128, 128, shape), I8)


def scales(*shape):
    return abs(floats(*shape, deviation=0.01)) + np.float32(0.002)


def weights(*shape):
    """Of 7 bits, since without VNNI ONNX Runtime's sums of two products saturate."""
    return integers(-64, 64, *shape, dtype=I8)


def parameters(dtype):
    middle = 128 * (dtype is U8)
    zeros = dict(az=dtype(middle - 9), bz=dtype(middle + 20), z=dtype(middle + 3))
    return zeros | dict(sa=0.03137, sb=0.01913, sc=0.04271, fine=1 / 256, odd=0.00537, least=dtype(middle - 128))


POINTWISE = """y1 = @QLinearAdd(a, sa, az, b, sb, bz, sc, z); y2 = @QLinearMul(a, sa, az, b, sb, bz, sc, z)
    y3 = @QLinearSigmoid(a, sa, az, fine, least); y4 = @QLinearLeakyRelu<alpha=0.2>(a, sa, _, sc, _)
    y5 = @QLinearConcat<axis=-1>(sc, z, a, sa, az, a, sc, z)
    c = Greater(a, b); y6 = @QLinearWhere(c, a, sa, az, b, sb, bz, sc, z)
    f = @DequantizeLinear(a, sa, az); y7 = @QuantizeLinear(f, sc, z)"""


def blocks(bits, k, block=16, n=8):
    count = -(-k // block)
    return dict(
        w=integers(0, 256, n, count, block * bits // 8, dtype=U8),
        scale=scales(n * count),
        packed=integers(0, 256, n, -(-count * bits // 8), dtype=U8),
        whole=floats(n, count) + 2 ** (bits - 1),
        bias=(n,),
        groups=integers(0, count, k, dtype=np.int32),
    )


def n_bits(bits, k, *operands):
    node = f"@MatMulNBits<K={k}, N=8, bits={bits}, block_size=16>"
    nodes = "; ".join(f"y{i} = {node}(x, w, scale {each})" for i, each in enumerate(operands))
    return Model(nodes, dict(x=("b", "s", k)), blocks(bits, k))


def indices(limit):
    return Filled(("b", "s"), lambda rng, shape, _: rng.integers(-limit, limit, shape), np.int64)


MODELS = {
    "pointwise uint8": Model(POINTWISE, dict(a=unsigned("b", "s", 8), b=unsigned("s", 1)), parameters(U8)),
    "pointwise int8": Model(POINTWISE, dict(a=signed("b", "s", 8), b=signed(8)), parameters(I8)),
    "softmax": Model(
        """y1 = @QLinearSoftmax<opset=13, axis=1>(a, sa, az, fine, least)
        y2 = @QLinearSoftmax<opset=11, axis=1>(a, sa, az, odd, least)""",
        dict(a=unsigned("b", "s", 4)),
        parameters(U8),
    ),
    "pooling": Model(
        """y1 = @QLinearGlobalAveragePool(a, sa, az, sb, z)
        y2 = @QLinearGlobalAveragePool<channels_last=1>(a, sa, az, sb, z)
        y3 = @QLinearAveragePool<kernel_shape=[3,2], pads=[1,0,1,1], strides=[1,2]>(a, sa, az, sb, z)
        y4 = @QLinearAveragePool<kernel_shape=[1,3], channels_last=1>(a, sa, az, sb, z)
        y5 = @NhwcMaxPool<kernel_shape=[1,2], strides=[1,2]>(a)""",
        dict(a=unsigned("b", "s", 5, 6)),
        parameters(U8),
    ),
    "mean": Model(
        "y = @QLinearReduceMean<axes=[1], keepdims=0>(a, sa, az, sb, z)",
        dict(a=unsigned("b", "s", 5)),
        parameters(U8) | dict(axes=[1]),
        meaning="f = DequantizeLinear(a, sa, az); m = ReduceMean<keepdims=0>(f, axes); y = QuantizeLinear(m, sb, z)",
    ),
    "convolution": Model(
        "y = @QLinearConv<channels_last=1, pads=[1,1,1,1]>(a, sa, az, w, ws, wz, sc, z, c)",
        dict(a=unsigned("b", "s", 5, 4)),
        parameters(U8) | dict(w=weights(8, 4, 3, 3), ws=scales(8), wz=I8(0), c=integers(-99, 99, 8, dtype=np.int32)),
    ),
    "gemm": Model(
        """y1 = @QGemm<transB=1, alpha=0.5>(a, sa, az, w, ws, wz, c, sc, z)
        y2 = @QGemm<transA=1>(a, sa, az, a, sb, bz)""",
        dict(a=unsigned("s", 12)),
        parameters(U8) | dict(w=weights(8, 12), ws=scales(8), wz=weights(8), c=integers(-999, 999, 8, dtype=np.int32)),
    ),
    "dynamic": Model(
        """y1 = @DynamicQuantizeMatMul(x, w, ws, wz, bias); y2 = @DynamicQuantizeMatMul(x, w, sb)
        y3 = @MatMulIntegerToFloat(a, w, sa, ws, az, wz, bias)""",
        dict(x=("b", "s", 12), a=unsigned("b", "s", 12)),
        parameters(U8) | dict(w=weights(12, 8), ws=scales(8), wz=weights(8), bias=(8,)),
    ),
    "lstm": Model(
        """y1, y2, y3 = @DynamicQuantizeLSTM<hidden_size=6, direction="bidirectional">
        (x, w, r, bias, _, h, h, peepholes, ws, wz, rs, rz)""",
        dict(x=("s", "b", 10), h=(2, "b", 6)),
        dict(w=weights(2, 10, 24), r=weights(2, 6, 24), bias=(2, 48), peepholes=(2, 18))
        | dict(ws=scales(2, 24), wz=np.zeros((2, 24), I8), rs=scales(2), rz=I8([0, 0])),
        (dict(b=2, s=3), dict(b=1, s=11), dict(b=1, s=1)),
    ),
    "embeddings": Model(
        """y1, y2 = @QEmbedLayerNormalization(ids, _, words, places, _, gamma, gamma, mask,
        sa, sb, _, sc, sa, az, bz, _, z, bz)""",
        dict(ids=below(50, "b", "s"), mask=below(2, "b", "s")),
        parameters(U8)
        | {
            name: integers(0, 256, *shape, 8, dtype=U8)
            for name, shape in dict(words=[50], places=[9], gamma=[]).items()
        },
    ),
    "2 bits": n_bits(2, 80, "", ", packed"),
    "4 bits": n_bits(4, 40, "", ", packed, _, bias", ", whole"),
    "4 bits, reordered": n_bits(4, 48, ", _, groups"),
    "8 bits": n_bits(8, 32, "", ", packed"),
    "gather of packed bytes": Model(
        """y1 = @GatherBlockQuantized<block_size=16>(table, i, scale)
        y2 = @GatherBlockQuantized<block_size=16>(table, i, scale, zeros)
        y3 = @GatherBlockQuantized<block_size=32, bits=2>(table, i, scale)
        y4 = @GatherBlockQuantized<block_size=16, bits=8>(table, i, pairs, zeros)""",
        dict(i=indices(20)),
        dict(table=integers(0, 256, 20, 24, dtype=U8), zeros=integers(0, 256, 20, 2, dtype=U8))
        | dict(scale=scales(20, 3), pairs=scales(20, 2)),
    ),
    "gather of 4-bit types": Model(
        """y1 = @GatherBlockQuantized<block_size=16>(signed, i, scale, zeros)
        y2 = @GatherBlockQuantized<block_size=16, gather_axis=1>(unsigned, i, scale)
        d = DequantizeLinear<axis=1, block_size=16>(signed, scale, zeros); y3 = Add(d, x)""",
        dict(i=indices(40), x=("b", 1, 1)),  # Some are out of range.
        dict(signed=integers(-8, 8, 21, 35, dtype=ml_dtypes.int4), zeros=integers(-8, 8, 21, 3, dtype=ml_dtypes.int4))
        | dict(unsigned=integers(0, 16, 21, 35, dtype=ml_dtypes.uint4), scale=scales(21, 3)),
        opset=21,
    ),
}
RANGED = "dynamic", "4 bits"


def test_exact_shapes(model):
    model.check(Cpu())


def test_run_time_axes(ranged):
    ranged.check_ranges(Cpu())


@pytest.mark.dealt(4)
def test_every_back_end(backend):
    MODELS["gather of packed bytes"].check(backend)


def test_reordered_weights_take_their_groups_zero_points():
    """ONNX Runtime's kernel for the CPU drops packed zero points here, so the oracle is the definition."""
    given = blocks(4, 48)
    numbers, zeros = (np.stack([x & 15, x >> 4], -1).reshape(8, -1) for x in (given["w"], given["packed"]))
    plain = (numbers - zeros.astype(np.float32)[:, given["groups"]]) * given["scale"].reshape(8, 3)[:, given["groups"]]
    model = n_bits(4, 48, ", packed, groups")
    replace(model, weights=given | dict(plain=plain.T), meaning="y0 = MatMul(x, plain)").check(Cpu())
