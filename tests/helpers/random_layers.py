"""Seeded layers of every template, at awkward sizes. They are only lowered, so they may be far too large to run."""

from dataclasses import dataclass, field

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper, parser

from tests.helpers.microsoft import spelt
from tests.helpers.packed import n_bits_weights
from trivet.compiler.frontend import read_model
from trivet.compiler.frontend.axes import lower_ranges
from trivet.compiler.pipeline import _tasks_by_block
from trivet.runtime.artifact import Axis

SIZES = 1, 2, 3, 5, 8, 12, 16, 17, 24, 32, 40, 48, 64, 72, 80, 96, 100, 128, 192, 250, 256, 384, 512, 768, 1000, 1024
LENGTHS = *SIZES[::2], 1, 4, 2048, 4096, 5001, 32768
HEADS = 1, 8, 20, 32, 40, 63, 64, 80, 96, 127, 128, 160, 191, 192, 255, 256, 320, 512


@dataclass
class Layer:
    """As a `Case`, without an answer. The inputs have one type, and so have the weights that are given as shapes."""

    nodes: str
    inputs: dict
    weights: dict = field(default_factory=dict)
    dtype: str = "float32"
    varying: tuple = ()  # The places of the axis that may be a run-time one.

    def model(self):
        graph = parser.parse_graph(f"layer () => () {{ {spelt(self.nodes).replace(';', ' ')} }}")
        for name, x in self.weights.items():
            array = np.resize(np.arange(1, 98, dtype=self.dtype), x) if isinstance(x, tuple) else np.asarray(x)
            graph.initializer.append(numpy_helper.from_array(array, name))
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        graph.input.extend(
            helper.make_tensor_value_info(name, kind, [None] * len(x)) for name, x in self.inputs.items()
        )
        inferred = "@" not in self.nodes  # ONNX infers no types for another domain's ops.
        graph.output.append(ValueInfoProto(name="y") if inferred else helper.make_tensor_value_info("y", kind, None))
        imports = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=imports)

    def problems(self, target, precision=None, *, run_time=False):
        places = self.varying or (("x", 0),)
        name, axis = places[0]
        axes = [Axis("n", places, 1, self.inputs[name][axis])] if run_time else []
        for ranged in lower_ranges(read_model(self.model()).lowerer(None), self.inputs, axes, exhaustive=False):
            for tasks in _tasks_by_block(ranged, target, target.effective(precision), ()).values():
                yield from (problem for task in tasks for _, problem in task.alternatives)


def matmul(rng):
    m, n, k = rng.choice(LENGTHS), rng.choice(SIZES), rng.choice(SIZES)
    dtype = rng.choice(["float32", "float32", "float16", "float64", "int32", "int64"])
    a, b = (rng.random() < 0.3 for _ in "ab")
    nodes = f"a = {'Transpose' if a else 'Identity'}(x); b = {'Transpose' if b else 'Identity'}(w); y = MatMul(a, b)"
    x, w = dict(x=(k, m) if a else (m, k)), dict(w=(n, k) if b else (k, n))
    return Layer(nodes, *rng.choice([(x, w), (x | w, {})]), dtype, (("x", int(a)),))


def byte_matmul(rng):
    m, n, k = rng.choice(LENGTHS), rng.choice(SIZES), rng.choice(SIZES)
    weights = dict(w=np.resize(np.arange(99, dtype=rng.choice(["int8", "uint8"])), (k, n)))
    return Layer("y = MatMulInteger(x, w)", dict(x=(m, k)), weights, rng.choice(["int8", "uint8"]))


def packed_matmul(rng):
    m, n, k = rng.choice(LENGTHS), rng.choice(SIZES), rng.choice(SIZES[6:])
    node, weights = n_bits_weights(
        n, k, rng.choice([2, 4, 4, 8]), rng.choice([16, 32, 128]), rng.choice([None, "packed"])
    )
    return Layer(f"y = {node}", dict(x=(m, k)), weights)


