"""The CUDA device, against the mock driver in mock_cuda.c."""

import contextlib
import ctypes
import dataclasses
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.helpers import mocks
from tests.helpers.handmade import ramp, scale_and_mirror
from trivet.errors import DeviceError, OutOfMemoryError, UsageError
from trivet.runtime import Executable, Session, devices, missing_plan, open_device
from trivet.runtime.artifact import Artifact
from trivet.runtime.backends.gpu.cuda import CUDA
from trivet.runtime.backends.gpu.recording import PreparedCall
from trivet.runtime.device import Call, Span
from trivet.runtime.staging import MAX_STAGING_BYTES, STAGING_BYTES
from trivet.serving.batch.shared_memory import SharedTensors
from trivet.targets import TensorMap, named


def load(artifact, device=None):
    return Executable(device or open_device("cuda"), artifact, artifact.plans[0])


def test_the_table_names_what_the_header_does(mock):
    assert CUDA.symbols.keys() == CUDA.signatures.keys()
    assert [symbol for symbol in CUDA.symbols.values() if not hasattr(mock.library, symbol)] == []


def test_devices_are_listed_before_the_cpu(mock):
    mock.set(major=8, minor=6)
    first, second, cpu = devices()
    assert (first.name, second.name, cpu.name) == ("cuda:0", "cuda:1", "cpu")
    assert (first.description, first.memory_bytes, first.problem) == ("First mock", 256 << 20, None)
    assert [target.name for target in first.targets] == ["sm_86", "sm_80"]
    assert open_device().info == open_device("cuda").info == first
    assert open_device("cuda:1").info == second
    with pytest.raises(DeviceError, match=r"no device cuda:2.*sees 2"):
        open_device("cuda:2")


def test_a_live_card_has_its_own_number_of_processors(mock):
    mock.set(processors=114)
    assert devices()[0].targets == (dataclasses.replace(named("sm_90"), processors=114),)
    assert named("sm_90").processors == 132
    assert Session.from_artifact(mock.model(2), open_device("cuda")).run({"x": ramp(2)})["y"].tolist() == [3, 0]


def test_older_plans_make_room_when_the_memory_is_full(mock):
    sizes = [7_000_000, 7_000_001, 7_000_002]  # Each needs 112 MB of the 268.
    session = Session.from_artifact(Artifact.merge(map(mock.model, sizes)), open_device("cuda"))
    first, _, last = (session.executable({"x": (n,)}) for n in sizes)
    assert mock["device_bytes"] == last.memory_bytes
    with pytest.raises(UsageError, match="closed"):
        first.time()
    session.close()


def test_a_run_is_one_replay_and_one_wait(mock):
    executable = load(mock.model(1000, rounds=3, shared_bytes=100_000))
    assert mock["overlaps"] == 5  # The first launch has nothing to overlap.
    for i in range(20):
        before = mock["synchronizations"], mock["replays"]
        np.testing.assert_array_equal(executable.run({"x": ramp(1000) + i})["y"], 27 * (ramp(1000)[::-1] + i))
        assert (mock["synchronizations"], mock["replays"]) == (before[0] + 1, before[1] + 1)
    assert mock.library.mock_depth() == 0


def test_a_driver_that_cannot_capture_dependent_launches_runs_without(mock):
    mock.set(version=12020)
    assert load(mock.model(2)).run({"x": ramp(2)})["y"].tolist() == [3, 0]


