"""The doctor's checks of frameworks, on small stand-ins for their builds for a GPU."""

import os
import sys

import onnx
import pytest

from trivet.diagnosis.results import FrameworkProbe
from trivet.errors import UsageError
from trivet.tools.doctor.probes import framework_script, frameworks

ARRAY = """
import os, sys
from types import SimpleNamespace as Names
STATE = os.environ["STATE"]

class Square:  # Of one repeated value.
    def __init__(self, size, value=1): self.size, self.value = size, value
    def __add__(self, other): return Square(self.size, self.value + other.value)
    def __matmul__(self, other): return Square(self.size, self.size * self.value * other.value + (STATE == "wrong"))
    def cpu(self): return self
    def tolist(self): return [[self.value] * self.size] * self.size

def fail_if(state, message):
    if STATE == state: raise RuntimeError(message)
"""
STAND_INS = dict(
    torch=ARRAY
    + """
__version__, version = "2.6.0+cu124", Names(cuda="12.4", hip=None)
_C = Names(_cuda_getArchFlags=lambda: "sm_80 sm_90")
cuda = Names(get_arch_list=list, is_available=lambda: STATE != "unseen", device_count=lambda: 1,
             init=lambda: fail_if("unseen", "driver is too old"), get_device_name=lambda place: "RTX 5090")
def ones(size, _, device):
    assert device == "cuda:0"
    return fail_if("old", "no kernel image is available") or Square(size)
""",
    jax=ARRAY
    + """
assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
__version__, numpy, device_put = "0.7.0", Names(ones=lambda shape: Square(shape[0])), lambda x, device: x
def local_devices():
    if STATE == "unseen": print("Falling back to cpu.", file=sys.stderr)
    return [Names(platform="cpu" if STATE == "unseen" else "gpu", device_kind="RTX 5090")]
""",
    onnxruntime=ARRAY
    + """
__version__, get_available_providers = "1.23.0", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
def InferenceSession(model, providers):
    if STATE == "unseen": print("\\x1b[1;31mlibcudnn.so.9: cannot open\\x1b[m", file=sys.stderr)
    return Names(run=lambda _, feeds: [feeds["x"] @ feeds["x"]], get_providers=lambda: providers[STATE == "unseen":])
""",
)


@pytest.fixture
def environment(tmp_path):
    for name, source in STAND_INS.items():
        (tmp_path / f"{name}.py").write_text(source)
    (metadata := tmp_path / "jax_cuda12_plugin-0.7.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: jax-cuda12-plugin\nVersion: 0.7.0\n")
    return os.environ | {"PYTHONPATH": str(tmp_path)}


@pytest.mark.parametrize(
    ("name", "state", "ran_on", "failure", "words"),
    [
        ("torch", "fine", "gpu", None, "architectures=('sm_80', 'sm_90')"),
        ("torch", "unseen", "cpu", ("error", "devices"), "driver is too old"),
        ("torch", "old", None, ("error", "operation"), "no kernel image"),
        ("torch", "wrong", "gpu", ("wrong", "operation"), "RTX 5090"),
        ("jax", "fine", "gpu", None, "build_version='12'"),
        ("jax", "unseen", "cpu", None, "Falling back"),
        ("onnxruntime", "fine", "gpu", None, "1.23.0"),
        ("onnxruntime", "unseen", "cpu", None, "output='libcudnn.so.9: cannot open'"),
    ],
)
def test_where_an_operation_ran(environment, name, state, ran_on, failure, words):
    found = frameworks.exercise(FrameworkProbe(name, sys.executable), environment | {"STATE": state})
    assert (found.build, found.ran_on) == ("cuda", ran_on)
    assert (found.failure and (found.failure.kind, found.failure.step)) == failure
    assert words in repr(found)


def test_listing_imports_nothing(environment):
    """Without STATE, each stand-in would raise."""
    found = {each.name: each for each in frameworks.installed(sys.executable, environment)}
    assert list(found) == ["torch", "jax", "onnxruntime"]
    assert "jax-cuda12-plugin 0.7.0" in found["jax"].packages


@pytest.mark.parametrize("python", ["", "/absent/python", "/", "true"])
def test_a_path_that_is_not_an_interpreter_is_refused(python):
    with pytest.raises(UsageError, match="--python"):
        frameworks.installed(python, os.environ)


def test_the_written_model_is_a_matmul():
    (node,) = onnx.load_from_string(framework_script._MODEL).graph.node
    assert (node.op_type, list(node.input)) == ("MatMul", ["x", "x"])
