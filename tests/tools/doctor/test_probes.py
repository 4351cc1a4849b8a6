"""The doctor's live checks of devices, on mock drivers and lavapipe, and the children that they run in."""

import os
import shutil
import signal
import sys
from dataclasses import replace

import pytest

from tests.helpers import mocks, native
from tests.helpers.small_models import python
from tests.helpers.vendor_headers import check
from trivet.diagnosis.facts import Facts
from trivet.diagnosis.results import BackendProbe, DeviceProbe, Link, MatmulRate, Peer
from trivet.runtime import Executable
from trivet.runtime.backends.gpu.rocm import ROCM
from trivet.support.libraries import DRIVERS
from trivet.targets.vulkan import PLAIN, profile
from trivet.tools.doctor import child
from trivet.tools.doctor.child import Begin
from trivet.tools.doctor.probes import gpu_apis, matmul, nvcc, shaders, steps
from trivet.tools.doctor.probes.devices import DeviceProber
from trivet.tools.doctor.probes.runner import run_probes

COPY_SECONDS = 2e-3  # In the mock.
BUFFER_BYTES = 2 << 20  # An eighth of its free memory.
STEPS = ["properties", "memory", "kernel", "host bandwidth", "device bandwidth", "matmul", "streams"]


@pytest.fixture(scope="module")
def drivers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drivers")
    mocks.build("mock_probed.c", folder / "libcuda.so.1")
    mocks.build("mock_nvml.c", folder / "libnvidia-ml.so.1")
    return folder


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(steps, "_MEASURING_SECONDS", 0)


@pytest.fixture
def cuda(drivers, tmp_path, monkeypatch):
    """A fresh mock in this process. Call it with the mock's variables."""
    monkeypatch.setattr(
        gpu_apis, "CUDA", replace(gpu_apis.CUDA, libraries=(shutil.copy(drivers / "libcuda.so.1", tmp_path),))
    )
    monkeypatch.setattr(steps.sensors, "card_at", lambda address: None)
    return lambda **settings: [monkeypatch.setenv(f"MOCK_{key.upper()}", str(settings[key])) for key in settings]


def prober(drivers, **variables):
    return DeviceProber(os.environ | {"LD_LIBRARY_PATH": str(drivers)} | variables, None, 2)


def records(work):
    return [item for item in work if not isinstance(item, Begin)]


def outcomes(device):
    return {
        step.name: step.failure.kind if step.failure else "skip" if step.skipped else "pass" for step in device.steps
    }


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def fake_nvcc(folder, program="exit 0"):
    """An nvcc that accepts only the mock's architecture, and whose output is a shell script."""
    script(folder / "program", program)
    return script(folder / "nvcc", f'test "$2" = arch=compute_90,code=sm_90 && cp "{folder}/program" "$5"')


@pytest.mark.parametrize(
    ("ending", "kind", "words"),
    [
        ("import signal; signal.pause()", "timeout", "No answer in 1 s."),
        ("print('bye'); import os; os.abort()", "crash", f"killed by signal {signal.SIGABRT:d}"),
        ("raise SystemExit(3)", "crash", "exited with 3"),
        ("1 / 0", "error", "ZeroDivisionError: division by zero"),
    ],
)
def test_a_child_that_fails_names_its_step_and_keeps_what_came_before(tmp_path, monkeypatch, ending, kind, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "w.py").write_text(f"def work(x):\n yield [x]\n print('noise', end='')\n yield 'second'\n {ending}")
    outcome = child.run(f"{tmp_path}/w.py:work", "given", limit=1 if kind == "timeout" else 60, python=sys.executable)
    assert (outcome.results, outcome.failure.kind, outcome.failure.step) == ([["given"]], kind, "second")
    assert words in outcome.failure.message
    assert outcome.output.startswith("noise")
    assert list(tmp_path.iterdir()) == [tmp_path / "w.py"]


@pytest.mark.parametrize(("capability", "dtype", "k"), [(61, "float32", 1), (75, "float16", 8), (90, "float16", 16)])
def test_rates_come_from_the_devices_timer(cuda, capability, dtype, k):
    cuda(capability=capability)
    device = records(steps.run_steps("cuda", 0))[-1]
    assert outcomes(device) == dict.fromkeys(STEPS, "pass")
    assert (device.description, device.architecture) == ("First mock", f"sm_{capability}")
    assert device.upload_bytes_per_second == pytest.approx(BUFFER_BYTES / COPY_SECONDS)
    assert device.download_bytes_per_second == pytest.approx(BUFFER_BYTES / COPY_SECONDS)
    assert device.copy_bytes_per_second == pytest.approx(2 * BUFFER_BYTES / COPY_SECONDS)
    assert device.memory_bytes_per_second == pytest.approx(4.917e12, rel=1e-3)
    warps, instructions = 2 * 8 * 8, 4 * 8192
    assert device.matmul.dtype == dtype
    assert device.matmul.flops_per_second == pytest.approx(warps * instructions * 2 * 16 * 8 * k / COPY_SECONDS)


