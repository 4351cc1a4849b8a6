"""Turns a case into files: its ONNX model, its inputs, and the reference's outputs for them."""

import logging
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download

from benchmarks.models.cases import Case
from benchmarks.models.check import Arrays, require_dependence
from benchmarks.models.files import Files
from benchmarks.models.graphs import write_graph
from benchmarks.models.networks import NETWORKS
from trivet.runtime.host import cores


def export(case: Case, files: Files) -> None:
    """Write the case's folder, which appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=files.folder.parent) as temporary:
        draft = Files(Path(temporary) / "case")
        draft.folder.mkdir()
        feeds, outputs = (_write_network if case.is_network else write_graph)(case, draft.model)
        np.savez(draft.inputs, **feeds)
        np.savez(draft.reference, **outputs)
        draft.folder.rename(files.folder)


def _write_network(case: Case, path: Path) -> tuple[Arrays, Arrays]:
    threads = min(cores(), 4)  # Other cases want the rest.
    torch.set_num_threads(threads)
    network = NETWORKS[case.model]
    if case.pretrained and network.onnx_repository:
        shutil.copyfile(hf_hub_download(network.onnx_repository, "onnx/model.onnx"), path)
    else:
        inputs = network.inputs(case)
        names = {"input_names": list(inputs), "output_names": list(network.outputs)}
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns of every optional package that is absent.
        torch.onnx.export(network.build(case), tuple(inputs.values()), path, verbose=False, **names)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def evaluate(seed: int) -> tuple[Arrays, Arrays]:
        feeds = {name: tensor.numpy() for name, tensor in network.inputs(case, seed).items()}
        return feeds, dict(zip(network.outputs, session.run(network.outputs, feeds), strict=True))

    feeds, outputs = evaluate(seed=1)
    if case.batch > 1:  # It holds the outputs for other inputs already.
        require_dependence(outputs, {name: np.roll(array, 1, axis=0) for name, array in outputs.items()})
    else:
        require_dependence(outputs, evaluate(seed=2)[1])
    return feeds, outputs
