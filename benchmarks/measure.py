"""Checks and times one case on one device. Whatever fails its check is not timed.

Call `check_variant` and `measure` in processes of their own: they set TRIVET_CACHE, and leave their sessions open.
"""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trivet
from benchmarks import check, timing
from benchmarks.caches import Caches
from benchmarks.cases import MATMUL_SIZE, Case
from benchmarks.options import Options
from benchmarks.peers import peers_for
from benchmarks.results import Entry, LaunchTime, Result
from benchmarks.startup import startup_seconds
from trivet import api
from trivet.runtime import Device, DeviceInfo, open_device


@dataclass(frozen=True)
class Variant:
    """One way for Trivet to compile a case."""

    precision: str
    tuned: bool = False
    target: str | None = None  # Through an artifact for this target, instead of the device's best.

    @property
    def name(self) -> str:
        return f"Trivet, target {self.target}" if self.target else "Trivet, tuned" if self.tuned else "Trivet"


def variants(case: Case, device: DeviceInfo, options: Options) -> list[Variant]:
    """Those that can be checked side by side, since they need no search."""
    targets = [None, *(target.name for target in device.targets if target.name in options.targets)]
    found = [Variant(precision, target=target) for target in targets for precision in case.precisions]
    timed = options.timed_precision(case, device)
    if timed in Caches(options.cache, case, device).tuned_seconds() and not options.tune[device.name]:
        found.append(Variant(timed, tuned=True))
    return found


def check_variant(case: Case, device: DeviceInfo, variant: Variant, options: Options) -> Result:
    trial = _Trial(case, device, options)
    trial.add_trivet(variant)
    return trial.result


def measure(case: Case, device: DeviceInfo, checked: Sequence[Variant], options: Options) -> Result:
    """All that needs the machine to itself. The variants that have been checked come from the cache."""
    trial = _Trial(case, device, options)
    _awake = _keep_awake(device)
    for variant in checked:
        trial.add_trivet(variant)
    if seconds := options.tune[device.name]:
        trial.add_trivet(Variant(trial.precision, tuned=True), tune=seconds)
    if not options.check_only:
        if options.peers and not case.is_matmul:
            trial.add_peers()
        trial.time()
        if device.backend == "cpu" and not case.is_matmul:
            trial.time_startup()
    return trial.result


def _keep_awake(device: DeviceInfo) -> Device | None:
    """Under Vulkan alone, an NVIDIA card idles at a sixth of its clock between bursts of work.

    An open CUDA context holds it at full speed, for Trivet and its peer alike, and as it is when CUDA is timed.
    """
    twins = [
        d for d in trivet.devices() if d.backend == "cuda" and d.description == device.description and not d.problem
    ]
    return open_device(twins[0].name) if twins and device.backend == "vulkan" else None


