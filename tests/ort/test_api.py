"""`trivet.ort`'s sessions and options. Most tests run on the real package too."""

import inspect
import json
import queue
from enum import Enum
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import trivet.ort
from tests.helpers.small_models import dense, rows, saved
from tests.helpers.two_runtimes import CPU, TWO_WAYS, model, on_both
from trivet import TrivetError
from trivet.runtime import host, workers

X = np.array([[1, -2, 3]], np.float32)
ADD = "(float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> {y = Add(x, w)}"


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def status(ort, name):
    return getattr(ort.capi.onnxruntime_pybind11_state, name)


def test_every_name_is_onnx_runtimes():
    assert public(trivet.ort) - public(onnxruntime) == {"install"}
    assert trivet.InferenceSession is trivet.ort.InferenceSession
    for name in public(trivet.ort):
        if isinstance(ours := getattr(trivet.ort, name), type) and issubclass(ours, Enum):
            theirs = getattr(onnxruntime, name).__members__
            assert ours.__members__ == {member: int(theirs[member]) for member in ours.__members__}
    for name in "Fail", "InvalidArgument", "NoSuchFile", "RuntimeException", "EPFail":
        assert issubclass(status(trivet.ort, name), TrivetError)


@pytest.mark.parametrize(
    ("name", "lacking"),
    [
        ("InferenceSession", {"run_with_ortvaluevector"}),
        ("IOBinding", set()),
        ("OrtDevice", set()),
        ("OrtValue", {"as_sparse_tensor", "ort_value_from_sparse_tensor"}),
    ],
)
def test_methods_have_the_same_parameters(name, lacking):
    ours, theirs = getattr(trivet.ort, name), getattr(onnxruntime, name)
    assert lacking <= public(theirs) - public(ours)
    for method in public(theirs) & public(ours):
        found, expected = (inspect.signature(getattr(each, method)).parameters.values() for each in (ours, theirs))
        if not any(each.kind == each.VAR_KEYWORD for each in found):
            assert [x.name for x in found if x.kind != x.POSITIONAL_ONLY] == [
                x.name for x in expected if x.kind != x.POSITIONAL_ONLY
            ], method


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_the_same_defaults(name):
    ours, theirs = getattr(trivet.ort, name)(), getattr(onnxruntime, name)()
    for field in public(ours):
        if not callable(value := getattr(theirs, field)):
            assert getattr(ours, field) == (int(value) if hasattr(value, "name") else value), field
    with pytest.raises(AttributeError):
        ours.intra_op_threads = 1


@on_both
def test_config_entries_are_kept(ort):
    options, run_options = ort.SessionOptions(), ort.RunOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    run_options.add_run_config_entry("gpu_graph_id", "-1")
    session = ort.InferenceSession(TWO_WAYS, options, [CPU], enable_fallback=0, unheard_of=1)
    assert session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert run_options.get_run_config_entry("gpu_graph_id") == "-1"
    assert session.run(["z", "z"], {"x": X}, run_options)[1].tolist() == [[-1, 2, -3]]
    with pytest.raises(RuntimeError, match="absent"):
        options.get_session_config_entry("absent")


@on_both
def test_providers_can_be_asked_and_changed(ort, tmp_path):
    path = saved(dense(), tmp_path / "m.onnx")
    session = ort.InferenceSession(path)
    session.set_providers([CPU], [{"device_id": 1}])
    assert (session.get_providers(), session.get_provider_options()) == ([CPU], {CPU: {}})
    assert (session._model_path, session.get_input_memory_infos()[0].name) == (str(path), "Cpu")
    assert (session._providers, session._inputs_meta[0].name) == ([CPU], "x")
    assert ort.get_available_providers()[-1] == CPU
    assert CPU in ort.get_all_providers()
    assert session.run(None, {"x": rows(2)})[0].shape == (2, 8)


@on_both
@pytest.mark.parametrize(
    ("given", "declared", "expected"),
    [
        ("n, 3", "", ["n", 3]),
        ("n, 3", "a, b", ["a", 3]),
        ("n, 3", "?, ?", ["n", 3]),
        ("n, 3", "7, 7", [None, None]),
        ("-1, None", "", [None, "None"]),
    ],
)
def test_output_shapes_are_inferred(ort, given, declared, expected):
    session = ort.InferenceSession(model(f"(float[{given}] x) => (float[{declared}] y) {{y = Relu(x)}}"))
    session.get_outputs()[0].shape.clear()
    assert str(session.get_outputs()[0]) == f"NodeArg(name='y', type='tensor(float)', shape={expected})"