@pytest.mark.parametrize("line", [16, 32, 64])
def test_tensor_maps_are_encoded_and_follow_the_pointers(mock, line):
    device = open_device("cuda")
    data, shown = Span(device.allocate(9000), 256, 8192), Span(device.allocate(256), 0, 256)
    tiles = TensorMap(0, 32, (72, 5, 3), (160, 800), (line, 8, 1))
    windows = TensorMap(1, 0, (8, 7, 6, 2), (16, 112, 672), (line, 128), (2, 3), (-1, -2), (0, -3))
    call = Call(device.load(mock.cubin, "show_maps"), 256, 1, 0, (data, shown), False, (tiles, windows))
    device.replay(device.record([call]))
    device.download(shown, found := np.empty((2, 64), np.int16))
    assert found.view(np.uint64)[:, 0].tolist() == [data.memory.value + 256 + 32, shown.memory.value]
    assert [np.trim_zeros(numbers[4:]).tolist() for numbers in found] == [
        [2 * line, 72, 5, 3, 160, 800, 1, 1, 1, line, 8, 1],
        [2 * line, 8, 7, 6, 2, 16, 112, 672, 1, 2, 3, 1, line, 128, -1, -2, 0, -3],
    ]


def test_an_executable_knows_the_memory_that_it_holds(mock):
    with load(mock.model(1000, rounds=2)) as executable:
        assert executable.memory_bytes == mock["device_bytes"] > 16000


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_a_graph_has_the_edges_of_its_calls(mock, seed, backwards):
    """Each call multiplies the results of the two that it depends on. Some are empty, and only pass dependencies on."""
    device, rng = open_device("cuda"), np.random.default_rng(seed)
    mock.set(backwards=backwards)
    kernel, start = device.load(mock.cubin, "scale"), Span(device.allocate(4), 0, 4)
    device.upload(start, np.float32([1.001]))
    calls, results = [], {None: (start, np.float32(1.001))}
    for _ in range(10):
        sources = [list(results)[i] for i in rng.integers(0, len(results), 2)]
        depends_on = tuple({source for source in sources if source is not None})
        (a, x), (b, y), result = results[sources[0]], results[sources[1]], Span(device.allocate(4), 0, 4)
        if rng.random() < 0.3:
            calls.append(Call(kernel, 0, 1, 0, (a, b, result), True, depends_on=depends_on))
        last_is_empty = calls and not calls[-1].grid
        calls.append(
            Call(kernel, 1, 1, 64, (a, b, result), True, depends_on=(len(calls) - 1,) if last_is_empty else depends_on)
        )
        results[len(calls) - 1] = result, x * y
    device.replay(device.record(calls))
    for span, expected in results.values():
        device.download(span, found := np.empty(1, np.float32))
        assert found == expected
    sources = {call.arguments[2]: {*call.arguments[:2]} - {start} for call in calls if call.grid}

    def before(span):
        return sources[span].union(*map(before, sources[span]))

    assert mock["edges"] == sum(len(direct.difference(*map(before, direct))) for direct in sources.values())
    assert mock["overlaps"] == sum({*call.arguments[:2]} != {start} for call in calls if call.grid)


def test_a_round_trip_with_many_large_and_small_tensors(mock):
    device, rng = open_device("cuda"), np.random.default_rng(0)
    sizes = [3, MAX_STAGING_BYTES + 1001, 0, 7, 1, 300, 5 << 20, 2]
    spans = [Span(device.allocate(size), 0, size) for size in sizes]
    round_trip = device.round_trip(spans, spans, contextlib.ExitStack())
    for _ in range(2):
        arrays = [np.frombuffer(rng.bytes(size), np.uint8) for size in sizes]
        round_trip(arrays, device.record([]), results := [np.empty_like(array) for array in arrays])
        assert all(map(np.array_equal, results, arrays))
    assert mock["pinned_bytes"] == MAX_STAGING_BYTES


def test_empty_tensors(mock):
    assert load(mock.model(0)).run({"x": ramp(0)})["y"].shape == (0,)


def test_time_comes_from_events(mock):
    executable = load(mock.model(8, rounds=2))
    assert executable.time() == pytest.approx(8e-3)
    assert executable.time_launches() == pytest.approx([2e-3] * 4)


