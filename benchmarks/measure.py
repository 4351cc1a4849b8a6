"""Checks, then times, one case. Whatever fails its check is not timed."""

import argparse
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import trivet
from benchmarks import check
from benchmarks.cases import Case
from benchmarks.peers import peers_for
from benchmarks.results import Entry, Result
from benchmarks.startup import startup_seconds
from benchmarks.timing import Contender, race
from trivet import api
from trivet.runtime.device import DeviceInfo

_PRECISION_OPTION = {"fp32": None, "fp16": "fp16"}  # The models' own type is fp32.


def measure(case: Case, device: DeviceInfo, options: argparse.Namespace) -> Result:
    """Call this in a process of its own: it sets TRIVET_CACHE, and leaves its sessions open."""
    with tempfile.TemporaryDirectory() as scratch:
        # A cache in use may hold tuning records, which the untuned sessions would replay.
        os.environ["TRIVET_CACHE"] = scratch
        trial = _Trial(case, device, options.precision)
        for precision in check.TOLERANCES:
            trial.add_trivet(precision, tune=0, save=options.save)
        if options.tune:
            trial.add_trivet(options.precision, tune=options.tune, save=options.save)
        if not options.check_only:
            trial.add_peers(torch_compile=options.torch_compile)
            trial.time()
            if device.backend == "cpu":
                trial.time_startup(Path(scratch))
        return trial.result


class _Trial:
    def __init__(self, case: Case, device: DeviceInfo, timed_precision: str) -> None:
        self.case, self.device, self.timed_precision = case, device, timed_precision
        self.feeds, self.reference = dict(np.load(case.inputs)), dict(np.load(case.reference))
        self.shapes = {name: array.shape for name, array in self.feeds.items()}
        self.result = Result(case.name, case.weights, case.batch)
        self.passed: list[tuple[Entry, Contender]] = []

    def add_trivet(self, precision: str, *, tune: float, save: Path | None) -> None:
        name = "Trivet, tuned" if tune else "Trivet"
        with self.result.attempt(f"{name}, {precision}"):
            option = _PRECISION_OPTION[precision]
            session = trivet.load(
                self.case.model, device=self.device.name, precision=option, tune=tune, shapes=self.shapes
            )
            executable = session.executable(self.shapes)
            if save:  # Before the first run: a model that crashes is the one most wanted for a sanitizer.
                shutil.copyfile(self.case.inputs, save / f"{self.case.name}.npz")
                self._save(save / f"{self.case.name}-{precision}{'-tuned' if tune else ''}.trivet", precision)
            run = partial(executable.run, self.feeds)
            # Like its peers: host array to host array on the CPU, and with the data in place on a GPU.
            contender = Contender(run(), run if self.device.backend == "cpu" else executable.time)
            plan = executable.plan
            entry = self._check(
                name,
                precision,
                contender,
                launches=len(plan.launches),
                arena_bytes=plan.arena_bytes,
                live_bytes=plan.live_bytes,
            )
            if precision == self.timed_precision:
                self.passed.append((entry, contender))

    def add_peers(self, *, torch_compile: bool) -> None:
        for peer in peers_for(self.device.name, self.timed_precision, torch_compile=torch_compile):
            with self.result.attempt(peer.name):
                contender = peer.start(self.case)
                self.passed.append((self._check(peer.name, peer.precision, contender), contender))

    def time(self) -> None:
        with self.result.attempt("timing"):
            latencies = race([contender for _, contender in self.passed])
            for (entry, _), latency in zip(self.passed, latencies, strict=True):
                entry.latency_ms = latency

    def time_startup(self, scratch: Path) -> None:
        with self.result.attempt("startup"):
            artifact = scratch / "model.trivet"
            self._save(artifact, self.timed_precision)
            self.result.startup_seconds = startup_seconds(
                self.case.model, artifact, self.shapes, self.device.name, _PRECISION_OPTION[self.timed_precision]
            )

    def _check(self, name: str, precision: str, contender: Contender, **sizes: int) -> Entry:
        entry = Entry(name, precision, check.relative_errors(contender.outputs, self.reference), **sizes)
        self.result.entries.append(entry)
        check.require_agreement(entry.errors, precision)
        return entry

    def _save(self, path: Path, precision: str) -> None:
        """The kernels of the latest session: a build for its very target replays the cache's tuning records."""
        model = api.read_onnx(self.case.model)
        api.build(model, self.device.targets[:1], [self.shapes], _PRECISION_OPTION[precision]).save(path)
