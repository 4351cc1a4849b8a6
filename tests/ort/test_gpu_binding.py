"""I/O binding with a GPU's pointers: against the mock driver and, on a GPU, with PyTorch's tensors."""

import gc
from contextlib import closing

import numpy as np
import pytest

import trivet.ort as ort
from tests.helpers import mocks
from tests.helpers.handmade import ramp, scale_and_mirror, up_to, with_assertion
from tests.helpers.small_models import assert_matches_onnxruntime, dense, rows
from tests.helpers.two_runtimes import CPU, CUDA, model
from trivet.ort import values
from trivet.runtime import devices
from trivet.runtime.backends.gpu.bound import MAX_GRAPHS
from trivet.targets import named

STEADY = {"replays": 1, "synchronizations": 1}


@pytest.fixture
def gpu(mock):
    values.gpu_memory.cache_clear()
    yield mock
    values.gpu_memory.cache_clear()
    gc.collect()


def on_gpu(array):
    return ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0)


def bound(session, x, y=None):
    binding = session.io_binding()
    rebind(binding, x)
    if y:
        binding.bind_output("y", "cuda", 0, np.float32, y.shape(), y.data_ptr())
    else:
        binding.bind_output("y", "cuda")
    return binding


def rebind(binding, x):
    binding.bind_input("x", "cuda", 0, np.float32, x.shape(), x.data_ptr())


def mirrored(array):
    return (3 * array[::-1]).tolist()


def counts(gpu, action):
    names = "host_copies", "graphs", "replays", "synchronizations", "allocations"
    before = [gpu[name] for name in names]
    action()
    return {name: gpu[name] - count for name, count in zip(names, before, strict=True) if gpu[name] != count}


@pytest.mark.parametrize("backwards", [False, True])
def test_a_run_that_recurs_is_one_launch_and_one_wait(gpu, backwards):
    gpu.set(backwards=backwards)
    session, x, y = ort.InferenceSession(gpu.model(4), providers=[CUDA]), on_gpu(ramp(4)), on_gpu(ramp(4))
    binding, seen = bound(session, x, y), []
    for step in range(7):
        x.update_inplace(ramp(4) + step)
        rebind(binding, x)
        seen.append(counts(gpu, lambda: session.run_with_iobinding(binding)))
        assert y.numpy().tolist() == mirrored(ramp(4) + step)
    assert seen[-2:] == [STEADY, STEADY]
    assert not any("host_copies" in each for each in seen[1:])


def test_sizes_and_addresses_may_take_turns(gpu):
    session = ort.InferenceSession(up_to(20, target=named("sm_90"), binary=gpu.cubin), providers=[CUDA])
    pairs = [(on_gpu(ramp(n) + n), on_gpu(ramp(n))) for n in (3, 9, 9, 0)]
    binding = session.io_binding()
    for turn in range(7):
        for x, y in pairs:
            y.update_inplace(np.zeros(y.shape(), np.float32))
            binding.bind_ortvalue_input("x", x)
            binding.bind_ortvalue_output("y", y)
            seen = counts(gpu, lambda: session.run_with_iobinding(binding))
            assert y.numpy().tolist() == mirrored(x.numpy())
            assert seen == STEADY or turn < 5 or x.shape() == [0]
        assert session.run(None, {"x": ramp(5)})[0].tolist() == mirrored(ramp(5))


def test_addresses_that_rarely_recur_get_no_graph(gpu):
    session = ort.InferenceSession(gpu.model(4), providers=[CUDA])
    inputs = [on_gpu(ramp(4) + step) for step in range(MAX_GRAPHS + 1)]
    binding = bound(session, inputs[-1])
    for turn, x in enumerate(5 * inputs):
        rebind(binding, x)
        assert counts(gpu, lambda: session.run_with_iobinding(binding)) == STEADY or turn < 4
        assert binding.copy_outputs_to_cpu()[0].tolist() == mirrored(x.numpy())


def test_a_run_follows_the_work_on_the_programs_stream(gpu):
    with closing(mocks.Framework("cuda")) as framework:
        options = {"user_compute_stream": framework._context.stream}
        session, x = ort.InferenceSession(gpu.model(4), providers=[(CUDA, options)]), on_gpu(ramp(4))
        binding = bound(session, x)
        for step in range(1, 8):
            fresh = ramp(4) + step
            with framework._context:
                framework._driver.call("copy", x.data_ptr(), fresh.ctypes.data, 16, framework._context.stream)
            session.run_with_iobinding(binding)
            assert binding.get_outputs()[0].numpy().tolist() == mirrored(fresh)


