"""Matmuls, convolutions and attention that the specialised mainloops can take."""

import numpy as np

from tests.helpers.oracle import Case


def weights(*shape):
    return np.random.default_rng(1).normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)


def convolution(image, filters, attributes, tail="y = Relu(t)", **inputs):
    nodes = f"t = Conv<{attributes}>(x, w, b); {tail}"
    return Case(nodes, dict(x=image, **inputs), dict(w=weights(*filters), b=filters[:1]))


def layer(m, n, k, tail="u = Add(t, r); y = Relu(u)"):
    return Case(f"t = Gemm<transB=1>(a, w, b); {tail}", dict(a=(m, k), r=(m, n)), dict(w=weights(n, k), b=(n,)))


CASES = {
    "layer": lambda: layer(530, 128, 256),
    "bias alone": lambda: layer(1200, 256, 512, "y = Softmax(t)"),
    "late residual": lambda: layer(200, 80, 384, "u = Tanh(t); y = Add(u, r)"),
    "ragged": lambda: layer(131, 43, 200),
    "short vectors": lambda: layer(70, 180, 72),
    "two outputs": lambda: layer(70, 64, 512, "y1 = Add(t, r); y2 = Relu(y1); y3 = Mul(t, t)"),
    "batch": lambda: Case("t = Transpose<perm=[0,2,1]>(b); y = MatMul(a, t)", dict(a=(3, 70, 96), b=(3, 40, 96))),
    "3x3": lambda: convolution((2, 64, 9, 20), (32, 64, 3, 3), "pads=[1,1,1,1]"),
    "strided": lambda: convolution((3, 16, 13, 35), (48, 16, 3, 3), "pads=[1,0,0,1], strides=[2,2]"),
    "dilated": lambda: convolution((1, 48, 12, 19), (24, 48, 2, 3), "pads=[2,3,1,3], dilations=[2,3], strides=[1,3]"),
    "1-D": lambda: convolution((2, 24, 150), (16, 24, 5), "pads=[2,2]"),
    "3-D": lambda: convolution((2, 32, 4, 5, 6), (16, 32, 3, 1, 2), "pads=[1,0,0,1,0,1], strides=[2,1,1]"),
    "grouped": lambda: convolution((2, 48, 9, 11), (72, 16, 3, 3), "pads=[1,1,1,1], group=3"),
    "stem": lambda: convolution((2, 3, 21, 37), (16, 3, 3, 3), "pads=[1,1,1,1], strides=[2,2]"),
    "even stem": lambda: convolution((1, 3, 18, 40), (16, 3, 4, 4), "pads=[2,2,2,2], strides=[2,2]"),
    "wide stem": lambda: convolution((1, 3, 18, 40), (32, 3, 7, 7), "pads=[3,3,3,3], strides=[2,2]"),
}


def heads(queries, keys, head_dim, value_dim, tail="p = Softmax(t)", groups=2, weights=None, **inputs):
    """Heads lie side by side, as projections leave them."""
    nodes = f"""
        qh = Transpose<perm=[0,2,1,3]>(q); kh = Transpose<perm=[0,2,3,1]>(k); vh = Transpose<perm=[0,2,1,3]>(v)
        s = MatMul(qh, kh); t = Mul(s, scale); {tail}; y = MatMul(p, vh)"""
    shapes = dict(q=(2, queries, 2, head_dim), k=(2, keys, groups, head_dim), v=(2, keys, groups, value_dim))
    return Case(nodes, shapes | inputs, dict(scale=head_dim**-0.5, **weights or {}))


HEADS = {
    "plain": lambda: heads(150, 197, 64, 64),
    "masked": lambda: heads(70, 77, 32, 32, "u = Add(t, mask); p = Softmax(u)", mask=(2, 1, 70, 77)),
    "wide": lambda: heads(40, 100, 128, 80),
    "shared keys": lambda: heads(65, 20, 24, 48, groups=1),
}

FEATURES = {
    "plain": lambda s: s.pingpong_sets == s.cluster == 1 and not s.resident_weights,
    "ping-pong": lambda s: s.pingpong_sets == 2,
    "cooperative": lambda s: s.warpgroups > 1,
    "several wgmmas along M": lambda s: s.wgmmas_m > 1,
    "setmaxnreg": lambda s: s.roles.reallocates_registers,
    "resident weights": lambda s: s.resident_weights,
    "multicast": lambda s: s.multicast > 1,
    "split-K": lambda s: s.split_k > 1,
}
"""Of the schedules of the warp-specialised matmul."""
