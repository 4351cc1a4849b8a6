"""The types of 8 bits and fewer: every conversion, against ml_dtypes; and their way in and out of a model."""

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

from trivet.compiler.ir import DType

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
    """Beyond the range, ONNX's table is the oracle. Its own function differs from that for zero and infinity."""
    x, answers = abs(every_rounding()), {}
    within = x.clip(2.0**-127, 2.0**127)
    for mode in "up", "down", "nearest":
        for saturate, held in enumerate([np.where(within == x, x, np.nan), within]):
            node = f'Cast<to={code(E8M0)}, round_mode="{mode}", saturate={saturate}>(x)'
            with np.errstate(invalid="ignore"):
                answers[node] = numpy_helper.to_float8e8m0(held, round_mode=mode)
    check(backend, answers, dict(x=x))


def test_narrow_integers_wrap_around(backend):
    feeds = dict(whole=np.arange(-300, 300, dtype=np.int32), real=np.arange(-300, 300, dtype=np.float32) / 8)
    integers = [dtype for dtype in NARROW if dtype not in FLOATS]
    check(backend, {f"Cast<to={code(to)}>({name})": cast(x, to) for name, x in feeds.items() for to in integers}, feeds)
