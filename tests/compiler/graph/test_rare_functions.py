"""The rarer scalar functions: densely as the IR defines them, and then as each back end computes them."""

import math
from fractions import Fraction

import numpy as np
import pytest
from onnx import defs

from tests.helpers.backends import BACKENDS
from tests.helpers.oracle import Case
from tests.helpers.text_models import text_model
from trivet.compiler.ir import F32, F64, Var, evaluate, mathlib

TRUE = {
    **{name: getattr(np, name) for name in ("log1p", "expm1", "sinh", "cosh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}


def arguments(dtype, count):
    steps = np.geomspace(1e-16, 1, count)
    sizes = [np.geomspace(1e-30, 1e30, count), np.linspace(0, 3, count), 1 - steps, 1 + steps, [0, 1, 20, 89.3, 710.2]]
    x = np.concatenate([*sizes, [np.inf, np.nan]]).astype(dtype)
    return np.concatenate([x, -x])


def check(found, function, x, rtol):
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, function(x.astype(np.float64)).astype(x.dtype), rtol=rtol)


@pytest.mark.parametrize(("dtype", "rtol"), [(F32, 6e-7), (F64, 2e-15)])
@pytest.mark.parametrize("name", TRUE)
def test_the_definitions_are_relatively_accurate(name, dtype, rtol):
    variable, x = Var("x", dtype=dtype), arguments(dtype.numpy, 5000)
    check(evaluate(getattr(mathlib, name)(variable), {variable: x}), TRUE[name], x, rtol)


def test_erf_has_the_precision_of_float64():
    variable, x = Var("x", dtype=F64), arguments(np.float64, 1000)
    check(evaluate(mathlib.erf(variable), {variable: x}), np.vectorize(math.erf), x, 1e-14)


def model(inputs, outputs, nodes):
    return text_model(f"({inputs}) => ({outputs})", nodes, defs.onnx_opset_version())


def test_every_back_end_keeps_that_accuracy(backend):
    names, x = [name for name in TRUE if defs.has(name.capitalize())], arguments(np.float32, 100)
    outputs = ", ".join(f"float[n] {name}" for name in names)
    nodes = " ".join(f"{name} = {name.capitalize()}(x)" for name in names)
    for name, found in backend.run(model("float[n] x", outputs, nodes), dict(x=x))[0].items():
        check(found, TRUE[name], x, 1e-5 if name in ("sinh", "cosh", "expm1") else 2e-6)  # Those are as good as `exp`.


@pytest.mark.parametrize("kind", ["int8", "int64"])
def test_shifts_by_any_amount(backend, kind):
    limits = np.iinfo(kind)
    bits = np.arange(-3, limits.bits + 3).astype(kind).repeat(3)
    x = np.random.default_rng(0).integers(limits.min, limits.max, bits.size, kind)
    nodes = 'left = BitShift<direction="LEFT">(x, bits) right = BitShift<direction="RIGHT">(x, bits)'
    shifts = model(f"{kind}[n] x, {kind}[n] bits", f"{kind}[n] left, {kind}[n] right", nodes)
    outputs, _ = backend.run(shifts, dict(x=x, bits=bits))
    np.testing.assert_array_equal(outputs["left"], x << bits)
    np.testing.assert_array_equal(outputs["right"], x >> bits)


def test_powers_that_become_roots_and_products_keep_their_special_values(backend):
    x, exponents = np.float32([-np.inf, -2, -0.0, 0, 3, np.inf, np.nan]), [0.5, -0.5, -1, 1, 2, 3, 4]
    nodes = " ".join(f"e{i} = Constant<value_float={e:.1f}>() y{i} = Pow(x, e{i})" for i, e in enumerate(exponents))
    powers = model("float[n] x", ", ".join(f"float[n] y{i}" for i in range(len(exponents))), nodes)
    for found, exponent in zip(backend.run(powers, dict(x=x))[0].values(), exponents, strict=True):
        check(found, lambda x, e=exponent: np.power(x, np.full_like(x, e)), x, 1e-6)  # NumPy takes a root for one 0.5.


@pytest.mark.parametrize("bounds", ["<min=0.0>", "<max=1.0>", ""])
def test_an_old_clip_stops_at_the_ends_of_float32(bounds):
    case = Case(f"y = Clip{bounds}(x)", dict(x=np.float32([-np.inf, -3, 0.5, 3, np.inf])), opset=10)
    np.testing.assert_array_equal(BACKENDS["cpu"].run(case.model, case.feeds)[0]["y"], case.expected["y"])


def test_the_mean_of_integers_is_exact_though_their_sum_overflows(backend):
    rng, feeds = np.random.default_rng(0), {}
    for kind in "int32", "uint32", "int64", "uint64":
        low, high = np.iinfo(kind).min, np.iinfo(kind).max
        ranges = (low, high), (high - 9, high), (low, low + 9), (max(low, -9), 9)
        feeds[f"x_{kind}"] = np.concatenate([rng.integers(*ends, (16, 3), kind, endpoint=True) for ends in ranges])
    inputs = ", ".join(f"{x.dtype}[n, 3] {name}" for name, x in feeds.items())
    outputs = ", ".join(f"{x.dtype}[n] mean_{name}" for name, x in feeds.items())
    nodes = " ".join(f"mean_{name} = ReduceMean<keepdims=0>({name}, axes)" for name in feeds)
    found, _ = backend.run(model(inputs, outputs, f"axes = Constant<value_ints=[1]>() {nodes}"), feeds)
    for name, x in feeds.items():
        assert found[f"mean_{name}"].tolist() == [int(Fraction(sum(row), 3)) for row in x.tolist()]
