"""Plans with run-time axes, written by hand, on the CPU and on the mock of NVIDIA's driver."""

import ctypes
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import mocks
from tests.helpers.handmade import CountingDevice, launch, ramp, up_to, with_assertion
from tests.helpers.poison import poison
from trivet.errors import ArtifactError, InputError, OutOfMemoryError
from trivet.runtime import Executable, dlpack, host, open_device
from trivet.runtime.artifact import Argument, TensorSpec
from trivet.runtime.artifact.extents import Extents
from trivet.runtime.artifact.plan import Formula
from trivet.runtime.stages import MAX_RECORDINGS
from trivet.targets import TensorMap, named


def changed(artifact, **fields):
    return replace(artifact, plans=(replace(artifact.plans[0], **fields),))


def loaded(artifact, device):
    return Executable(open_device(device) if isinstance(device, str) else device, artifact, artifact.plans[0])


def on_mock(mock, most):
    return up_to(most, target=named("sm_90"), binary=mock.cubin)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.param


@pytest.fixture
def model(request, device):
    return on_mock(request.getfixturevalue("mock"), 100) if device == "cuda" else up_to(100)


def check(executable, n):
    np.testing.assert_array_equal(executable.run({"x": ramp(n)})["y"], 3 * ramp(n)[::-1], strict=True)


def test_every_size_gives_its_own_result_in_any_order(model, device):
    with loaded(model, device) as executable:
        for n in 5, 100, 0, 1, 5, 8, 0, 7, 100, 5, 8:
            poison(executable)
            check(executable, n)


@pytest.mark.parametrize(
    ("shape", "reason"),
    [((101,), "0 to 100 for the axis 'n', and got 101"), ((13,), "'scale' needs n != 13"), ((2, 2), r"'x', \[n\]")],
)
def test_a_shape_that_does_not_fit_is_refused(shape, reason):
    with loaded(up_to(100), "cpu") as executable, pytest.raises(InputError, match=reason):
        executable.run({"x": np.zeros(shape, np.float32)})


def test_only_recent_sizes_keep_a_recording():
    executable = loaded(up_to(200), device := CountingDevice())
    unsized = device.live()
    for n in range(100, 200):
        check(executable, n)
        check(executable, 1)
    assert (device.live(), len(device.made)) == (unsized + MAX_RECORDINGS, unsized + 101)
    check(executable, 100)
    executable.close()
    assert device.live() == 0


def test_timing_takes_the_given_size_or_the_last_or_the_capacity(model, device):
    def timed(*last):
        assert executable.time(*last) >= 0
        return [seconds > 0 for seconds in executable.time_launches(*last)]

    with loaded(model, device) as executable:
        assert timed() == [False, True, True]
        check(executable, 3)
        assert timed() == [True, False, True]
        assert timed({"x": ramp(0)}) == [False, False, False]
        check(executable, 3)


def test_a_size_gets_its_graph_when_it_comes_again(mock):
    with loaded(on_mock(mock, 100), "cuda") as executable:
        for graphs, replays in (0, 0), (1, 1), (0, 1):
            mock.set(graphs=0, replays=0, overlaps=0, edges=0)
            check(executable, 20)
            assert (mock["graphs"], mock["replays"], mock["edges"]) == (graphs, replays, graphs)
            assert mock["overlaps"] == graphs + 1 - replays  # Only the second kernel follows another.


def showing_maps(mock, *maps):
    """Two launches copy the encoded maps to the output."""
    arguments = Argument("input", 400, "x"), Argument("output", 256, "y")
    show = launch(mock.cubin, "show_maps", 256, arguments, maps=maps)
    outputs = (TensorSpec("y", "int16", (2, 64)),)
    return changed(on_mock(mock, 100), launches=(show, show), outputs=outputs, output_extents=())


def test_tensor_maps_follow_the_size_and_equal_ones_are_encoded_once(mock):
    fixed, windows = TensorMap(0, 0, (8, 2), (16,), (16, 8)), TensorMap(0, 16, (8, "e0", 1), (16, 0), (16, 4), (1,))
    with loaded(showing_maps(mock, fixed, replace(windows, lower=(-1,), upper=("e5",))), "cuda") as executable:
        for n, encodings, expected in [
            (5, 2, [8, 5, 1, 16, 0, 1, 1, 1, 16, 4, -1, 4]),
            (24, 1, [8, 24, 1, 16, 0, 1, 1, 1, 16, 4, -1, 23]),
            (0, 1, [1, 1, 1, 16, 16, 1, 1, 1, 16, 4, 0, 0]),
            (5, 1, [8, 5, 1, 16, 0, 1, 1, 1, 16, 4, -1, 4]),
            (5, 0, [8, 5, 1, 16, 0, 1, 1, 1, 16, 4, -1, 4]),
        ]:
            mock.set(encodings=0)
            assert executable.run({"x": ramp(n)})["y"][1, 5:17].tolist() == expected
            assert mock["encodings"] == encodings
        with pytest.raises(ArtifactError, match=r"with 'x' \[25\] it has a tensor map that reaches outside"):
            executable.run({"x": ramp(25)})


