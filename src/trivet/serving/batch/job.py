"""What a job's processes tell each other."""

from __future__ import annotations

import hashlib
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from trivet.errors import DeviceError
from trivet.inputs import Feeds, Preprocessing
from trivet.runtime.artifact import Artifact
from trivet.runtime.signature import Shapes
from trivet.serving.batch.samples import InputFormat

if TYPE_CHECKING:
    from trivet.compiler.frontend import Model

STATE_FOLDER = ".trivet"
"""The job's own folder among its outputs. Hidden files are never inputs, so no output can have this name."""


@dataclass(frozen=True)
class BatchJob:
    """All that a worker needs to know. The paths are absolute, and must be the same on every machine."""

    model: str
    digest: str
    precision: str | None
    keep_fp32: tuple[str, ...]
    quantize: str | None  # The digest depends on it.
    max_shapes: Shapes | None
    input_format: InputFormat
    values: Feeds  # Inputs that are the same for every file.
    preprocessing: Preprocessing
    inputs: Path
    outputs: Path
    batch_size: int
    timeout: float  # Seconds without progress, after which a device worker counts as lost.
    run: str = field(default_factory=lambda: os.urandom(8).hex())

    @property
    def scratch(self) -> Path:
        """Where this run's outputs are written before they are moved into place."""
        return self.outputs / STATE_FOLDER / "scratch" / self.run


class FileTask(NamedTuple):
    """One file to be done."""

    name: str  # Relative to the folder of inputs.
    size: int
    stamp: str  # The input's size and times, from before it was read.
    recipe: str  # The digest of the model and the options: see `recipe_of`.
    owned: bool  # The journal says that the job wrote what is at the output's path.
    problem: str  # Why it can't be done, if that is known already.


@dataclass
class ChunkReport:
    """The result of a chunk of tasks."""

    written: dict[str, str] = field(default_factory=dict)  # The stamp of each output, by its input's name.
    failed: dict[str, str] = field(default_factory=dict)  # The reason, by the input's name.
    cut: dict[str, str] = field(default_factory=dict)  # What was left out of each text that is too long.
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    notices: list[str] = field(default_factory=list)


class WorkerLostError(DeviceError):
    """A process or a device failed in the middle of its work. A fresh one may succeed."""


def digest_of(source: Model | Artifact, path: str) -> str:
    """The model's SHA-256. It covers the weights, including those in external data."""
    if not isinstance(source, Artifact):
        return source.digest
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