def test_copies_of_any_size_share_bounded_staging(mock):
    device, rng = open_device("cuda"), np.random.default_rng(0)
    sizes = [1, STAGING_BYTES - 300, 1000, 0, 2 * STAGING_BYTES + 77, 5]
    arrays = [rng.integers(0, 256, size, np.uint8) for size in sizes]
    spans = [Span(device.allocate(size + 256), 256, size) for size in sizes]
    for span, array in zip(spans, arrays, strict=True):
        borrowed = array.copy()
        device.upload(span, borrowed)
        borrowed[:] = 0
    for span, array in zip(spans, arrays, strict=True):
        device.download(span, result := np.empty_like(array))
        assert np.array_equal(result, array)
    assert mock["pinned_bytes"] == STAGING_BYTES


def test_a_jobs_block_is_pinned_as_it_grows_and_read_in_place(mock, monkeypatch):
    staged, memmove = [], ctypes.memmove
    monkeypatch.setattr(ctypes, "memmove", lambda *given: staged.append(given[1]) or memmove(*given))
    with Session.from_artifact(Artifact.merge([mock.model(4), mock.model(4096)]), open_device("cuda")) as session:
        shared = SharedTensors()
        shared.pin = session.pinned
        for n in 4, 4096:
            feeds = shared.get(*shared.put([{"x": [ramp(n)]}]))
            np.testing.assert_array_equal(session.run(feeds)["y"], session.run({"x": ramp(n)})["y"])
            assert feeds["x"].ctypes.data not in staged
            assert mock["pinned_bytes"] == STAGING_BYTES + max(4 * n, 256)


def test_shared_memory_that_cannot_be_pinned_is_staged_with_a_notice(mock, caplog):
    caplog.set_level("INFO", "trivet")
    with Session.from_artifact(mock.model(4), open_device("cuda")) as session:
        shared = SharedTensors()
        shared.pin = session.pinned
        mock.fail("cuMemHostRegister_v2", 1)
        feeds = shared.get(*shared.put([{"x": [ramp(4)]}]))
        np.testing.assert_array_equal(session.run(feeds)["y"], session.run({"x": ramp(4)})["y"])
    assert "can't be pinned" in caplog.text


def test_threads_share_a_device(mock):
    device = open_device("cuda")

    def work(n):
        executable = load(mock.model(n), device)
        return all(np.array_equal(executable.run({"x": ramp(n)})["y"], 3 * ramp(n)[::-1]) for _ in range(30))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(100, 112)))


def test_a_release_during_a_capture_waits_for_its_end(mock, monkeypatch):
    device = open_device("cuda")
    garbage, launch = device.allocate(1 << 20), PreparedCall.launch
    monkeypatch.setattr(PreparedCall, "launch", lambda *args, **kwargs: (garbage.release(), launch(*args, **kwargs)))
    assert load(mock.model(2), device).run({"x": ramp(2)})["y"].tolist() == [3, 0]
    assert mock["device_bytes"] == 0


def test_closing_a_session_frees_the_device_too(mock):
    with Session.from_artifact(mock.model(4), open_device("cuda")) as session:
        session.run({"x": ramp(4)})
    assert (mock["live"], mock["retained"]) == (0, 0)


def test_closing_a_device_frees_what_was_made_on_it(mock):
    device = open_device("cuda")
    executable = load(mock.model(4), device)
    device.close()
    assert mock["live"] == 0
    with pytest.raises(UsageError, match="closed"):
        executable.run({"x": ramp(4)})


def test_the_nearest_compatible_architecture_wins(mock):
    mock.set(major=8, minor=9)
    artifact = Artifact.merge(mock.model(1, f"sm_{n}", factor=n) for n in (75, 80, 86, 90))
    assert Session.from_artifact(artifact, open_device("cuda")).run({"x": np.ones(1, np.float32)})["y"] == [86]


@pytest.mark.parametrize("arena_bytes", [300 << 20, (1 << 64) + 4096])
def test_out_of_memory_leaves_the_device_usable(mock, arena_bytes):
    device, artifact = open_device("cuda"), mock.model(2)
    with pytest.raises(OutOfMemoryError, match=r"cuda:0 \(First mock\) is out of memory.* 256.0 MiB are free"):
        Executable(device, artifact, dataclasses.replace(artifact.plans[0], arena_bytes=arena_bytes))
    assert mock["device_bytes"] == 0
    assert load(artifact, device).run({"x": ramp(2)})["y"].tolist() == [3, 0]


