"""Random programs whose sizes, branches and loops the data decides.

A program is a tree of steps. Each step makes matrices of any size from earlier ones, so any step may be left out, which
is how a failure shrinks. The elements stay small whole numbers, so that no decision depends on rounding.

`python -m tests.helpers.programs FIRST_SEED COUNT [DEVICE]` tries many, and prints each failure at its smallest.
"""

import itertools
import random
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import trivet
from tests.helpers.oracle import reference
from trivet.api import device_target

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
LARGEST = {"a": (9, 4), "b": (6, 7), "k": (), "flag": ()}

_PLAIN = """scramble transpose mix product cumsum join nonzero mask compress unique slice range expand reshape tile pad
    topk fill lookup""".split()  # noqa: SIM905
_NESTED = {"branch": 2, "loop": 1, "scan": 1}  # How many bodies each has.


@dataclass(frozen=True)
class Step:
    kind: str
    seed: int
    bodies: tuple = ()


def draw(rng, most=5, depth=2):
    kinds = _PLAIN + [*_NESTED, "branch", "loop"] * 2 * (depth > 0) + ["recurrent"] * 2 * (depth == 2)
    return tuple(
        Step(kind, rng.getrandbits(20), tuple(draw(rng, 3, depth - 1) for _ in range(_NESTED.get(kind, 0))))
        for kind in rng.choices(kinds, k=rng.randint(1, most))
    )


def smaller(steps):
    """The programs that lack one step, or have a body in its place."""
    for i, step in enumerate(steps):
        others = [(), *step.bodies]
        for j, body in enumerate(step.bodies):
            others += [(replace(step, bodies=(*step.bodies[:j], x, *step.bodies[j + 1 :])),) for x in smaller(body)]
        yield from (steps[:i] + other + steps[i + 1 :] for other in others)


