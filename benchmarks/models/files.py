"""Where a case's model, inputs and expected outputs are kept."""

import functools
import hashlib
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
from ml_dtypes import float8_e4m3fn

from benchmarks.models.cases import Case
from benchmarks.models.check import Arrays

_RECIPE = ("export.py", "graphs.py", "networks.py", "lraspp.py", "yolo.py", "architectures/*.py")


@dataclass(frozen=True)
class Files:
    folder: Path

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def inputs(self) -> Path:
        return self.folder / "inputs.npz"

    @property
    def reference(self) -> Path:
        return self.folder / "reference.npz"

    def feeds(self) -> Arrays:
        return _arrays(self.inputs)

    def expected(self) -> Arrays:
        return _arrays(self.reference)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.feeds().items()}


def files_of(case: Case, root: Path) -> Files:
    """The folder is named after all that decides its contents, so that a stale export is never reused."""
    recipe = "".join(path.read_text() for name in _RECIPE for path in sorted(Path(__file__).parent.glob(name)))
    digest = hashlib.sha256(f"{recipe}{case}{version('torch')}".encode()).hexdigest()[:8]
    return Files(root / f"{case.stem}-{case.weights}-{digest}")


@functools.cache
def _arrays(path: Path) -> Arrays:
    """NumPy stores fp8 as plain bytes."""
    return {name: x.view(float8_e4m3fn) if x.dtype.kind == "V" else x for name, x in np.load(path).items()}
