"""Fixtures for a machine whose NVIDIA driver is the mock in c/mock_cuda.c."""

import gc
import shutil

import pytest

from tests.helpers import mocks
from tests.helpers.handmade import host_binary, scale_and_mirror
from trivet.runtime import host
from trivet.runtime.backends.gpu.cuda import CUDA
from trivet.targets import named


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    mocks.build("mock_cuda.c", folder / "mock.so")
    (folder / "kernels.so").write_bytes(host_binary())
    return folder


class Mock(mocks.Mock):
    def __init__(self, path, cubin):
        super().__init__(path)
        self.cubin = cubin

    def model(self, n, target="sm_90", **options):
        return scale_and_mirror(n, target=named(target), binary=self.cubin, **options)


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """A machine with no card, and a function that plugs one in."""
    monkeypatch.setattr(host, "_SYS", tmp_path)

    def plug(vendor="0x10de", kind="0x030200"):
        slot = tmp_path / "bus/pci/devices" / (vendor + kind)
        slot.mkdir(parents=True)
        (slot / "vendor").write_text(vendor + "\n")
        (slot / "class").write_text(kind + "\n")

    return plug


@pytest.fixture
def mock(built, tmp_path, monkeypatch, cards):
    path = shutil.copy(built / "mock.so", tmp_path)
    mocks.use_only(monkeypatch, CUDA, path)
    mock = Mock(path, bytes(built / "kernels.so"))
    yield mock
    gc.collect()
    assert (mock["live"], mock["retained"], mock.library.mock_depth()) == (0, 0, 0)