class _Writer:
    """One graph. It may read the `matrices` and the `numbers` of those that enclose it."""

    def __init__(self, names, matrices, numbers):
        self.names, self.matrices, self.numbers = names, list(matrices), list(numbers)
        self.nodes, self.inexact, self.rng = [], [], None

    def write(self, steps):
        for step in steps:
            self.rng = random.Random(step.seed)
            results = getattr(self, step.kind)(self.matrix(), self.rng.randrange(2), *step.bodies)
            self.matrices += [results] if isinstance(results, str) else results
        return self

    def op(self, op_type, *inputs, count=1, **attributes):
        """An input that is not a name is a constant: an int64, or a float32 if it is a float."""
        inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        outputs = [f"t{next(self.names)}" for _ in range(count)]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))
        return outputs[0] if count == 1 else outputs

    def constant(self, value):
        value = np.asarray(value)
        return self.op("Constant", value=numpy_helper.from_array(value.astype("f") if value.dtype == float else value))

    def graph(self, inputs, outputs):
        """Both are given as names with their types and shapes."""
        outputs = [(self.op("Identity", name), *rest) for name, *rest in outputs]
        declared = ([helper.make_tensor_value_info(*value) for value in values] for values in (inputs, outputs))
        return helper.make_graph(self.nodes, f"g{next(self.names)}", *declared)

    def inner(self, matrices=(), numbers=()):
        return _Writer(self.names, [*self.matrices, *matrices], [*self.numbers, *numbers])

    # Operands.

    def matrix(self):
        return self.matrices[-1 - self.rng.choice([0, 0, 0, 1, 2, 3, 5]) % len(self.matrices)]

    def number(self):
        """An integer from 0 to 4, which comes from the data, a size, an input, a counter or a constant."""
        x, axis, source = self.matrix(), self.rng.randrange(2), self.rng.randrange(8)
        if source == 0:
            return self.constant(axis + 1)
        if source < 3:
            return self.op("Mod", self.numbers[-1 - axis % len(self.numbers)], 5)
        return self.op("Mod", self.size(x, axis) if source == 3 else self.op("Cast", self.total(x), to=INT64), 5)

    def condition(self):
        tests = self.op("Greater", self.number(), self.rng.randrange(3))
        return self.rng.choice([tests, tests, tests, "flag"])

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), axis)

    def total(self, x):
        return self.op("ReduceSum", x, keepdims=0)

    def vector(self, *numbers):
        return self.op("Concat", *(self.op("Unsqueeze", n, [0]) for n in numbers), axis=0)

    def pair(self, axis, along, across):
        return self.vector(*((across, along) if axis else (along, across)))

    def wrapped(self, x):
        return self.op("Mod", x, 7.0, fmod=1)

    def cropped(self, x):
        return self.op("Slice", x, [0, 0], [11, 13])

    def fitted(self, x, shape):
        return self.op("Slice", self.op("Pad", x, self.op("Concat", [0, 0], shape, axis=0)), [0, 0], shape)

    def column(self, x):
        return self.op("Reshape", x, [-1, 1])

    # The steps.

    def scramble(self, x, axis):
        return self.wrapped(self.op("Add", self.op("Mul", x, 3.0), axis + 1.0))

    def transpose(self, x, _):
        return self.op("Transpose", x)

    def mix(self, x, axis):
        other = self.total(self.matrix()) if axis else self.fitted(self.matrix(), self.op("Shape", x))
        return self.wrapped(self.op("Sub", x, other))

    def product(self, x, axis):
        x = self.cropped(x)
        return self.wrapped(self.op("MatMul", *[x, self.op("Transpose", x)][:: 1 - 2 * axis]))

    def cumsum(self, x, axis):
        return self.wrapped(self.op("CumSum", x, axis))

    def join(self, x, axis):
        other = self.matrix()
        other = self.fitted(other, self.pair(axis, self.size(other, axis), self.size(x, 1 - axis)))
        return self.op("Concat", x, other, axis=axis)

    def nonzero(self, x, axis):
        positions = self.op("Cast", self.op("NonZero", self.op("Greater", x, 0.0)), to=FLOAT)
        return self.op("Transpose", positions) if axis else positions

    def mask(self, x, axis):
        positions = self.op("Transpose", self.op("NonZero", self.op("Less", x, 1.0)))
        return self.op("Unsqueeze", self.op("GatherND", x, positions), [axis])

    def compress(self, x, axis):
        return self.op(
            "Compress", x, self.op("Greater", self.op("ReduceSum", x, [1 - axis], keepdims=0), 0.0), axis=axis
        )

    def unique(self, x, axis):
        values, *others = self.op("Unique", self.op("Add", x, 0.0), count=4, sorted=axis)  # The sum has no -0.
        return [self.column(self.op("Cast", self.rng.choice(others), to=FLOAT)), self.column(values)]

    def slice(self, x, axis):
        start, end = self.number(), self.op("Sub", self.number(), self.rng.choice([-3, 0, 5]))
        return self.op("Slice", x, self.vector(start), self.vector(end), [axis], [self.rng.choice([1, 1, 2, -1])])

    def range(self, _, axis):
        limits = self.rng.choice([0, self.number()]), self.op("Mul", self.number(), 2), self.rng.choice([1, 1, 2, -1])
        return self.op("Unsqueeze", self.op("Cast", self.op("Range", *limits), to=FLOAT), [axis])

    def expand(self, x, axis):
        return self.op("Expand", self.wrapped(self.op("ReduceSum", x, [axis])), self.pair(axis, self.number(), 1))

    def reshape(self, x, axis):
        width = self.op("Add", self.number(), 1)
        count = self.op("Div", self.op("Size", x), width)
        whole = self.op("Slice", self.op("Reshape", x, [-1]), [0], self.vector(self.op("Mul", count, width)))
        return self.op("Reshape", whole, self.pair(axis, width, -1))

    def tile(self, x, axis):
        return self.op("Tile", x, self.pair(axis, self.number(), 1))

    def pad(self, x, axis):
        return self.op("Pad", x, self.vector(self.number(), self.number()), 2.0, [axis])

    def topk(self, x, axis):
        k = self.vector(self.op("Min", self.number(), self.size(x, axis)))
        values, indices = self.op("TopK", x, k, count=2, axis=axis, largest=self.rng.randrange(2))
        return [self.op("Cast", indices, to=FLOAT), values]

    def fill(self, x, _):
        return self.wrapped(
            self.op("Add", self.op("ConstantOfShape", self.vector(self.number(), self.number())), self.total(x))
        )

    def lookup(self, x, axis):
        x = self.op("Pad", x, [0, 1], 1.0, [axis])
        positions = self.op(
            "Mod", self.op("Cast", self.op("Reshape", self.matrix(), [-1]), to=INT64), self.size(x, axis)
        )
        return self.op("Gather", x, positions, axis=axis)

    def branch(self, _, more, *bodies):
        def graph(body):
            inner = self.inner().write(body)
            return inner.graph([], [_matrix(x) for x in inner.matrices[-1 - more :]])

        return self.op(
            "If", self.condition(), count=1 + more, then_branch=graph(bodies[0]), else_branch=graph(bodies[1])
        )

    def loop(self, x, more, body):
        counter, going, *state = (f"t{next(self.names)}" for _ in range(3 + more))
        form, keeps_shape = self.rng.choice(["for", "while", "both"]), self.rng.random() < 0.4
        starts, trips, first = [self.matrix(), x][-1 - more :], self.number(), self.condition()
        inner = self.inner(state, [counter]).write(body)
        inner.rng, ends = self.rng, inner.matrices[-1 - more :]
        ends = [
            inner.fitted(y, inner.op("Shape", x)) if keeps_shape else inner.cropped(y)
            for y, x in zip(ends, state, strict=True)
        ]
        again = going if form == "for" else inner.op("And", inner.condition(), inner.op("Less", counter, 3))
        scanned = inner.wrapped(
            inner.fitted(ends[-1], inner.op("Shape", x))
            if self.rng.randrange(2)
            else inner.column(inner.total(ends[0]))
        )
        graph = inner.graph(
            [(counter, INT64, []), (going, BOOL, []), *map(_matrix, state)],
            [(again, BOOL, []), *map(_matrix, [*ends, scanned])],
        )
        *results, stacked = self.op(
            "Loop",
            "" if form == "while" else trips,
            "" if form == "for" else first,
            *starts,
            count=2 + more,
            body=graph,
        )
        return [*results, self.column(stacked)][:: self.rng.choice([1, -1])]

    def scan(self, x, axis, body):
        """ONNX Runtime scans nothing empty."""
        x, start = (self.op("Pad", self.cropped(x), [0, 0, 1, 1], 1.0) for x in (x, self.matrix()))
        state, line = (f"t{next(self.names)}" for _ in range(2))
        inner = self.inner([state])
        inner.matrices.append(row := inner.op("Unsqueeze", line, [0]))
        inner.write(body)
        end = inner.wrapped(inner.op("Add", state, inner.total(inner.matrices[-1])))
        scanned = inner.op("Reshape", inner.fitted(inner.matrices[-1], inner.op("Shape", row)), [-1])
        graph = inner.graph([_matrix(state), (line, FLOAT, [None])], [_matrix(end), (scanned, FLOAT, [None])])
        ways = {
            name: [self.rng.randrange(2)]
            for name in ("scan_input_directions", "scan_output_directions", "scan_output_axes")
        }
        return self.op("Scan", start, x, count=2, body=graph, num_scan_inputs=1, scan_input_axes=[axis], **ways)

    def recurrent(self, x, _):
        """Its results are rounded, so nothing reads them."""
        kind, gates = self.rng.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
        direction, batch = self.rng.choice(["forward", "reverse", "bidirectional"]), self.rng.randint(1, 2)
        length, ways = self.op("Add", self.size(x, 0), 1), 1 + (direction == "bidirectional")
        steps = self.op("Reshape", self.fitted(x, self.vector(length, 2 * batch)), [-1, batch, 2])
        rng = np.random.default_rng(self.rng.getrandbits(20))
        weights = [rng.normal(0, 0.3, (ways, *shape)) for shape in ((3 * gates, 2), (3 * gates, 3), (6 * gates,))]
        lengths = self.op("Min", self.op("Add", self.vector(*(self.number() for _ in range(batch))), 1), length)
        lengths = self.rng.choice(["", self.op("Cast", lengths, to=TensorProto.INT32)])
        self.inexact += map(
            self.column, self.op(kind, steps, *weights, lengths, count=2, hidden_size=3, direction=direction)
        )
        return []


