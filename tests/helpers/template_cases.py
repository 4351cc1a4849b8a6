"""Small models that between them reach every template."""

import numpy as np

from tests.helpers.oracle import Case

ATTENTION = """
    kt = Transpose<perm=[0,1,3,2]>(k); s = MatMul(q, kt); scaled = Mul(s, scale); biased = Add(scaled, mask)
    p = Softmax(biased); y = MatMul(p, v)"""

CASES = {
    "map": lambda: Case(
        "t = Mul(a, b); u = Transpose<perm=[1,0,2]>(t); y = Add(u, c)", dict(a=(5, 9, 24), b=(9, 1), c=(24,))
    ),
    "map with a tail": lambda: Case("y = Sub(a, b)", dict(a=(1031,), b=(1031,))),
    "softmax": lambda: Case("t = Add(a, b); y = Softmax(t)", dict(a=(7, 200), b=(200,))),
    "norm of long rows": lambda: Case("y = LayerNormalization(x, w, b)", dict(x=(3, 4104)), dict(w=(4104,), b=(4104,))),
    "softmax across rows": lambda: Case("y = Softmax<axis=1>(x)", dict(x=(2, 37, 24))),
    "sum across rows": lambda: Case("y = ReduceSum(x, axes)", dict(x=(150, 40)), dict(axes=[0])),
    "pooling": lambda: Case(
        "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)", dict(x=(1, 16, 9, 11))
    ),
    "depthwise": lambda: Case("y = Conv<group=24, pads=[1,1,1,1]>(x, w)", dict(x=(1, 24, 6, 7)), dict(w=(24, 1, 3, 3))),
    "dilated depthwise": lambda: Case(
        "t = Conv<group=6, pads=[4,2,4,2], dilations=[2,1], strides=[1,2]>(x, w, b); y = Relu(t)",
        dict(x=(2, 6, 5, 24)),
        dict(w=(6, 1, 5, 5), b=(6,)),
    ),
    "transposing map": lambda: Case("t = Transpose<perm=[0,2,1]>(a); y = Sub(t, b)", dict(a=(3, 48, 20), b=(48,))),
    "matmul with an epilogue": lambda: Case(
        "t = Gemm<transB=1>(a, w, b); u = Add(t, r); y = Relu(u)",
        dict(a=(70, 136), r=(70, 96)),
        dict(w=(96, 136), b=(96,)),
    ),
    "ragged matmul": lambda: Case("y = MatMul(a, b)", dict(a=(2, 19, 37), b=(2, 37, 21))),
    "transposed operands": lambda: Case("y = Gemm<transA=1>(a, b)", dict(a=(72, 40), b=(72, 48))),
    "deep matmul": lambda: Case(
        "t = MatMul(a, w); y = Tanh(t)",
        dict(a=(20, 1024)),
        dict(w=np.random.default_rng(1).normal(0, 0.02, (1024, 32)).astype(np.float32)),
    ),
    "convolution": lambda: Case(
        "y = Conv<pads=[1,1,1,1], strides=[2,1]>(x, w, b)", dict(x=(2, 16, 9, 6)), dict(w=(24, 16, 3, 3), b=(24,))
    ),
    "stem": lambda: Case(
        "y = Conv<pads=[2,2,2,2], strides=[2,2]>(x, w)", dict(x=(1, 3, 14, 12)), dict(w=(16, 3, 5, 5))
    ),
    "attention": lambda: Case(
        ATTENTION, dict(q=(1, 2, 40, 32), k=(1, 2, 72, 32), v=(1, 2, 72, 32), mask=(1, 1, 1, 72)), dict(scale=0.17)
    ),
    "ragged attention": lambda: Case(
        ATTENTION, dict(q=(2, 1, 9, 20), k=(2, 1, 37, 20), v=(2, 1, 37, 12), mask=(9, 37)), dict(scale=0.2)
    ),
}
