"""Folders of inputs, their oracle, and ways to catch a job in the middle of its work."""

import fcntl
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime

from tests.helpers.small_models import dense


def fill(folder, count):
    """Inputs of `dense`, with one row each. Their names sort as their numbers do."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        np.save(f"{folder}/{index:03}.npy", np.random.default_rng(index).standard_normal((1, 16), np.float32))


def written(folder="out"):
    """The inputs' names of all that is visible among the outputs."""
    names = (str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())
    return sorted(name.removesuffix(".npz") for name in names if not name.startswith(".trivet/"))


def assert_outputs(expected, model=None, folder="out"):
    """Each output must be what ONNX Runtime makes of its feeds alone."""
    model = model or dense()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    oracle = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    assert expected
    for name, feeds in expected.items():
        with np.load(f"{folder}/{name}.npz") as outputs:
            assert list(outputs) == [output.name for output in model.graph.output]
            for actual, wanted in zip(outputs.values(), oracle.run(None, feeds), strict=True):
                np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5, strict=True, err_msg=name)


def assert_all_right(count, model=None):
    names = [f"{index:03}.npy" for index in range(count)]
    assert written() == names
    assert_outputs({name: {"x": np.load(f"in/{name}")} for name in names}, model)


def start(*arguments, **options):
    command = [sys.executable, "-m", "trivet", "batch", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


class Hold:
    """A lease that blocks whoever opens the file, until it is released. Calling it says whether someone is blocked."""

    def __init__(self, path):
        self._file = Path(path).open("r+b")  # noqa: SIM115
        self.release = self._file.close
        fcntl.fcntl(self._file, fcntl.F_SETSIG, signal.SIGURG)  # That one is ignored.
        fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_WRLCK)

    def __call__(self):
        return fcntl.fcntl(self._file, fcntl.F_GETLEASE) != fcntl.F_WRLCK

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.release()


def descendants(pid):
    """The command line of each living process below this one, by its id."""
    parents = {int(path.name): parent_of(path.name) for path in Path("/proc").glob("[0-9]*")}
    found, family = {}, [pid]
    for member in family:
        for child in (each for each, parent in parents.items() if parent == member):
            with suppress(OSError):
                found[child] = Path(f"/proc/{child}/cmdline").read_text()
                family.append(child)
    return found


def parent_of(pid):
    """None once it has ended."""
    with suppress(OSError):
        state, parent, *_ = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return None if state == "Z" else int(parent)
