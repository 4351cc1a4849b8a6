"""The elementary functions of the IR, against NumPy in fp64."""

import numpy as np
import pytest

from tests.helpers.oracle import Case
from trivet.compiler.ir import F32, Var, elementary, evaluate

TINY, HUGE = np.finfo(np.float32).smallest_subnormal, np.finfo(np.float32).max
SPECIAL = np.float32([0, TINY, 0.5, 1, 2, 2.5, 3, 2**24 - 1, 2**24, HUGE, np.inf, np.nan])
SPECIAL = np.concatenate([SPECIAL, -SPECIAL])
COUNT = 200_000


def check(function, oracle, *arrays, rtol=0.0, atol=0.0):
    arrays = [np.float32(array) for array in arrays]
    variables = [Var(f"x{i}", dtype=F32) for i in range(len(arrays))]
    found = evaluate(function(*variables), dict(zip(variables, arrays, strict=True)))
    with np.errstate(all="ignore"):
        exact = oracle(*map(np.float64, arrays))
        rounded = np.float32(exact)
    np.testing.assert_allclose(found, np.where(np.isinf(rounded), rounded, exact), rtol=rtol, atol=atol + float(TINY))
    zero = (found == 0) & (rounded == 0)
    np.testing.assert_array_equal(np.signbit(found[zero]), np.signbit(rounded[zero]))


def any_floats(rng):
    return rng.integers(0, 2**32, COUNT, np.uint32).view(np.float32)


def test_log():
    rng = np.random.default_rng(0)
    for x in SPECIAL, any_floats(rng), rng.uniform(0, 4, COUNT), rng.normal(1, 1e-4, COUNT):
        check(elementary.log, np.log, x, rtol=3e-7)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sine_and_cosine(name):
    rng = np.random.default_rng(0)
    for x in SPECIAL, any_floats(rng), rng.uniform(-7, 7, COUNT), rng.uniform(-1e5, 1e5, COUNT):
        check(getattr(elementary, name), getattr(np, name), x, atol=2e-7)


def test_the_sine_of_a_small_angle_is_relatively_accurate():
    check(elementary.sin, np.sin, np.geomspace(1e-40, 3, COUNT), rtol=3e-7)


def test_power_has_the_special_cases_of_c():
    check(elementary.power, np.power, *np.meshgrid(SPECIAL, SPECIAL), rtol=3e-7)


def test_power():
    rng = np.random.default_rng(0)
    for a in any_floats(rng), rng.uniform(-4, 4, COUNT):
        for b in rng.uniform(-16, 16, COUNT), rng.uniform(-1, 1, COUNT), rng.integers(-16, 17, COUNT):
            check(elementary.power, np.power, a, b, rtol=3e-7)
    check(elementary.power, np.power, any_floats(rng), any_floats(rng), rtol=1e-6)


def test_power_stays_accurate_up_to_overflow_and_underflow():
    rng = np.random.default_rng(0)
    for a in rng.uniform(0.5, 2, COUNT), rng.normal(1, 1e-3, COUNT):
        check(elementary.power, np.power, a, rng.uniform(-155, 130, COUNT) / np.log2(a), rtol=1e-6)


def test_divide_keeps_a_quotient_that_is_already_right():
    rng = np.random.default_rng(0)
    check(elementary.divide, np.divide, any_floats(rng), any_floats(rng), rtol=1.2e-7)
    check(elementary.divide, np.divide, *np.meshgrid(SPECIAL, SPECIAL), rtol=1.2e-7)


def test_quotients_near_ties_round_as_numpy_does(backend):
    """A driver's own division may be two units off, which is enough to quantise these to the wrong integer."""
    scales = np.random.default_rng(0).uniform(0.001, 1, (64, 1)).astype(np.float32)
    x = (np.arange(64, dtype=np.float32) + 0.5) * scales
    Case("t = Div(x, scales); y = Round(t)", dict(x=x, scales=scales)).check(backend)