class _Trial:
    def __init__(self, case: Case, device: DeviceInfo, options: Options) -> None:
        self.case, self.device, self.options = case, device, options
        self.precision = options.timed_precision(case, device)
        self.feeds, self.expected, self.shapes = case.feeds(), case.expected(), case.shapes()
        self.caches = Caches(options.cache, case, device)
        self.result = Result(case.name, case.weights, case.batch)
        self.sessions: list[tuple[Entry, trivet.Session]] = []
        self.timers: list[tuple[Entry, str, timing.Timer]] = []  # Each with the field of its entry that it fills.

    def add_trivet(self, variant: Variant, tune: float = 0) -> None:
        with self.result.attempt(f"{variant.name}, {variant.precision} on {self.device}"):
            session = self._load(variant, tune)
            executable = session.executable(self.shapes)
            if self.options.save:  # Before the first run: a model that crashes is the one most wanted for a sanitizer.
                self._save(variant, executable.plan.target)
            entry = self._entry(variant.name, variant.precision, session.run(self.feeds))
            plan = executable.plan
            entry.target, entry.launches = plan.target, len(plan.launches)
            entry.arena_bytes, entry.live_bytes = plan.arena_bytes, plan.live_bytes
            entry.tuned_seconds = self.caches.tuned_seconds()[variant.precision] if variant.tuned else 0
            check.require_agreement(entry.errors, check.TOLERANCES[variant.precision])

            self.sessions.append((entry, session))
            if self.case.is_matmul:  # By the device's own clock.
                self.timers.append((entry, "device_ms", executable.time))
                return
            self.timers.append((entry, "host_ms", timing.host_clock(partial(session.run, self.feeds))))
            if self.device.backend != "cpu":  # By the host's clock, as PyTorch is.
                self.timers.append((entry, "device_ms", timing.host_clock(executable.time)))

    def add_peers(self) -> None:
        for peer in peers_for(self.case, self.device, self.precision, torch_compile=self.options.torch_compile):
            with self.result.attempt(f"{peer.name} on {self.device}"):
                outputs, step = peer.start()
                entry = self._entry(peer.name, peer.precision, outputs)
                check.require_agreement(entry.errors, peer.tolerance)
                self.timers.append((entry, "host_ms" if peer.host_to_host else "device_ms", timing.host_clock(step)))

    def time(self) -> None:
        pace = timing.BURSTS if self.case.is_matmul else timing.CPU if self.device.backend == "cpu" else timing.GPU
        with self.result.attempt(f"timing on {self.device}"):
            latencies = timing.race([timer for *_, timer in self.timers], pace)
            for (entry, field, _), latency in zip(self.timers, latencies, strict=True):
                setattr(entry, field, latency)
                if self.case.is_matmul:
                    entry.tflops = 2 * MATMUL_SIZE**3 / latency.median / 1e9
            for entry, session in self.sessions if self.options.json else ():
                executable = session.executable(self.shapes)
                entry.launch_times = [
                    LaunchTime(l.template, l.summary, l.ops, l.schedule, l.flops, l.traffic_bytes, seconds)
                    for l, seconds in zip(executable.plan.launches, executable.time_launches(), strict=True)
                ]

    def time_startup(self) -> None:
        with self.result.attempt("startup"), tempfile.TemporaryDirectory() as scratch:
            artifact = Path(scratch) / "model.trivet"
            self._artifact(Variant(self.precision)).save(artifact)
            self.result.startup_seconds = startup_seconds(
                self.case.model, artifact, self.shapes, self.device.name, self.case.precision_option(self.precision)
            )

    def _load(self, variant: Variant, tune: float) -> trivet.Session:
        if variant.target:
            return trivet.load(self._artifact(variant), self.device.name)
        if tune:
            self.caches.begin_tuning(variant.precision, tune)
        self.caches.use(tuned=variant.tuned)
        precision = self.case.precision_option(variant.precision)
        return trivet.load(self.case.model, self.device.name, precision=precision, shapes=self.shapes, tune=tune)

    def _artifact(self, variant: Variant) -> trivet.Artifact:
        self.caches.use(tuned=variant.tuned)
        precision = self.case.precision_option(variant.precision)
        if variant.target:
            return trivet.compile(self.case.model, targets=[variant.target], shapes=self.shapes, precision=precision)
        # A session's very kernels. The name of its target may mean a more portable one, as "cpu" does.
        return api.build(api.read_onnx(self.case.model), self.device.targets[:1], [self.shapes], precision)

    def _save(self, variant: Variant, target: str) -> None:
        suffix = "-tuned" if variant.tuned else "-named" if variant.target else ""
        shutil.copyfile(self.case.inputs, self.options.save / f"{self.case.name}.npz")
        self._artifact(variant).save(
            self.options.save / f"{self.case.name}-{target}-{variant.precision}{suffix}.trivet"
        )

    def _entry(self, name: str, precision: str, outputs: check.Arrays) -> Entry:
        entry = Entry(self.device.name, name, precision, check.relative_errors(outputs, self.expected))
        self.result.entries.append(entry)
        return entry