@on_both
@pytest.mark.parametrize("way", ["name", "denotation"])
def test_a_free_dimension_can_be_fixed(ort, way):
    proto, options = dense(), ort.SessionOptions()
    proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    getattr(options, f"add_free_dimension_override_by_{way}")("batch" if way == "name" else "data_batch", 2)
    session = ort.InferenceSession(proto.SerializeToString(), options)
    assert [each.shape for each in session.get_inputs() + session.get_outputs()] == [[2, 16], [2, 8], [2, 8]]
    assert session.run(None, {"x": rows(2)})[0].shape == (2, 8)
    with pytest.raises(status(ort, "InvalidArgument")):
        session.run(None, {"x": rows(3)})


@on_both
def test_an_initializer_that_is_an_input_can_be_overridden(ort):
    session, x = ort.InferenceSession(model(ADD)), np.ones(2, np.float32)
    assert [each.name for each in session.get_inputs() + session.get_overridable_initializers()] == ["x", "w"]
    for feeds, expected in ({}, [2, 3]), ({"w": 5 * x}, [6, 6]), ({}, [2, 3]):
        assert session.run(None, {"x": x, **feeds})[0].tolist() == expected
    assert ort.InferenceSession(model(ADD, ir_version=3)).get_overridable_initializers() == []


@on_both
@pytest.mark.parametrize("way", ["shared", "external", "file in memory", "folder"])
def test_the_options_can_bring_weights(ort, way, tmp_path):
    proto, options = dense(), ort.SessionOptions()
    (expected, _) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": rows(2)})
    value = ort.OrtValue.ortvalue_from_numpy(onnx.numpy_helper.to_array(proto.graph.initializer[0]).copy())
    if way == "shared":
        proto.graph.initializer[0].raw_data = bytes(512)
        options.add_initializer("w", value)
    else:
        onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=256)
        data = np.fromfile(tmp_path / "w.bin", np.uint8)
    if way == "external":
        options.add_external_initializers(["w"], [value])
    if way == "file in memory":
        options.add_external_initializers_from_files_in_memory(["w.bin"], [data], [len(data)])
    if way == "folder":
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    (found, _) = ort.InferenceSession(proto.SerializeToString(), options).run(None, {"x": rows(2)})
    np.testing.assert_allclose(found, expected, atol=1e-6)


@on_both
def test_the_optimised_file_is_a_whole_model(ort, tmp_path):
    (tmp_path / "source").mkdir()
    onnx.save(dense(), tmp_path / "source/m.onnx", save_as_external_data=ort is trivet.ort, size_threshold=0)
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "again.onnx")
    expected = ort.InferenceSession(tmp_path / "source/m.onnx", options).run(None, {"x": rows(2)})
    found = onnxruntime.InferenceSession(tmp_path / "again.onnx").run(None, {"x": rows(2)})
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(("threads", "helpers"), [(0, 3), (1, 0), (2, 1), (9, 3)])
def test_the_thread_count_takes_effect(threads, helpers, monkeypatch):
    offered, options = [], trivet.ort.SessionOptions()
    monkeypatch.setattr(host, "cores", lambda: 4)
    monkeypatch.setattr(workers, "offer", lambda tasks: offered.append(len(tasks)))
    options.intra_op_num_threads, x = threads, np.ones((1 << 17, 3), np.float32)
    assert trivet.InferenceSession(TWO_WAYS, options, [CPU]).run(["z"], {"x": x})[0].sum() == -x.size
    assert max(offered) == helpers


@on_both
def test_run_async_calls_back_with_outputs_or_a_message(ort):
    options, calls = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session, feeds = ort.InferenceSession(TWO_WAYS, options), [{"x": X}, {"x": rows(1)}]
    session.run_async(["y"], feeds[0], lambda *arguments: calls.put(arguments), "mine")
    outputs, data, message = calls.get(timeout=60)
    assert (outputs[0].tolist(), data, message) == ([[1, 0, 3]], "mine", "")
    session.run_async(None, feeds[1], lambda *arguments: calls.put(arguments), None)
    outputs, _, message = calls.get(timeout=60)
    assert (outputs, "16" in message) == ([], True)


