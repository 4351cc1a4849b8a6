"""The simplifier of indices, against Python's own integers."""

import itertools
import math
import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from trivet.compiler.ir import TRUE, Const, Var, coordinates, evaluate, flatten, maximum, minimum, substitute, unflatten

VARIABLES = coordinates([5, 8, 12])
GRID = dict(zip(VARIABLES, np.indices([5, 8, 12]), strict=True))
SMALL = st.sampled_from([1, 2, 3, 4, 6, 8, 12, 16, 24, 96])


def both(function, on_arrays=None):
    """Apply a function to expressions, and alongside to the arrays of their true values."""

    def apply(operands):
        pairs = [x if isinstance(x, tuple) else (x, x) for x in operands]
        return function(*(expr for expr, _ in pairs)), (on_arrays or function)(*(array for _, array in pairs))

    return apply


def grow(inner):
    return st.one_of(
        st.tuples(inner, inner).map(both(operator.add)),
        st.tuples(inner, inner).map(both(operator.sub)),
        st.tuples(inner, inner, SMALL).map(both(lambda a, b, c: a * c + b)),
        st.tuples(inner, st.integers(-20, 20)).map(both(operator.add)),
        st.tuples(inner, SMALL).map(both(operator.floordiv)),
        st.tuples(inner, SMALL).map(both(operator.mod)),
        st.tuples(inner, SMALL, SMALL).map(both(lambda x, c, d: x % c + x // c % d * c)),
        st.tuples(inner, inner).map(both(minimum, np.minimum)),
        st.tuples(inner, inner).map(both(maximum, np.maximum)),
    )


INDICES = st.recursive(st.sampled_from(list(GRID.items())), grow, max_leaves=8)


@settings(max_examples=600)
@given(INDICES, INDICES)
def test_simplifying_keeps_values_and_bounds(first, second):
    (a, true_a), (b, true_b) = first, second
    assert (evaluate(a, GRID) == true_a).all()
    assert a.lo <= true_a.min() <= true_a.max() <= a.hi
    assert (evaluate(a < b, GRID) == (true_a < true_b)).all()
    assert (evaluate(a >= 7, GRID) == (true_a >= 7)).all()
    assert substitute(a, dict(zip(VARIABLES, map(Const, (3, 7, 2)), strict=True))) is Const(true_a[3, 7, 2])


@given(st.lists(st.integers(1, 14), min_size=1, max_size=5))
def test_reshaping_there_and_back_leaves_no_arithmetic(shape):
    position = Var("position", math.prod(shape)) + 0
    assert flatten(unflatten(position, shape), shape) is position


def test_a_lane_leaves_divisions_and_bounds_checks():
    vector, lane = Var("vector", 1000), Var("lane", 8, depth=1)
    for channels, rows in itertools.product([8, 24, 64], [3, 50]):
        pixel, channel = unflatten(vector * 8 + lane, (rows, channels))
        assert lane not in pixel.free | (channel - lane).free | (vector * 8 + lane < rows * channels).free
    assert (lane < 8) is TRUE