def test_synchronize_inputs_waits_for_every_stream(gpu):
    with closing(mocks.Framework("cuda")) as framework:
        session, x = ort.InferenceSession(gpu.model(4), providers=[CUDA]), framework.tensor(ramp(4))
        binding = session.io_binding()
        binding.bind_input("x", "cuda", 0, np.float32, [4], x.array.ctypes.data)
        binding.bind_output("y")
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        assert binding.get_outputs()[0].numpy().tolist() == mirrored(ramp(4))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_fault_is_raised_by_its_own_run(gpu, in_place):
    session, x = ort.InferenceSession(with_assertion(gpu.model(4)), providers=[CUDA]), on_gpu(ramp(4))
    binding = bound(session, x, x if in_place else None)
    for first in 0, 1, 2, 100, *range(6), 101, 102, 6:
        x.update_inplace(given := ramp(4) + first)
        if first >= 100:
            with pytest.raises(RuntimeError, match=f"index {first}"):
                session.run_with_iobinding(binding)
            assert x.numpy().tolist() == given.tolist()
        else:
            session.run_with_iobinding(binding)
            assert binding.get_outputs()[0].numpy().tolist() == mirrored(given)


def test_a_closed_session_does_not_repeat(gpu):
    session, x = ort.InferenceSession(gpu.model(4), providers=[CUDA]), on_gpu(ramp(4))
    binding = bound(session, x)
    for _ in range(6):
        session.run_with_iobinding(binding)
    session.session.close()
    with pytest.raises(ValueError, match="closed"):
        session.run_with_iobinding(binding)


def test_a_session_elsewhere_reaches_the_gpus_memory_through_the_host(gpu):
    session, x, y = ort.InferenceSession(scale_and_mirror(4), providers=[CPU]), on_gpu(ramp(4)), on_gpu(ramp(4))
    assert counts(gpu, lambda: session.run_with_iobinding(bound(session, x, y)))["host_copies"] == 2
    assert y.numpy().tolist() == session.run(None, {"x": x})[0].tolist() == mirrored(ramp(4))
    assert ort.OrtValue.from_dlpack(y).data_ptr() == y.data_ptr()
    assert ort.OrtValue.from_dlpack(y).device_name() == "cuda"


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu", "vulkan", "cpu"])
class TestWithPytorch:
    @pytest.fixture
    def torch(self, device):
        usable = {info.backend for info in devices() if not (info.problem or info.software)}
        if not usable & {"cuda", "rocm"} or device not in {"gpu", *usable}:
            pytest.skip("There is no CUDA or ROCm device, or Vulkan does not reach it.")
        values.gpu_memory.cache_clear()
        return pytest.importorskip("torch")

    def session(self, torch, device, source):
        return ort.InferenceSession(source, device={"gpu": "rocm" if torch.version.hip else "cuda"}.get(device, device))

    def test_a_run_waits_for_the_default_stream_and_ends_before_it_returns(self, torch, device):
        session, x = self.session(torch, device, dense()), torch.zeros(64, 16, device="cuda")
        outputs, binding = {name: torch.zeros(64, 8, device="cuda") for name in ("y", "hidden")}, session.io_binding()
        binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
        for name, tensor in outputs.items():
            binding.bind_ortvalue_output(name, ort.OrtValue.from_dlpack(tensor))
        for step in range(7):
            source = torch.from_numpy(rows(64) + step).cuda()
            torch.cuda._sleep(20_000_000)
            x.copy_(source)
            session.run_with_iobinding(binding)
            with torch.cuda.stream(torch.cuda.Stream()):
                found = {name: tensor.cpu().numpy() for name, tensor in outputs.items()}
            assert_matches_onnxruntime(found, dense(), {"x": rows(64) + step}, 1e-4)

    def test_the_data_may_decide_an_outputs_shape(self, torch, device):
        text = "(int64 n) => (int64[m] y) <int64 zero = {0}, int64 one = {1}> {k = Abs(n) y = Range(zero, k, one)}"
        session, n = self.session(torch, device, model(text)), torch.tensor(0, device="cuda")
        binding = session.io_binding()
        binding.bind_input("n", "cuda", 0, np.int64, (), n.data_ptr())
        binding.bind_output("y", "cuda")
        for count in 3, 3, 3, 3, 5000, 0:
            n.fill_(count)
            session.run_with_iobinding(binding)
            assert torch.from_dlpack(binding.get_outputs()[0]).tolist() == list(range(count))
