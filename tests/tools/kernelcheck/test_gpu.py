"""`trivet kernel check` on a GPU: NVRTC's real builds, a mock driver, and a stand-in for compute-sanitizer."""

import os

import pytest

from benchmarks.tools import sanitizer as benchmark
from tests.helpers import backends, mocks
from tests.helpers.kernel_cases import DIALECTS, STYLES, KernelCommand, by_kind, sizes
from trivet.runtime.backends.gpu.cuda import CUDA
from trivet.targets import named
from trivet.tools.kernelcheck import cubin, sanitizer
from trivet.tools.kernelcheck.declarations import TranslationUnit
from trivet.tools.kernelcheck.source import Source

SOURCE, SPEC = benchmark.EXAMPLES / "vector_add.cu", benchmark.EXAMPLES / "vector_add.py"
WITH_PTX = """__constant__ float bias;
__global__ void vector_add(const float *a, const float *b, float *c, int n) {
  asm volatile("membar.gl;");
  if (threadIdx.x < n) c[threadIdx.x] = a[threadIdx.x] + b[threadIdx.x] + bias;
}"""
RACE = """========= COMPUTE-SANITIZER
========= Error: Race reported between Write access at k(float *)+0x90 in /tmp/trivet_file_0:8
=========     and Read access at k(float *)+0xa0 in /tmp/trivet_file_0:7 [128 hazards]
========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)
"""
# The headlines, here and above, are those of compute-sanitizer on an H200.
OVERRUN = """========= Invalid __shared__ write of size 4 bytes
=========     at k(float *)+0x90 in /tmp/trivet_file_0:8
=========     Access at 0x1000 is out of bounds"""
DIVERGENT = """========= Barrier error detected. Divergent thread(s) in warp.
=========     at k(float *)+0x90 in /tmp/trivet_file_0:9"""
# Only memcheck starts its target, to save time. Racecheck objects to n = 3, and at n = 6 the kernel faults.
STAND_IN = f"""#!/bin/sh
case "$2 $*" in
  memcheck*/6.job*) echo '{OVERRUN}'; exit 1;;
  */6.job*) echo "The NVIDIA driver's cuStreamSynchronize failed with CUDA_ERROR_ILLEGAL_ADDRESS."; exit 1;;
  memcheck*) shift 6; "$@" || exit;;
  racecheck*/3.job*) echo '{RACE}'; exit;;
esac
echo '========= ERROR SUMMARY: 0 errors'
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return mocks.build("mock_kernel_gpu.c", tmp_path_factory.mktemp("driver") / "libcuda.so.1")


@pytest.fixture
def cli(cli, driver, monkeypatch):
    mocks.use_only(monkeypatch, CUDA, driver)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver.parent), os.pathsep)
    monkeypatch.setattr(sanitizer, "find", lambda: None)
    return cli


def test_a_gpu_checks_and_times_the_kernel(cli):
    status, report = cli.report("check", SOURCE, SPEC, *sizes(1, 1000))
    simulator, gpu, tools = report["runs"]
    assert (status, simulator["verdict"], gpu["verdict"], tools["verdict"]) == (0, "passed", "passed", "incomplete")
    timing = dict(size=1000, seconds=0.002, bytes_per_second=6e6, registers=12, shared_bytes=34, local_bytes=56)
    assert gpu["timing"] == pytest.approx(timing)


def test_faults_on_the_gpu_alone_fail_the_check(cli):
    status, report = cli.report("check", SOURCE, SPEC, "--device", "cuda:1", *sizes(5, 6, 7))
    gpu = report["runs"][1]
    assert (status, gpu["sizes"], by_kind(gpu["findings"])["out-of-bounds"]["size"]) == (1, [5, 6], 5)


def test_a_hang_on_the_gpu_is_ended(cli):
    status, report = cli.report("check", WITH_PTX, SPEC, "--timeout", 0.25, *sizes(1, 8))
    assert (status, by_kind(report["runs"][1]["findings"])["hang"]["size"]) == (1, 8)


@pytest.fixture
def stand_in(cli, monkeypatch):
    program = cli.folder / "compute-sanitizer"
    program.write_text(STAND_IN)
    program.chmod(0o755)
    monkeypatch.setattr(sanitizer, "find", lambda: str(program))


def test_a_fault_that_ends_the_kernel_is_reported_once_with_its_line(cli, stand_in):
    status, report = cli.report("check", SOURCE, SPEC, *sizes(6))
    [(name, found)] = [(run["name"], each) for run in report["runs"] for each in run["findings"]]
    assert (status, name, len(report["runs"])) == (1, "compute-sanitizer memcheck", 3)
    assert (found["message"], found["size"]) == ("Invalid __shared__ write of size 4 bytes", 6)
    assert found["line"]["number"] == 8


def test_compute_sanitizer_judges_what_the_simulator_cannot(cli, stand_in):
    spec = SPEC.read_text().replace("expect=", "symbols={'bias': np.float32(0)}, expect=")
    status, report = cli.report("check", WITH_PTX, spec, *sizes(1, 2, 3, 4))
    verdicts = [run["verdict"] for run in report["runs"]]
    assert (status, verdicts) == (1, ["incomplete", "passed", "passed", "failed", "passed", "passed"])
    assert report["runs"][3]["findings"][0]["size"] == 3


def test_a_named_gpu_never_falls_back(cli):
    assert cli.run("check", SOURCE, SPEC, "--device", "cuda:7").status == 3


@pytest.mark.parametrize(
    ("tool", "status", "output", "kind", "line"),
    [
        ("racecheck", 0, RACE, "race", 8),
        ("synccheck", 1, DIVERGENT, "divergent-barrier", 9),
        (
            "memcheck",
            1,
            "= Invalid __global__ read of size 4 bytes\n= at k in trivet_file_0:8\n= is misaligned",
            "misaligned",
            8,
        ),
        ("memcheck", 1, "========= Error: Device not supported\n========= ERROR SUMMARY: 1 error", "not-run", None),
        ("synccheck", 1, "========= ERROR SUMMARY: 0 errors", "not-run", None),
        ("initcheck", None, "", "not-run", None),
    ],
    ids=range(6),
)
def test_only_a_clean_summary_is_a_pass(tool, status, output, kind, line):
    found = sanitizer.read(tool, status, output, Source(SOURCE))
    assert (found.kind, found.line and found.line.number) == (kind, line)


def test_nvrtc_takes_the_device_code_of_a_whole_program():
    source, target = Source(benchmark.EXAMPLES / "softmax.cu"), named("sm_90")
    unit = TranslationUnit(source.preprocess(cubin.defines(target), "softmax"))
    assert cubin.build(source, unit, "softmax", target).entry == b"_Z7softmaxPK6__halfPS_i"


@pytest.mark.gpu
def test_a_real_gpu_agrees_with_the_simulator(tmp_path, capsys):
    status, report = KernelCommand(tmp_path, capsys).report(
        "check", DIALECTS, STYLES, "--device", backends.gpu("cuda").name
    )
    assert (status, report["runs"][1]["verdict"]) == (0, "passed"), report
