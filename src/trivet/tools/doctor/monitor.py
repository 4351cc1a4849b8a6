"""`trivet monitor`: repeated readings of each GPU's sensors, clock and processes."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Protocol

import pynvml

from trivet.diagnosis.facts import Gpu
from trivet.tools.doctor.collectors import amdgpu, nvml, pci
from trivet.tools.doctor.collectors.merging import join
from trivet.tools.doctor.machine import Machine, base_name, find, parent

_KFD = "/sys/class/kfd/kfd"
_UNITS = {"": 1, "KiB": 1 << 10, "kB": 1 << 10, "MiB": 1 << 20}


@dataclass(frozen=True)
class SensorReading:
    gpu: Gpu
    clock_mhz: int | None


class Card(Protocol):
    def read(self) -> SensorReading: ...

    def processes(self) -> dict[int, int | None]:
        """The bytes of GPU memory that each process holds, by its PID."""


def find_cards(machine: Machine, *, try_in_child: bool = False) -> tuple[list[Card], str | None]:
    """Return the readable cards, and NVML's error if it failed. `try_in_child` guards against a crash in NVML."""
    amd: list[Card] = [_AmdCard(machine, gpu.address) for gpu in amdgpu.collect(machine) or () if gpu.address]
    if try_in_child and (driver := nvml.collect(machine)[0]).nvml is False:
        return amd, f"NVML did not start: {(driver.nvml_error or '').rstrip('.')}."
    try:
        pynvml.nvmlInit()
        handles = [nvml.ask("DeviceGetHandleByIndex", index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        return amd, f"NVML did not start: {error}."
    nvidia = (_NvidiaCard(machine, index, handle) for index, handle in enumerate(handles) if handle is not None)
    return [*nvidia, *amd], None


@dataclass(frozen=True)
class _NvidiaCard:
    machine: Machine
    index: int
    handle: object

    def read(self) -> SensorReading:
        clock = nvml.ask("DeviceGetClockInfo", self.handle, pynvml.NVML_CLOCK_SM)
        return SensorReading(pci.within_slot(self.machine, nvml.describe(self.index, self.handle)), clock)

    def processes(self) -> dict[int, int | None]:
        lists = (nvml.ask(f"DeviceGet{kind}RunningProcesses", self.handle) for kind in ("Graphics", "Compute"))
        return {process.pid: process.usedGpuMemory for listed in lists for process in listed or ()}


@dataclass(frozen=True)
class _AmdCard:
    machine: Machine
    address: str

    def read(self) -> SensorReading:
        machine = self.machine
        gpus = join(pci.collect(machine), amdgpu.collect(machine)) or ()
        hertz = map(machine.number, machine.glob(f"{pci.DEVICES}/{self.address}", "hwmon/*/freq1_input"))
        gpu = next((gpu for gpu in gpus if gpu.address == self.address), Gpu("amd", address=self.address))
        return SensorReading(gpu, next((value // 10**6 for value in hertz if value is not None), None))

    def processes(self) -> dict[int, int | None]:
        """KFD lists ROCm's processes. Graphics clients show in /proc/PID/fdinfo, which only their owner may read."""
        return {pid: nbytes for used in (self._drawing(), self._computing()) for pid, nbytes in used.items() if nbytes}

    def _computing(self) -> Counter[int]:
        machine, used = self.machine, Counter[int]()
        for node in machine.glob(_KFD, "topology/nodes/*"):
            if amdgpu.address_of(machine.text(f"{node}/properties")) == self.address:
                for path in machine.glob(_KFD, f"proc/[0-9]*/vram_{machine.number(f'{node}/gpu_id')}"):
                    used[int(base_name(parent(path)))] += machine.number(path) or 0
        return used

    def _drawing(self) -> Counter[int]:
        machine = self.machine
        clients: dict[str | None, Counter[int]] = {}  # Several file descriptors may share one client.
        for path in machine.glob("/proc", "[0-9]*/fd/*"):
            if machine.resolve(path).startswith("/dev/dri/"):
                info = machine.text(path.replace("/fd/", "/fdinfo/"))
                size = re.search(r"drm-(?:memory|resident)-vram:\s*(\d+) ?(KiB|kB|MiB|)", info)
                if size and find(r"drm-pdev:\s*(\S+)", info) == self.address:
                    held = Counter({int(path.split("/")[2]): int(size[1]) * _UNITS[size[2]]})
                    clients.setdefault(find(r"drm-client-id:\s*(\d+)", info), held)
        return sum(clients.values(), Counter())
