"""Trivet's caches. Untuned and tuned plans are kept apart, since every compilation replays its cache's records."""

import json
import os
import shutil
from pathlib import Path

from benchmarks.models.cases import Case
from trivet.runtime.device import DeviceInfo
from trivet.support.files import atomic_write


class Caches:
    """Those of one case and device. No other case's tuning changes them, so a cached plan stays valid."""

    def __init__(self, root: Path, case: Case, device: DeviceInfo) -> None:
        self._untuned = root / "untuned" / case.stem
        self._tuned = root / "tuned" / f"{case.stem}-{device.targets[0].isa}"
        self._ledger = self._tuned / "seconds.json"

    def use(self, *, tuned: bool) -> None:
        os.environ["TRIVET_CACHE"] = str(self._tuned if tuned else self._untuned)

    def tuned_seconds(self) -> dict[str, float]:
        """By precision, how long the searches whose records are here took in all."""
        return json.loads(self._ledger.read_text()) if self._ledger.exists() else {}

    def share_default_kernels(self) -> None:
        """A search starts from the default kernels, which the untuned cache holds already."""
        shutil.copytree(self._untuned, self._tuned, ignore=shutil.ignore_patterns("artifact"), dirs_exist_ok=True)

    def add_tuning(self, precision: str, seconds: float) -> None:
        spent = self.tuned_seconds()
        with atomic_write(self._ledger) as file:
            file.write(json.dumps(spent | {precision: spent.get(precision, 0) + seconds}).encode())
