"""A large file of weights is read a weight at a time, and none of those is kept."""

import os
import pickle
import tracemalloc

import numpy as np
import onnx
import pytest

import trivet
from tests.helpers.microsoft import Model, floats
from tests.helpers.packed import n_bits_weights
from trivet.compiler.cache import Cache
from trivet.compiler.frontend import large_files, read_model
from trivet.compiler.frontend.large_files import LargeFile
from trivet.compiler.pipeline import compile_plan, tasks_of
from trivet.errors import ModelError
from trivet.support import parallel
from trivet.targets import named


@pytest.fixture(autouse=True)
def _all_files_are_large(monkeypatch):
    monkeypatch.setattr(large_files, "LARGE_BYTES", 0)
    monkeypatch.setattr(parallel, "_PIECE", 20_000)


def saved(case, folder):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    onnx.save(model, path := folder / "model.onnx", save_as_external_data=True, location="weights", size_threshold=64)
    return path


def siblings():
    nodes = "f = Cast<to=1>(v); t = Transpose(f); a = MatMul(x, w); b = MatMul(x, t); y0 = Softmax(a); y1 = Softmax(b)"
    weights = dict(w=floats(256, 320, deviation=0.05), v=floats(264, 256, deviation=0.05).astype(np.float16))
    return Model(nodes, dict(x=(3, 256)), weights).at({})


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_it_may_be_deleted_once_loaded(precision, tmp_path):
    case = siblings()
    model = read_model(saved(case, tmp_path))
    (tmp_path / "weights").unlink()
    with trivet.load(model, "cpu", precision=precision) as session:
        case.check_outputs(session.run(case.feeds), precision)


def test_writing_into_it_is_an_error(tmp_path):
    model = read_model(saved(siblings(), tmp_path))
    (tmp_path / "weights").write_bytes(bytes(99))
    for each in model, pickle.loads(pickle.dumps(model)):
        with pytest.raises(ModelError, match="has changed since the model was loaded"):
            compile_plan(each, named("vulkan"), {"x": (3, 256)}, cache=Cache(tmp_path / "cache"))


def test_one_that_is_cut_short(tmp_path):
    path = saved(siblings(), tmp_path)
    os.truncate(tmp_path / "weights", 100_000)
    with pytest.raises(ModelError, match="cut short"):
        trivet.compile(path, "vulkan")


def test_its_digest_is_remembered_until_it_changes(tmp_path, monkeypatch):
    path, cache, hashed, sha256 = saved(siblings(), tmp_path), Cache(tmp_path / "cache"), [], LargeFile.sha256
    monkeypatch.setattr(LargeFile, "sha256", lambda file: hashed.append(file) or sha256(file))
    digest = read_model(path, cache).digest  # It is too new to be remembered.
    monkeypatch.setattr(large_files, "_SETTLED_SECONDS", -1)
    assert [read_model(path, cache).digest for _ in range(2)] == [digest] * 2
    assert len(hashed) == 2
    with (tmp_path / "weights").open("ab") as file:
        file.write(b"more")
    changed = read_model(path, cache).digest
    monkeypatch.setattr(large_files, "LARGE_BYTES", 1 << 40)
    assert digest != changed == read_model(path, cache).digest


def test_packing_keeps_nothing_but_its_results(tmp_path):
    layers = [n_bits_weights(1024, 1024, name=f"w{i}") for i in range(2)]
    nodes = "; ".join(f"x{i + 1} = {node.replace('(x', f'(x{i}')}" for i, (node, _) in enumerate(layers))
    weights = {name: x for _, each in layers for name, x in each.items()}
    model = read_model(saved(Model(f"{nodes}; y = Neg(x2)", dict(x0=(40, 1024)), weights).at({}), tmp_path))

    tracemalloc.start()
    try:
        graph = model.to_graph({"x0": (40, 1024)})
        packings = [x.contents for task in tasks_of(graph, named("vulkan"), None) for x in task.blocks if x.contents]
        assert sum(each.pack().nbytes for each in packings) == sum(x.nbytes for x in weights.values())
        arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in arrays.traces) < sum(x.nbytes for x in weights.values()) / 4  # Small scales.
