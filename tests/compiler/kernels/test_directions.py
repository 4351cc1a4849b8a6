"""Consecutive 8-bit layers of large tensors go to and fro."""

import pytest

from tests.helpers.backends import BACKENDS
from tests.helpers.qdq import Qdq
from tests.helpers.ranged import RangedCase, check_at_sizes
from trivet.compiler.kernels import directions
from trivet.targets import named


def turns(case, target):
    return [task.problem.backwards for task in case.tasks(named(target)) if task.problem.template == "contract"]


def test_only_large_tensors_turn():
    nodes, weights = "a~ = MatMul(x, wt); b~ = MatMul(a, wt); y = MatMul(b, wt)", dict(wt=(64, 64))
    layers = Qdq(nodes, dict(x=(64, 64)), weights)
    large = layers.case(x=(1 << 17, 64))
    assert turns(large, "sm_90") == [True, False, True]
    assert turns(layers.case(), "sm_90") == turns(large, "sm_80") == [False] * 3


@pytest.mark.parametrize(
    ("node", "x", "weights", "mainloop"),
    [
        ("y = MatMul(x, wt)", (130, 512), dict(wt=(512, 256)), "warpgroups"),
        ("y = Conv<pads=[1,1,1,1]>(x, w)", (32, 40, 36), dict(w=(16, 32, 3, 3)), "block_h"),
    ],
)
def test_backwards_gives_the_same(node, x, weights, mainloop, monkeypatch):
    monkeypatch.setattr(directions, "_LARGE_BYTES", 1)
    layer, axes = Qdq(node, dict(x=(5, *x)), weights), RangedCase("", dict(x=("n", *x)), dict(n=(1, 5))).axes
    assert turns(layer.case(), "sm_90") == [True]
    plans = check_at_sizes(BACKENDS["sm_90"].with_processors(2), [layer.case(), layer.case(x=(2, *x))], axes)
    assert any(mainloop in launch.schedule for plan in plans for launch in plan.launches)
