"""Tensors that come and go through DLPack: against NumPy, the mock driver and, on a GPU, PyTorch."""

import gc
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import trivet
from tests.helpers import mocks
from tests.helpers.handmade import ramp, scale_and_mirror, with_assertion
from tests.helpers.small_models import assert_matches_onnxruntime, dense, embedding, python, rows
from trivet.errors import DeviceError, InputError
from trivet.runtime import Session, devices, dlpack, open_device
from trivet.runtime.artifact import Artifact
from trivet.targets import named


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Lender:
    """Lends the host's memory as a result lends the GPU's, so that NumPy can be the consumer."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, max_version=None, **options):
        return dlpack.lend(self, self.array.ctypes.data, self.array.shape, self.array.dtype, (1, 0), max_version)


@pytest.fixture
def framework(mock):
    with closing(mocks.Framework("cuda")) as framework:
        framework.mock = mock
        yield framework


@pytest.fixture
def session(framework):
    with Session.from_artifact(Artifact.merge(map(framework.mock.model, (0, 4))), open_device("cuda")) as session:
        yield session


def test_a_tensor_on_the_host_is_an_array():
    session = Session.from_artifact(scale_and_mirror(4), open_device("cpu"))
    assert session.run({"x": OnlyDlpack(ramp(8)[::2])})["y"].tolist() == [18, 12, 6, 0]
    with pytest.raises(InputError, match="type float32, but got int64"):
        session.run({"x": OnlyDlpack(np.arange(4))})


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(), (2, 3), (2, 0)])
def test_a_capsule_keeps_its_owner_for_as_long_as_it_is_used(dtype, shape):
    lender = Lender(np.asarray(np.random.default_rng(0).integers(0, 9, shape), dtype))
    taken, unused, expected, owner = np.from_dlpack(lender), lender.__dlpack__(), lender.array, weakref.ref(lender)
    del lender, unused
    np.testing.assert_array_equal(taken, expected, strict=True)
    assert owner()
    del taken
    assert not owner()


@pytest.mark.parametrize(
    ("name", "code"), dict(bfloat16=4, float8_e4m3fn=10, float8_e5m2=12, float8_e8m0fnu=14).items()
)
def test_a_type_that_numpy_lacks_has_its_own_code(name, code):
    array = np.array([1, 4], getattr(ml_dtypes, name))
    tensor = dlpack.tensor_in(capsule := Lender(array).__dlpack__())
    assert (tensor.code, tensor.bits, dlpack.borrow("x", capsule)[0].dtype) == (code, 8 * array.itemsize, name)
    np.testing.assert_array_equal(dlpack.receive("x", Lender(array)), array, strict=True)


def test_packed_nibbles_are_not_taken_for_bytes():
    capsule = Lender(np.zeros(2, np.int8)).__dlpack__()
    dlpack.tensor_in(capsule).bits = 4
    assert dlpack.borrow("x", capsule)[0].dtype == "packed int4"
    with pytest.raises(BufferError, match="DLPack packs int4"):
        Lender(np.zeros(2, ml_dtypes.int4)).__dlpack__()


def test_a_capsule_may_die_during_an_exception_or_at_exit():
    script = """if True:
        import numpy as np
        from trivet.runtime import dlpack
        data = np.ones(3)
        class Lender:
            def __dlpack__(self, max_version=None, **options):
                return dlpack.lend(self, data.ctypes.data, (3,), data.dtype, (1, 0), max_version)
        np.kept = np.from_dlpack(Lender()), Lender().__dlpack__()
        try:
            [np.from_dlpack(Lender()), Lender().__dlpack__(), 1 / 0]
        except ZeroDivisionError:
            print("caught")"""
    assert python("-c", script) == (0, "caught\n", "")


def test_a_run_follows_the_producer_and_never_visits_the_host(framework, session):
    session.executable({"x": (4,)})
    copies, x = framework.mock["host_copies"], framework.tensor(ramp(4))
    y = session.run({"x": x})["y"]
    x.array[:] = -1  # The caller may change an input as soon as the call returns.
    found = framework.read(y)
    framework.synchronize()
    assert (found.tolist(), y.shape, y.dtype, y.device) == ([9, 6, 3, 0], (4,), np.float32, "cuda:0")
    assert framework.mock["host_copies"] == copies
    assert session.run({"x": framework.tensor(ramp(0))})["y"].shape == (0,)
    assert session.run({"x": ramp(4)})["y"].tolist() == [9, 6, 3, 0]


def test_a_result_may_be_dropped_while_it_is_read_and_its_memory_is_used_again(framework, session):
    producer = mocks.Framework("cuda")  # Nothing then makes the consumer's stream run early.
    with closing(producer):
        found = [framework.read(session.run({"x": producer.tensor(ramp(4) + i)})["y"]) for i in range(100)]
        allocations = framework.mock["allocations"]
        found += [framework.read(session.run({"x": producer.tensor(ramp(4) + i)})["y"]) for i in range(100, 300)]
        framework.synchronize()
    np.testing.assert_array_equal(found, 3 * (ramp(4)[::-1] + ramp(300)[:, None]))
    assert framework.mock["allocations"] == allocations


def test_results_outlive_the_session_and_then_free_everything(framework, session):
    framework.mock.set(free_waits=True)
    results = [session.run({"x": framework.tensor(ramp(4) + i)})["y"] for i in range(3)]
    del results[1]
    session.close()
    assert (framework.mock["device_bytes"], framework.mock["pinned_bytes"]) == (2 * 256, 0)
    found = [framework.read(result) for result in results]
    results.clear()
    assert ([each.tolist() for each in found], framework.mock["device_bytes"]) == ([[9, 6, 3, 0], [15, 12, 9, 6]], 0)


@pytest.mark.parametrize("call", ["run on the GPU", "run on the host", "run another shape", "synchronize", "close"])
def test_a_fault_is_raised_by_the_next_call_that_waits(framework, call):
    artifact = Artifact.merge(with_assertion(framework.mock.model(n)) for n in (3, 4))
    with Session.from_artifact(artifact, open_device("cuda")) as session:
        calls = {
            "run on the GPU": lambda: session.run({"x": framework.tensor(ramp(4))}),
            "run on the host": lambda: session.run({"x": ramp(4)}),
            "run another shape": lambda: session.run({"x": framework.tensor(ramp(3))}),
            "synchronize": session.synchronize,
            "close": session.close,
        }
        calls["run on the GPU"]()
        session.run({"x": framework.tensor(ramp(4) + 123)})
        with pytest.raises(InputError, match=r"last run on GPU tensors are wrong.*'lookup' got the index 123"):
            calls[call]()
        for again in calls.values() if call != "close" else ():
            again()


def test_a_fault_survives_a_failed_wait_and_an_overflow_that_cannot_be_avoided(framework):
    artifact = with_assertion(framework.mock.model(4), kind="overflow", bounds=())
    with Session.from_artifact(artifact, open_device("cuda")) as session:
        session.run({"x": framework.tensor(ramp(4) + 123)})
        framework.mock.fail("cuMemcpyDtoHAsync_v2", 999)
        with pytest.raises(DeviceError):
            session.synchronize()
        with pytest.raises(InputError, match=r"last run on GPU tensors are wrong.*overflows fp16"):
            session.synchronize()


def test_a_gpu_session_in_a_forked_child_says_what_to_do(session, monkeypatch):
    session.executable({"x": (4,)})
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        for call in lambda: session.run({"x": ramp(4)}), lambda: session.executable({"x": (4,)}):
            with pytest.raises(DeviceError, match="'spawn'"):
                call()


def test_auto_passes_over_a_gpu_that_refuses_the_binaries(framework, caplog):
    refused = scale_and_mirror(4, target=named("sm_90"), binary=b"from a newer toolkit")
    with trivet.load(Artifact.merge([refused, scale_and_mirror(4)])) as session:
        assert (session.device.name, session.run({"x": ramp(4)})["y"].tolist()) == ("cpu", [9, 6, 3, 0])
    assert "Passing over cuda:0" in caplog.text


def test_a_result_is_an_input(framework, session):
    found = framework.read(session.run({"x": session.run({"x": framework.tensor(ramp(4))})["y"]})["y"])
    framework.synchronize()
    assert found.tolist() == [0, 9, 18, 27]


def test_what_cannot_be_taken_is_refused(framework, session):
    class Refusing(mocks.Tensor):
        def __dlpack__(self, stream):
            raise BufferError("It needs a gradient")

    with closing(mocks.Framework("cuda", 1)) as other:
        for tensor, message in [
            (mocks.Tensor(framework, ramp(8)[::2]), "not contiguous"),
            (mocks.Tensor(framework, np.zeros(4)), "type float32, but got float64"),
            (mocks.Tensor(framework, ramp(4)[None]), r"shape \[n\], but got \[1, 4\]"),
            (mocks.Tensor(other, ramp(4)), "on cuda:1, and this session on cuda:0"),
            (Refusing(framework, ramp(4)), "It needs a gradient"),
        ]:
            with pytest.raises(InputError, match=message):
                session.run({"x": tensor})
    with pytest.raises(InputError, match="on cuda:0, and this session on cpu"):
        Session.from_artifact(scale_and_mirror(4), open_device("cpu")).run({"x": framework.tensor(ramp(4))})
    for option in {"copy": True}, {"dl_device": (1, 0)}:
        with pytest.raises(BufferError, match="where it lies"):
            session.run({"x": framework.tensor(ramp(4))})["y"].__dlpack__(**option)


class FakeTorch:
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

    @contextmanager
    def device(self, index):
        outer, self.current = self.current, index
        yield
        self.current = outer


def test_a_tensor_is_taken_in_order_with_its_own_devices_stream(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", torch := FakeTorch())
    array = np.ones((2, 3), np.float32)
    view = dlpack.receive("x", torch.Tensor(index=1, array=array)).borrow(stream=77)
    assert (view.address, view.shape, torch.waits, torch.current) == (array.ctypes.data, (2, 3), [(77, 1)], 0)


@pytest.mark.gpu
class TestWithPyTorch:
    CYCLES = 200_000_000  # A tenth of a second, during which a stream is busy.

    @pytest.fixture
    def torch(self):
        if not any(info.backend in ("cuda", "rocm") and not info.problem for info in devices()):
            pytest.skip("There is no CUDA or ROCm device.")
        torch = pytest.importorskip("torch")
        yield torch
        torch.cuda.synchronize()

    @pytest.fixture
    def loaded(self, torch):
        with trivet.load(dense(), "rocm" if torch.version.hip else "cuda", shapes={"x": (64, 16)}) as session:
            yield session

    def check(self, results, x):
        assert_matches_onnxruntime({name: each.cpu().numpy() for name, each in results.items()}, dense(), {"x": x})

    @pytest.mark.parametrize("side", [False, True])
    def test_a_run_waits_for_the_producer_and_the_consumer_for_the_run(self, torch, loaded, side):
        source, x = torch.from_numpy(rows(64)).cuda(), torch.zeros(64, 16, device="cuda")
        loaded.run({"x": x})  # Its first allocations would wait for the GPU, and hide a fault.
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream() if side else torch.cuda.default_stream()):
            torch.cuda._sleep(self.CYCLES)
            x.copy_(source)
            results = loaded.run({"x": x})
            x.zero_()
        with torch.cuda.stream(torch.cuda.Stream() if side else torch.cuda.default_stream()):
            taken = {name: torch.from_dlpack(each) for name, each in results.items()}
            assert all(each.is_cuda for each in taken.values())
            self.check(taken, rows(64))

    def test_a_result_may_be_dropped_while_another_stream_reads_it(self, torch, loaded):
        x, side = torch.from_numpy(rows(64)).cuda(), torch.cuda.Stream()
        other = -x
        for _ in range(100):
            loaded.run({"x": other})
        with torch.cuda.stream(side):
            taken = {name: torch.from_dlpack(each) for name, each in loaded.run({"x": x}).items()}
            torch.cuda._sleep(self.CYCLES)
            copies = {name: each.clone() for name, each in taken.items()}
        del taken
        for _ in range(200):
            loaded.run({"x": other})
        side.synchronize()
        self.check(copies, rows(64))

    def test_threads_get_their_own_results_which_outlive_the_session(self, torch, loaded):
        def work(i):
            with torch.cuda.stream(torch.cuda.Stream()):
                return loaded.run({"x": torch.from_numpy(rows(60 + i % 3) + i).cuda()})

        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(work, range(24)))
        loaded.close()
        gc.collect()
        for i, each in enumerate(results):
            self.check({name: torch.from_dlpack(tensor) for name, tensor in each.items()}, rows(60 + i % 3) + i)

    def test_a_second_gpu(self, torch):
        if torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")
        with trivet.load(dense(), "rocm:1" if torch.version.hip else "cuda:1") as session:
            results = session.run({"x": torch.from_numpy(rows(3)).to("cuda:1")})
            self.check({name: torch.from_dlpack(each) for name, each in results.items()}, rows(3))
        assert torch.cuda.current_device() == 0

    def test_inputs_may_lie_on_either_side(self, torch, loaded):
        feeds = {name: np.array([[0, 1, 1]]) for name in ("input_ids", "attention_mask", "token_type_ids")}
        mixed = feeds | {"input_ids": torch.tensor([[9, 0, 1, 1]]).cuda()[:, 1:]}
        mixed["attention_mask"] = torch.tensor([[0, 1, 1]]).pin_memory()
        with trivet.load(embedding(), loaded.device.name) as session:
            y = torch.from_dlpack(session.run(mixed)["y"])
        assert_matches_onnxruntime({"y": y.cpu().numpy()}, embedding(), feeds)

    def test_a_wrong_index_is_raised_by_the_next_run(self, torch, loaded):
        feeds = {name: torch.tensor([[0, 1, 1]]).cuda() for name in ("input_ids", "attention_mask", "token_type_ids")}
        with trivet.load(embedding(), loaded.device.name) as session:
            session.run(feeds | {"input_ids": feeds["input_ids"] * 12345})
            with pytest.raises(InputError, match="got the index 12345"):
                session.run(feeds)
            session.run(feeds)

    def test_an_overflow_is_raised_once_and_then_avoided(self, torch, loaded):
        x = rows(64) * np.float32(1e6)
        with trivet.load(dense(), loaded.device.name, precision="fp16") as session:
            session.run({"x": torch.from_numpy(rows(64)).cuda()})
            for _ in range(8):  # The inputs are gone by then, so it learns of one overflow at a time.
                results = session.run({"x": torch.from_numpy(x).cuda()})
                with suppress(InputError):
                    session.synchronize()
                    break
            assert session.executable({"x": x.shape}).plan.keep_fp32
            assert all(torch.from_dlpack(each).isfinite().all() for each in results.values())

    def test_what_cannot_be_taken_is_refused(self, torch, loaded):
        x = torch.zeros(16, 16, device="cuda")
        for tensor, message in (x.T, "contiguous"), (x.half(), "float16"), (x.clone().requires_grad_(), "gradient"):
            with pytest.raises(InputError, match=message):
                loaded.run({"x": tensor})
