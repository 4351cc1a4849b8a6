"""The simplifier of indices, against Python's own integers."""

import itertools
import math
import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from trivet.compiler.ir import (
    F32,
    TRUE,
    Buffer,
    Const,
    Symbol,
    Var,
    coordinates,
    evaluate,
    flatten,
    maximum,
    minimum,
    product,
    reshaped,
    substitute,
    unflatten,
)
from trivet.targets import named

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


def test_skewing_a_matrix_by_a_reshape_leaves_a_stride():
    """This is the relative shift of Transformer-XL."""
    row, column = coordinates((50, 50))
    position = 99 * row + column + 50
    assert position // 100 is row
    assert position % 100 is column - row + 50


def test_a_lane_leaves_divisions_and_bounds_checks():
    vector, lane = Var("vector", 1000), Var("lane", 8, depth=1)
    for channels, rows in itertools.product([8, 24, 64], [3, 50]):
        pixel, channel = unflatten(vector * 8 + lane, (rows, channels))
        assert lane not in pixel.free | (channel - lane).free | (vector * 8 + lane < rows * channels).free
    assert (lane < 8) is TRUE


N, M = Symbol(0, "n", 1, 6), Symbol(1, "m", 0, 5)
EXTENTS = [N, M + 1, 2 * N, N * (M + 1), (N + 1) // 2, 4 * (M + N)]
WIDE_GRID = dict(zip((*VARIABLES, N, M), np.ix_(range(5), range(8), range(12), range(1, 7), range(6)), strict=True))


def grow_with_extents(inner):
    """An extent divides only what is not negative."""
    extents = st.sampled_from([(extent, evaluate(extent, WIDE_GRID)) for extent in EXTENTS])
    dividends = inner.filter(lambda pair: np.min(pair[1]) >= 0)
    return st.one_of(
        grow(inner),
        st.tuples(inner, extents, inner).map(both(lambda a, n, b: a * n + b)),
        st.tuples(inner, extents).map(both(operator.sub)),
        st.tuples(dividends, extents).map(both(operator.floordiv)),
        st.tuples(dividends, extents).map(both(operator.mod)),
        st.tuples(dividends, extents, extents, extents).map(both(lambda x, c, d, s: (x % c + x // c % d * c) * s)),
    )


@settings(max_examples=400)
@given(st.recursive(st.sampled_from(list(WIDE_GRID.items())), grow_with_extents, max_leaves=5))
def test_extents_keep_values_and_bounds(pair):
    index, true = pair
    assert (evaluate(index, WIDE_GRID) == true).all()
    assert index.lo <= true.min() <= true.max() <= index.hi
    assert (evaluate(index < N, WIDE_GRID) == (true < WIDE_GRID[N])).all()


@given(st.lists(st.sampled_from([1, 3, 8, *EXTENTS]), min_size=1, max_size=5))
def test_run_time_strides_cancel_too(shape):
    position = Var("position", product(shape)) + 0
    assert flatten(unflatten(position, shape), shape) is position


def test_splitting_heads_divides_by_no_extent():
    batch, token, head, feature = index = coordinates([N, M, 12, 64])
    assert reshaped(index, (N, M, 12, 64), (N, M, 768)) == (batch, token, head * 64 + feature)


def test_fragments_of_units_with_one_name_are_different_expressions():
    units = [named(f"vulkan-{x}-16x16x16").unit_for("float16") for x in ("wave32-48k", "wave64-64k")]
    buffers = [Buffer("c", F32, 4, "private", (unit, "c")) for unit in units]
    loads = [buffer[0] for buffer in buffers]
    assert [load.buffer for load in loads] == buffers


def test_an_extent_of_at_most_one_divides_nothing():
    position, batch = Var("position", 1000), Symbol(0, "batch", 0, 1)
    assert position // (4 * batch) is position // 4
    assert position % (4 * batch) is position % 4
