"""Small networks with the structure of real ones, written as exporters write them."""

import numpy as np

from tests.helpers.oracle import Case

LOWEST = float(np.finfo(np.float32).min)


def _weights(**shapes):
    """Seeded, and scaled so that activations keep their size. Filters are [out, in, ...] and matrices [in, out]."""
    rng = np.random.default_rng(1)
    fans = {
        name: np.prod(shape[1:]) if len(shape) == 4 else shape[0] if len(shape) == 2 else 4
        for name, shape in shapes.items()
    }
    return {
        name: (rng.standard_normal(shape) / np.sqrt(fans[name])).astype(np.float32) for name, shape in shapes.items()
    }


def detector():
    """A stem, a split-and-concatenate block, a squeeze-excite gate, an upsampled skip, and two heads."""
    nodes = """
        c0 = Conv<strides=[2,2], pads=[1,1,1,1]>(image, w0, b0); s0 = Sigmoid(c0); stem = Mul(c0, s0)
        c1 = Conv(stem, w1); r1 = Relu(c1); left, right = Split<axis=1, num_outputs=2>(r1)
        c2 = Conv<pads=[1,1,1,1]>(right, w2); s2 = Sigmoid(c2); a2 = Mul(c2, s2); inner = Add(a2, right)
        block = Concat<axis=1>(left, right, inner)
        pooled = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(block)
        c3 = Conv<group=24, pads=[1,1,1,1]>(pooled, w3); deep = HardSwish(c3)
        mean = GlobalAveragePool(deep); c4 = Conv(mean, w4); gate = HardSigmoid(c4); gated = Mul(deep, gate)
        up = Resize(gated, "", scales); joined = Concat<axis=1>(up, stem); y0 = Conv(joined, w5)
        flat = Flatten(mean); logits = Gemm(flat, w6); y1 = Softmax(logits)"""
    weights = _weights(
        w0=(16, 3, 3, 3), b0=(16,), w1=(16, 16, 1, 1), w2=(8, 8, 3, 3), w3=(24, 1, 3, 3), w4=(24, 24, 1, 1),
        w5=(5, 40, 1, 1), w6=(24, 10),
    )  # fmt: skip
    return Case(nodes, dict(image=(2, 3, 16, 24)), weights | dict(scales=np.float32([1, 1, 2, 2])))


def _norm(x, y):
    return f"""
        {y}_m = ReduceMean<axes=[-1]>({x}); {y}_d = Sub({x}, {y}_m); {y}_p = Pow({y}_d, two)
        {y}_v = ReduceMean<axes=[-1]>({y}_p); {y}_e = Add({y}_v, epsilon); {y}_s = Sqrt({y}_e)
        {y}_n = Div({y}_d, {y}_s); {y}_g = Mul({y}_n, gain); {y} = Add({y}_g, bias)"""


def _head(name, order):
    return f"""
        {name}_m = MatMul(h0, w{name}); {name}_b = Add({name}_m, bias); {name}_r = Reshape({name}_b, heads)
        {name} = Transpose<perm={order}>({name}_r)"""


def encoder():
    """One BERT layer after its embedding, with int64 tokens and a padded mask."""
    nodes = f"""
        words = Gather(table, ids) {_norm("words", "h0")}
        keep = Cast<to=9>(mask); keep4 = Unsqueeze(keep, middle); penalty = Where(keep4, zero, lowest)
        {_head("q", [0, 2, 1, 3])} {_head("k", [0, 2, 3, 1])} {_head("v", [0, 2, 1, 3])}
        qs = Mul(q, half); ks = Mul(k, half); scores = MatMul(qs, ks); masked = Add(scores, penalty)
        p = Softmax<axis=-1>(masked); bad = IsNaN(p); clean = Where(bad, zero, p); mixed = MatMul(clean, v)
        back = Transpose<perm=[0,2,1,3]>(mixed); merged = Reshape(back, hidden)
        o = MatMul(merged, wo); ob = Add(o, bias); r1 = Add(ob, h0) {_norm("r1", "h1")}
        u = MatMul(h1, up); ud = Div(u, root2); ue = Erf(ud); u1 = Add(ue, one); ux = Mul(u, u1); g = Mul(ux, half)
        d = MatMul(g, down); r2 = Add(d, h1) {_norm("r2", "y")}"""
    rng = np.random.default_rng(2)
    feeds = dict(ids=rng.integers(0, 50, (2, 11)), mask=(np.arange(11) < [[11], [6]]).astype(np.int64))
    weights = _weights(
        table=(50, 32), wq=(32, 32), wk=(32, 32), wv=(32, 32), wo=(32, 32), up=(32, 64), down=(64, 32), bias=(32,)
    )
    weights |= dict(
        gain=rng.uniform(0.5, 1.5, 32).astype(np.float32), heads=[0, 0, 2, 16], hidden=[0, 0, 32], middle=[1, 2]
    )
    weights |= dict(zero=0.0, half=0.5, one=1.0, two=2.0, root2=2**0.5, epsilon=1e-12, lowest=LOWEST)
    return Case(nodes, feeds, weights, opset=17)
