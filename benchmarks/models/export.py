"""Turns a case into files: its ONNX model, its inputs, and the reference's outputs for them."""

import contextlib
import copy
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from torch import nn

from benchmarks.models.cases import Case
from benchmarks.models.check import Arrays, require_dependence
from benchmarks.models.files import Files
from benchmarks.models.graphs import write_graph
from benchmarks.models.networks import NETWORKS
from benchmarks.models.reference import onnx_runtime
from trivet.runtime.host import cores

_THREADS = min(cores(), 4)  # Other cases want the rest.


def export(case: Case, files: Files) -> None:
    with _draft(files) as draft:
        feeds, outputs = (_write_network if case.is_network else write_graph)(case, draft.model)
        np.savez(draft.inputs, **feeds)
        np.savez(draft.reference, **outputs)
    torch.cuda.empty_cache()


def export_model(case: Case, files: Files, axes: Mapping[int, str] | None = None) -> None:
    """Write the model alone, with any symbolic axes in every input."""
    with _draft(files) as draft:
        _write_model(case, draft.model, axes)


@contextlib.contextmanager
def _draft(files: Files) -> Iterator[Files]:
    """The folder appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=files.folder.parent) as temporary:
        draft = Files(Path(temporary) / "case")
        draft.folder.mkdir()
        yield draft
        draft.folder.rename(files.folder)


def _write_model(case: Case, path: Path, axes: Mapping[int, str] | None = None) -> nn.Module:
    torch.set_num_threads(_THREADS)
    network = NETWORKS[case.model]
    module, inputs = network.build(case, dynamic=bool(axes)), network.inputs(case)
    names = {"input_names": list(inputs), "output_names": list(network.outputs)}
    dynamic_shapes = axes and [dict(axes) for _ in inputs]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns of every optional package that is absent.
    # The exporter may leave its fake tensors in a module's attributes.
    torch.onnx.export(
        copy.deepcopy(module), tuple(inputs.values()), path, dynamic_shapes=dynamic_shapes, verbose=False, **names
    )
    return module


def _pytorch(module: nn.Module, outputs: Sequence[str]) -> Callable[[Arrays], Arrays]:
    """In true fp32, and on a GPU if there is one: some of these networks would take a CPU's core a minute."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    device, (name,) = "cuda" if torch.cuda.is_available() else "cpu", outputs
    module = module.to(device)
    return lambda feeds: {name: module(*(torch.tensor(x, device=device) for x in feeds.values())).cpu().numpy()}


def _write_network(case: Case, path: Path) -> tuple[Arrays, Arrays]:
    network = NETWORKS[case.model]
    if case.pretrained and network.onnx_repository:
        shutil.copyfile(hf_hub_download(network.onnx_repository, "onnx/model.onnx"), path)
        reference = onnx_runtime(path, _THREADS)
    else:
        module = _write_model(case, path)
        reference = _pytorch(module, network.outputs) if case.is_architecture else onnx_runtime(path, _THREADS)

    def evaluate(seed: int) -> tuple[Arrays, Arrays]:
        feeds = {name: tensor.numpy() for name, tensor in network.inputs(case, seed).items()}
        return feeds, reference(feeds)

    feeds, outputs = evaluate(seed=1)
    if case.batch > 1:  # It holds the outputs for other inputs already.
        require_dependence(outputs, {name: np.roll(array, 1, axis=0) for name, array in outputs.items()})
    else:
        require_dependence(outputs, evaluate(seed=2)[1])
    return feeds, outputs
