"""Scalar functions and conversions as each back end computes them, against NumPy in higher precision."""

import math

import numpy as np
import pytest
from onnx import helper

from tests.helpers.oracle import Case

erf = np.vectorize(math.erf, otypes=[np.float64])
FUNCTIONS = {  # The true function, and the error allowed beside a relative 2e-6.
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 1e-7),
    "Tanh": (np.tanh, 0),
    "Erf": (erf, 0),
    "Gelu": (lambda x: x * (1 + erf(x / math.sqrt(2))) / 2, 4e-7),
    'Gelu<approximate="tanh">': (lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2, 4e-7),
    "Softplus": (lambda x: np.logaddexp(x, 0), 1e-7),
    "Relu": (lambda x: np.maximum(x, 0), 0),
}


@pytest.mark.parametrize("op", FUNCTIONS)
def test_activations_are_accurate_and_never_overflow(backend, op):
    function, absolute = FUNCTIONS[op]
    sizes = np.concatenate([np.linspace(0, 12, 1500), np.geomspace(1e-12, 1e12, 200), [np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    outputs, _ = backend.run(Case(f"y = {op}(x)", dict(x=x)).model, dict(x=x))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(outputs["y"], function(x.astype(np.float64)), rtol=2e-6, atol=absolute)


def test_exp_covers_the_whole_range(backend):
    x = np.concatenate([np.linspace(-87, 88.7, 2000), [-np.inf, -200, 89, np.inf, np.nan]]).astype(np.float32)
    outputs, _ = backend.run(Case("y = Exp(x)", dict(x=x)).model, dict(x=x))
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(outputs["y"], np.exp(x.astype(np.float64)).astype(np.float32), rtol=1e-5)


def test_every_half_converts_exactly_and_floats_round_to_nearest(backend):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        floats = (halves.astype(np.float32)[:, None] * np.float32([1, 1 + 2**-11, 1 + 2**-12, 1.0007])).ravel()
        feeds = dict(h=halves, f=floats)
        outputs, _ = backend.run(Case("y0 = Cast<to=1>(h); y1 = Cast<to=10>(f)", feeds).model, feeds)
        np.testing.assert_array_equal(outputs["y0"], halves.astype(np.float32))
        np.testing.assert_array_equal(outputs["y1"], floats.astype(np.float16))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64])
def test_integers_are_exact_over_their_whole_range(backend, dtype):
    """Also where a device has no such type, and where C would trap."""
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    full_range = rng.integers(limits.min, limits.max, (2, 201), dtype, endpoint=True)
    a, b = full_range >> rng.integers(0, limits.bits, (2, 201)).astype(dtype)
    b[b == 0] = 1
    nodes = """y0 = Add(a, b); y1 = Sub(a, b); y2 = Mul(a, b); y3 = Div(a, b); y4 = Mod(a, b); y5 = Less(a, b)
        y6 = Cast<to=1>(a)"""
    model = Case(nodes, dict(a=a, b=b)).model
    a[:2], b[:2] = limits.min, (limits.max if limits.min == 0 else -1, 0)
    outputs = list(backend.run(model, dict(a=a, b=b))[0].values())
    with np.errstate(all="ignore"):
        quotient = (a - np.fmod(a, b)) // b
        for actual, expected in zip(outputs, [a + b, a - b, a * b, quotient, a % b, a < b], strict=False):
            np.testing.assert_array_equal(actual[b != 0], expected[b != 0], strict=True)
    np.testing.assert_allclose(outputs[6], a.astype(np.float32), rtol=2e-7)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint16, np.int32, np.int64])
def test_floats_become_integers_towards_zero(backend, dtype):
    x = np.float32([0, 0.4, 1.9, 2.5, 100.99, *([] if dtype is np.uint16 else [-0.4, -1.9, -100.5])])
    x = np.append(x, np.float32([3e12, -7e17])) if dtype is np.int64 else x
    model = Case(f"y = Cast<to={helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}>(x)", dict(x=x)).model
    np.testing.assert_array_equal(backend.run(model, dict(x=x))[0]["y"], x.astype(dtype), strict=True)


def test_powers_of_integers_are_exact(backend):
    a, b = np.array([3, -3, 2, 1, -1, -1, 0, 0, 7]), np.array([39, 39, 62, -5, -3, 2**40, 0, 64, -1])
    outputs, _ = backend.run(Case("y = Pow(a, b)", dict(a=a, b=abs(b) % 5)).model, dict(a=a, b=b))
    assert outputs["y"].tolist() == [3**39, -(3**39), 2**62, 1, -1, 1, 1, 0, 0]
