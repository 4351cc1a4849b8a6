import functools
import os

import pytest
from backends import BACKENDS
from hypothesis import settings

import trivet

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@functools.cache
def _has_gpu():
    return any(info.backend == "cuda" and info.problem is None for info in trivet.devices())


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """One cache for the whole run, which the workers of pytest-xdist share."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIVET_CACHE", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"))
        yield


def _backends(*names):
    return [pytest.param(BACKENDS[name], id=name, marks=[pytest.mark.gpu] * BACKENDS[name].gpu) for name in names]


@pytest.fixture(params=_backends("cpu", "sm_90", "cuda"))
def backend(request):
    """Each real back end: the CPU, the CUDA source in the simulator, and the CUDA source on a GPU."""
    return request.param


@pytest.fixture(params=_backends(*BACKENDS))
def chip(request):
    """Those, and every other kind of chip that the templates must serve."""
    return request.param