def _matrix(name):
    return name, FLOAT, [None, None]


def model_of(steps):
    writer = _Writer(itertools.count(), ["b", "a"], ["k"]).write(steps)
    inputs = [("a", FLOAT, ["rows", 4]), ("b", FLOAT, ["m", "n"]), ("k", INT64, []), ("flag", BOOL, [])]
    graph = writer.graph(inputs, [_matrix(x) for x in (*writer.matrices[:1:-2], *writer.inexact) or ["a"]])
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])


def runs_of(model, seed, count=6):
    """Feeds of several sizes, empty ones too, with ONNX Runtime's results."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        rows, m, n = (rng.integers(rng.random() > 0.3, most + 1) for most in (LARGEST["a"][0], *LARGEST["b"]))
        a, b = (rng.integers(-3, rng.choice([1, 4, 4, 4]), shape).astype(np.float32) for shape in ((rows, 4), (m, n)))
        feeds = {"a": a, "b": b, "k": np.array(rng.integers(5)), "flag": np.array(rng.random() < 0.6)}
        yield feeds, reference(model, feeds)


def check(steps, seed, device="cpu"):
    """Assert that one session agrees with ONNX Runtime on every run. If the seed is odd, it is of an artifact."""
    model = model_of(steps)
    runs = list(runs_of(model, seed))
    with tempfile.TemporaryDirectory() as folder:
        if seed % 2:
            target = device_target(device).name
            trivet.compile(model, [target], max_shapes=LARGEST).save(model := Path(folder, "program.trivet"))
        with trivet.load(model, device) as session:
            for feeds, expected in runs:
                for actual, wanted in zip(session.run(feeds).values(), expected, strict=True):
                    np.testing.assert_allclose(actual, wanted, atol=1e-5, strict=True, err_msg=f"for {feeds}")


def _failure(steps, seed, device):
    try:
        check(steps, seed, device)
    except Exception as error:
        return error
    return None


def main(first, count, device="cpu"):
    onnxruntime.set_default_logger_severity(4)
    for seed in range(int(first), int(first) + int(count)):
        if error := _failure(steps := draw(random.Random(seed)), seed, device):
            while less := next((x for x in smaller(steps) if type(_failure(x, seed, device)) is type(error)), None):
                steps = less
            print(
                f"Seed {seed}: {steps}\n{onnx.printer.to_text(model_of(steps))}\n{_failure(steps, seed, device)!r}\n",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