@on_both
def test_a_profile_has_each_run(ort, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort.InferenceSession(TWO_WAYS, options)
    for _ in range(2):
        session.run(None, {"x": X})
    assert session.get_profiling_start_time_ns() > 0
    events = json.loads(Path(session.end_profiling()).read_text())
    assert [each["name"] for each in events].count("model_run") == 2
    assert ort.InferenceSession(TWO_WAYS).end_profiling() == ""


@on_both
def test_errors_have_the_same_classes(ort, tmp_path):
    session, stopped = ort.InferenceSession(TWO_WAYS), ort.RunOptions()
    stopped.terminate = stopped.log_severity_level = 4
    gather = ort.InferenceSession(model("(float[n] x, int64[1] i) => (float[1] y) {y = Gather(x, i)}"))
    add = ort.InferenceSession(model("(float[n] a, float[m] b) => (float[n] y) {y = Add(a, b)}"))
    for kind, call in [
        ("NoSuchFile", lambda: ort.InferenceSession(tmp_path / "absent.onnx")),
        ("InvalidProtobuf", lambda: ort.InferenceSession(b"no model at all")),
        ("InvalidArgument", lambda: session.run(None, {"x": X, "other": X})),
        ("InvalidArgument", lambda: session.run(None, {"x": X.astype(np.float64)})),
        ("InvalidArgument", lambda: session.run(None, {"x": rows(1)})),
        ("InvalidArgument", lambda: session.run(["other"], {"x": X})),
        ("InvalidArgument", lambda: gather.run(None, {"x": X[0], "i": np.array([3])})),
        ("Fail", lambda: add.run(None, {"a": X[0], "b": X[0, :2]})),
        ("Fail", lambda: session.run(None, {"x": X}, stopped)),
        ("Fail", lambda: ort.SessionOptions().register_custom_ops_library(str(tmp_path / "ops.so"))),
        (ValueError, lambda: session.run(None, {})),
        (ValueError, lambda: session.io_binding().bind_output("y", buffer_ptr=X.ctypes.data)),
    ]:
        with pytest.raises(status(ort, kind) if isinstance(kind, str) else kind) as caught:
            call()
        assert isinstance(caught.value, TrivetError) == (ort is trivet.ort)


@pytest.mark.parametrize("size", ["n", "3"])
def test_an_output_that_is_not_supported_blocks_only_runs_that_ask_for_it(size):
    text = f"(float[{size}] x, string[1] s) => (float[{size}] y, string[1] t) {{y = Neg(x) t = StringNormalizer(s)}}"
    session, feeds = trivet.InferenceSession(model(text), providers=[CPU]), {"x": X[0], "s": ["a"]}
    assert session.get_providers() == [CPU]
    assert session.run(["y"], feeds)[0].tolist() == [-1, 2, -3]
    with pytest.raises(status(trivet.ort, "NotImplemented"), match="StringNormalizer"):
        session.run(None, feeds)
    with pytest.raises(status(trivet.ort, "NotImplemented"), match="Foo"):
        trivet.InferenceSession(model("(float[n] x) => (float[n] y, float[n] z) {y = Foo(x) z = Neg(y)}"))


def test_the_real_packages_options_and_values_are_taken():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = trivet.InferenceSession(TWO_WAYS, options, [CPU])
    assert session.get_session_options().intra_op_num_threads == 1
    assert session.run(["y"], {"x": onnxruntime.OrtValue.ortvalue_from_numpy(X)})[0].tolist() == [[1, 0, 3]]


def test_a_seed_makes_later_sessions_repeat(monkeypatch):
    monkeypatch.setattr("trivet.ort.loading._seed", None)

    def draw():
        session = trivet.InferenceSession(model("(float[n] x) => (float[n] y) {y = RandomNormalLike(x)}"))
        return [session.run(None, {"x": X[0]})[0].tolist() for _ in range(2)]

    assert draw() != draw()
    trivet.ort.set_seed(7)
    assert (drawn := draw()) == draw()
    assert drawn[0] != drawn[1]
