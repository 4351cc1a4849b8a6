"""Large inputs and results on their way between the host and each kind of device."""

import contextlib
import itertools
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.helpers import backends, native, pieces
from tests.helpers.handmade import ramp
from tests.helpers.oracle import Case
from tests.helpers.validation import validated
from trivet.runtime import Session, copies, open_device, results
from trivet.runtime.backends.vulkan import VulkanDevice
from trivet.runtime.device import Span
from trivet.runtime.staging import STAGING_BYTES

N = 300_001  # Floats: enough to be pooled and cut into pieces.
GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "rocm", "vulkan")]


@pytest.fixture(params=["cpu", "mock", "unified", "staged", *GPUS])
def device(request):
    with contextlib.ExitStack() as owner:
        if request.param in ("unified", "staged"):
            owner.enter_context(validated())
            device = VulkanDevice(backends.device_index(native.lavapipe()), staged=request.param == "staged")
        elif request.param == "mock":
            request.getfixturevalue("mock")
            device = open_device("cuda")
        else:
            device = open_device("cpu" if request.param == "cpu" else backends.gpu(request.param).name)
        yield owner.enter_context(contextlib.closing(device))


@pytest.fixture
def load(device, request):
    """Makes sessions that triple their input and reverse it."""

    def load(n=N):
        if "mock" in device.info.description:
            return Session.from_artifact(request.getfixturevalue("mock").model(n), device)
        constants = {"three": 3.0, "last": np.int64([-1]), "end": np.int64([-n - 1]), "axis": np.int64([0])}
        case = Case("t = Mul(x, three); y = Slice(t, last, end, axis, last)", {"x": (n,)}, constants)
        return Session.from_artifact(backends.Backend().compile(device, case.model, case.feeds), device)

    return load


def run(session, first, n=N):
    return session.run({"x": ramp(n) + first})["y"]


def expected(first, n=N):
    return 3 * (ramp(n) + first)[::-1]


def warm(session):
    """Leave an idle block for the next run."""
    for first in range(2):
        assert np.array_equal(run(session, first), expected(first))


def test_a_dropped_results_memory_is_used_again_and_shows_no_more_than_the_result(load):
    with load() as session:
        address = run(session, 0).ctypes.data
        for first in 1, 2:
            y = run(session, first)
            assert (y.ctypes.data, y.flags.writeable, y.base.nbytes) == (address, True, 4 * N)
            assert np.array_equal(y, expected(first))
            del y


def test_whatever_refers_to_a_result_keeps_it(load):
    ways = [np.asarray, lambda y: y[:].view(np.int32).view(np.float32), memoryview, np.from_dlpack]
    with load() as session:
        kept = []
        for first, way in enumerate(ways):
            warm(session)
            kept.append(way(run(session, 10 + first)))
        warm(session)
    with load() as other:
        warm(other)
    assert all(np.array_equal(y, expected(10 + first)) for first, y in enumerate(kept))


def test_a_result_may_be_the_next_input(load):
    with load() as session:
        y = np.float32(ramp(N) % 7)
        for _ in range(6):
            y = session.run({"x": y})["y"]
        assert np.array_equal(y, 3**6 * (ramp(N) % 7))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_keeps_a_result_that_its_parent_drops(load):
    context = multiprocessing.get_context("fork")
    dropped = context.Event()
    with load() as session:
        warm(session)
        kept = [run(session, 5)]
        child = context.Process(target=lambda: sys.exit(not (dropped.wait(60) and (kept[0] == expected(5)).all())))
        child.start()
        kept.pop().fill(0)
        warm(session)
        dropped.set()
        child.join()
    assert child.exitcode == 0


def test_threads_get_their_own_results(load):
    with load() as session, ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda first: np.array_equal(run(session, first), expected(first)), range(12)))


@pytest.fixture(params=[2, 12])
def cores(request, monkeypatch):
    pieces.shrink(monkeypatch, request.param)
    return request.param


def test_tensors_of_any_sizes_go_around_the_ring(cores, device):
    rng, sizes = np.random.default_rng(cores), [3, 9001, 0, 2048, 700, 1, 5000]
    spans = [Span(device.allocate(size + 256), 256, size) for size in sizes]
    for _ in range(2):
        arrays = [np.frombuffer(rng.bytes(size), np.uint8) for size in sizes]
        for span, array in zip(spans, arrays, strict=True):
            device.upload(span, array)
        for span, array in zip(spans, arrays, strict=True):
            device.download(span, found := np.empty_like(array))
            assert np.array_equal(found, array)


def test_a_run_that_is_interrupted_between_pieces_spoils_no_other(cores, load, monkeypatch):
    run_copies, n = copies.run, 2000

    def interrupted(pieces, nbytes, done=None):
        def interrupt(index):
            if done:
                done(index)
            if next(calls) == after:
                raise KeyboardInterrupt

        run_copies(pieces, nbytes, interrupt)

    with load(n) as session:
        for after in range(0, 24, 3):
            calls = itertools.count()
            with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
                patch.setattr(copies, "run", interrupted)
                run(session, -1, n)
            assert np.array_equal(run(session, after, n), expected(after, n))


@pytest.mark.parametrize("device", GPUS, indirect=True)
def test_tensors_larger_than_the_staging_buffer(load):
    n = 30_000_001
    with load(n) as session:
        x = np.random.default_rng(0).random(n, np.float32)
        for _ in range(3):
            x += 1
            assert np.array_equal(session.run({"x": x})["y"], 3 * x[::-1])


@pytest.fixture
def session(mock):
    with Session.from_artifact(mock.model(N), open_device("cuda")) as session:
        yield session


def test_results_are_not_pinned_so_a_frameworks_upload_of_one_is_synchronous(mock, session):
    warm(session)
    warm(session)
    assert mock["pinned_bytes"] == STAGING_BYTES


def test_the_pool_tracks_no_more_than_its_limit(session, monkeypatch):
    monkeypatch.setattr(results, "_recent", recent := results._RecentBlocks())
    monkeypatch.setattr(results, "MAX_BYTES", 3 * results.size_class(4 * N))
    kept = [run(session, first) for first in range(6)]
    assert len(recent.blocks()) == 3
    assert all(np.array_equal(y, expected(first)) for first, y in enumerate(kept))


def test_idle_memory_is_given_back(session, monkeypatch):
    monkeypatch.setattr(results, "_recent", recent := results._RecentBlocks())
    monkeypatch.setattr(results, "KEEP_SECONDS", 0.2)
    warm(session)
    if reaper := recent._reaper:
        reaper.join()
    assert recent.blocks() == []
