"""Tensors of strings, which are interned."""

import numpy as np
import pytest

import trivet
from tests.helpers.oracle import reference
from tests.helpers.text_models import text_model
from trivet.errors import InputError

LABELS = text_model(
    "(float[n,3] x, string[n] truth) => (string[n,1] y, bool[n] right, string[n] mended)",
    """classes = Constant<value = string[3] {"cat", "", "猫"}>() best = ArgMax<axis=1, keepdims=0>(x)
    picked = Gather(classes, best) same = Identity(picked) cast = Cast<to=8>(same)
    column = Constant<value_ints=[-1, 1]>() y = Reshape(cast, column)
    right = Equal(cast, truth) other = Constant<value_string="fine">() mended = Where(right, other, truth)""",
    19,
)


def test_labels_are_moved_compared_and_looked_up(tmp_path):
    trivet.compile(LABELS, "cpu", max_shapes={"x": (8, 3)}).save(tmp_path / "m.trivet")
    for source in LABELS, tmp_path / "m.trivet":
        session = trivet.load(source, "cpu")
        assert [spec.type for spec in session.outputs] == ["tensor(string)", "tensor(bool)", "tensor(string)"]
        for truth in ["cat", "dog", "猫", "dog", "eel"], ["fine"], []:
            feeds = {"x": np.eye(3, dtype="f")[np.arange(len(truth)) % 3], "truth": np.array(truth, object)}
            for actual, expected in zip(session.run(feeds).values(), reference(LABELS, feeds), strict=True):
                np.testing.assert_array_equal(actual, expected, strict=True)
    with pytest.raises(InputError, match="'truth' must be an array of `str`"):
        session.run({"x": np.eye(3, dtype="f"), "truth": np.arange(3)})
