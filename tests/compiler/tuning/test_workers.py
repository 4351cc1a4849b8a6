"""The tuner's worker processes: what crosses to them, what comes back, and that they end."""

import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest

from tests.helpers.oracle import Case
from tests.helpers.small_models import dense, python, saved
from trivet.compiler.binaries import KernelCompiler
from trivet.compiler.codegen import toolchain_for
from trivet.compiler.ir import F32, Buffer, Var
from trivet.compiler.tuning.workers import Workers
from trivet.errors import ToolchainError
from trivet.targets import named
from trivet.tools.simulator import Simulator


@pytest.fixture(scope="module")
def workers():
    with Workers(1) as workers:
        yield workers


@pytest.fixture(scope="module")
def problems():
    """One for each template."""
    nodes = "s = MatMul(q, k); p = Softmax(s); y0 = MatMul(p, v); t = MatMul(x, w); y1 = Softmax(t); y2 = Erf(x)"
    case = Case(nodes, dict(q=(2, 16, 16), k=(2, 16, 16), v=(2, 16, 16), x=(24, 32)), dict(w=(32, 40)))
    problems = [task.problem for task in case.tasks(named("sm_90"))]
    assert {problem.template for problem in problems} == {"attention", "contract", "reduce", "map"}
    return problems


def call(workers, function, *arguments):
    workers.submit("key", partial(function, *arguments))
    return dict(workers.collect())["key"]


def test_an_expression_of_any_depth_comes_back_as_itself(workers):
    value = Buffer("x", F32, 64, "input")[Var("i", 9) * 7 % 5 + 1]
    for _ in range(2 * sys.getrecursionlimit()):
        value = value * value + 0.5
    assert pickle.loads(pickle.dumps(value)) is value
    assert call(workers, list, [value])[0] is value


@pytest.mark.parametrize("kind", ["nvrtc", "simulator"])
def test_a_worker_builds_what_this_process_does(workers, problems, kind):
    target = named("sm_90")
    compiler = KernelCompiler(target, toolchain_for(target) if kind == "nvrtc" else Simulator(target), None)
    for problem in problems if kind == "nvrtc" else problems[:1]:
        job = problem, problem.schedules(target)[0]
        assert call(workers, compiler.build, *job) == compiler.build(*job)


def test_an_error_arrives_as_itself_and_the_worker_goes_on(workers):
    target = replace(named("sm_90"), isa="sm_1")
    with pytest.raises(ToolchainError, match="can't compile for sm_1"):
        call(workers, toolchain_for(named("sm_90")).build, "", target)
    assert call(workers, bytes, 3 << 20) == bytes(3 << 20)


def test_a_worker_that_dies_is_reported():
    with Workers(1) as workers, pytest.raises(ToolchainError, match="killed by signal 9"):
        call(workers, signal.raise_signal, signal.SIGKILL)


def test_a_missing_interpreter_is_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "gone"))
    with Workers(1) as workers, pytest.raises(ToolchainError, match="Can't start Python"):
        call(workers, os.getpid)


def test_workers_share_a_threads_jobs_and_end_with_the_block():
    def work():
        with Workers(2) as workers:
            for key in range(5):
                workers.submit(key, os.getpid)
            return dict(workers.collect(everything=True))

    with ThreadPoolExecutor(1) as thread:
        pids = thread.submit(work).result()
    assert (sorted(pids), len(set(pids.values()))) == ([0, 1, 2, 3, 4], 2)
    for pid in pids.values():
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_workers_end_quietly_when_their_parent_is_killed():
    script = """if True:
        import functools, os, signal, time
        from trivet.compiler.tuning.workers import Workers
        workers = Workers(2)
        workers.submit("busy", functools.partial(time.sleep, 0.3))
        workers.submit("idle", os.getpid)
        workers.collect()
        signal.raise_signal(signal.SIGKILL)
    """
    # The workers share its standard error, which closes only when the last has gone.
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (-signal.SIGKILL, b"")


def test_a_script_without_a_main_guard_runs_once(tmp_path):
    saved(dense(2), tmp_path / "m.onnx")
    script = 'import trivet\nwith open("log", "a") as log: log.write("ran")\ntrivet.load("m.onnx", "cpu", tune=1)'
    (tmp_path / "script.py").write_text(script)
    status, _, err = python("script.py", cwd=tmp_path, env=os.environ | {"TRIVET_CACHE": str(tmp_path / "cache")})
    assert (status, "Tuning for cpu" in err, (tmp_path / "log").read_text()) == (0, True, "ran"), err
