import native  # noqa: F401, I001 (it must come before NumPy)

import itertools
import os
from collections import Counter

import pytest
from hypothesis import settings

from backends import BACKENDS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--everywhere", action="store_true", help="run every case on every emulated chip")


def pytest_collection_modifyitems(config, items):
    """Emulated chips are slow, so they take the cases of a test that is marked `dealt` in turn."""
    if config.getoption("everywhere"):
        return
    chips, seen = list(BACKENDS.values()), Counter()

    def is_due(item):
        mark = item.get_closest_marker("dealt")
        chip = mark and (item.callspec.params.get("chip") or item.callspec.params["backend"])
        if not (chip and chip.emulated):
            return True
        number = chips.index(chip)
        seen[item.function, number] += 1
        return (seen[item.function, number] + number) % mark.args[0] == 0

    due = list(map(is_due, items))
    config.hook.pytest_deselected(items=[item for item, wanted in zip(items, due, strict=True) if not wanted])
    items[:] = itertools.compress(items, due)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """One cache for the whole run, which the workers of pytest-xdist share."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIVET_CACHE", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"))
        yield


def _backends(*names):
    return [pytest.param(BACKENDS[name], id=name, marks=[pytest.mark.gpu] * BACKENDS[name].gpu) for name in names]


@pytest.fixture(
    params=_backends("cpu", "sm_90", "gfx942", "lavapipe_plain", "lavapipe_cooperative", "cuda", "rocm", "vulkan")
)
def backend(request):
    """Each language that Trivet writes, as CI can run it and on real GPUs."""
    return request.param


@pytest.fixture(params=_backends(*BACKENDS))
def chip(request):
    """Those, and every other kind of chip that the templates must serve."""
    return request.param
