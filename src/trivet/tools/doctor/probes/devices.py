"""The parent's side of the device probes: it starts the child processes and merges their results."""

import os
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trivet.diagnosis.facts import Facts
from trivet.diagnosis.results import BackendProbe, DeviceProbe, ProbeStep
from trivet.support.libraries import DRIVERS
from trivet.support.processes import ONE_BLAS_THREAD
from trivet.tools.doctor import child
from trivet.tools.doctor.child import ChildResult
from trivet.tools.doctor.probes.listing import only_software

STEP_SECONDS = 20.0  # Starting a driver can take ten seconds when it has many idle cards to wake.


@dataclass(frozen=True)
class DeviceProber:
    environment: Mapping[str, str]
    nvcc: str | None
    max_children: int  # How many children may use the devices at once.

    def list_devices(self, backend: str) -> BackendProbe:
        outcome = self._run("listing:list_devices", backend, DRIVERS[backend])
        if only_software(outcome.results):
            return BackendProbe(backend, None, (_final_record(outcome.results[0], outcome),))
        return BackendProbe(backend, outcome.failure, tuple(outcome.results))

    def probe(self, found: BackendProbe) -> BackendProbe:
        if only_software(found.devices):
            return found
        backend, indices = found.backend, range(len(found.devices))
        with ThreadPoolExecutor(self.max_children) as pool:
            runs = [pool.submit(self._run, "steps:run_steps", backend, index) for index in indices]
            builds = [pool.submit(self._probe_nvcc, index) for index in indices if backend == "cuda"]
            devices = [_final_record(device, run.result()) for device, run in zip(found.devices, runs, strict=True)]
        if backend != "vulkan":
            devices = self._probe_peers(backend, devices)
        for index, build in enumerate(builds):
            if _works(devices[index]):
                devices[index] = replace(devices[index], nvcc=self.nvcc, steps=(*devices[index].steps, build.result()))
        return replace(found, devices=tuple(devices))

    def stress(self, backends: Sequence[BackendProbe], seconds: float) -> list[BackendProbe]:
        """Load all cards at once, which also tests the power supply. Each card is loaded through one API only."""
        working = [(each.backend, device) for each in backends for device in each.devices if _works(device)]
        chosen = [(backend, device) for backend, device in working if not device.software] or working
        native = {device.pci_address for backend, device in chosen if backend != "vulkan" and device.matmul}
        unknown = {None} if native else set()  # A Vulkan device with no address is probably one of those cards.
        with ThreadPoolExecutor(len(chosen) + 1) as pool:
            runs = {
                device.name: pool.submit(self._run, "steps:stress", backend, device, seconds)
                for backend, device in chosen
                if backend != "vulkan" or device.pci_address not in native | unknown
            }
        return [
            replace(
                each,
                devices=tuple(_final_record(d, runs[d.name].result()) if d.name in runs else d for d in each.devices),
            )
            for each in backends
        ]

    def _probe_peers(self, backend: str, devices: list[DeviceProbe]) -> list[DeviceProbe]:
        if len(working := list(filter(_works, devices))) < 2:
            return devices
        outcome = self._run("steps:copy_to_peers", backend, working)
        done = {device.name: device for device in outcome.results}
        if outcome.failure:
            sender = working[min(len(done), len(working) - 1)]
            done[sender.name] = _final_record(sender, replace(outcome, results=[]))
        return [done.get(device.name, device) for device in devices]

    def _probe_nvcc(self, index: int) -> ProbeStep:
        if not self.nvcc:
            return ProbeStep("nvcc", skipped="There is no nvcc. Only building CUDA programs needs one.")
        outcome = self._run("nvcc:build_and_run", self.nvcc, index)
        step: ProbeStep = ProbeStep("nvcc", outcome.failure) if outcome.failure else outcome.results[0]
        return step

    def _run(self, work: str, *arguments: object) -> ChildResult[Any]:
        environment = {**self.environment, **ONE_BLAS_THREAD}  # NumPy's threads would busy-wait.
        return child.run(f"{__package__}.{work}", *arguments, limit=STEP_SECONDS, environment=environment)


def find_nvcc(facts: Facts) -> str | None:
    """The nvcc on PATH, or else that of the first toolkit."""
    folders = [Path(toolkit.path, "bin").expanduser() for toolkit in facts.toolkits or () if toolkit.path]
    return shutil.which("nvcc", path=os.pathsep.join([*os.get_exec_path(), *map(str, folders)]))


def _final_record(device: DeviceProbe, outcome: ChildResult[DeviceProbe]) -> DeviceProbe:
    device = outcome.results[-1] if outcome.results else device
    if failure := outcome.failure:
        return replace(device, steps=(*device.steps, ProbeStep(failure.step, failure)))
    return device


def _works(device: DeviceProbe) -> bool:
    """Whether the device itself works. A failure of nvcc or of a peer-to-peer copy does not count against it."""
    return not any(step.failure for step in device.steps if step.name not in ("nvcc", "peers"))
