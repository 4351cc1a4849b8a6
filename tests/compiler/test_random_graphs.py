"""Seeded random graphs of views, broadcasts, reductions, products, sorts and scatters, with shared values."""

import random

import numpy as np
import pytest

from tests.helpers.oracle import Case

SIZES = [1, 2, 3, 4, 5, 8, 12, 16]
REDUCTIONS = ["none", "none", "add", "max", "min"]


class RandomGraph:
    """Each step adds a node, and tracks shapes with NumPy."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.nodes, self.weights = [], {}
        self.inputs = dict(x=tuple(self.random.choices(SIZES, k=self.random.randint(2, 4))))
        self.shapes = dict(self.inputs)
        steps = [self.unary, self.binary, self.binary, self.transpose, self.reshape, self.slice, self.pad]
        steps += [self.concat, self.reduce, self.softmax, self.matmul, self.gather, self.window]
        steps += [self.scan, self.top_k, self.scatter_elements, self.scatter_slices, self.expand, self.siblings]
        for step in self.random.choices(steps, k=14):
            x = self.random.choice(list(self.shapes)[-3:])
            if np.prod(self.shapes[x]) < 5000:
                step(x, self.shapes[x], self.random.randrange(len(self.shapes[x])))
        names = list(self.shapes)
        self.nodes += [
            f"y{i} = Identity({name})" for i, name in enumerate([*names[-2:], *self.random.choices(names, k=2)])
        ]

    def add(self, op, shape, *operands):
        names = [x if isinstance(x, str) else self.weight(x) for x in operands]
        self.shapes[name := f"t{len(self.nodes)}"] = tuple(shape)
        results = f"{name}, {name}_order" if op.startswith("TopK") else name
        self.nodes.append(f"{results} = {op}({', '.join(names)})")
        return name

    def weight(self, value):
        self.weights[name := f"w{len(self.weights)}"] = value
        return name

    def matrix(self, rows, columns):
        return np.random.default_rng(len(self.nodes)).normal(0, rows**-0.5, (rows, columns)).astype(np.float32)

    def indices(self, shape, size):
        """An input or a constant, with repeats."""
        table = np.reshape(self.random.choices(range(-size, size), k=int(np.prod(shape))), shape)
        if self.random.random() < 0.5:
            return table
        self.inputs[name := f"i{len(self.inputs)}"] = table
        return name

    def unary(self, x, shape, axis):
        self.add(self.random.choice(["Relu", "Tanh", "Neg", "Sigmoid"]), shape, x)

    def binary(self, x, shape, axis):
        def fits(other):
            return all(a == b or 1 in (a, b) for a, b in zip(shape[::-1], other[::-1], strict=False))

        other = self.random.choice([name for name, other in self.shapes.items() if fits(other)] + [shape[axis:]])
        result = np.broadcast_shapes(shape, self.shapes.get(other, other))
        self.add(self.random.choice(["Add", "Sub", "Mul", "Max"]), result, x, other)

    def transpose(self, x, shape, axis):
        order = self.random.sample(range(len(shape)), len(shape))
        self.add(f"Transpose<perm={order}>", [shape[i] for i in order], x)

    def reshape(self, x, shape, axis):
        result = [int(np.prod(shape))]
        for size in self.random.choices(SIZES, k=3):
            result = [result[0] // size, size, *result[1:]] if result[0] % size == 0 else result
        self.add("Reshape", result, x, result)

    def slice(self, x, shape, axis):
        start, step = self.random.randrange(shape[axis]), self.random.choice([1, 1, 2, -1])
        result = np.empty(shape).take(range(shape[axis])[start::step], axis).shape
        self.add("Slice", result, x, [start], [step * 10**6], [axis], [step])

    def pad(self, x, shape, axis):
        before, after = self.random.choices([0, 1, 4], k=2)
        result = [size + (before + after) * (i == axis) for i, size in enumerate(shape)]
        self.add("Pad", result, x, [before, after], self.random.choice([0.0, 1.5]), [axis])

    def concat(self, x, shape, axis):
        def off_axis(other):
            return len(other), other[:axis], other[axis + 1 :]

        pieces = [
            x,
            *self.random.choices([n for n, other in self.shapes.items() if off_axis(other) == off_axis(shape)], k=2),
        ]
        length = sum(self.shapes[name][axis] for name in pieces)
        self.add(f"Concat<axis={axis}>", (*shape[:axis], length, *shape[axis + 1 :]), *pieces)

    def reduce(self, x, shape, axis):
        axes = sorted({axis, self.random.randrange(len(shape))})
        op = self.random.choice(["ReduceMean", "ReduceMax"])
        self.add(op, [1 if i in axes else size for i, size in enumerate(shape)], x, axes)

    def softmax(self, x, shape, axis):
        self.add(f"Softmax<axis={axis}>", shape, x)

    def matmul(self, x, shape, axis):
        if len(shape) > 1:
            columns = self.random.choice(SIZES)
            self.add("MatMul", (*shape[:-1], columns), x, self.matrix(shape[-1], columns))

    def gather(self, x, shape, axis):
        count = self.random.choice(SIZES)
        table = self.indices([count], shape[axis])
        self.add(f"Gather<axis={axis}>", (*shape[:axis], count, *shape[axis + 1 :]), x, table)

    def scan(self, x, shape, axis):
        exclusive, reverse = self.random.choices([0, 1], k=2)
        self.add(f"CumSum<exclusive={exclusive}, reverse={reverse}>", shape, x, axis)

    def top_k(self, x, shape, axis):
        k, largest = self.random.randint(1, shape[axis]), self.random.randint(0, 1)
        self.add(f"TopK<axis={axis}, largest={largest}>", (*shape[:axis], k, *shape[axis + 1 :]), x, [k])

    def scatter_elements(self, x, shape, axis):
        def fits(other):
            return len(other) == len(shape) and all(i == axis or other[i] <= shape[i] for i in range(len(shape)))

        updates = self.random.choice([name for name, other in self.shapes.items() if fits(other)])
        op = f'ScatterElements<axis={axis}, reduction="{self.random.choice(REDUCTIONS)}">'
        self.add(op, shape, x, self.indices(self.shapes[updates], shape[axis]), updates)

    def scatter_slices(self, x, shape, axis):
        count, op = self.random.choice(SIZES), f'ScatterND<reduction="{self.random.choice(REDUCTIONS)}">'
        table = self.indices((count, axis + 1), min(shape[: axis + 1]))
        self.add(op, shape, x, table, (count, *shape[axis + 1 :]))

    def expand(self, x, shape, axis):
        result = [self.random.choice(SIZES[:4]) if size == 1 else size for size in (1, *shape)[-4:]]
        result = np.broadcast_shapes(shape, result)
        self.unary(self.add("Expand", result, x, list(result)), result, axis)

    def siblings(self, x, shape, axis):
        activation = self.random.choice(["Relu", "Identity"])
        for columns in self.random.choices([8, 16], k=2):
            result, weight = (*shape[:-1], columns), self.matrix(shape[-1], columns)
            biased = self.add("Add", result, self.add("MatMul", result, x, weight), (columns,))
            last = self.add(activation, result, biased)
            self.random.choice([self.softmax, self.slice, self.matmul, self.scan])(last, result, axis)

    def window(self, x, shape, axis):
        if (rank := len(shape) - 2) in (1, 2):
            op = self.random.choice(["MaxPool", "AveragePool", "Conv"])
            filters = [np.random.default_rng(0).normal(0, 0.2, (shape[1], shape[1], *[3] * rank)).astype(np.float32)]
            self.add(f"{op}<kernel_shape={[3] * rank}, pads={[1] * 2 * rank}>", shape, x, *filters * (op == "Conv"))


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.dealt(2)
def test_random_graph(backend, seed):
    graph = RandomGraph(seed)
    Case("\n".join(graph.nodes), graph.inputs, graph.weights).check(backend, "fp16" if seed % 3 == 2 else None)
