"""Random programs that the data steers. `python -m tests.helpers.programs` tries many more."""

import random

import pytest

from tests.helpers.programs import Step, check, draw

_FOUND = {
    "a measure modulo an empty axis": (75, Step("tile", 703445), Step("scan", 206047, ((),))),
    "rooms that multiply in a loop": (
        29,
        Step("loop", 33915, ((Step("branch", 683878, ((), (Step("nonzero", 440000),))),),)),
    ),
}


@pytest.mark.parametrize("seed", range(1, 5))
def test_random_program(seed):
    check(draw(random.Random(seed), most=3, depth=1), seed)


@pytest.mark.parametrize("fault", _FOUND)
def test_program_that_once_failed(fault):
    seed, *steps = _FOUND[fault]
    check(steps, seed)
