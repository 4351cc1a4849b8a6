"""Every element type on every back end, against NumPy; and bf16 as a precision."""

import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16
from onnx import helper, numpy_helper, parser

import trivet
from tests.helpers.backends import BACKENDS
from tests.helpers.mainloop_cases import CASES, HEADS
from tests.helpers.oracle import FP16_ERROR, Case, assert_close
from trivet.compiler.kernels import Problem
from trivet.compiler.kernels.attention import WarpSpecializedAttention
from trivet.compiler.kernels.contract import WarpSpecializedGemm
from trivet.errors import UnsupportedError, UsageError
from trivet.runtime import Executable
from trivet.runtime.backends.vulkan.physical_device import PhysicalDevice

INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
TYPES = [np.dtype(bool), *INTEGERS, *map(np.dtype, (np.float16, bfloat16, np.float32, np.float64))]
WRITERS = ["cpu", "lavapipe_plain", "cuda", "rocm", "vulkan"]
DIALECTS = ["sm_90", "gfx942"]  # They spell all but halves and shuffles as the CPU's C does.
BF16_ERROR = 8 * FP16_ERROR  # It has three bits fewer.
ATTENTION = "s = MatMul(q, k); t = Mul(s, c); p = Softmax(t); y = MatMul(p, v)"
LAYERS = {
    "matmul": lambda: Case("t = MatMul(a, w); y = Add(t, b)", dict(a=(70, 128)), dict(w=(128, 72), b=(72,))),
    "stem": lambda: Case("y = Conv<strides=[2,2],pads=[1,1,1,1]>(x, w)", dict(x=(1, 3, 16, 16)), dict(w=(16, 3, 3, 3))),
    "attention": lambda: Case(ATTENTION, dict(q=(2, 64, 64), k=(2, 64, 72), v=(2, 72, 64)), dict(c=0.125)),
}


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def model_of(nodes, feeds, expected, **weights):
    """ONNX Runtime lacks many ops for many types, so these models come with their answers."""
    graph = parser.parse_graph(f"g () => () {{ {' '.join(nodes)} }}")
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    for values, arrays in ((graph.input, feeds), (graph.output, expected)):
        values.extend(helper.make_tensor_value_info(name, code(x.dtype), x.shape) for name, x in arrays.items())
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def check_exactly(backend, nodes, feeds, expected):
    """The nodes read `a`. It is computed, not given, so that they join one kernel, which is quick to build."""
    feeds = {"given" if name == "a" else name: x for name, x in feeds.items()} | {"flag": np.array(True)}
    model = model_of(["a = Where(flag, given, given)", *nodes], feeds, expected)
    outputs, _ = backend.run(model, feeds)
    for name, array in expected.items():
        assert outputs[name].dtype == array.dtype
        wide = np.float32 if array.dtype == bfloat16 else array.dtype  # NumPy's testing knows no NaN of this type.
        np.testing.assert_array_equal(outputs[name].astype(wide), array.astype(wide), err_msg=name)


def check_answers(backend, answers, **feeds):
    nodes = [f"y{i} = {node}" for i, node in enumerate(answers)]
    check_exactly(backend, nodes, feeds, {f"y{i}": y for i, y in enumerate(answers.values())})


def spread(dtype, rng, count=61):
    """Integers of every magnitude, and both ends of the range."""
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, count, dtype) >> rng.integers(0, limits.bits, count).astype(dtype)
    return np.concatenate([values, np.array([limits.min, limits.max, 0], dtype)])


def test_every_bfloat16_converts_exactly_and_floats_round_to_nearest_even(backend):
    upper = np.arange(0, 1 << 16, 1 + 6 * backend.emulated, dtype=np.uint32)
    upper = np.append(upper, np.uint32([0x7F7F, 0x7F80, 0xFF80, 0xFFFF]))  # The largest, the infinities, and a NaN.
    floats = (upper[:, None] << 16 | np.uint32([0x7FFF, 0x8000, 0x8001])).ravel().view(np.float32)
    feeds = dict(a=upper.astype(np.uint16).view(bfloat16), f=floats)
    with np.errstate(invalid="ignore"):
        expected = dict(y0=(upper << 16).view(np.float32), y1=floats.astype(bfloat16))
        check_exactly(backend, ["y0 = Cast<to=1>(a)", "y1 = Cast<to=16>(f)"], feeds, expected)


