"""What is measured, and where its files are. Every process imports this, so it imports no framework."""

import hashlib
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np

MODELS = ("resnet50", "bert", "yolov8n", "minilm", "lraspp", "matmul")
PRETRAINED = ("resnet50", "bert", "minilm")
MATMUL_SIZE = 4096

_RECIPE = ("cases.py", "export.py", "models.py", "lraspp.py", "yolo.py")


@dataclass(frozen=True)
class Case:
    """One model, with one set of weights, at one batch size."""

    name: str
    batch: int
    pretrained: bool
    root: Path

    @property
    def is_matmul(self) -> bool:
        """The one case that is no network: a single product, fp16 by itself, that shows a device's peak rate."""
        return self.name == "matmul"

    @property
    def precisions(self) -> tuple[str, ...]:
        """The model's own comes first."""
        return ("fp16",) if self.is_matmul else ("fp32", "fp16")

    def precision_option(self, precision: str) -> str | None:
        """What Trivet's `precision=` takes for it."""
        return None if precision == self.precisions[0] else precision

    @property
    def weights(self) -> str:
        return "pretrained" if self.pretrained else "seeded"

    @property
    def folder(self) -> Path:
        """Named after all that decides its contents, so that a stale export is never reused."""
        recipe = "".join(Path(__file__).with_name(name).read_text() for name in _RECIPE)
        digest = hashlib.sha256(f"{recipe}{version('torch')}".encode()).hexdigest()[:8]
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

    def feeds(self) -> dict[str, np.ndarray]:
        return dict(np.load(self.inputs))

    def expected(self) -> dict[str, np.ndarray]:
        return dict(np.load(self.reference))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.feeds().items()}