@pytest.mark.parametrize(
    ("fault", "step"), [("lossy copy", "memory"), ("wrong kernel", "kernel"), ("one wrong product", "matmul")]
)
def test_one_wrong_word_fails_its_step_and_ends_the_rest(cuda, fault, step):
    cuda(fault=fault)
    device = records(steps.run_steps("cuda", 0))[-1]
    assert outcomes(device) == dict.fromkeys(STEPS[: STEPS.index(step)], "pass") | {step: "wrong"}


@pytest.mark.parametrize(("number", "status"), [(2, -2), (15, 143)])
def test_an_interrupt_kills_the_children(tmp_path, number, status):
    work = f"import os, signal\ndef work():\n os.kill(os.getppid(), {number}); signal.pause(); yield"
    (tmp_path / "w.py").write_text(work)
    parent = """
import signal, sys
from trivet.tools.doctor import child
signal.signal(signal.SIGINT, signal.default_int_handler)
child.interruptibly(lambda: print(child.run(sys.argv[1] + ":work", limit=60, python=sys.executable)))"""
    done = python("-c", parent, tmp_path / "w.py")
    assert ("killed by signal 9" in done.out, done.status) == (True, status)


def test_a_driver_that_hangs_is_a_finding(drivers, monkeypatch):
    monkeypatch.setattr("trivet.tools.doctor.probes.devices.STEP_SECONDS", 3)  # The steps before it take milliseconds.
    found = prober(drivers, MOCK_FAULT="hang").probe(BackendProbe("cuda", devices=(DeviceProbe("cuda:0"),)))
    assert outcomes(found.devices[0]) == {"properties": "pass", "memory": "pass", "kernel": "timeout"}
    assert found.devices[0].description == "First mock"


def test_a_driver_that_will_not_start_gives_its_status(drivers):
    failure = prober(drivers, MOCK_FAULT="stub").list_devices("cuda").failure
    assert (failure.step, failure.status) == ("start", 34)


@pytest.mark.parametrize(("fault", "outcome"), [("", "pass"), ("lossy peer", "wrong")])
def test_each_card_copies_to_each_other(cuda, fault, outcome):
    cuda(devices=2, fault=fault)
    first, second = records(steps.copy_to_peers("cuda", [DeviceProbe("cuda:0"), DeviceProbe("cuda:1")]))
    assert outcomes(first) == outcomes(second) == {"peers": outcome}
    if not fault:
        rate = pytest.approx(BUFFER_BYTES / 2 / COPY_SECONDS)  # The second card found less memory free.
        assert (first.peers, second.peers) == ((Peer("cuda:1", True, rate),), (Peer("cuda:0", False, rate),))


def test_a_crash_in_a_peer_copy_is_charged_to_the_sender(drivers):
    pair = [DeviceProbe("cuda:0"), DeviceProbe("cuda:1")]
    found = prober(drivers, MOCK_FAULT="peer crash", MOCK_DEVICES="2")._probe_peers("cuda", pair)
    assert list(map(outcomes, found)) == [{"peers": "crash"}, {}]


@pytest.mark.parametrize("fault", ["one wrong product", "lossy copy"])
def test_stress_checks_every_product_and_copy(cuda, fault):
    cuda(fault=fault)
    (device,) = records(steps.stress("cuda", DeviceProbe("cuda:0"), 1e-6))
    assert (outcomes(device), device.stress.rounds, device.stress.wrong_rounds) == ({"stress": "wrong"}, 1, 1)


def test_stress_reaches_each_card_once(monkeypatch):
    def stressed(*found):
        seen = []
        monkeypatch.setattr(
            child, "run", lambda _, backend, device, seconds, **limits: seen.append(device.name) or none
        )
        DeviceProber({}, None, 1).stress([BackendProbe(each.name[:-2], devices=(each,)) for each in found], 1)
        return sorted(seen)

    none, software = child.ChildResult([], None, ""), DeviceProbe("vulkan:2", software=True)
    cards = [
        DeviceProbe(name, pci_address=at, matmul=MatmulRate(1, "float16", ""))
        for name, at in {"cuda:0": "a", "vulkan:0": "a", "vulkan:1": "b"}.items()
    ]
    assert stressed(*cards, software) == ["cuda:0", "vulkan:1"]
    assert stressed(DeviceProbe("rocm:0", pci_address="a"), cards[1]) == ["rocm:0", "vulkan:0"]  # It has no matmul.
    assert stressed(software) == ["vulkan:2"]


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("echo 'cudaErrorInsufficientDriver (error 35): too old'; exit 1", ("error", 35)),
        ("echo wrong; exit 1", ("wrong", None)),
        ("kill -9 $$", ("crash", None)),
    ],
)
def test_what_nvccs_program_reports(cuda, tmp_path, program, expected):
    (step,) = records(nvcc.build_and_run(fake_nvcc(tmp_path, program), 0))
    assert (step.failure.kind, step.failure.status) == expected


