"""Whether there is a GPU, and whether it is healthy."""

from collections.abc import Iterator

from trivet.diagnosis.catalogue import causes
from trivet.diagnosis.facts import Gpu
from trivet.diagnosis.machine_view import MachineView, label
from trivet.diagnosis.results import Link
from trivet.diagnosis.rules.rule import (
    AMD,
    NVIDIA,
    Verdict,
    Verdicts,
    blocker,
    fault,
    listing,
    passed,
    rule,
    skipped,
    warning,
)
from trivet.diagnosis.signatures import recognise

_BUSY_PERCENT = 80
_MANY_CORRECTED = 1000  # A few corrected errors are normal.
_STOPS_THE_GPU = ("fell-off-bus", "bar-allocation", "power-cable")


@rule("hardware.gpu")
def inventory(machine: MachineView) -> Verdicts:
    for subject, gpu in _numbered_gpus(machine):
        notes = [
            gpu.capability and f"compute capability {gpu.capability}",
            gpu.gfx,
            gpu.memory and f"{gpu.memory / 2**30:.1f} GiB",
            gpu.vbios and f"VBIOS {gpu.vbios}",
        ]
        yield passed(f"{listing([label(gpu), *notes])}.").about(subject)
    if soc := machine.facts.soc:
        kind = f"L4T {soc.l4t or 'unknown'}" if machine.jetson else "it has no CUDA, but may have Vulkan"
        yield passed(f"{soc.model or soc.chip or 'A system on a chip'}: {kind}.").about("soc")
    elif not machine.gpus:
        if seen := listing(device.description for device in machine.facts.results.devices if not device.software):
            yield passed(f"{seen}, seen only through the driver.")
        elif machine.facts.gpus is None or machine.has("cuda"):
            yield skipped("The PCI bus can't be read here, and no driver lists a GPU.")
        else:
            yield passed("This machine has no GPU.")


@rule("hardware.required")
def required(machine: MachineView) -> Verdicts:
    system = machine.facts.system
    for backend, vendor, component in (("cuda", "NVIDIA", "nvidia"), ("rocm", "AMD", "amd"), ("vulkan", None, "gpu")):
        if backend not in machine.required or machine.has(backend):
            continue
        others = listing(map(label, machine.gpus)) or (machine.facts.soc and machine.facts.soc.model)
        if system.wsl:
            cause = "wsl-vulkan" if backend == "vulkan" and machine.nodes("/dev/dxg") else "wsl-no-gpu"
        elif system.container and machine.facts.gpus is None:
            cause = {"cuda": "container-no-gpu", "rocm": "amd-container"}.get(backend, "no-gpu")
        else:
            cause = "not-nvidia" if backend == "cuda" and others else "no-gpu"
        detail = f"{backend} is required, and there is no GPU for it."
        if software := listing(device.description for device in machine.devices(backend)):
            detail += f" {software} runs on the CPU."
        yield blocker(cause, detail, vendor=vendor, hardware=others).about(backend, (component,))


@rule("hardware.bus")
def bus(machine: MachineView) -> Verdicts:
    for subject, gpu in _numbered_gpus(machine):
        if gpu.lost:
            stops_all = not machine.passed("rocm" if gpu.vendor == "amd" else "cuda")
            verdict = (blocker if stops_all else fault)("fell-off-bus", f"{label(gpu)} no longer answers.")
            yield verdict.about(subject, (gpu.vendor or "gpu",))


@rule("hardware.link")
def link(machine: MachineView) -> Verdicts:
    probed = machine.facts.results.devices
    loaded = {device.pci_address: device.link for device in probed if device.link and device.pci_address}
    for subject, gpu in _numbered_gpus(machine):
        busy = gpu.link if (gpu.health.utilization or 0) >= _BUSY_PERCENT else None
        if verdict := _judge_link(loaded.get(gpu.address or "") or busy):
            yield verdict.about(subject)
        elif gpu.link.generation:
            idle = f"Gen{gpu.link.generation} x{gpu.link.width or '?'} at idle"
            yield skipped(f"{idle}. A link slows down by design, so it is judged only under load.").about(subject)


def _judge_link(link: Link | None) -> Verdict | None:
    if not (link and link.generation and link.width):
        return None
    detail = f"Gen{link.generation} x{link.width} under load"
    if not (link.max_generation and link.max_width):
        return passed(f"{detail}; the most that it could do is unknown.")
    detail += f", of Gen{link.max_generation} x{link.max_width}."
    share = 2.0 ** min(link.generation - link.max_generation, 0) * link.width / link.max_width
    return passed(detail) if share >= 1 else fault("slow-link", detail).as_warning(share >= 0.5)


