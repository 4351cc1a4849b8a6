"""Limits of the map template."""

import trivet
from tests.helpers.served import model


def test_a_transposing_copy_of_a_long_run_time_axis_has_small_indices():
    nodes = "p = MatMul(a, b); q = Concat<axis=1>(p, c); y = Conv(q, w)"
    proto = model("(float[1, 512, 8] a, float[1, 8, t] b, float[1, 2, t] c, float[8, 514, 1] w) => (float[] y)", nodes)
    (plan,) = trivet.compile(proto, "vulkan", max_shapes=dict(b=(1, 8, 4096))).plans
    assert plan.axes[0].most == 4096
