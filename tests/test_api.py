"""`trivet.load` and `trivet.compile`, end to end on the CPU."""

import logging
from dataclasses import replace

import numpy as np
import pytest

import trivet
from tests.helpers.small_models import assert_matches_onnxruntime, convolution, dense, python, rows, saved
from trivet import api
from trivet.compiler.codegen.cc import HostCompiler
from trivet.errors import ArtifactError, DeviceError, InputError, ToolchainError, UsageError
from trivet.runtime import backends, open_device
from trivet.targets import named

LOADED = "print(*sorted(name for name in sys.modules if name.startswith(('trivet', 'onnx', 'numpy', 'rich', 'typer'))))"


def check(session, model, count):
    feeds = {"x": rows(count)}
    assert_matches_onnxruntime(session.run(feeds), model, feeds)


def test_importing_trivet_imports_next_to_nothing():
    loaded = python("-c", f"import sys, trivet; {LOADED}").out.split()
    assert loaded == ["trivet", "trivet.errors", "trivet.support", "trivet.support.version"]


def test_the_public_names_resolve_and_no_others():
    assert all(getattr(trivet, name) for name in trivet.__all__)
    assert set(dir(trivet)) == {
        "Artifact",
        "InferenceSession",
        "LanguageModel",
        "Session",
        "TrivetError",
        "__version__",
        "compile",
        "devices",
        "load",
    }
    assert not hasattr(trivet, "typo")


@pytest.mark.parametrize("form", ["proto", "bytes", "path", "str"])
def test_a_model_loads_from_each_form(tmp_path, form):
    model = dense()
    path = saved(model, tmp_path / "m.onnx")
    forms = {"proto": model, "bytes": path.read_bytes(), "path": path, "str": str(path)}
    with trivet.load(forms[form], "cpu") as session:
        assert [(spec.name, spec.shape) for spec in session.inputs] == [("x", ("batch", 16))]
        assert session.device.name == "cpu"
        check(session, model, 2)


def test_fp16_keeps_the_models_types():
    model, feeds = convolution(), {"image": np.random.default_rng(0).random((1, 3, 8, 8), np.float32)}
    with trivet.load(model, "cpu", precision="fp16") as session:
        assert_matches_onnxruntime(session.run(feeds), model, feeds, tolerance=1e-2)


def test_known_shapes_compile_at_once_and_others_on_a_run(compilations):
    trivet.load(dense(2), "cpu")
    trivet.load(dense(), "cpu", shapes={"x": [3, 16]})
    session = trivet.load(dense(), "cpu")
    assert [shapes["x"] for _, shapes, _ in compilations] == [(2, 16), (3, 16)]
    for count in (5, 3, 5):
        check(session, dense(), count)
    assert [shapes["x"] for _, shapes, _ in compilations[2:]] == [(5, 16), (3, 16)]


def test_a_cached_plan_serves_only_what_it_was_built_for(compilations, monkeypatch):
    for _ in range(2):
        check(trivet.load(dense(2), "cpu"), dense(2), 2)
    assert len(compilations) == 1

    other = dense(2)
    other.graph.initializer[1].raw_data = bytes(32)
    check(trivet.load(other, "cpu"), other, 2)
    trivet.load(dense(2), "cpu", precision="fp16")
    monkeypatch.setattr("trivet.compiler.tuning.records.revision", lambda cache, target: "newer records")
    trivet.load(dense(2), "cpu")
    monkeypatch.setattr("trivet.compiler.cache._compiler_fingerprint", lambda: "newer source")
    trivet.load(dense(2), "cpu")
    assert len(compilations) == 5


def test_a_damaged_cache_is_rebuilt(compilations, tmp_path, caplog):
    trivet.load(dense(2), "cpu")
    for path in (tmp_path / "cache").rglob("*.cached"):
        path.write_bytes(path.read_bytes()[:-9])
    check(trivet.load(dense(2), "cpu"), dense(2), 2)
    assert len(compilations) == 2
    assert "damaged" in caplog.text


