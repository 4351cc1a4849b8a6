"""How the applications' results are compared."""

import math

import pytest

from benchmarks.applications.__main__ import Failure, difference


def test_only_floats_may_differ():
    assert difference([["a", 3, 1.0], [2.5]], [["a", 3, 1.25], [2.0]]) == 0.5


@pytest.mark.parametrize(
    ("found", "expected"),
    [(["a"], ["b"]), ([1], [2]), ([1.0], [1.0, 1.0]), ([math.nan], [1.0]), ([[]], [[]]), ("", "")],
)
def test_any_other_difference_or_an_empty_result_is_a_failure(found, expected):
    with pytest.raises(Failure):
        difference(found, expected)
