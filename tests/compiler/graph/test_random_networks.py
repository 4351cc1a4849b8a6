"""Seeded random convolutional networks, with each costed rewrite made however small the tensors are."""

import random

import numpy as np
import pytest

from tests.helpers.ranged import RangedCase
from trivet.compiler.graph import fusion
from trivet.compiler.graph.passes import long_rows, operands, upsampling

EAGER = {
    long_rows: dict(_LONG_ROW=16, _LONG_NORM=8, _PIECE=8, _PIXELS=(3,), _FEW_ROWS=10**6),
    operands: dict(_LAUNCH=0, _COPIED_ELEMENT=0),
    upsampling: dict(_LEAST_FILTERS=1),
    fusion: dict(_MOST_RECOMPUTED=0),
}
CHANNELS = [3, 8, 12, 13, 16, 24, 32]


class RandomNetwork:
    """Each step maps an image to another. `scale` is how many times the input's size the image is."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.nodes, self.weights, self.earlier = [], {}, []
        self.channels, self.scale, x = 8, 1, "x"
        self.ranges = dict(n=(1, 2), h=(2, 5), w=(2, 7)) if seed % 2 else {}
        self.inputs = dict(x=("n", 8, "h", "w") if self.ranges else (2, 8, 4, 6))
        steps = [self.grouped, self.depthwise, self.batch_norm, self.group_norm, self.upsample, self.border]
        steps += [self.pixel_shuffle, self.rotate, self.join, self.residual, self.gate, self.tokens, self.attention]
        for step in self.random.choices(steps, k=5):
            x = self.conv(x) if x == "x" or self.random.random() < 0.6 else x
            self.earlier.append((x, self.channels, self.scale))
            x = step(x)
        self.nodes += [f"y0 = Identity({self.conv(x)})", f"y1 = Identity({self.random.choice(self.earlier)[0]})"][
            : self.random.choice([1, 1, 2])
        ]

    def node(self, op, *operands):
        names = [x if isinstance(x, str) else self.weight(x) for x in operands]
        self.nodes.append(f"t{len(self.nodes)} = {op}({', '.join(names)})")
        return f"t{len(self.nodes) - 1}"

    def weight(self, value):
        self.weights[name := f"w{len(self.weights)}"] = value
        return name

    def normal(self, *shape):
        return np.random.default_rng(len(self.weights)).normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)

    def divisor(self):
        return self.random.choice([n for n in (1, 2, 3, 4, 8) if self.channels % n == 0])

    def conv(self, x, groups=1, channels=None, taps=None):
        taps, depth = taps or self.random.choice([1, 3]), self.channels // groups
        self.channels = channels or self.random.choice(CHANNELS)
        op = f"Conv<group={groups}, pads={[taps // 2] * 4}>"
        y = self.node(op, x, self.normal(self.channels, depth, taps, taps), self.normal(self.channels))
        return self.node(self.random.choice(["Identity", "Identity", "Tanh", "LeakyRelu"]), y)

    def grouped(self, x):
        return self.conv(x, self.divisor(), self.channels)

    def depthwise(self, x):
        return self.conv(x, self.channels, self.channels, 3)

    def batch_norm(self, x):
        gamma, mean = self.normal(self.channels), self.normal(self.channels)[::-1]
        return self.node("BatchNormalization", x, gamma, mean, mean, 1 + gamma**2)

    def group_norm(self, x):
        ones = np.ones(groups := self.divisor(), np.float32)
        rows = self.node("InstanceNormalization<epsilon=0.1>", self.node("Reshape", x, [0, groups, -1]), ones, 0 * ones)
        return self.node("Mul", self.node("Reshape", rows, self.node("Shape", x)), self.normal(self.channels, 1, 1))

    def upsample(self, x):
        if self.scale > 2:
            return x
        self.scale *= 2
        return self.conv(self.node("Resize", x, '""', np.float32([1, 1, 2, 2])), taps=3)

    def border(self, x):
        mode, before = self.random.choice(["constant", "edge"]), self.random.choices([0, 1, 2], k=2)
        padded = self.node(f'Pad<mode="{mode}">', x, [0, 0, *before, 0, 0, 2 - before[0], 2 - before[1]])
        return self.node("Conv", padded, self.normal(self.channels, self.channels, 3, 3))

    def pixel_shuffle(self, x):
        if self.scale > 2:
            return x
        x, self.channels, self.scale = self.conv(x, channels=64), 16, 2 * self.scale
        return self.node(f'DepthToSpace<blocksize=2, mode="{self.random.choice(["CRD", "DCR"])}">', x)

    def rotate(self, x):
        axis, cut = self.random.choice([(1, self.channels // 2), (2, 1), (3, -1)])
        tail, head = (self.node("Slice", x, [start], [end], [axis]) for start, end in ((cut, 999), (0, cut)))
        return self.node(f"Concat<axis={axis}>", self.node(self.random.choice(["Identity", "Neg"]), tail), head)

    def join(self, x):
        other, channels, _ = self.random.choice([each for each in self.earlier if each[2] == self.scale])
        self.channels += channels
        return self.node("Concat<axis=1>", other, x)

    def residual(self, x):
        channels = self.channels
        return self.node("Add", x, self.conv(self.conv(x), channels=channels))

    def gate(self, x):
        pooled = self.node("ReduceMean", self.node("Mul", x, x), self.random.choice([[2, 3], [1], [2]]))
        return self.node("Mul", x, self.node("Erf", pooled))

    def tokens(self, x):
        rows = self.node("Transpose<perm=[0,2,1]>", self.node("Reshape", x, [0, 0, -1]))
        rows = self.node("LayerNormalization<epsilon=0.1>", rows, self.normal(self.channels))
        mixed = self.node(
            "Transpose<perm=[0,2,1]>", self.node("MatMul", rows, self.normal(self.channels, self.channels))
        )
        return self.node("Add", x, self.node("Reshape", mixed, self.node("Shape", x)))

    def attention(self, x):
        planes = self.node("Reshape", self.node("Tanh", x), [0, 0, -1])
        transposed = self.node("Transpose<perm=[0,2,1]>", planes)
        if self.random.random() < 0.5:
            weights = self.node("Softmax", self.node("Mul", self.node("MatMul", transposed, planes), 0.1))
            mixed = self.node("MatMul", planes, self.node("Transpose<perm=[0,2,1]>", weights))
        else:
            mixed = self.node("MatMul", self.node("Mul", self.node("MatMul", planes, transposed), 0.01), planes)
        return self.node("Reshape", mixed, self.node("Shape", x))

    def check(self, backend, precision):
        case = RangedCase("\n".join(self.nodes), self.inputs, self.ranges, self.weights)
        if self.ranges:
            case.check(backend, case.draw(0, 2), precision)
        else:
            case.at().check(backend, precision)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.dealt(4)
def test_random_network(backend, seed, monkeypatch):
    for module, limits in EAGER.items():
        for name, value in limits.items():
            monkeypatch.setattr(module, name, value)
    RandomNetwork(seed).check(backend, "fp16" if seed % 4 < 2 else None)