def test_an_unwritable_cache_only_warns(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRIVET_CACHE", str(tmp_path / "file"))
    check(trivet.load(dense(2), "cpu"), dense(2), 2)
    assert "Can't write to the cache" in caplog.text


def test_an_artifact_holds_a_plan_for_each_target_and_shape(tmp_path):
    shapes = [{"x": (2, 16)}, {"x": (3, 16)}, {"x": [2, 16]}]
    artifact = trivet.compile(dense(), ["sm_80", "cpu", "cpu"], shapes=shapes)
    held = [(plan.target, plan.inputs[0].shape[0]) for plan in artifact.plans]
    assert held == [("sm_80", 2), ("sm_80", 3), ("cpu", 2), ("cpu", 3)]
    artifact.save(tmp_path / "m.trivet")
    with trivet.load(tmp_path / "m.trivet", "cpu") as session:
        check(session, dense(), 2)
        check(session, dense(), 3)
        with pytest.raises(ArtifactError, match="no plan"):
            session.run({"x": rows(4)})


def test_the_default_target_runs_here():
    check(trivet.load(trivet.compile(dense(2))), dense(2), 2)


def test_an_artifact_runs_without_the_compiler(tmp_path):
    trivet.compile(dense(2), "cpu").save(tmp_path / "m.trivet")
    script = f"import sys, numpy, trivet; trivet.load(sys.argv[1]).run(dict(x=numpy.ones((2, 16), 'f'))); {LOADED}"
    status, out, err = python("-c", script, tmp_path / "m.trivet")
    assert status == 0, err
    packages = {name.removeprefix("trivet.").partition(".")[0] for name in out.split()}
    assert packages <= {"trivet", "api", "errors", "runtime", "support", "targets", "numpy"}


def test_the_tuning_budget_is_split_and_the_result_is_cached(compilations, capsys):
    artifact = trivet.compile(dense(), "cpu", shapes=[{"x": (2, 16)}, {"x": (3, 16)}], tune=0.5)
    check(trivet.load(artifact), dense(), 3)
    trivet.compile(dense(), "cpu", shapes={"x": (3, 16)})
    assert [seconds for _, _, seconds in compilations] == [0.25, 0.25]
    out, err = capsys.readouterr()
    assert (out, "Tuning for cpu" in err) == ("", True)


def test_a_session_spends_its_budget_once(compilations):
    session = trivet.load(dense(), "cpu", tune=0.2)
    check(session, dense(), 2)
    check(session, dense(), 3)
    assert [seconds for _, _, seconds in compilations] == [0.2, None]


def test_tuning_without_the_device_fails_before_compiling(compilations, monkeypatch):
    monkeypatch.setattr(api, "find_devices", lambda: [open_device("cpu").info])
    with pytest.raises(DeviceError, match="sm_90 needs a device"):
        trivet.compile(dense(2), ["cpu", "sm_90"], tune=1)
    assert compilations == []


def test_auto_passes_over_a_gpu_without_nvrtc_and_a_named_gpu_does_not(monkeypatch, caplog):
    class Gpu:
        """Stands in for both the back end and its one device."""

        info = replace(open_device("cpu").info, name="cuda:0", backend="cuda", targets=(named("sm_90"),))

        def devices(self):
            return [self.info]

        def open(self, index):
            return self

    def without_nvrtc(target):
        if target.backend == "cuda":
            raise ToolchainError("Install trivet[cuda13].")
        return HostCompiler()

    monkeypatch.setitem(backends.BACKENDS, "cuda", Gpu())
    monkeypatch.setattr("trivet.compiler.plans.toolchain_for", without_nvrtc)
    monkeypatch.setattr("trivet.compiler.codegen.toolchain_for", without_nvrtc)
    assert trivet.load(dense()).device.name == "cpu"
    ((_, level, message),) = caplog.record_tuples
    assert (level, "cuda:0" in message, "trivet[cuda13]" in message) == (logging.WARNING, True, True)
    with pytest.raises(ToolchainError):
        trivet.load(dense(), "cuda")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"precision": "fp8"}, UsageError, "no precision 'fp8'.*fp16"),
        ({"tune": -1}, UsageError, "seconds"),
        ({"tune": float("nan")}, UsageError, "seconds"),
        ({"tune": "1m"}, UsageError, "seconds"),
        ({"shapes": {"y": (1, 16)}}, InputError, "no input 'y'"),
        ({"shapes": {"x": (1, 15)}}, InputError, r"\[1, 15\]"),
        ({"shapes": (1, 16)}, UsageError, "dict"),
    ],
)
@pytest.mark.parametrize("function", ["load", "compile"])
def test_bad_options_are_refused(function, options, error, message):
    with pytest.raises(error, match=message):
        getattr(trivet, function)(dense(), "cpu", **options)


def test_compiling_needs_sizes_for_symbols():
    with pytest.raises(InputError, match="shapes="):
        trivet.compile(dense(), "cpu")


def test_an_artifact_refuses_what_only_compiling_could_do():
    artifact = trivet.compile(dense(2), "cpu")
    with pytest.raises(UsageError, match="not compiled in fp16"):
        trivet.load(artifact, precision="fp16")
    with pytest.raises(UsageError, match="can't be tuned"):
        trivet.load(artifact, tune=1)
    with pytest.raises(UsageError, match="compiled already"):
        trivet.compile(artifact)


def test_a_warm_cache_needs_no_onnx(tmp_path):
    script = f"import sys, trivet; trivet.load(sys.argv[1], 'cpu', shapes=dict(x=(3, 16))); {LOADED}"
    model = saved(dense("rows"), tmp_path / "m.onnx")
    assert ["onnx" in python("-c", script, model).out.split() for _ in range(2)] == [True, False]