def each(names, *values):
    """These back ends as parameters."""
    return [
        pytest.param(
            BACKENDS[n], *values, id="-".join([n, *map(str, values)]), marks=[pytest.mark.gpu] * BACKENDS[n].gpu
        )
        for n in names
    ]


def on(names, values):
    return [parameter for value in values for parameter in each(names, value)]


@pytest.mark.parametrize(("backend", "source"), on(WRITERS, TYPES) + on(DIALECTS, TYPES[-4:-2]))
def test_casts_between_all_pairs(backend, source):
    rng = np.random.default_rng(0)
    # ONNX leaves a float undefined as an integer that can't hold it.
    x = spread(source, rng) if source in INTEGERS else np.append(rng.uniform(0, 127, 62), [0, 0.4]).astype(source)
    with np.errstate(over="ignore"):
        expected = {f"y_{dtype}": x.astype(dtype) for dtype in TYPES}
    check_exactly(backend, [f"y_{dtype} = Cast<to={code(dtype)}>(a)" for dtype in TYPES], dict(a=x), expected)


@pytest.mark.parametrize(("backend", "dtype"), on(WRITERS, INTEGERS))
def test_integers_of_every_width(backend, dtype):
    rng = np.random.default_rng(0)
    a, b = (spread(dtype, rng).reshape(8, 8) for _ in range(2))
    n = (np.arange(64) % np.iinfo(dtype).bits).astype(dtype).reshape(8, 8)
    answers = {
        "BitwiseXor(a, b)": a ^ b,
        "BitwiseNot(a)": ~a,
        "Abs(a)": abs(a),
        "Max(a, b)": np.maximum(a, b),
        "GreaterOrEqual(a, b)": a >= b,
        "Transpose(a)": a.T,
    }
    if dtype.kind == "u":
        answers |= {'BitShift<direction="LEFT">(a, n)': a << n, 'BitShift<direction="RIGHT">(a, n)': a >> n}
    check_answers(backend, answers, a=a, b=b, n=n)


@pytest.mark.parametrize(("backend", "dtype"), on(WRITERS, map(np.dtype, ("int8", "uint64"))))
def test_sums_and_extremes_of_integers(backend, dtype):
    a = spread(dtype, np.random.default_rng(0)).reshape(8, 8)
    answers = {"ArgMax<axis=1>(a)": a.argmax(1, keepdims=True)}
    if dtype.itemsize >= 4:  # ONNX has no narrower sums.
        answers |= {"MatMul(a, a)": a @ a, "ReduceSum(a)": a.sum(keepdims=True)}
    check_answers(backend, answers, a=a)


@pytest.mark.parametrize("backend", each([*WRITERS, "lavapipe_subgroups"]))
def test_float64_keeps_its_digits(backend):
    a, b = np.random.default_rng(0).integers(1, 2**20, (2, 8, 8)) * np.float64([[[1 + 2**-12]], [[-1]]])
    answers = {
        "Add(a, b)": a + b,
        "Div(a, b)": a / b,
        "Floor(a)": np.floor(a),
        "Less(a, b)": a < b,
        "Max(a, b)": np.maximum(a, b),
        "MatMul(b, b)": b @ b,
        "ReduceSum(a)": a.sum(keepdims=True),
    }
    check_answers(backend, answers, a=a, b=b)


def test_what_vulkan_refuses_of_float64(monkeypatch):
    with pytest.raises(UnsupportedError, match=r"`exp` in float64.*float32"):
        trivet.compile(Case("y = Exp(x)", dict(x=np.ones(3))).model, "vulkan")
    monkeypatch.setattr(PhysicalDevice, "float64", False)
    with pytest.raises(UnsupportedError, match="float64, which this Vulkan device lacks"):
        Case("y = Neg(x)", dict(x=np.ones(3))).check(BACKENDS["lavapipe_plain"])


