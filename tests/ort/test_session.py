"""`trivet.InferenceSession`, beside ONNX Runtime's."""

import numpy as np
import onnx
import onnxruntime
import pytest

import trivet
from tests.helpers import mocks
from tests.helpers.small_models import dense, embedding, rows, saved
from trivet.errors import DeviceError, InputError, UsageError
from trivet.runtime.backends.gpu.cuda import CUDA

CPU = "CPUExecutionProvider"


def both(source, *arguments, **options):
    return [module.InferenceSession(source, *arguments, **options) for module in (trivet, onnxruntime)]


@pytest.mark.parametrize("names", [None, [], ["hidden"], ["hidden", "y"]])
@pytest.mark.parametrize("x", [rows(2), rows(2).tolist()], ids=["array", "list"])
def test_run_gives_the_same_list(names, x):
    ours, theirs = (each.run(names, {"x": x}) for each in both(dense().SerializeToString(), providers=[CPU]))
    assert type(ours) is type(theirs)
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("model", [dense(), dense(None), dense(2), embedding()])
def test_the_signature_is_spelled_alike(model, tmp_path):
    ours, theirs = (
        [(each.name, each.shape, each.type) for each in session.get_inputs() + session.get_outputs()]
        for session in both(saved(model, tmp_path / "m.onnx"), onnxruntime.SessionOptions(), [CPU])
    )
    assert ours == theirs


@pytest.mark.parametrize("described", [False, True])
def test_the_metadata_is_the_same(described):
    model = dense()
    if described:
        model.producer_name, model.domain, model.doc_string, model.model_version = "me", "org.a", "Dense", 7
        model.graph.doc_string = "Its graph"
        onnx.helper.set_model_props(model, {"character": "a\nb"})
    ours, theirs = (session.get_modelmeta() for session in both(model.SerializeToString(), providers=[CPU]))
    assert vars(ours) == {name: getattr(theirs, name) for name in dir(theirs) if not name.startswith("_")}


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"providers": [(CPU, {"arena_extend_strategy": "kSameAsRequested"})]},
        {"providers": (CPU,), "provider_options": [{}]},
        {"providers": [("CUDAExecutionProvider", {"device_id": "0"}), "CoreMLExecutionProvider", CPU]},
    ],
)
def test_providers_are_taken_in_each_form(options, monkeypatch, tmp_path, caplog):
    mocks.use_only(monkeypatch, CUDA, tmp_path / "absent.so")
    assert trivet.InferenceSession(dense(), **options).get_providers() == [CPU]
    passed_over = [message.split()[2] for message in caplog.messages if "Provider" in message]
    assert passed_over == ["CUDAExecutionProvider:", "CoreMLExecutionProvider:"] * (
        len(options.get("providers", ())) > 1
    )


def test_mistakes_are_named(monkeypatch, tmp_path):
    mocks.use_only(monkeypatch, CUDA, tmp_path / "absent.so")
    with pytest.raises(DeviceError, match="driver is missing"):
        trivet.InferenceSession(dense(), providers=["CUDAExecutionProvider"])
    for options in {"providers": CPU}, {"providers": [3]}, {"providers": [CPU], "provider_options": [{}, {}]}:
        with pytest.raises(UsageError, match="providers"):
            trivet.InferenceSession(dense(), **options)
    with pytest.raises(InputError, match="no output 'z'"):
        trivet.InferenceSession(dense()).run(["z"], {"x": rows(2)})
