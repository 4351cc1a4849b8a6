"""Each command either works on a model whose inputs and outputs are not all tensors of numbers, or says why not."""

import json

import ml_dtypes
import numpy as np
import pytest

from tests.helpers.served import Running, body_of, model
from tests.helpers.small_models import command, saved
from trivet import api
from trivet.errors import InputError, UsageError

X = np.float32([[0, 1, 0], [2, 1, 0]])
CLASSIFIER = model(
    "(float[n,3] x) => (string[n] label, float[n,3] scores, optional(float[n,3]) maybe)",
    "best = ArgMax<axis=1, keepdims=0>(x); label = Gather(classes, best); scores = Neg(x); maybe = Optional(x)",
    'string[3] classes = {"cat", "猫", "dog"}',
)
LISTS = model("(seq(float[n]) items) => (seq(float[n]) same)", "same = Identity(items)")


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    def run(line, status=0):
        outcome = command(capsys, *line.split())
        assert outcome.status == status, outcome.err
        return outcome.err if status else outcome.out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("trivet.cli.bench._ceilings", lambda *_: None)
    monkeypatch.setattr("trivet.cli.bench._WARM_UP_SECONDS", 1e-9)
    saved(CLASSIFIER, "m.onnx")
    saved(LISTS, "lists.onnx")
    np.save("x.npy", X)
    return run


def test_outputs_of_every_kind(cli):
    assert "optional(tensor(float))" in cli("inspect m.onnx --device cpu")
    cli("compile m.onnx -o m.trivet --target cpu --max-shape x=4,3")
    for source in "m.onnx", "m.trivet":
        assert "猫 cat" in cli(f"run {source} -i x.npy --device cpu")
        label, *_ = json.loads(cli(f"run {source} -i x.npy --device cpu --json"))["outputs"]
        assert label == {"name": "label", "dtype": "string", "shape": [2], "data": ["猫", "cat"]}
    cli("run m.onnx -i x.npy --device cpu -o out.npz")
    with np.load("out.npz") as outputs:
        np.testing.assert_equal(dict(outputs), {"label": ["猫", "cat"], "scores": -X, "maybe": X})
    assert "Throughput" in cli("bench m.onnx -i x.npy --device cpu --runs 1")
    assert json.loads(cli("verify m.onnx -i x.npy --device cpu --json"))["agrees"]


def test_a_job_writes_labels(cli, tmp_path):
    (tmp_path / "in").mkdir()
    for number, row in enumerate(X):
        np.save(f"in/{number}.npy", row)
    cli("batch m.onnx in out --device cpu")
    for number, label in enumerate(["猫", "cat"]):
        with np.load(f"out/{number}.npy.npz") as outputs:
            np.testing.assert_equal(dict(outputs), {"label": label, "scores": -X[number], "maybe": X[number]})


def test_only_some_outputs(cli):
    saved(model("(float[2,3] x, float[2] z) => (float[2,3] a, float[2] b)", "a = Neg(x); b = Frob(z)"), "two.onnx")
    assert "Frob (1 node)" in cli("run two.onnx --device cpu", 2)
    for name in "run", "verify":
        outputs = json.loads(cli(f"{name} two.onnx --only a -i x.npy --device cpu --json"))["outputs"]
        assert [output["name"] for output in outputs] == ["a"]


def test_no_file_gives_a_sequence(cli):
    assert "seq(tensor(float))" in cli("inspect lists.onnx --shape items=2,5 --device cpu")
    for line in "run lists.onnx", "bench lists.onnx", "verify lists.onnx", "batch lists.onnx . out":
        assert "'items' has the type seq(tensor(float))" in cli(line, 2)
    with pytest.raises(InputError, match="'items' has the type seq"), Running(LISTS):
        pass


def test_the_server_gives_labels_as_bytes():
    with pytest.raises(UsageError, match=r"'maybe' has the type optional.*--only"), Running(CLASSIFIER):
        pass
    with Running(api.read(CLASSIFIER, ["label"])) as server:
        assert server.get("/v2/models/m")[1]["outputs"] == [{"name": "label", "datatype": "BYTES", "shape": [-1]}]
        assert server.get("/v2/models/m/config")[1]["output"][0]["data_type"] == "TYPE_STRING"
        assert server.post(body_of(x=X))[1]["outputs"][0]["data"] == ["猫", "cat"]
        _, binary = server.post(json.dumps(json.loads(body_of(x=X)) | {"parameters": {"binary_data_output": True}}))
        assert binary.endswith("\3\0\0\0猫\3\0\0\0cat".encode())


def test_maps_become_a_column_for_each_key(cli):
    proto = model(
        "(float[n,3] x) => (seq(map(int64, float)) p)", "p = ai.onnx.ml.ZipMap<classlabels_int64s=[7,-1,3]>(x)"
    )
    proto.opset_import.add(domain="ai.onnx.ml", version=1)
    cli(f"compile {saved(proto, 'zip.onnx')} -o zip.trivet --target cpu --max-shape x=4,3")
    cli("run zip.trivet -i x.npy --device cpu -o out.npz")
    with np.load("out.npz") as outputs:
        np.testing.assert_equal(dict(outputs), {"p/7": X[:, 0], "p/-1": X[:, 1], "p/3": X[:, 2]})
    report = json.loads(cli("verify zip.onnx -i x.npy --device cpu --json"))
    assert (report["agrees"], len(report["outputs"])) == (True, 3)
    with Running("zip.trivet") as server:
        assert server.get("/v2/models/m")[1]["outputs"][0]["parameters"] == {"keys": [7, -1, 3]}
        assert server.post(body_of(x=X))[1]["outputs"][0]["data"] == X.ravel().tolist()


def test_narrow_types_go_through_files_as_bytes(cli):
    saved(model("(bfloat16[3] x) => (float8e5m2[3] y)", "y = Cast<to=19>(x)"), "to.onnx")
    saved(model("(float8e5m2[3] y) => (float[3] z)", "z = Cast<to=1>(y)"), "back.onnx")
    np.save("x.npy", np.array([1, -3, 9], ml_dtypes.bfloat16))
    cli("run to.onnx -i x.npy -o y.npz --device cpu")
    assert json.loads(cli("run back.onnx -i y.npz --json --device cpu"))["outputs"][0]["data"] == [1, -3, 8]
