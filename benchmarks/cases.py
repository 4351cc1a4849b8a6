"""Turns a network into files: its ONNX export, its inputs, and ONNX Runtime's outputs for them."""

import hashlib
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download

from benchmarks import check, models, yolo


@dataclass(frozen=True)
class Case:
    """One network, with one set of weights, at one batch size."""

    name: str
    batch: int
    pretrained: bool
    root: Path

    @property
    def network(self) -> models.Network:
        return models.NETWORKS[self.name]

    @property
    def weights(self) -> str:
        return "pretrained" if self.pretrained else "seeded"

    @property
    def folder(self) -> Path:
        """Named after all that decides its contents, so that a stale export is never reused."""
        recipe = "".join(Path(file).read_text() for file in (models.__file__, yolo.__file__, __file__))
        digest = hashlib.sha256(f"{recipe}{torch.__version__}".encode()).hexdigest()[:8]
        return self.root / f"{self.name}-{self.weights}-{self.batch}-{digest}"

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def inputs(self) -> Path:
        return self.folder / "inputs.npz"

    @property
    def reference(self) -> Path:
        return self.folder / "reference.npz"

    def module(self) -> torch.nn.Module:
        return self.network.build(pretrained=self.pretrained)


def prepare(case: Case, threads: int) -> None:
    """Write the case's folder, which appears whole or not at all."""
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory(dir=case.root) as temporary:
        draft = Path(temporary) / "case"
        draft.mkdir()
        _export(case, draft / case.model.name)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(draft / case.model.name, options, providers=["CPUExecutionProvider"])

        def evaluate(seed: int) -> tuple[check.Arrays, check.Arrays]:
            feeds = {name: tensor.numpy() for name, tensor in case.network.inputs(case.batch, seed).items()}
            return feeds, dict(zip(case.network.outputs, session.run(case.network.outputs, feeds), strict=True))

        feeds, outputs = evaluate(seed=1)
        _, other_outputs = evaluate(seed=2)
        check.require_dependence(outputs, other_outputs)
        np.savez(draft / case.inputs.name, **feeds)
        np.savez(draft / case.reference.name, **outputs)
        draft.rename(case.folder)


def _export(case: Case, path: Path) -> None:
    network = case.network
    if case.pretrained and network.onnx_repository:
        shutil.copyfile(hf_hub_download(network.onnx_repository, "onnx/model.onnx"), path)
        return
    inputs = network.inputs(case.batch)
    names = {"input_names": list(inputs), "output_names": list(network.outputs)}
    torch.onnx.export(case.module(), tuple(inputs.values()), path, verbose=False, **names)
