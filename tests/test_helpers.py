"""The checks that the other tests rely on must themselves fail when they should."""

import numpy as np
import pytest

from tests.helpers.oracle import FP16_ERROR, FP32_ERROR, Case, assert_close


@pytest.mark.parametrize("wrong", [0.55, np.nan, np.inf])
def test_a_large_element_does_not_excuse_a_small_one(wrong):
    expected = np.float32([-1e9, 0.5, 1, 2, np.inf, np.nan])
    assert_close(expected.copy(), expected, FP16_ERROR)
    with pytest.raises(AssertionError, match=r"1 of 6\..* at \(1,\)"):
        assert_close(np.float32([-1e9, wrong, 1, 2, np.inf, np.nan]), expected, FP16_ERROR)


@pytest.mark.parametrize("wrong", [-np.inf, np.nan, 3e38])
def test_an_infinity_must_be_met(wrong):
    with pytest.raises(AssertionError):
        assert_close(np.float32([1, wrong]), np.float32([1, np.inf]), FP16_ERROR)


def test_the_tail_of_a_softmax_is_held_to_its_own_size():
    case = Case("y = Softmax(x)", dict(x=np.float32([0, 0.5, 1, -6])))
    with pytest.raises(AssertionError, match=r"at \(3,\)"):
        assert_close(
            case.expected["y"] * np.float32([1, 1, 1, 1.001]), case.expected["y"], FP32_ERROR, case.scales["y"]
        )


def test_a_sum_that_cancels_is_held_to_the_size_of_its_terms():
    case = Case("t = Exp(a); y = Sub(t, b)", dict(a=np.float32([5, -5, 5]), b=np.float32([148.41, 0, 0])))
    expected, scale = case.expected["y"], case.scales["y"]
    assert_close(expected + np.float32([1e-4, 0, 0]), expected, FP32_ERROR, scale)
    with pytest.raises(AssertionError, match=r"at \(1,\)"):
        assert_close(expected + np.float32([0, 1e-4, 0]), expected, FP32_ERROR, scale)