def test_nvccs_refusal_is_kept_in_its_words(cuda, tmp_path):
    cuda(capability=120)
    (step,) = records(nvcc.build_and_run(script(tmp_path / "nvcc", 'echo "Unsupported $2" >&2; exit 1'), 0))
    assert "Unsupported arch=compute_120,code=sm_120" in step.failure.message


def test_the_whole_probe_samples_sensors_and_leaves_no_file(drivers, tmp_path, monkeypatch):
    for name in "HOME", "TMPDIR", "XDG_CACHE_HOME", "TRIVET_CACHE":
        monkeypatch.setenv(name, str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(drivers))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr("trivet.tools.doctor.probes.runner.DRIVERS", ["cuda"])
    compiler = fake_nvcc(tmp_path)
    results = run_probes(Facts(), stress=0.01).results
    (device,) = results.backends[0].devices
    assert outcomes(device) == dict.fromkeys([*STEPS, "nvcc", "stress"], "pass")
    assert (device.nvcc, device.link) == (compiler, Link(1, 8, 3, 16, 2e9))
    assert (device.stress.max_watts, device.stress.limit_watts, device.stress.max_celsius) == (21.5, 300, 45)
    assert device.stress.throttles == ("hw_thermal", "power_cap")
    assert [(each.name, each.build, each.ran_on) for each in results.frameworks] == [("onnxruntime", "cpu", "cpu")]
    assert not list((tmp_path / "home").iterdir())


def test_without_a_gpu_no_framework_is_imported(monkeypatch):
    monkeypatch.setattr("trivet.tools.doctor.probes.runner.DRIVERS", ["cuda"])
    monkeypatch.setitem(DRIVERS, "cuda", ("libabsent.so",))
    results = run_probes(Facts(gpus=())).results
    assert (results.backends[0].failure.step, results.backends[0].devices) == ("load", ())
    assert all(each.skipped and each.version and not each.build for each in results.frameworks)
    assert "onnxruntime" in [each.name for each in results.frameworks]


def test_rocm_checks_a_card_that_trivet_has_no_target_for(tmp_path):
    """In a child, since the real HIPRTC's LLVM can't share a process with lavapipe's."""
    mocks.build("mock_probed.c", tmp_path / ROCM.libraries[0], "-DHIP", "-D_GNU_SOURCE", *mocks.hip_options())
    folders = f"{tmp_path}:{native.library('libhiprtc.so').parent}"
    found = prober(folders, AMD_COMGR_CACHE="0").probe(BackendProbe("rocm", devices=(DeviceProbe("rocm:0"),)))
    (device,) = found.devices
    assert outcomes(device) == dict.fromkeys(STEPS, "pass") | {"matmul": "skip"}
    assert (device.architecture, device.pci_address) == ("gfx906", "0000:01:00.0")


def test_vulkan_on_lavapipe(monkeypatch):
    index = steps.index_of(native.lavapipe())
    assert outcomes(records(steps.run_steps("vulkan", index))[-1]) == {
        name: "pass" if name in STEPS[:3] else "skip" for name in STEPS[:-1]
    }
    monkeypatch.setattr(steps, "_require_hardware", lambda device: None)
    assert outcomes(records(steps.run_steps("vulkan", index))[-1]) == dict.fromkeys(STEPS[:-1], "pass")


def test_vulkans_bandwidth_kernel_moves_every_word_of_every_binding(monkeypatch):
    monkeypatch.setattr("trivet.tools.doctor.probes.vulkan._BINDING_BYTES", 1 << 20)
    dut = steps.api_of("vulkan").open(steps.index_of(native.lavapipe()))
    dut.write(words := steps.pattern(dut))
    assert words.nbytes == dut.nbytes == 4 << 20
    assert dut.copy_on_device() > 0
    assert (dut.read("second", len(words)) == words).all()


@pytest.mark.parametrize("target", [PLAIN, profile(32, 48, (16, 16, 16))], ids=lambda target: target.name)
def test_vulkans_bandwidth_kernel_is_valid_at_full_size(target):
    native.check_spirv(shaders.copy(PLAIN.binding_bytes // 4, target).binary)


def test_a_compiled_matmul_notices_one_wrong_element(monkeypatch):
    compiled = matmul.CompiledMatmul(steps.api_of("vulkan").open(steps.index_of(native.lavapipe())))
    assert compiled.correct()
    y = compiled._executable.run(compiled._feeds)["y"]
    y[3, 200] += 1
    monkeypatch.setattr(Executable, "run", lambda executable, feeds: {"y": y})
    assert not compiled.correct()


@pytest.mark.parametrize("vendor", [gpu_apis.CUDA, gpu_apis.ROCM], ids=["cuda", "rocm"])
def test_the_added_functions_match_the_vendors_header(vendor):
    added = replace(vendor, symbols={key: name for key, name in vendor.symbols.items() if key[:3] in ("pci", "pee")})
    if vendor.backend == "cuda":
        check("cuda.h", mocks.cuda_options(), added, {})
    else:
        check("hip/hip_runtime_api.h", [*mocks.hip_options(), "-D__HIP_DISABLE_CPP_FUNCTIONS__"], added, {})
