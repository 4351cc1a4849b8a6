"""`trivet batch` with its real processes, which are killed in the middle of their work."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import trivet
from tests.helpers import ray_cluster
from tests.helpers.batch_jobs import Hold, assert_all_right, descendants, fill, parent_of, start, written
from tests.helpers.served import until
from tests.helpers.small_models import command, dense

JOB = "model.trivet", "in", "out", "--batch-size", 4, "--workers", 1, "--json"


@pytest.fixture(autouse=True)
def job(tmp_path, monkeypatch):
    """An artifact spares each process the import of the compiler."""
    monkeypatch.chdir(tmp_path)
    trivet.compile(dense(), "cpu", shapes={"x": (4, 16)}).save("model.trivet")
    fill("in", 24)


def test_a_job_survives_a_killed_worker_and_resumes_after_ctrl_c_and_kill_9(capsys):
    with Hold("in/004.npy") as first, Hold("in/012.npy") as second, start(*JOB, "--device", "cpu") as process:
        until(first)
        (io_worker,) = (pid for pid in descendants(process.pid) if parent_of(pid) != process.pid)
        os.kill(io_worker, signal.SIGKILL)
        first.release()
        until(second)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate()
    assert (process.returncode, json.loads(out)["done"]) == (130, 12)
    assert "killed by signal 9" in err
    assert "Traceback" not in err

    with Hold("in/020.npy") as reached, start(*JOB, "--device", "cpu") as process:
        until(reached)
        workers = descendants(process.pid)
        process.kill()
        until(lambda: not any(map(parent_of, workers)))
    assert len(workers) == 2
    assert_all_right(20)

    status, out, _ = command(capsys, "batch", *JOB, "--device", "cpu")
    assert (status, json.loads(out)["skipped"] >= 12) == (0, True)
    assert_all_right(24)
    assert sorted(path.name for path in Path("out/.trivet").iterdir()) == ["failures.jsonl", "journal.sqlite", "lock"]


@pytest.fixture
def cluster():
    """Its folder is not pytest's, whose paths are too long for sockets."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        environment = os.environ | ray_cluster.ENVIRONMENT
        options = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
        with subprocess.Popen([sys.executable, ray_cluster.__file__, folder], **options) as process:
            address = process.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address, process.pid, environment


def test_a_ray_cluster_replaces_a_killed_actor(cluster):
    address, root, environment = cluster
    with Hold("in/008.npy") as first, Hold("in/012.npy") as second:
        process = start(*JOB, "--device", "cpu", "--device", "cpu", "--ray", address, env=environment)
        until(lambda: (first() and second()) or process.poll() is not None)
        actors = [pid for pid, line in descendants(root).items() if line.startswith("ray::TrivetDeviceWorker")]
        assert (len(actors), len(written())) == (2, 8)
        os.kill(actors[0], signal.SIGKILL)
    out, err = process.communicate()
    assert process.returncode == 0, err
    assert "Lost cpu on 127.0.0.1" in err
    assert json.loads(out)["devices"] == {"cpu on 127.0.0.1": 24}
    assert_all_right(24)