@pytest.mark.parametrize("backend", each(WRITERS))
def test_truth_values(backend):
    a, b = np.random.default_rng(0).random((2, 9, 3)) < 0.5
    answers = {
        "Xor(a, b)": a ^ b,
        "Equal(a, b)": a == b,
        "Where(a, b, a)": a & b,
        "ReduceMax(a)": a.max(keepdims=True),
        "ReduceMin(a)": a.min(keepdims=True),
        "Concat<axis=1>(a, b)": np.hstack([a, b]),
    }
    check_answers(backend, answers, a=a, b=b)


def test_a_model_in_bfloat16(backend):
    a, w = (np.random.default_rng(0).standard_normal(shape).astype(bfloat16) for shape in ((33, 40), (40, 24)))
    expected = np.maximum(a.astype(np.float32) @ w.astype(np.float32), 0)
    model = model_of(["t = MatMul(a, w)", "y = Relu(t)"], dict(a=a), dict(y=expected.astype(bfloat16)), w=w)
    y = backend.run(model, dict(a=a))[0]["y"]
    assert y.dtype == bfloat16
    np.testing.assert_allclose(y.astype(np.float32), expected, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize(
    ("backend", "layer"),
    on(["sm_90", "cuda", "rocm"], LAYERS) + on(["cpu", "gfx942", "gfx1100", "gfx1201"], ["matmul"]),
)
def test_bf16_precision(backend, layer):
    case = LAYERS[layer]()
    outputs, plan = backend.run(case.model, case.feeds, "bf16")
    assert plan.precision == "bf16"
    assert_close(outputs["y"], case.expected["y"], BF16_ERROR, case.scales["y"])
    assert np.abs(outputs["y"] - case.expected["y"]).max() > 1e-4


@pytest.mark.parametrize(("backend", "layer"), on(["sm_90", "cuda"], ["layer", "3x3", "plain"]))
def test_bf16_on_warpgroups(backend, layer, monkeypatch):
    default, loops = Problem.schedules, (WarpSpecializedGemm, WarpSpecializedAttention)

    def schedules(problem, target):
        return sorted(default(problem, target), key=lambda schedule: not isinstance(schedule, loops))

    monkeypatch.setattr(Problem, "schedules", schedules)
    case = (CASES | HEADS)[layer]()
    with backend.open() as device:
        artifact = backend.compile(device, case.model, case.feeds, "bf16")
        with Executable(device, artifact, artifact.plans[0]) as executable:
            assert_close(executable.run(case.feeds)["y"], case.expected["y"], BF16_ERROR, case.scales["y"])
    assert "k16.f32.bf16.bf16" in "".join(artifact.sources.values())


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("sm_80", "m16n8k16.row.col.f32.bf16.bf16"),
        ("sm_90", "k16.f32.bf16.bf16"),
        ("gfx90a", "16x16x16bf16_1k"),
        ("gfx1100", "bf16_w32("),
        ("gfx1201", "bf16_w32_gfx12"),
    ],
)
def test_the_vendors_compilers_take_the_bf16_instructions(target, instruction):
    case = Case("y = MatMul(a, w)", dict(a=(512, 512)), dict(w=(512, 256)))  # Large enough for Hopper's own loop.
    assert instruction in "".join(trivet.compile(case.model, target, precision="bf16").sources.values())


@pytest.mark.parametrize("target", ["sm_75", "gfx1030", "vulkan-wave32-48k-16x16x16"])
def test_bf16_is_refused_without_a_matrix_unit_for_it(target):
    with pytest.raises(UsageError, match=f"{target} has no matrix unit for bf16.*Use fp16"):
        trivet.compile(LAYERS["matmul"]().model, target, precision="bf16")


def test_only_an_artifact_with_bfloat16_imports_the_type(tmp_path):
    for precision in ("fp16", "bf16"):
        trivet.compile(LAYERS["matmul"]().model, "cpu", precision=precision).save(tmp_path / f"{precision}.trivet")
    script = """if True:
        import sys, numpy, trivet
        for name in "fp16", "bf16":
            trivet.load(f"{name}.trivet", "cpu").run({"a": numpy.ones((70, 128), "float32")})
            print("ml_dtypes" in sys.modules)"""
    printed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert printed.stdout.split() == ["False", "True"]