def gated_layer(rng):
    """With few rows, only the matrix-vector mainloop can serve what this is fused into."""
    m, n, k = rng.choice([1, 1, 2, 3, 4, 8, 16]), rng.choice(SIZES[4:20]), rng.choice([*SIZES[4:], 4096])
    products, weights = ["MatMul(n, g)", "Gemm<transB=1>(n, u)"], dict(g=(k, n), u=(n, k))
    if rng.random() < 0.5:
        options = rng.choice([2, 4, 8]), rng.choice([16, 32, 128]), rng.choice([None, "packed"])
        (gate, g), (up, u) = (n_bits_weights(n, k, *options, name) for name in "gu")
        products, weights = [node.replace("(x", "(n") for node in (gate, up)], g | u
    norm = rng.choice(["RMSNormalization", "LayerNormalization"])
    nodes = "n = {}(x, gamma); a = {}; b = {}; s = Sigmoid(a); y = Mul(s, b)".format(norm, *products)
    return Layer(nodes, dict(x=(m, k)), weights | dict(gamma=(k,)))


def convolution(rng):
    rank, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 1, 2, 8, 32])
    inputs, outputs = (rng.choice(SIZES[: 20 if groups == 1 else 8]) for _ in "io")
    taps, stride = rng.choice([1, 2, 3, 5, 7][: 6 - rank]), rng.choice([1, 1, 2])
    image = [rng.choice([7, 14, 33, 112][: 5 - rank]) for _ in range(rank)]
    attributes = f"<group={groups}, strides={[stride] * rank}, pads={[taps // 2] * 2 * rank}>"
    x, window = dict(x=(rng.choice([1, 2, 8]), groups * inputs, *image)), (taps,) * rank
    op, dtype = rng.choice(
        [("Conv", "float32"), ("Conv", "float16"), ("ConvTranspose", "float32"), ("ConvInteger", "uint8")]
    )
    channels = (groups * inputs, outputs) if op == "ConvTranspose" else (groups * outputs, inputs)
    return Layer(f"y = {op}{attributes}(x, w)", x, dict(w=(*channels, *window)), dtype)


def stencil(rng):
    channels, taps, stride = rng.choice(SIZES), rng.choice([2, 3, 7, 13, 31]), rng.choice([1, 2])
    attributes = f"kernel_shape={[taps] * 2}, strides={[stride] * 2}, pads={[taps // 2] * 4}"
    x = dict(x=(rng.choice([1, 4]), channels, rng.choice([1, 7, 56]), rng.choice([1, 7, 56])))
    if op := rng.choice(["MaxPool", "AveragePool", None]):
        return Layer(f"y = {op}<{attributes}>(x)", x, dtype=rng.choice(["float32", "float16", "float64"]))
    return Layer(f"y = Conv<group={channels}, {attributes}>(x, w)", x, dict(w=(channels, 1, taps, taps)))


def attention(rng):
    heads, queries, keys = rng.choice([1, 4, 32]), rng.choice([1, 1, 4, *SIZES[::3]]), rng.choice(LENGTHS[:-1])
    head = rng.choice(HEADS)
    shapes = dict(x=(queries, head), k=(head, keys), v=(keys, rng.choice([head, head, *HEADS[::4]])))
    flips = {name: rng.choice([1, -1]) for name in shapes}
    nodes = [f"{x}t = {'Identity' if flips[x] == 1 else 'Transpose<perm=[0,2,1]>'}({x})" for x in shapes]
    nodes += [
        "s = MatMul(xt, kt)",
        f"t = {rng.choice(['Identity(s)', 'Add(s, mask)'])}; p = Softmax(t); y = MatMul(p, vt)",
    ]
    inputs = {name: (heads, *shape[:: flips[name]]) for name, shape in shapes.items()} | dict(mask=(1, keys))
    varying = ("k", 1 + (flips["k"] == 1)), ("v", 1 + (flips["v"] == -1)), ("mask", 1)
    return Layer("; ".join(nodes), inputs, {}, rng.choice(["float32", "float16"]), varying)


def rows(rng):
    shape, axis = (rng.choice(LENGTHS), rng.choice(LENGTHS[:-1])), rng.choice([0, 1])
    of_any = ["ReduceSum(x, axes)", "ReduceMax(x, axes)", f"ArgMax<axis={axis}>(x)", "CumSum(x, axis)", "Abs(x)"]
    of_floats = [f"Softmax<axis={axis}>(x)", "LayerNormalization(x, gamma)", "RMSNormalization(x, gamma)"]
    node = rng.choice(of_any + of_floats)
    dtype = rng.choice(["float32", "float16", *["float64", "int64"] * (node in of_any)])
    return Layer(f"y = {node}", dict(x=shape), dict(axes=[axis], axis=axis, gamma=shape[1:]), dtype)


KINDS = matmul, byte_matmul, packed_matmul, gated_layer, convolution, stencil, attention, rows
