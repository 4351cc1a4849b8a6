"""Turns a case into files: its ONNX model, its inputs, and the reference's outputs for them."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper

from benchmarks.cases import MATMUL_SIZE, Case
from benchmarks.check import Arrays, require_dependence
from benchmarks.models import NETWORKS


def prepare(case: Case, threads: int) -> None:
    """Write the case's folder, which appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=case.root) as temporary:
        draft = Path(temporary) / "case"
        draft.mkdir()
        model = draft / case.model.name
        feeds, outputs = _matmul(model) if case.is_matmul else _network(case, model, threads)
        np.savez(draft / case.inputs.name, **feeds)
        np.savez(draft / case.reference.name, **outputs)
        draft.rename(case.folder)


def _network(case: Case, path: Path, threads: int) -> tuple[Arrays, Arrays]:
    torch.set_num_threads(threads)
    network = NETWORKS[case.name]
    if case.pretrained and network.onnx_repository:
        shutil.copyfile(hf_hub_download(network.onnx_repository, "onnx/model.onnx"), path)
    else:
        inputs = network.inputs(case.batch)
        names = {"input_names": list(inputs), "output_names": list(network.outputs)}
        module = network.build(pretrained=case.pretrained)
        torch.onnx.export(module, tuple(inputs.values()), path, verbose=False, **names)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def evaluate(seed: int) -> tuple[Arrays, Arrays]:
        feeds = {name: tensor.numpy() for name, tensor in network.inputs(case.batch, seed).items()}
        return feeds, dict(zip(network.outputs, session.run(network.outputs, feeds), strict=True))

    feeds, outputs = evaluate(seed=1)
    _, other_outputs = evaluate(seed=2)
    require_dependence(outputs, other_outputs)
    return feeds, outputs


def _matmul(path: Path) -> tuple[Arrays, Arrays]:
    """The data is random because a GPU multiplies zeros with less power, and so faster."""
    shape = (MATMUL_SIZE, MATMUL_SIZE)
    random = np.random.default_rng(0)
    a, b = (random.normal(0, scale, shape).astype(np.float16) for scale in (1, MATMUL_SIZE**-0.5))
    first, product = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT16, shape) for name in ("a", "product"))
    node = helper.make_node("MatMul", ["a", "b"], ["product"])
    graph = helper.make_graph([node], "matmul", [first], [product], [numpy_helper.from_array(b, "b")])
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)]), path)
    return {"a": a}, {"product": a.astype(np.float32) @ b.astype(np.float32)}
