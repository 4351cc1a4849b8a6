"""One model's plans: taken from the cache where it has them, else compiled and put there.

The compiler proper is imported only on a miss, which keeps a warm load quick.
"""

from __future__ import annotations

import functools
import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from trivet.artifact import Artifact
from trivet.codegen import toolchain_for
from trivet.compiler import records
from trivet.compiler.cache import Cache
from trivet.frontend import Model
from trivet.runtime import Device
from trivet.targets import Target

if TYPE_CHECKING:
    from trivet.compiler.tuner import Tuning

_log = logging.getLogger("trivet")


class Builder:
    """Makes single-plan artifacts of a model for one target. Making a builder checks that the toolchain is there."""

    def __init__(self, model: Model, target: Target, precision: str | None) -> None:
        self._model, self._target, self._precision = model, target, precision
        self._toolchain = toolchain_for(target)
        self._cache = Cache()

    def build(self, shapes: Mapping[str, tuple[int, ...]]) -> Artifact:
        """The plan for these shapes, with the best schedules on record."""
        key = self._key(shapes)
        artifact = self._cache.get_artifact(key)
        if artifact is None:
            artifact = self._compile(shapes, None)
            self._cache.put_artifact(key, artifact)
        return artifact

    def tune(self, shapes: Mapping[str, tuple[int, ...]], device: Device, seconds: float) -> Artifact:
        """The same, after a search for better schedules on `device`."""
        from trivet.compiler.progress import tuning_progress
        from trivet.compiler.tuner import Tuning

        with tuning_progress(f"Tuning for {self._target.name} on {device.info}") as progress:
            artifact = self._compile(shapes, Tuning(device, seconds, progress))
        self._cache.put_artifact(self._key(shapes), artifact)  # Only now is the records' revision final.
        return artifact

    def _compile(self, shapes: Mapping[str, tuple[int, ...]], tuning: Tuning | None) -> Artifact:
        from trivet.compiler.pipeline import compile_plan

        _log.info("Compiling for %s.", self._target.name)
        return compile_plan(
            self._model,
            self._target,
            shapes,
            precision=self._precision,
            cache=self._cache,
            toolchain=self._toolchain,
            tuning=tuning,
        )

    def _key(self, shapes: Mapping[str, tuple[int, ...]]) -> str:
        """A digest of everything that decides the plan."""
        facts = (
            self._model.digest,
            sorted(shapes.items()),
            self._target.isa,
            self._precision,
            self._toolchain.identity,
            records.revision(self._cache, self._target),
            _source_fingerprint(),
        )
        return hashlib.sha256(repr(facts).encode()).hexdigest()


@functools.cache
def _source_fingerprint() -> str:
    """Trivet's own source: unlike a version number, it changes with every edit to the compiler."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*")):
        if path.suffix in (".py", ".c", ".h"):
            digest.update(path.read_bytes())
    return digest.hexdigest()
