"""Trivet as a contender."""

import functools
import shutil
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import trivet
from benchmarks.harness.caches import Caches
from benchmarks.harness.contender import Contender, Entrant
from benchmarks.harness.options import Options
from benchmarks.harness.results import LaunchTime
from benchmarks.harness.startup import startup_seconds
from benchmarks.harness.timing import Clock, Timer, clock_of, device_timer, host_timer
from benchmarks.models.cases import Case
from benchmarks.models.check import TOLERANCES, Arrays, relative_errors, same_bits
from benchmarks.models.files import Files
from trivet import api
from trivet.runtime import DeviceInfo, Executable
from trivet.runtime.artifact.extents import Extents

_read_model = functools.cache(api.read_onnx)  # The tuned variant shares a process with the untuned.


@dataclass(frozen=True)
class Variant:
    """One way for Trivet to compile a case."""

    precision: str
    tuned: bool = False
    target: str | None = None  # Through an artifact for this target, instead of the device's best.

    @property
    def name(self) -> str:
        return f"Trivet, target {self.target}" if self.target else "Trivet, tuned" if self.tuned else "Trivet"


def ready_entrants(case: Case, device: DeviceInfo, options: Options) -> list[Entrant]:
    """Those that can be made side by side, since they need no search."""
    timed = options.timed_precision(case, device)
    targets = [None, *(target.name for target in device.targets if target.name in options.targets)]
    precisions = [timed] if options.one_precision else dict.fromkeys([*case.precisions, timed])
    variants = [Variant(precision, target=target) for target in targets for precision in precisions]
    if timed in Caches(options.cache, case, device).tuned_seconds() and not options.tune[case, device.name]:
        variants.append(Variant(timed, tuned=True))
    return [_entrant(case, device, variant, options) for variant in variants]


def tuning_entrant(case: Case, device: DeviceInfo, options: Options) -> Entrant:
    return _entrant(case, device, Variant(options.timed_precision(case, device), tuned=True), options)


def _entrant(case: Case, device: DeviceInfo, variant: Variant, options: Options) -> Entrant:
    timed = variant.precision == options.timed_precision(case, device) and not variant.target
    return Entrant(
        variant.name,
        device,
        variant.precision,
        partial(Trivet, case, device, variant, options),
        0 if case.model == "int8" else TOLERANCES[variant.precision],
        clock_of(case, device) if timed else None,
        process=f"Trivet, {variant.precision} for {variant.target or device.targets[0].name} on {device}",
    )


def launch_times(executable: Executable, feeds: Arrays) -> list[LaunchTime]:
    """Of the launches that run at the size of `feeds`."""
    extents = Extents(executable.plan, {name: array.shape for name, array in feeds.items()})
    return [
        LaunchTime(l.template, l.summary, l.ops, l.schedule, extents[l.flops], extents[l.traffic_bytes], seconds)
        for l, seconds in zip(executable.plan.launches, executable.time_launches(feeds), strict=True)
        if extents[l.grid]
    ]


class Trivet(Contender):
    def __init__(self, case: Case, device: DeviceInfo, variant: Variant, options: Options) -> None:
        self._case, self._device, self._variant = case, device, variant
        self._files, self._caches = options.files[case], Caches(options.cache, case, device)
        self._precision = case.precision_option(variant.precision)
        best = device.targets[0]
        self._target = replace(best, warpgroups=False) if case.model == "portable" else best
        self._session = self._load(options.tune[case, device.name] if variant.tuned else 0)
        self._executable = self._session.executable(self._files.shapes())
        if options.save:  # Before the first run: a model that crashes is the one most wanted for a sanitizer.
            self._save(options.save)

    def outputs(self) -> Arrays:
        return self._session.run(self._files.feeds())

    def findings(self, files: Files) -> dict[str, object]:
        outputs, plan = self.outputs(), self._executable.plan
        return {
            "errors": relative_errors(outputs, files.expected()),
            "repeats": same_bits(outputs, self.outputs()),
            "memory_bytes": self._executable.memory_bytes,
            "target": plan.target,
            "tuned_seconds": self._caches.tuned_seconds()[self._variant.precision] if self._variant.tuned else 0,
            "launches": len(plan.launches),
            "arena_bytes": plan.arena_bytes,
            "live_bytes": plan.live_bytes,
        }

    def timer(self, clock: Clock) -> Timer:
        if clock == "device_ms":
            return device_timer(self._executable, self._files.feeds())
        return host_timer(partial(self._session.run, self._files.feeds()))

    def launch_times(self) -> list[LaunchTime]:
        return launch_times(self._executable, self._files.feeds())

    def startup_seconds(self) -> dict[str, float]:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch) / "model.trivet"
            self._artifact().save(path)
            return startup_seconds(self._files.model, path, self._files.shapes(), self._device.name, self._precision)

    def _load(self, tune: float) -> trivet.Session:
        if self._variant.target:
            return trivet.load(self._artifact(), self._device.name)
        if tune:
            self._caches.share_default_kernels()
        self._caches.use(tuned=self._variant.tuned)
        model, start = _read_model(self._files.model), time.monotonic()
        shapes, device = self._files.shapes(), self._device.name
        if self._case.model == "portable":
            session = trivet.load(api.build(model, [self._target], [shapes], self._precision, tune, device), device)
        else:
            session = trivet.load(model, device, precision=self._precision, shapes=shapes, tune=tune)
        if tune:
            self._caches.add_tuning(self._variant.precision, time.monotonic() - start)
        return session

    def _artifact(self) -> trivet.Artifact:
        self._caches.use(tuned=self._variant.tuned)
        model, shapes = _read_model(self._files.model), self._files.shapes()
        if self._variant.target:
            return trivet.compile(model, [self._variant.target], shapes=shapes, precision=self._precision)
        # A session's very kernels. The name of its target may mean a more portable one, as "cpu" does.
        return api.build(model, [self._target], [shapes], self._precision)

    def _save(self, folder: Path) -> None:
        name, variant = self._case.stem, self._variant
        suffix = "-tuned" if variant.tuned else "-named" if variant.target else ""
        shutil.copyfile(self._files.inputs, folder / f"{name}.npz")
        self._artifact().save(folder / f"{name}-{self._executable.plan.target}-{variant.precision}{suffix}.trivet")
