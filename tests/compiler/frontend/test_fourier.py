"""The phase of a transform, as exporters write it."""

import numpy as np

import trivet
from tests.helpers.oracle import Case

PHASE = """
    z = STFT<onesided=1>(x, step, window); real = Gather<axis=3>(z, zero); imag = Gather<axis=3>(z, one)
    slope = Div(imag, real); angle = Atan(slope); up = Add(angle, pi); down = Sub(angle, pi)
    above = Greater(imag, nought); left = Less(real, nought); turned = Where(above, up, down)
    y = Where(left, turned, angle)
"""
WINDOW = np.float32(np.hanning(21)[:-1])


def phases(signals):
    constants = dict(step=20, window=WINDOW, zero=0, one=1, nought=0.0, pi=np.pi)
    case = Case(PHASE, dict(x=np.float32(signals)[..., None]), constants)
    with trivet.load(case.model, "cpu") as session:
        return session.run(case.feeds)["y"][:, 0]


def test_a_negative_number_in_a_real_bin_has_the_phase_pi():
    signals = np.random.default_rng(0).standard_normal((64, 20))
    np.testing.assert_allclose(phases(signals), np.angle(np.fft.rfft(signals * WINDOW)), atol=1e-4)


def test_a_bin_that_cancels_has_a_phase():
    levels = np.random.default_rng(0).uniform(-1, 1, (2000, 1))
    assert np.isfinite(phases(levels.repeat(20, 1))).all()
