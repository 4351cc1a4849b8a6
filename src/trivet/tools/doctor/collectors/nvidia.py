"""NVIDIA's driver, as /proc and sysfs describe it. These work even when the driver is too broken for NVML."""

import re
from collections.abc import Sequence

from trivet.diagnosis.facts import Gpu, Library, Nvidia, System
from trivet.tools.doctor.collectors import pci
from trivet.tools.doctor.machine import Machine, find

_VERSION = r"\b(\d{3}\.\d+(?:\.\d+)?)\b"
_GPUS = "/proc/driver/nvidia/gpus"
_FABRIC_MANAGER = "nv-fabricmanager"


def collect(machine: Machine, system: System, libraries: Sequence[Library]) -> Nvidia:
    banner = find(r"^NVRM version: (.*)", machine.text("/proc/driver/nvidia/version"))
    switches = pci.count_nvswitches(machine)
    managed = switches and not system.container  # Fabric Manager runs on the host, out of a container's sight.
    return Nvidia(
        module_version=find(_VERSION, banner or machine.text("/sys/module/nvidia/version")),
        open_module="Open Kernel Module" in banner if banner else None,
        library_version=None if system.wsl else _library_version(libraries),
        nvswitches=switches,
        fabric_manager_version=_fabric_manager_version(machine) if managed else None,
        fabric_manager_running=_is_running(machine, _FABRIC_MANAGER) if managed else None,
    )


def gpus(machine: Machine) -> list[Gpu] | None:
    def gpu(address: str) -> Gpu:
        information = machine.text(f"{_GPUS}/{address}/information")
        name = find(r"^Model:[ \t]+(?!Unknown)(.+)", information)
        return Gpu("nvidia", name, address, vbios=find(r"^Video BIOS:[ \t]+(\w[\w.]+)", information))

    return [gpu(address) for address in machine.names(_GPUS) if pci.ADDRESS.fullmatch(address)] or None


def _library_version(libraries: Sequence[Library]) -> str | None:
    """Prefer NVML's version, because cuda-compat deliberately installs a libcuda of another version."""
    for name in ("libnvidia-ml.so.1", "libcuda.so.1"):
        for library in libraries:
            if (library.name, library.kind) == (name, "normal") and re.fullmatch(_VERSION, library.version or ""):
                return library.version
    return None


def _fabric_manager_version(machine: Machine) -> str | None:
    programs = machine.programs(_FABRIC_MANAGER, "/usr/bin")
    return find(_VERSION, machine.run(programs[0], "--version")) if programs else ""


def _is_running(machine: Machine, program: str) -> bool | None:
    if not machine.text("/proc/1/comm"):  # Other users' processes are hidden.
        return None
    processes = filter(str.isdigit, machine.names("/proc"))
    return any(machine.text(f"/proc/{process}/comm") == program[:15] for process in processes)  # `comm` has 15 bytes.
