"""The rarer scalar functions: densely as the IR defines them, and then as each back end computes them."""

import math

import numpy as np
import pytest
from onnx import defs, parser

from trivet.ir import F32, F64, Var, evaluate, mathlib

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
    return parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {defs.onnx_opset_version()}]> g ({inputs}) => ({outputs}) {{ {nodes} }}'
    )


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
