"""Each family of ops with run-time axes: compiled once, and run at every combination of a few sizes from 0 up."""

import itertools
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from tests.helpers.backends import Cpu
from tests.helpers.oracle import FP32_ERROR, Case, assert_close, reference
from tests.helpers.poison import poison
from trivet.compiler.frontend import read_model
from trivet.compiler.frontend.axes import lower_ranges
from trivet.compiler.graph import ops
from trivet.compiler.ir import F64
from trivet.errors import ModelError
from trivet.runtime import Executable
from trivet.runtime.artifact import Axis
from trivet.runtime.artifact.extents import misfit

SIZES = 0, 1, 2, 5, 12
"""The last is the capacity."""

END, START = np.iinfo(np.int64).max, np.iinfo(np.int64).min


@dataclass
class Indices:
    shape: tuple
    below: str | int


@dataclass
class Ranged:
    """A `Case` in whose input shapes a string is a run-time axis."""

    nodes: str
    inputs: dict
    weights: dict = field(default_factory=dict)
    opset: int = 20
    fixed: str = ""  # The axes that a node needs as numbers.
    plans: int = 1

    def axes(self):
        places = [(n, (name, i)) for name, x in self.inputs.items() for i, n in enumerate(getattr(x, "shape", x))]
        names = dict.fromkeys(size for size, _ in places if isinstance(size, str))
        return [Axis(name, tuple(at for size, at in places if size == name), 0, SIZES[-1]) for name in names]

    def model(self):
        """The model, which takes any shapes, and its largest feeds."""
        largest = self.feeds({axis.name: axis.most for axis in self.axes()})
        model = Case(self.nodes, largest, self.weights, self.opset).model
        for value in *model.graph.input, *model.graph.output:
            value.type.tensor_type.ClearField("shape")
        return model, largest

    def tensors(self):
        model, largest = self.model()
        shapes = {name: x.shape for name, x in largest.items()}
        return next(lower_ranges(read_model(model).lowerer(), shapes, self.axes(), exhaustive=True)).graph.tensors()

    def feeds(self, sizes):
        rng = np.random.default_rng(0)

        def draw(x):
            if isinstance(x, Indices):
                return rng.integers(max(sizes.get(x.below, x.below), 1), size=[sizes.get(n, n) for n in x.shape])
            return rng.standard_normal([sizes.get(n, n) for n in x], np.float32)

        return {name: draw(x) for name, x in self.inputs.items()}


def floats(*values):
    return np.array(values, np.float32)


def resize(attributes, scales=None):
    """To the shape of another input, unless there are scales."""
    if scales:
        return Ranged(f'y = Resize<{attributes}>(x, "", s)', dict(x=(1, 2, "h", "w")), dict(s=floats(1, 1, *scales)))
    return Ranged(f's = Shape(z); y = Resize<{attributes}>(x, "", "", s)', dict(x=(1, 2, "h", 3), z=(1, 2, "n", "m")))


MATRIX, IMAGE = dict(x=("n", "m")), dict(x=("n", 2, "h", "w"))
SIDES = "s = Shape(x); n = Gather(s, zero); m = Gather(s, one); "
NUMBERS = dict(zero=0, one=1)
BODY = "<body = body (float[] a, float[] b) => (float[] c, float[] d) { c = Add(a, b) d = Neg(c) }, num_scan_inputs=1>"

