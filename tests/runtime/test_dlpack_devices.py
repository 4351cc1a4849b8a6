"""PyTorch's tensors on a GPU that is not its current one."""

import contextlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import trivet
from tests.helpers.small_models import assert_matches_onnxruntime, dense, rows
from trivet.runtime import dlpack


class Torch:
    """It exports as `torch.Tensor.__dlpack__` does: only from its current device, which it keeps for itself."""

    def __init__(torch):
        class Tensor(SimpleNamespace):
            def __dlpack_device__(self):
                return dlpack.DEVICE_TYPES["cuda"], self.index

            def __dlpack__(self, stream):
                if self.index != torch.current:
                    raise BufferError("The tensor is not on the current device.")
                torch.waits.append((stream, torch.current))
                return self.array.__dlpack__()

        torch.Tensor, torch.cuda, torch.current, torch.waits = Tensor, torch, 0, []

    @contextlib.contextmanager
    def device(self, index):
        outer, self.current = self.current, index
        yield
        self.current = outer


def test_a_tensor_is_taken_in_order_with_its_own_devices_stream(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", torch := Torch())
    array = np.ones((2, 3), np.float32)
    view = dlpack.receive("x", torch.Tensor(index=1, array=array)).borrow(stream=77)
    assert (view.address, view.shape, torch.waits, torch.current) == (array.ctypes.data, (2, 3), [(77, 1)], 0)


@pytest.mark.gpu
def test_pytorch_on_a_second_gpu():
    torch = pytest.importorskip("torch")
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with trivet.load(dense(), "rocm:1" if torch.version.hip else "cuda:1") as session:
        results = session.run({"x": torch.from_numpy(rows(3)).to("cuda:1")})
        results = {name: torch.from_dlpack(each).cpu().numpy() for name, each in results.items()}
    assert_matches_onnxruntime(results, dense(), {"x": rows(3)})
    assert torch.cuda.current_device() == 0
