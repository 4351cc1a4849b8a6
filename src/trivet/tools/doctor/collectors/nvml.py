"""Queries NVML, NVIDIA's management library. It runs in a child process, as a broken driver can hang or crash it."""

import ctypes
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trivet.diagnosis.facts import Gpu, Health, Nvidia
from trivet.diagnosis.results import Link
from trivet.tools.doctor import child
from trivet.tools.doctor.collectors import pci
from trivet.tools.doctor.machine import Machine

_SECONDS = 20.0  # Without persistence mode, nvmlInit wakes each GPU, which takes seconds.
_WORDINGS = {17: "GPU access blocked by the operating system", 18: "Driver/library version mismatch"}  # nvidia-smi's
_NO_PERMISSION, _LOST, _UNKNOWN = 4, 15, 999
_MEMORY_V2 = 0x02000028  # Unlike the first version, it does not count what the driver reserves as used.
_COMPUTE_MODES = {0: "default", 1: "exclusive", 2: "prohibited", 3: "exclusive"}
_FABRIC_STATES = {1: "not_started", 2: "in_progress", 3: "completed"}
_THROTTLES = {0x04: "power_cap", 0x08: "hw_slowdown", 0x20: "sw_thermal", 0x40: "hw_thermal", 0x80: "power_brake"}


def collect(machine: Machine) -> tuple[Nvidia, list[Gpu] | None]:
    outcome = child.run(f"{__name__}:_query_all", _SECONDS, environment=machine.environment)
    driver = next((each for each in reversed(outcome.results) if isinstance(each, Nvidia)), Nvidia())
    if failure := outcome.failure:
        reached = failure.step != "start"  # A failure at "start" is Python's, and says nothing about the driver.
        wording = {"timeout": "It hung. ", "crash": "It crashed. "}.get(failure.kind, "") + failure.message
        driver = replace(driver, nvml=False if reached else None, nvml_error=wording)
    return driver, [pci.within_slot(machine, each) for each in outcome.results if isinstance(each, Gpu)] or None


def _query_all(limit: float) -> Iterator[child.Begin | Nvidia | Gpu]:
    import pynvml

    yield child.Begin("driver", limit)
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        yield Nvidia(nvml=False, nvml_error=_WORDINGS.get(error.value, str(error)))
        return
    cuda = ask("SystemGetCudaDriverVersion")
    driver = Nvidia(
        nvml=True,
        library_version=ask("SystemGetDriverVersion"),
        cuda_version=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
    )
    yield driver
    for index in range(count):
        yield child.Begin(f"GPU {index}", limit)
        try:
            yield describe(index, pynvml.nvmlDeviceGetHandleByIndex(index))
        except pynvml.NVMLError as error:
            if error.value in (_LOST, _UNKNOWN):
                yield Gpu("nvidia", index=index, lost=True)
            elif error.value != _NO_PERMISSION:  # A GPU that is denied belongs to another job.
                yield replace(driver, nvml_error=f"GPU {index}: {error}")


def ask(name: str, *arguments: object) -> Any:
    """Call an NVML function. Return None if the card, the driver or this version of pynvml lacks it."""
    import pynvml

    try:
        return getattr(pynvml, f"nvml{name}")(*arguments)
    except Exception:  # Versions of pynvml raise different errors for a function that the driver lacks.
        return None


def describe(index: int, handle: object) -> Gpu:
    bus = ask("DeviceGetPciInfo", handle)
    memory = ask("DeviceGetMemoryInfo", handle, _MEMORY_V2) or ask("DeviceGetMemoryInfo", handle)
    capability, mig = ask("DeviceGetCudaComputeCapability", handle), ask("DeviceGetMigMode", handle)
    link = ("CurrPcieLinkGeneration", "CurrPcieLinkWidth", "MaxPcieLinkGeneration", "MaxPcieLinkWidth")
    return Gpu(
        vendor="nvidia",
        name=ask("DeviceGetName", handle),
        address=bus and f"{bus.domain:04x}:{bus.bus:02x}:{bus.device:02x}.0",
        pci_id=bus and f"{bus.pciDeviceId & 0xFFFF:04x}:{bus.pciDeviceId >> 16:04x}",
        index=index,
        capability=capability and f"{capability[0]}.{capability[1]}",
        memory=memory and memory.total,
        memory_used=memory and memory.used,
        vbios=ask("DeviceGetVbiosVersion", handle) or None,
        compute_mode=_COMPUTE_MODES.get(ask("DeviceGetComputeMode", handle)),
        mig=mig and bool(mig[0]),
        fabric=_fabric(handle),
        link=Link(*(ask(f"DeviceGet{name}", handle) or None for name in link)),
        health=_health(handle),
    )


def _fabric(handle: object) -> str | None:
    import pynvml

    info = pynvml.c_nvmlGpuFabricInfo_t()
    ask("DeviceGetGpuFabricInfo", handle, ctypes.byref(info))
    state = _FABRIC_STATES.get(info.state)
    return "failed" if state == "completed" and info.status else state


def _health(handle: object) -> Health:
    def watts(name: str) -> float | None:
        milliwatts = ask(f"DeviceGet{name}", handle)
        return milliwatts / 1000 if milliwatts else None

    rates, reasons = ask("DeviceGetUtilizationRates", handle), ask("DeviceGetCurrentClocksThrottleReasons", handle)
    ecc, rows = ask("DeviceGetEccMode", handle), ask("DeviceGetRemappedRows", handle)
    pending = rows[2] if rows else ask("DeviceGetRetiredPagesPendingStatus", handle)  # Pages, before Ampere
    return Health(
        utilization=rates and rates.gpu,
        temperature=ask("DeviceGetTemperature", handle, 0),  # NVML_TEMPERATURE_GPU
        slowdown_temperature=ask("DeviceGetTemperatureThreshold", handle, 1) or None,
        power=watts("PowerUsage"),
        power_limit=watts("EnforcedPowerLimit"),
        default_power_limit=watts("PowerManagementDefaultLimit"),
        throttled=None if reasons is None else tuple(name for bit, name in _THROTTLES.items() if reasons & bit),
        ecc=ecc and bool(ecc[0]),
        ecc_corrected=ask("DeviceGetTotalEccErrors", handle, 0, 0),  # Corrected errors, volatile counter
        ecc_uncorrected=ask("DeviceGetTotalEccErrors", handle, 1, 0),
        remap_pending=None if pending is None else bool(pending),
        remap_failed=rows and bool(rows[3]),
    )
