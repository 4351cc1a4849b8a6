"""The types of 8 bits and fewer: every conversion, against ml_dtypes; and their way in and out of a model."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser

import trivet
from tests.helpers.backends import BACKENDS
from trivet import ort
from trivet.compiler.frontend import read_model
from trivet.compiler.graph import build
from trivet.compiler.ir import DType
from trivet.errors import InputError
from trivet.runtime.artifact import TensorSpec
from trivet.runtime.signature import convert

NARROW = [dtype.numpy for dtype in DType if dtype.is_narrow]
FLOATS = [dtype for dtype in NARROW if "float" in dtype.name]
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def every_value(dtype):
    return np.arange(2 ** DType(dtype.name).bits, dtype=np.uint8).view(dtype)


def every_rounding():
    """Each float with seven bits of fraction, which takes in all ties, and its two neighbours."""
    return ((np.arange(2**16, dtype=np.uint32)[:, None] << 16) + np.uint32([0, 1, 2**32 - 1])).view(np.float32).ravel()


def cast(x, dtype):
    with np.errstate(all="ignore"):
        return x.astype(np.float32 if x.dtype in NARROW else x.dtype).astype(dtype)


def model_of(answers, feeds, weights):
    """`answers` has the right result of each node."""
    graph = parser.parse_graph(f"g () => () {{ {' '.join(f'y{i} = {node}' for i, node in enumerate(answers))} }}")
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    for values, arrays in (graph.input, feeds), (graph.output, {f"y{i}": x for i, x in enumerate(answers.values())}):
        values.extend(helper.make_tensor_value_info(name, code(x.dtype), x.shape) for name, x in arrays.items())
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", onnx.defs.onnx_opset_version())])


def assert_same(actual, expected, subject=""):
    """Bit for bit, but that one NaN is as good as another."""
    assert actual.dtype == expected.dtype
    nan, unsigned = np.isnan(cast(expected, np.float32)), f"u{expected.itemsize}"
    np.testing.assert_array_equal(np.isnan(cast(actual, np.float32)), nan, subject)
    np.testing.assert_array_equal(actual[~nan].view(unsigned), expected[~nan].view(unsigned), subject)


def check(backend, answers, feeds, **weights):
    outputs, _ = backend.run(model_of(answers, feeds, weights), feeds)
    for (node, expected), actual in zip(answers.items(), outputs.values(), strict=True):
        assert_same(actual, expected, node)


def test_every_narrow_value_widens_exactly(backend):
    feeds = {dtype.name: np.resize(every_value(dtype), 256) for dtype in NARROW}
    check(backend, {f"Cast<to={code(np.float32)}>({name})": cast(x, np.float32) for name, x in feeds.items()}, feeds)


def test_floats_round_to_nearest_even_and_saturate_if_told_to(backend):
    x = every_rounding()
    numbers, answers = np.nan_to_num(x, posinf=np.inf, neginf=-np.inf), {}
    for dtype in FLOATS:
        most = float(ml_dtypes.finfo(dtype).max)
        if not dtype.name.startswith("float8"):  # These have no NaN, and always saturate.
            answers[f"Cast<to={code(dtype)}>(numbers)"] = cast(numbers, dtype)
        elif dtype != E8M0:
            answers[f"Cast<to={code(dtype)}, saturate=0>(x)"] = cast(x, dtype)
            answers[f"Cast<to={code(dtype)}>(x)"] = cast(x.clip(-most, most), dtype)
    check(backend, answers, dict(x=x, numbers=numbers))


def test_an_exponent_rounds_in_each_mode(backend):
    x, answers = abs(every_rounding()), {}
    within = x.clip(2.0**-127, 2.0**127)
    half, exponent = np.frexp(np.nan_to_num(within))
    for mode, rises in {"up": half > 0.5, "down": False, "nearest": half >= 0.75}.items():
        for saturate, valid in enumerate([within == x, ~np.isnan(x)]):
            node = f'Cast<to={code(E8M0)}, round_mode="{mode}", saturate={saturate}>(x)'
            answers[node] = np.where(valid, exponent + 126 + rises, 255).astype(np.uint8).view(E8M0)
    check(backend, answers, dict(x=x))


def test_narrow_integers_wrap_around(backend):
    feeds = dict(whole=np.arange(-300, 300, dtype=np.int32), real=np.arange(-300, 300, dtype=np.float32) / 8)
    integers = [dtype for dtype in NARROW if dtype not in FLOATS]
    check(backend, {f"Cast<to={code(to)}>({name})": cast(x, to) for name, x in feeds.items() for to in integers}, feeds)


def test_one_narrow_type_converts_to_another_whether_or_not_that_folds():
    for old in NARROW:
        x = every_value(old)
        x = x[abs(cast(x, np.float32)) < 2**31] if old in FLOATS else x
        types = map(np.dtype, (bool, ml_dtypes.uint2, np.int32, ml_dtypes.float8_e5m2fnuz))
        answers = {f"Cast<to={code(to)}, saturate=0>(x)": cast(x, to) for to in types}
        if old in (ml_dtypes.int4, ml_dtypes.float8_e4m3fn):
            check(BACKENDS["cpu"], answers, dict(x=x))
        graph = read_model(model_of(answers, {}, dict(x=x))).to_graph({})
        for output, (node, expected) in zip(graph.outputs, answers.items(), strict=True):
            assert_same(build.value_of(output.tensor), expected, f"{old} {node}")


def test_narrow_values_move_unchanged(backend):
    answers, feeds = {}, {}
    for dtype in map(np.dtype, (ml_dtypes.int4, ml_dtypes.float8_e5m2fnuz, E8M0)):
        feeds[dtype.name] = x = np.resize(every_value(dtype), (37, 7))
        answers[f"Transpose({dtype})"] = x.T
        answers[f"Pad({dtype}, pads, one_{dtype})"] = np.pad(x, [(0, 1), (2, 0)], constant_values=np.ones((), dtype))
        answers[f"Reshape({dtype}, flat)"] = x.ravel()
    ones = {f"one_{name}": np.ones((), x.dtype) for name, x in feeds.items()}
    check(backend, answers, feeds, pads=np.array([0, 2, 1, 0]), flat=np.array([-1]), **ones)


@pytest.mark.parametrize("external", [False, True])
def test_packed_weights_are_read_and_an_artifact_keeps_their_types(tmp_path, external):
    rng = np.random.default_rng(0)
    weights = {dtype.name: rng.choice(every_value(dtype), (67, 63)) for dtype in NARROW}
    answers = {f"Cast<to={code(x.dtype)}, saturate=0>({name})": x for name, x in weights.items()}
    model = model_of(answers, {}, weights)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=external, location="m.data")
    trivet.compile(tmp_path / "m.onnx", "cpu").save(tmp_path / "m.trivet")
    with trivet.load(tmp_path / "m.trivet", "cpu") as session:
        for actual, weight in zip(session.run({}).values(), weights.values(), strict=True):
            assert_same(actual, weight)


def test_onnx_runtimes_api_names_and_binds_them():
    x = every_value(np.dtype(ml_dtypes.float8_e4m3fn))
    model = model_of({f"Cast<to={code(E8M0)}>(x)": cast(x, E8M0), "Identity(x)": x}, dict(x=x), {})
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    assert [y.type for y in session.get_outputs()] == ["tensor(float8e8m0)", "tensor(float8e4m3fn)"]
    given = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(x.view(np.uint8), onnx.TensorProto.FLOAT8E4M3FN)
    (y,) = session.run_with_ort_values(["y1"], dict(x=given))
    assert y.element_type() == onnx.TensorProto.FLOAT8E4M3FN
    assert_same(y.numpy(), x)


def test_a_value_that_a_narrow_integer_cannot_hold_is_refused():
    spec = TensorSpec("x", "int4", (1,))
    assert convert(spec, [-8]).tolist() == [-8]
    for value in 8, 0.5:
        with pytest.raises(InputError, match="numbers of type int4"):
            convert(spec, [value])
