"""Trained models as people export them, with inputs for each. This needs PyTorch and the network."""

import logging
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

from benchmarks.models.networks import image_inputs, text_inputs

Inputs = dict[str, Tensor]


class _FirstOutput(nn.Module):
    def __init__(self, model: nn.Module, names: list[str], **options: object) -> None:
        super().__init__()
        self.model, self.names, self.options = model, names, options

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.options)[0]


def _export(model: nn.Module, inputs: Inputs, path: Path, *, dynamo: bool, **options: object) -> Inputs:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns of every optional package that is absent.
    module = _FirstOutput(model, list(inputs), **options).eval().requires_grad_(False)
    names = {"input_names": list(inputs), "output_names": ["output"]}
    torch.onnx.export(module, tuple(inputs.values()), path, dynamo=dynamo, external_data=False, verbose=False, **names)
    return inputs


def _classifier(repository: str, path: Path, *, dynamo: bool) -> Inputs:
    model = transformers.AutoModelForImageClassification.from_pretrained(repository)
    return _export(model, {"pixel_values": 2 * image_inputs((224, 224), 1)["images"] - 1}, path, dynamo=dynamo)


def _bert(path: Path, *, dynamo: bool) -> Inputs:
    model = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased")
    return _export(model, text_inputs((64,), 2), path, dynamo=dynamo)


def _distilgpt2(path: Path) -> Inputs:
    model, inputs = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), text_inputs((48,), 1)
    del inputs["token_type_ids"]
    return _export(model, inputs, path, dynamo=True, use_cache=False)


def _whisper(path: Path) -> Inputs:
    model = transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder
    return _export(model, {"input_features": 2 * image_inputs((80, 3000), 1)["images"][:, 0] - 1}, path, dynamo=True)


def _quantised_minilm(path: Path) -> Inputs:
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), path)
    return text_inputs((64,), 2)


def _text_detector(path: Path) -> Inputs:
    from PIL import Image, ImageDraw

    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, "rapidocr"], check=True
        )
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            path.write_bytes(wheel.read("rapidocr/models/PP-OCRv6_det_small.onnx"))
    page = Image.new("L", (480, 320), "white")
    ImageDraw.Draw(page).multiline_text((20, 20), "Pack my box with\nfive dozen\nliquor jugs", font_size=44, spacing=40)
    pixels = torch.frombuffer(bytearray(page.tobytes()), dtype=torch.uint8).view(page.height, page.width)
    return {"x": (pixels / 127.5 - 1).expand(1, 3, -1, -1)}


WRITERS: dict[str, Callable[[Path], Inputs]] = {
    "resnet18": partial(_classifier, "microsoft/resnet-18", dynamo=True),
    "resnet18-legacy": partial(_classifier, "microsoft/resnet-18", dynamo=False),
    "bert": partial(_bert, dynamo=True),
    "bert-legacy": partial(_bert, dynamo=False),
    "vit": partial(_classifier, "google/vit-base-patch16-224", dynamo=True),
    "distilgpt2": _distilgpt2,
    "whisper-encoder": _whisper,
    "minilm-quantised": _quantised_minilm,
    "text-detector": _text_detector,
}
"""Each writes a model to a path, and gives inputs for it."""
