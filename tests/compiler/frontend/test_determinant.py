"""Det, against NumPy in float64."""

import numpy as np
import pytest

from tests.helpers.served import model


@pytest.mark.dealt(4)
def test_determinants_of_matrices_that_need_pivoting_or_are_singular(backend):
    x = np.random.default_rng(0).standard_normal((4, 20, 20), np.float32)
    x[1], x[2, :, 3] = np.roll(np.eye(20), 1, axis=0), 0
    outputs, _ = backend.run(model("(float[4,20,20] x) => (float[4] y)", "y = Det(x)"), {"x": x})
    np.testing.assert_allclose(outputs["y"], np.linalg.det(x.astype(np.float64)), rtol=1e-4)