def test_the_failure_of_any_call_is_an_error_and_leaks_nothing(mock):
    def use():
        device = open_device("cuda")
        try:
            with load(mock.model(2), device) as executable:
                return executable.run({"x": ramp(2)}), executable.time()
        finally:
            device.close()

    failures = 0
    for after in itertools.count():
        mock.fail("", 999, after, sticky=True)
        try:
            results, _ = use()
            break
        except DeviceError as error:
            failures += "failed with error 999" in str(error)
        assert (mock["live"], mock["retained"], mock.library.mock_depth()) == (0, 0, 0)
    assert failures == after > 30
    assert results["y"].tolist() == [3, 0]


def test_a_failed_capture_leaves_the_stream_usable(mock):
    device = open_device("cuda")
    mock.fail("cuLaunchKernelEx", 1, after=1)
    with pytest.raises(DeviceError, match="cuLaunchKernelEx failed with CUDA_ERROR_INVALID_VALUE"):
        load(mock.model(2), device)
    assert load(mock.model(2), device).run({"x": ramp(2)})["y"].tolist() == [3, 0]


def test_a_kernel_fault_says_to_restart(mock):
    executable = load(mock.model(2))
    mock.fail("cuStreamSynchronize", 700, sticky=True)
    with pytest.raises(DeviceError, match=r"ILLEGAL_ADDRESS.*restarts"):
        executable.run({"x": ramp(2)})


def test_a_cubin_that_the_driver_refuses(mock):
    with pytest.raises(DeviceError, match=r"INVALID_IMAGE.*R580.*trivet\[cuda12\]"):
        load(scale_and_mirror(2, binary=b"/from the future"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"devices": 0}, "NO_DEVICE.*CUDA_VISIBLE_DEVICES"),
        ({"version": 11080}, "too old.*R525"),
        ({"major": 7, "minor": 0, "devices": 1}, r"compute capability 7\.0"),
        ({"fail_status": 803, "sticky": 1}, "DRIVER_MISMATCH.*Reboot"),
        (None, "driver is missing.*Install"),
    ],
)
def test_an_unusable_gpu(mock, cards, settings, cause, tmp_path, monkeypatch, caplog):
    cards()
    if settings:
        mock.set(**settings)
    else:
        mocks.use_only(monkeypatch, CUDA, tmp_path / "absent.so")
    with pytest.raises(DeviceError, match=cause):
        open_device("cuda")
    _, gpu = devices()
    assert open_device("auto").info.name == "cpu"
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("trivet", "WARNING")
    assert record.message.startswith("Passing over cuda:0")
    assert gpu.problem in record.message


def test_a_machine_without_a_gpu_gets_no_warning(cards, tmp_path, monkeypatch, caplog):
    cards(kind="0x040300")
    cards(vendor="0x8086")
    mocks.use_only(monkeypatch, CUDA, tmp_path / "absent.so")
    assert devices() == [open_device().info]
    assert not caplog.records


def test_auto_passes_over_a_gpu_that_is_full(mock, caplog):
    mock.fail("cuDevicePrimaryCtxRetain", 2)
    assert open_device().info.name == "cuda:1"
    assert "cuda:0 (First mock) is out of memory" in caplog.text


def test_auto_passes_over_a_gpu_that_the_artifact_has_no_plan_for(mock, caplog):
    artifact = Artifact.merge([mock.model(2, "sm_80"), scale_and_mirror(2)])
    assert open_device("auto", lambda info: missing_plan(artifact, info)).info.name == "cpu"
    assert "no plan for cuda:0 (sm_90)" in caplog.text
    assert "--target sm_80 --target cpu --target sm_90 --shape x=2`" in caplog.text
