"""Detectors with seeded weights, calibrated so that they find much in a picture and nothing in a blank one."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchvision
from torch import Tensor, nn
from torchvision.models import detection

from benchmarks.models import yolo
from benchmarks.models.networks import image_inputs, seed_weights

CANDIDATES = 1000
"""How many boxes of the first picture pass the threshold on scores. Under a softmax, somewhat fewer do."""

_PICTURES = 4
_CONFIDENCE, _OVERLAP, _MOST_DETECTIONS = 0.25, 0.7, 300
_BLANK_MARGIN = 3  # How far below the threshold a blank picture's greatest logit lies.


class Suppressed(nn.Module):
    """YOLO's predictions for one picture as 300 rows of a box's corners, its score and its class, padded with zeros."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        centres, sides, scores = self.network(images)[0].T.split([2, 2, yolo.CLASSES], dim=1)
        scores, labels = scores.max(dim=1, keepdim=True)
        rows = torch.cat([centres - sides / 2, centres + sides / 2, scores, labels.float()], dim=1)
        rows = rows[scores[:, 0] > _CONFIDENCE]
        apart = rows[:, :4] / 4096 + rows[:, 5:]  # Boxes of different classes never meet.
        rows = rows[torchvision.ops.nms(apart, rows[:, 4], _OVERLAP)[:_MOST_DETECTIONS]]
        return nn.functional.pad(rows, (0, 0, 0, _MOST_DETECTIONS - rows.shape[0]))[None]


def _pictures(size: tuple[int, int]) -> Tensor:
    """The last is blank."""
    torch.manual_seed(1)
    return torch.cat([image_inputs(size, _PICTURES)["images"], torch.full((1, 3, *size), 0.5)])


def _calibrate(
    network: nn.Module,
    pictures: Tensor,
    classifiers: Sequence[nn.Module],
    classes: int,
    threshold: float,
    *,
    softmax: bool = True,
) -> None:
    """Seed the weights, take BatchNorm's statistics from the pictures, and scale the logits of the last layers.

    Class 0 is never found. Under a softmax it is the background, and otherwise it has a score of nearly zero.
    """
    torch.manual_seed(0)
    seed_weights(network.eval())
    for layer in network.modules():
        if isinstance(layer, torchvision.models.resnet.Bottleneck):  # A trained block adds only a little to its input.
            layer.bn3.weight *= 0.3
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1.0
    network(pictures[:-1])
    network.eval()

    logits: dict[nn.Module, list[Tensor]] = {layer: [] for layer in classifiers}
    hooks = [x.register_forward_hook(lambda x, _, y: logits[x].append(y.movedim(1, -1).flatten(0, -2))) for x in logits]
    network(pictures[:1])
    network(pictures[-1:])
    for hook in hooks:
        hook.remove()
    excess = torch.cat([(first - blank.amax(0)).reshape(-1, classes) for first, blank in logits.values()])
    excess = excess[:, 1:].amax(1)
    wanted = min(CANDIDATES, int((excess > 0).sum()) // 2)
    gain = _BLANK_MARGIN / excess.topk(wanted + 1).values[-2:].mean()
    for layer, (_, blank) in logits.items():
        layer.weight *= gain
        layer.bias.copy_((layer.bias - blank.amax(0)) * gain + math.log(threshold / (1 - threshold)) - _BLANK_MARGIN)
        layer.weight[::classes] = 0
        layer.bias[::classes] = 0 if softmax else -20


def _export(network: nn.Module, example: Tensor, path: Path, outputs: Sequence[str]) -> None:
    torch.onnx.export(
        network.eval(), (example,), path, dynamo=False, opset_version=17, input_names=["images"], output_names=outputs
    )


def _yolo(folder: Path) -> Tensor:
    network, pictures = yolo.YoloV8n(640, 640), _pictures((640, 640))
    classifiers = [branch[-1] for branch in network.head.classes]
    _calibrate(network, pictures, classifiers, yolo.CLASSES, _CONFIDENCE, softmax=False)
    _export(Suppressed(network), pictures[:1], folder / "model.onnx", ["detections"])
    _export(network, pictures[:1], folder / "bare.onnx", ["predictions"])
    return pictures


def _ultralytics(folder: Path) -> Tensor:
    """The same network through Ultralytics' own exporter, with and without `nms=True`."""
    from ultralytics import YOLO

    model, pictures = YOLO("yolov8n.yaml"), _pictures((640, 640))
    head = model.model.model[-1]
    distances = head.dfl.conv.weight.clone()
    _calibrate(model.model, pictures, [branch[-1] for branch in head.cv3], yolo.CLASSES, _CONFIDENCE, softmax=False)
    head.dfl.conv.weight.copy_(distances)
    model.model.pt_path = folder / "exported.pt"
    for name, nms in ("model", True), ("bare", None):
        Path(model.export(format="onnx", nms=nms, simplify=False, conf=_CONFIDENCE)).rename(folder / f"{name}.onnx")
    return pictures


def _ssdlite(folder: Path) -> Tensor:
    network = detection.ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None)
    pictures, heads = _pictures((320, 320)), network.head.classification_head
    _calibrate(network, pictures, [x[-1] for x in heads.module_list], heads.num_columns, network.score_thresh)
    _export(network, pictures[:1], folder / "model.onnx", ["boxes", "scores", "labels"])
    return pictures


def _faster_rcnn(make: Callable[..., nn.Module], folder: Path) -> Tensor:
    """It doubles the pictures. At other scales ONNX Runtime's Resize is off by 1e-5, which moves scores by 1e-3."""
    network, pictures = make(weights=None, weights_backbone=None), _pictures((400, 528))
    classifier = network.roi_heads.box_predictor.cls_score
    _calibrate(network, pictures, [classifier], classifier.out_features, network.roi_heads.score_thresh)
    _export(network, pictures[:1], folder / "model.onnx", ["boxes", "labels", "scores"])
    return pictures


_WRITERS = {
    "yolo": _yolo,
    "ultralytics": _ultralytics,
    "ssdlite": _ssdlite,
    "faster_rcnn": partial(_faster_rcnn, detection.fasterrcnn_mobilenet_v3_large_fpn),
    "faster_rcnn_resnet50": partial(_faster_rcnn, detection.fasterrcnn_resnet50_fpn),
}


@torch.no_grad()
def write(name: str, folder: Path) -> None:
    """`model.onnx`, and last `pictures.npy`. If its suppression can be left out, `bare.onnx` is without it."""
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "pictures.npy", _WRITERS[name](folder).numpy())