@rule("hardware.heat")
def heat(machine: MachineView) -> Verdicts:
    for subject, gpu in _numbered_gpus(machine):
        now, limit, throttled = gpu.health.temperature, gpu.health.slowdown_temperature, gpu.health.throttled or ()
        reading = "The temperature is unknown" if now is None else f"{now:.0f} C"
        if "hw_thermal" in throttled or (now and limit and 0 < limit <= now):
            yield fault("overheating", f"{reading}, and the hardware is slowing it down.").about(subject)
        elif "sw_thermal" in throttled:
            yield warning("overheating", f"{reading}, and the driver is slowing it down.").about(subject)
        elif now is not None:
            yield passed(f"{reading}.").about(subject)


@rule("hardware.power")
def power(machine: MachineView) -> Verdicts:
    for subject, gpu in _numbered_gpus(machine):
        limit, default, throttled = gpu.health.power_limit, gpu.health.default_power_limit, gpu.health.throttled or ()
        if "power_brake" in throttled:
            yield fault("power-brake", "The power brake is on.").about(subject)
        elif "hw_slowdown" in throttled and "hw_thermal" not in throttled:  # It also flickers as clocks change.
            yield warning("power-brake", "The hardware is slowing it down.").about(subject)
        elif limit and default and limit < 0.9 * default:
            detail = f"It is limited to {limit:.0f} W of {default:.0f} W."
            yield warning("power-limit", detail, watts=f"{default:.0f}").about(subject)
        elif gpu.health.power is not None:
            yield passed(f"{gpu.health.power:.0f} W{f' of {limit:.0f} W' if limit else ''}.").about(subject)


@rule("hardware.ecc")
def ecc(machine: MachineView) -> Verdicts:
    for subject, gpu in _numbered_gpus(machine):
        health = gpu.health
        counts = f"{health.ecc_uncorrected or 0} uncorrected and {health.ecc_corrected or 0} corrected errors"
        if health.remap_failed or health.remap_pending:
            state = "failed" if health.remap_failed else "waits for a reset"
            yield fault("memory-errors", f"Retiring bad memory {state}; {counts}.").about(subject)
        elif health.ecc_uncorrected:
            yield fault("memory-errors", f"{counts}.").about(subject)
        elif health.ecc_uncorrected is not None:
            yield passed(f"{counts}.").about(subject)


@rule("hardware.aer")
def aer(machine: MachineView) -> Verdicts:
    for subject, gpu in _numbered_gpus(machine):
        bad, corrected = gpu.health.aer_uncorrectable, gpu.health.aer_correctable or 0
        counts = f"{bad or 0} uncorrected and {corrected} corrected PCIe errors since boot."
        if bad or corrected >= _MANY_CORRECTED:
            yield fault("pcie-errors", counts).as_warning(not bad or bool(gpu.lost)).about(subject)
        elif bad is not None:
            yield passed(counts).about(subject)


@rule("hardware.log")
def log(machine: MachineView) -> Verdicts:
    """The log holds past events, so an entry is a fault only if the driver is down now. Otherwise it is a warning."""
    if not (machine.nvidia or machine.amd) or machine.platform != "linux":
        return
    if (lines := machine.facts.kernel.log) is None:
        yield skipped("The kernel's log can't be read here, so Xid errors are unknown. Root can usually read it.")
        return
    logged: dict[str, Verdict] = {}
    for line in list(dict.fromkeys(lines))[-200:]:
        for scored in recognise(line, machine)[:1]:
            amd = "amdgpu" in line or "kfd" in line
            down = machine.failed("rocm") and machine.expects("rocm") if amd else machine.facts.nvidia.nvml is False
            fatal = scored.cause in _STOPS_THE_GPU or (causes()[scored.cause][0] == "driver" and scored.weight >= 9)
            verdict = blocker(scored.cause, line, **scored.blanks).as_warning(not (down and fatal))
            logged[scored.cause] = verdict.about(scored.cause, AMD if amd else NVIDIA)
    yield from logged.values() or [passed("The kernel's log has no Xid or other GPU errors that Trivet knows.")]


def _numbered_gpus(machine: MachineView) -> Iterator[tuple[str, Gpu]]:
    return ((str(number), gpu) for number, gpu in enumerate(machine.gpus))
