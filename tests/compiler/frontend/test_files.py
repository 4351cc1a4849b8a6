"""Files that are not good models end a command with status 2 and their cause. Odd names are just names."""

import os
import pickle

import numpy as np
import onnx
import pytest
import safetensors.numpy

import trivet
from tests.helpers.oracle import FP32_ERROR, Case, assert_close
from tests.helpers.text_models import text_model
from trivet.cli import main
from trivet.compiler.frontend import read_model
from trivet.errors import ModelError


@pytest.fixture
def refused(tmp_path, capsys):
    """Gives the error of a command on model.onnx, after writing that if asked."""

    def run(data=None, command=("run", "--device", "cpu")):
        if data is not None:
            (tmp_path / "model.onnx").write_bytes(data if isinstance(data, bytes) else data.SerializeToString())
        with pytest.raises(SystemExit) as ended:
            main([*command, str(tmp_path / "model.onnx")])
        message = capsys.readouterr().err
        assert ended.value.code == 2, message
        return message

    return run


@pytest.fixture
def external(tmp_path):
    case, path = Case("y = MatMul(x, w)", dict(x=(2, 40)), dict(w=(40, 30))), tmp_path / "model.onnx"
    onnx.save(case.model, path, save_as_external_data=True, location="weights.data")
    return case, path, tmp_path / "weights.data"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"\x08\x08\x3a\xff\x7f", "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04 checkpoint", "PyTorch checkpoint"),
        (pickle.dumps({"weight": [1.0]}, 2), "PyTorch checkpoint"),
        (safetensors.numpy.save({"weight": np.ones(2)}), "safetensors"),
        (b"\n<!DOCTYPE html>", "web page"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_not_models(refused, data, cause):
    assert cause in refused(data)


def test_a_model_that_is_cut_short_anywhere():
    data = Case("y = Add(x, w)", dict(x=(3,)), dict(w=(3,))).model.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(ModelError, match=r"cut short|is empty"):
            read_model(data[:length])


def test_damage_to_any_byte_gives_a_graph_or_a_clear_error():
    nodes = "a = Conv<pads=[1,1]>(x, w); b = Reshape(a, s); y = Softmax<axis=0>(b)"
    data = Case(nodes, dict(x=(1, 1, 4)), dict(w=(1, 1, 3), s=[2, 2])).model.SerializeToString()
    refusals = 0
    for position in range(len(data)):
        for flip in 1, 8, 0x80:
            try:
                model = read_model(data[:position] + bytes([data[position] ^ flip]) + data[position + 1 :])
                model.to_graph({x.name: tuple(n if isinstance(n, int) else 1 for n in x.shape) for x in model.inputs})
            except trivet.TrivetError:
                refusals += 1
    assert refusals > len(data)


HUGE = "s = Constant<value_ints=[3000000, 3000000]>()"


@pytest.mark.parametrize(
    ("inputs", "body", "cause"),
    [
        ("float[2] x", "a = Add(x, y) y = Relu(a)", "cycle"),
        ("float[2,3] x, float[4] z", "y = Add(x, z)", "[2, 3] and [4] do not broadcast"),
        ("float[3000000,3000000] x", "y = Relu(x)", "memory"),
        ("float[1] x", f"{HUGE} y = Expand(x, s)", "memory"),
        ("float[1] x", f"{HUGE} y = ConstantOfShape(s)", "memory"),
        ("float[1] x", f"{HUGE} a = Expand(x, s) b = Softmax(a) y = ReduceSum(b)", "memory"),
        ("float[1] x", "n = Constant<value_float=1e13>() o = Constant<value_float=1.0>() y = Range(o, n, o)", "memory"),
    ],
)
def test_graphs_that_cannot_run(refused, inputs, body, cause):
    assert cause in refused(text_model(f"({inputs}) => (float[?,?] y)", body))


@pytest.mark.parametrize("dims", [[1 << 40], [1 << 62, 1 << 62], [-1], [4]])
def test_a_weight_whose_shape_does_not_fit_its_data(refused, dims):
    model = Case("y = Add(x, w)", dict(x=(3,)), dict(w=(3,))).model
    model.graph.initializer[0].dims[:] = dims
    assert "does not fit its shape" in refused(model)


def test_external_data_is_read_and_is_part_of_the_cache_key(external):
    case, path, data = external
    assert_close(trivet.load(path, "cpu").run(case.feeds)["y"], case.expected["y"], FP32_ERROR)
    (-np.fromfile(data, np.float32)).tofile(data)
    assert_close(trivet.load(path, "cpu").run(case.feeds)["y"], -case.expected["y"], FP32_ERROR)


def test_external_data_that_is_unusable(external, refused):
    _, path, data = external
    with pytest.raises(ModelError, match="Give its path"):
        read_model(path.read_bytes())
    os.truncate(data, data.stat().st_size - 4)
    assert "'w' is cut short" in refused()
    os.truncate(data, 1 << 43)  # Sparse.
    assert "more than this machine's memory" in refused()
    data.unlink()
    assert "weights.data: No such file or directory. It holds the model's weights" in refused()
    os.mkfifo(data)
    assert "is not a file" in refused()


@pytest.mark.parametrize("location", ["../weights.data", "/weights.data", "a/../../weights.data", ""])
def test_external_data_must_lie_in_the_models_folder(external, refused, location):
    model = onnx.load(external[1], load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    assert "outside the model's folder" in refused(model)


def test_external_data_may_link_only_to_the_folder_that_the_model_links_to(external, refused, tmp_path_factory):
    case, path, data = external
    blobs = tmp_path_factory.mktemp("blobs")
    data.symlink_to(data.rename(blobs / "1"))
    assert "outside the model's folder" in refused()
    path.symlink_to(path.rename(blobs / "2"))
    assert_close(trivet.load(path, "cpu").run(case.feeds)["y"], case.expected["y"], FP32_ERROR)


def test_names_in_any_script_with_quotes_and_newlines(tmp_path):
    case = Case("t = MatMul(x, w); y = Relu(t)", dict(x=(2, 40)), dict(w=(40, 30)))
    names = {"x": 'вход "1"\n', "w": "وزن\\", "t": "*/ %s {0}\0", "y": "出力'🙂\r\n"}
    graph = case.model.graph
    for value in (*graph.input, *graph.initializer, *graph.output):
        value.name = names[value.name]
    for node in graph.node:
        node.input[:], node.output[:] = [names[name] for name in node.input], [names[node.output[0]]]
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = '批\n"'
    path, feeds = tmp_path / 'модель "1".onnx', {names["x"]: case.feeds["x"]}
    onnx.save(case.model, path, save_as_external_data=True, location="重み 1.data")
    trivet.compile(path, "cpu", shapes={names["x"]: (2, 40)}).save(tmp_path / "m.trivet")
    for source in path, path, tmp_path / "m.trivet":  # Compiled, cached, and from an artifact.
        assert_close(trivet.load(source, "cpu").run(feeds)[names["y"]], case.expected["y"], FP32_ERROR)
