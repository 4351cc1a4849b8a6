"""The CPU device: its scheduling, its limits, and its life in a process."""

import dataclasses
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import trivet
from tests.helpers.handmade import host_binary, ramp, scale_and_mirror
from trivet.errors import DeviceError, OutOfMemoryError
from trivet.runtime import Executable, host
from trivet.runtime.backends.cpu import CpuDevice
from trivet.runtime.device import Call, Span


def load(artifact, threads=None):
    return Executable(CpuDevice(threads), artifact, artifact.plans[0])


def run_kernel(source, grid, threads, counts):
    """Run `kernel` on an array of int32 zeros, and return the array."""
    device, result = CpuDevice(threads), np.empty(counts, np.int32)
    span = Span(device.allocate(result.nbytes), 0, result.nbytes)
    device.fill(span, 0)
    device.replay(device.record([Call(device.load(host_binary(source), "kernel"), grid, 1, 0, (span,), False)]))
    device.download(span, result)
    return result


@pytest.mark.parametrize("threads", [1, 2, 11])
@pytest.mark.parametrize("grid", [0, 1, 2, 13, 100_003])
def test_every_workgroup_runs_once(grid, threads):
    source = "void kernel(void *const *a, long block, void *s) { __atomic_fetch_add((int *)a[0] + block, 1, 0); }"
    assert run_kernel(source, grid, threads, grid + 50).tolist() == [1] * grid + [0] * 50


def test_workgroups_run_at_the_same_time():
    source = """
    int usleep(unsigned);
    void kernel(void *const *arguments, long block, void *shared) {
        int *counts = arguments[0];
        __atomic_fetch_add(counts, 1, __ATOMIC_SEQ_CST);
        for (int i = 0; i < 20000 && __atomic_load_n(counts, __ATOMIC_SEQ_CST) < 4; i++) usleep(500);
        counts[1 + block] = __atomic_load_n(counts, __ATOMIC_SEQ_CST);
    }"""
    assert run_kernel(source, 4, 4, 5).tolist() == [4] * 5


def test_a_launch_sees_all_of_the_one_before_while_others_come_and_go():
    def work(n):
        with load(scale_and_mirror(n, factor=-1, rounds=15), threads=3) as executable:
            return all(np.array_equal(executable.run({"x": ramp(n) + i})["y"], -ramp(n)[::-1] - i) for i in range(5))

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(work, [3, 50, 20_000, 7] * 5))


def test_closing_unloads_the_kernels():
    def mapped():
        return {line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if "/trivet-" in line}

    artifact, before = scale_and_mirror(4), mapped()
    with load(artifact, threads=1):
        loaded = mapped() - before
    assert loaded
    assert not loaded & mapped()


def test_a_binary_that_will_not_load():
    with pytest.raises(DeviceError, match="Can't load a CPU kernel"):
        CpuDevice().load(b"not a library", "scale")
    with pytest.raises(DeviceError, match="absent"):
        CpuDevice().load(host_binary(), "absent")


def test_a_temporary_folder_that_is_gone(tmp_path, monkeypatch):
    binary = host_binary()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(DeviceError, match="TMPDIR"):
        CpuDevice().load(binary, "scale")


@pytest.mark.parametrize("arena_bytes", [host.total_memory(), 1 << 70])
def test_a_huge_allocation_is_an_error(arena_bytes):
    artifact = scale_and_mirror(4)
    with pytest.raises(OutOfMemoryError, match=r"needs .* MiB more, and .* MiB are free"):
        Executable(CpuDevice(), artifact, dataclasses.replace(artifact.plans[0], arena_bytes=arena_bytes))


@pytest.mark.parametrize(
    "files",
    [
        {
            "self/cgroup": "0::/pod/box\n",
            "fs/cgroup/pod/box/cpu.max": "max 100000\n",
            "fs/cgroup/pod/box/memory.max": "max\n",
            "fs/cgroup/pod/cpu.max": "250000 100000\n",
            "fs/cgroup/pod/memory.max": "9000000\n",
            "fs/cgroup/pod/memory.stat": "anon_thp 5\nanon 2000000\nfile 6000000\n",
        },
        {
            "self/cgroup": "4:memory:/docker/box\n2:cpu,cpuacct:/docker/box\n0::/\n",
            "fs/cgroup/cpu,cpuacct/docker/cpu.cfs_quota_us": "-1\n",
            "fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000\n",
            "fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            "fs/cgroup/memory/memory.limit_in_bytes": "9000000\n",
            "fs/cgroup/memory/memory.stat": "total_rss_huge 5\ntotal_rss 2000000\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_control_groups_and_affinity_set_the_limits(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "_PROC", tmp_path)
    monkeypatch.setattr(host, "_SYS", tmp_path)
    assert (host.total_memory(), host.free_memory()) == (9_000_000, 7_000_000)
    for allowed, expected in (64, 3), (2, 2):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid, allowed=allowed: set(range(allowed)))
        assert host.cores() == expected


def run_script(script, tmp_path):
    """Run an artifact in a new process that can find no C compiler, then `script`. Returns what it printed."""
    scale_and_mirror(5000, factor=1, rounds=3).save(tmp_path / "m.trivet")
    prelude = """
import os, sys, threading
import numpy as np
from trivet.runtime.artifact import Artifact
from trivet.runtime import Session
from trivet.runtime.backends.cpu import CpuDevice
session, x = Session.from_artifact(Artifact.open("m.trivet"), CpuDevice(3)), np.arange(5000, dtype=np.float32)
def run():
    assert np.array_equal(session.run({"x": x})["y"], x[::-1])
run()
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", prelude + script]
    environment = {"PYTHONPATH": str(Path(trivet.__file__).parents[1]), "PATH": str(tmp_path)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


def test_running_an_artifact_imports_no_compiler(tmp_path):
    modules = run_script("print(*sys.modules)", tmp_path)
    packages = {name.split(".")[1] for name in modules if name.startswith("trivet.")}
    assert packages == {"errors", "runtime", "support", "targets"}
    assert not {"onnx", "typer", "rich", "cuda"} & set(modules)


def test_a_forked_child_gets_workers_of_its_own(tmp_path):
    script = """
if os.fork() == 0:
    run()
    print(threading.active_count())
else:
    print(os.wait()[1])
    run()
"""
    assert run_script(script, tmp_path) == ["3", "0"]


def test_the_interpreter_exits_in_the_midst_of_a_run(tmp_path):
    script = """
import atexit
def forever():
    while True:
        run()
threading.Thread(target=forever, daemon=True).start()
atexit.register(lambda: print(run()))
"""
    assert run_script(script, tmp_path) == ["None"]


def test_a_limit_on_the_address_space_is_an_error(tmp_path):
    script = """
import resource
from trivet.errors import OutOfMemoryError
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20), -1))
try:
    CpuDevice().allocate(300 << 20)
except OutOfMemoryError:
    print(run())
"""
    assert run_script(script, tmp_path) == ["None"]