CASES = {
    "broadcasting": Ranged("y = Sub(a, b)", dict(a=("n", "m"), b=("k",))),
    "reshape": Ranged("t = Reshape(x, s); y = Flatten<axis=2>(t)", dict(x=("n", 6, "m")), dict(s=[0, -1, 2])),
    "reshape to a size of 0": Ranged("s = Shape(z); y = Reshape(x, s)", dict(x=("n", "m"), z=("k", "m")), plans=2),
    "squeeze": Ranged("y = Squeeze(x)", dict(x=("n", 1, 3)), plans=2),
    "expand and tile": Ranged("s = Shape(z); y1 = Expand(x, s); y2 = Tile(x, s)", dict(x=("n", 1), z=("k", "m"))),
    "split": Ranged("y1, y2 = Split<num_outputs=2>(x)", dict(x=("n", 3))),
    "slice": Ranged(
        "y1 = Slice(x, a, b); y2 = Slice(x, c, d, axes, steps)",
        MATRIX,
        dict(a=[1, -3], b=[-1, END], c=[END, -4], d=[START, 0], axes=[0, 1], steps=[-2, -1]),
    ),
    "slice by a size": Ranged(
        "s = Shape(z); t = Neg(s); y1 = Slice(x, t, end); y2 = Slice(x, one, s)",
        dict(x=("n",), z=("m",)),
        dict(end=[END], one=[1]),
    ),
    "pad": Ranged(
        'y1 = Pad(x, p); y2 = Pad<mode="edge">(x, q); y3 = Pad<mode="reflect">(x, q); y4 = Pad<mode="wrap">(x, q)',
        dict(x=("n",)),
        dict(p=[2, -1], q=[1, 1]),
    ),
    "pad to a multiple": Ranged(
        "s = Shape(x); t = Neg(s); r = Mod(t, four); p = Concat<axis=0>(zero, r); y = Pad(x, p)",
        dict(x=("n",)),
        dict(four=[4], zero=[0]),
    ),
    "blocks": Ranged('t = SpaceToDepth<blocksize=2>(x); y = DepthToSpace<blocksize=2, mode="CRD">(t)', IMAGE),
    "diagonals": Ranged("e = EyeLike<k=1>(x); t = Trilu<upper=0>(x); y = Add(e, t)", MATRIX),
    "range": Ranged(
        SIDES + "y1 = Range(n, m, step); f = Cast<to=1>(m); y2 = Range(start, f, delta)",
        MATRIX,
        dict(NUMBERS, step=-2, start=0.5, delta=0.75),
    ),
    "one hot": Ranged(
        "s = Shape(x); y = OneHot(i, s, values)", dict(x=("n",), i=Indices(("m",), "n")), dict(values=floats(2, 3))
    ),
    "if": Ranged(
        SIDES + "c = Less(n, m); y = If<then_branch = a () => (float[] t) { t = Neg(x) }, "
        "else_branch = b () => (float[] u) { u = Transpose(x) }>(c)",
        MATRIX,
        NUMBERS,
        plans=2,
    ),
    "gather": Ranged(
        "y1 = Gather(x, i); y2 = Gather<axis=1>(x, last); y3 = GatherElements(x, i)",
        dict(MATRIX, i=Indices(("k", "m"), "n")),
        dict(last=-1),
    ),
    "gather nd": Ranged("y = GatherND<batch_dims=1>(x, i)", dict(MATRIX, i=Indices(("n", "k", 1), "m"))),
    "scatter": Ranged("y = ScatterElements(x, i, u)", dict(MATRIX, i=Indices(("k", "m"), "n"), u=("k", "m"))),
    "scatter nd": Ranged(
        'y = ScatterND<reduction="add">(x, i, u)', dict(MATRIX, i=Indices(("k", 1), "n"), u=("k", "m"))
    ),
    "scatter to a block": Ranged(
        SIDES
        + """r = Range(zero, n, one); c = Range(zero, m, one); d = Slice(c, ones, end); u = Slice(x, ones, end, ones)
        t = Shape(u); v = Neg(u); a = Unsqueeze(r, ones); p = Expand(a, t); q = Expand(d, t)
        e = Unsqueeze(p, last); f = Unsqueeze(q, last); i = Concat<axis=2>(e, f); y = ScatterND(x, i, v)""",
        MATRIX,
        dict(NUMBERS, ones=[1], end=[END], last=[2]),
    ),
    "tensor scatter": Ranged(
        'y = TensorScatter<mode="circular">(x, u, i)', dict(x=(2, "n", 3), u=(2, "k", 3), i=Indices((2,), 9)), opset=24
    ),
    "reverse sequence": Ranged("y = ReverseSequence(x, i)", dict(MATRIX, i=Indices(("m",), "n"))),
    "top k": Ranged("s = Shape(z); y1, y2 = TopK(x, s)", dict(x=(2, "m"), z=("k",))),
    "reductions": Ranged(
        "y1 = ReduceLogSumExp(x, axes); y2 = Hardmax(x); i = Cast<to=7>(x); y3 = ReduceMean(i, axes)",
        MATRIX,
        dict(axes=[1]),
    ),
    "gemm": Ranged("y = Gemm<transB=1>(a, b, c)", dict(a=("n", "k"), b=("m", "k"), c=("m",))),
    "einsum": Ranged('y = Einsum<equation="...ij,...j->...i">(a, b)', dict(a=("n", 3, "k"), b=("m", "k"))),
    "norms": Ranged("t = InstanceNormalization(x, w, w); y = LRN<size=3>(t)", dict(x=("n", "c", "h", 3), w=("c",))),
    "quantised": Ranged(
        "t = Abs(s); q = QuantizeLinear<axis=0>(x, t); y = DequantizeLinear<axis=0>(q, t)", dict(MATRIX, s=("n",))
    ),
    "conv": Ranged('y = Conv<auto_pad="SAME_UPPER", strides=[2,3]>(x, f)', IMAGE, dict(f=(3, 2, 3, 4))),
    "conv transpose": Ranged("y = ConvTranspose<strides=[2,2], pads=[1,0,1,0]>(x, f)", IMAGE, dict(f=(2, 3, 4, 2))),
    "max pool": Ranged("y1, y2 = MaxPool<kernel_shape=[3,2], strides=[2,3], storage_order=1>(x)", IMAGE),
    "average pool": Ranged("y = AveragePool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,1], ceil_mode=1>(x)", IMAGE),
    "col2im": Ranged(
        "s = Shape<start=2>(z); y = Col2Im<pads=[1,0,1,0]>(x, s, block)",
        dict(x=("n", 6, "h"), z=(1, 1, "h", 2)),
        dict(block=[3, 2]),
    ),
    "nearest by scales": resize('mode="nearest"', (2, 1.3)),
    "nearest to sizes": resize('nearest_mode="floor", coordinate_transformation_mode="asymmetric"'),
    "linear to sizes": resize('mode="linear", coordinate_transformation_mode="pytorch_half_pixel"'),
    "cubic by scales": resize('mode="cubic", exclude_outside=1', (1, 0.6)),
    "antialiased": resize('mode="linear", antialias=1'),
    "grid sample": Ranged(
        'y = GridSample<padding_mode="reflection">(x, g)', dict(x=("n", 2, "h", 3), g=("n", "k", 2, 2))
    ),
    "attention": Ranged(
        'y1, y2, y3 = Attention<is_causal=1>(q, k, k, "", p, p)',
        dict(q=("n", 4, "s", 8), k=("n", 2, "s", 8), p=("n", 2, "t", 8)),
        opset=23,
    ),
    "rotary": Ranged(
        "y = RotaryEmbedding(x, t, t, i)", dict(x=("n", 2, "s", 8), i=Indices(("n", "s"), 20)), dict(t=(20, 4)), 23
    ),
    "gru": Ranged(  # ONNX Runtime aborts on an empty sequence.
        "s = Concat<axis=0>(x, last); y1, y2 = GRU<hidden_size=3>(s, w, r)",
        dict(x=("t", "n", 2), last=(1, "n", 2)),
        dict(w=(1, 9, 2), r=(1, 9, 3)),
    ),
    "scan": Ranged(f"y1, y2 = Scan{BODY}(a, x)", dict(a=("n",), x=("t", "n"))),
    "dft": Ranged("y = DFT(x)", dict(x=("n", "t", 1)), fixed="t"),
    "stft": Ranged("y = STFT(x, step, w)", dict(x=("n", "t", 1)), dict(step=2, w=(4,))),
    "function bodies": Ranged(
        "y1 = MeanVarianceNormalization<axes=[1]>(x); s = Shape(z); y2 = CenterCropPad<axes=[0]>(x, s)",
        dict(x=("n", 3), z=("k",)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_one_artifact_serves_every_size(name):
    case, backend = CASES[name], Cpu()
    axes, (model, largest) = case.axes(), case.model()
    with backend.open() as device, ExitStack() as stack:
        artifact = backend.compile(device, model, largest, axes=axes, exhaustive=True)
        fixed = {axis.name for axis in artifact.plans[0].axes if axis.fixed_by}
        assert (fixed, len(artifact.plans)) == (set(case.fixed), case.plans)
        executables = [stack.enter_context(Executable(device, artifact, plan)) for plan in artifact.plans]
        for sizes in itertools.product(*(SIZES[-1:] if axis.name in fixed else SIZES for axis in axes)):
            feeds = case.feeds({axis.name: size for axis, size in zip(axes, sizes, strict=True)})
            _check(model, feeds, executables)


@pytest.mark.parametrize("name", ["range", "linear to sizes", "cubic by scales", "antialiased", "average pool"])
def test_tables_need_no_float64(name):
    assert F64 not in {x.dtype for x in CASES[name].tensors()}


def test_resizing_by_a_whole_factor_needs_no_table():
    assert {type(x.op) for x in resize('mode="nearest"', (2, 3)).tensors()} == {ops.Input, ops.Repeat}


def test_scattering_to_a_block_needs_no_sort():
    assert not any(isinstance(x.op, ops.Merge) for x in CASES["scatter to a block"].tensors())


def _check(model, feeds, executables):
    """The sizes that are refused are those that have no exact plan. Where ONNX Runtime has no answer, any will do."""
    shapes = {name: array.shape for name, array in feeds.items()}
    executable = next((each for each in executables if not misfit(each.plan, shapes)), None)
    try:
        exact = read_model(model).to_graph(shapes)
    except ModelError:
        assert not executable, shapes
        return
    assert executable, (shapes, [misfit(each.plan, shapes) for each in executables])
    poison(executable)
    outputs = list(executable.run(feeds).values())
    assert [y.shape for y in outputs] == [output.tensor.shape for output in exact.outputs], shapes
    if any(y.size for y in outputs):
        try:
            expected = reference(model, feeds)
        except (ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.RuntimeException):
            return
        for actual, wanted in zip(outputs, expected, strict=True):
            assert_close(actual, wanted, FP32_ERROR, 1)
