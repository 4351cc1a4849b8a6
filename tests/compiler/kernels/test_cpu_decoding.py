"""Attention on a CPU for a few queries over a cache, whose keys it splits among workgroups."""

from contextlib import closing

import numpy as np
import pytest

from benchmarks.models.caches import Cached
from tests.helpers.backends import BACKENDS
from tests.helpers.oracle import FP16_ERROR, FP32_ERROR, assert_close
from tests.helpers.poison import poison
from trivet.compiler.kernels import Problem
from trivet.runtime import Executable

CPU = BACKENDS["cpu"]


@pytest.mark.parametrize(
    ("cached", "tokens", "parts"),
    [
        (Cached(9, 3, 64, dtype=np.float32), 1, 4),
        (Cached(7, 1, 20, window=70, dtype=np.float32), 3, 4),
        (Cached(dtype=np.float16), 1, 2),
        (Cached(2, 2, dtype=np.float32), 1, 1),
    ],
)
def test_the_parts_of_the_keys_are_merged(cached, tokens, parts, monkeypatch):
    """Some parts get no keys, and the cache is full of NaN past each row's length."""
    monkeypatch.setattr(Problem, "schedules", lambda x, target: [s for s in x.space(target) if s.split_k == parts])
    error = FP16_ERROR if cached.dtype is np.float16 else FP32_ERROR
    with CPU.open() as device:
        artifact = CPU.compile(device, cached.model(), cached.feeds([0, 0], tokens))
        with closing(Executable(device, artifact, artifact.plans[0])) as executable:
            for feeds in (cached.feeds(starts, tokens) for starts in ([300 - tokens, 0], [63, 64], [130, 201])):
                poison(executable)
                found = executable.run(feeds)["y"].astype(np.float32)
                assert_close(found, cached.expected(feeds).astype(np.float32), error)