def test_runs_on_gpu_tensors_keep_their_own_sizes_and_bounds(mock):
    artifact = with_assertion(on_mock(mock, 100), bounds=(0, "e5"))
    with closing(mocks.Framework("cuda")) as framework, loaded(artifact, device := open_device("cuda")) as executable:

        def run(x, pending):
            tensor = dlpack.receive("x", framework.tensor(x)).borrow(device.interop.stream)
            return executable.run_on_gpu(device.interop, {"x": tensor}, pending)["y"]

        sizes = [50, 3, 50, 0, 100, 3]
        results = [framework.read(y) for y in [run(ramp(n), executable.faults) for n in sizes]]
        framework.synchronize()
        assert [y.tolist() for y in results] == [(3 * ramp(n)[::-1]).tolist() for n in sizes]
        run(ramp(7) + 123, executable.faults)
        run(ramp(9), executable.faults)
        with pytest.raises(InputError, match="index 123, but takes only 0 to 6"):
            executable.faults.raise_first()
        with pytest.raises(InputError, match="index 200, but takes only 0 to 29"):
            executable.run({"x": ramp(30) + 200})
        mock.set(free_waits=True)


@pytest.mark.parametrize(
    ("op", "operands", "dtype", "expected"),
    [
        ("floordiv", (-7, "e0"), "int", -3),
        ("mod", (-7, "e0"), "int", 2),
        ("floordiv", ("e0", 0), "int", 0),
        ("div", (1, "e0"), "float32", float(np.float32(1) / np.float32(3))),
        ("mul", ("e0", 1e300), "float32", np.inf),
        ("mul", ("e0", -1.5), "int", -4),
        ("round", (2.5,), "int", 2),
        ("sqrt", (-1.0,), "float64", 0),
        ("floor", (np.inf,), "int", 0),
        ("shl", ("e0", 125), "int", 3 << 125),
        ("shl", ("e0", 126), "int", 0),
        ("shl", ("e0", 2**62), "int", 0),
        ("shl", ("e0", -1), "int", 0),
    ],
)
def test_formulas(op, operands, dtype, expected):
    (plan,) = changed(up_to(4), formulas=(Formula(op, dtype, operands),)).plans
    assert Extents(plan, {"x": (3,)})["e1"] == expected


def test_repeated_squaring_stays_small():
    (plan,) = changed(up_to(4), formulas=tuple(Formula("mul", "int", (f"e{i}",) * 2) for i in range(100))).plans
    assert max(Extents(plan, {"x": (3,)}).values) == 3**64


@pytest.mark.parametrize(
    ("value", "field", "message"),
    [
        (-1, "grid", "grid of -1"),
        (2**32, "grid", "too large"),
        (101, "output", "'y' the shape .101., which is outside its capacity"),
        (-1, "output", "outside its capacity"),
        (2**63, "word", "does not fit in its word"),
    ],
)
def test_a_size_that_comes_out_wrong_is_refused(value, field, message):
    (plan,) = (artifact := up_to(100)).plans
    fields = {
        "grid": {"launches": (replace(plan.launches[0], grid="e6"),)},
        "output": {"output_extents": (("e6",),)},
        "word": {"extent_words": ("e6",)},
    }
    damaged = changed(artifact, formulas=(*plan.formulas, Formula("cast", "int", (value,))), **fields[field])
    with loaded(damaged, "cpu") as executable, pytest.raises(ArtifactError, match=f"is damaged.*{message}"):
        check(executable, 4)


def test_headroom_on_the_cpu_is_untouched_and_yet_counts_as_taken(monkeypatch):
    def resident():
        return 1024 * int(host._field(host._PROC / "self/status", "VmRSS").removesuffix(" kB"))

    artifact = up_to(16 << 20)  # It has 256 MiB of buffers.
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise they may get pages that earlier tests have touched and freed.
    before = resident()
    monkeypatch.setattr(host, "free_memory", lambda: 400 << 20)
    with loaded(artifact, "cpu") as executable:
        check(executable, 100)
        assert resident() - before < 32 << 20
        with pytest.raises(OutOfMemoryError):
            loaded(artifact, "cpu")
        monkeypatch.setattr(host, "free_memory", lambda: 100 << 20)  # Another process has taken the rest.
        check(executable, 50)
        with pytest.raises(OutOfMemoryError):
            check(executable, 1000)
    monkeypatch.setattr(host, "free_memory", lambda: 400 << 20)
    loaded(artifact, "cpu").close()
