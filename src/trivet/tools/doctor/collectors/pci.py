"""The GPUs on the PCI bus, whether or not a driver serves them."""

import re
from dataclasses import replace

from trivet.diagnosis.facts import Gpu, Health, Vendor
from trivet.diagnosis.results import Link
from trivet.tools.doctor.machine import Machine, base_name, find, integer, parent

ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
DEVICES = "/sys/bus/pci/devices"

_NVIDIA, _AMD = 0x10DE, 0x1002
_VENDORS: dict[int, Vendor] = {_NVIDIA: "nvidia", _AMD: "amd", 0x8086: "intel"}
# Vendors of BMCs and of virtual displays, whose devices show a console and can't compute.
_CONSOLES = {0x1013, 0x102B, 0x1234, 0x1414, 0x15AD, 0x19E5, 0x1A03, 0x1AF4, 0x1B36, 0x1D0F, 0x80EE}
_DISPLAY, _BRIDGE, _ACCELERATOR = 0x03, 0x06, 0x12
_FIRST_NVSWITCH = 0x1AC0  # NVIDIA's bridges with lower device IDs are parts of chipsets.
_GENERATIONS = {"2.5": 1, "5": 2, "8": 3, "16": 4, "32": 5, "64": 6}  # By GT/s
_NAME_LISTS = ("/usr/share/misc/pci.ids", "/usr/share/hwdata/pci.ids", "/usr/share/pci.ids")


def collect(machine: Machine) -> list[Gpu] | None:
    return [_gpu(machine, device) for device in devices(machine)] if machine.names(DEVICES) else None


def devices(machine: Machine) -> list[str]:
    """The sysfs folder of each GPU."""

    def is_gpu(device: str) -> bool:
        vendor, kind = machine.number(f"{device}/vendor"), _class(machine, device) >> 8
        return (kind == _DISPLAY and vendor not in _CONSOLES) or (kind, vendor) == (_ACCELERATOR, _AMD)

    return list(filter(is_gpu, _all(machine)))


def route(machine: Machine, device: str) -> list[str]:
    """The folders of a device and of the bridges above it."""
    folders = [device]
    above = parent(machine.resolve(device))
    while ADDRESS.fullmatch(base_name(above)):
        folders.append(above)
        above = parent(above)
    return folders


def within_slot(machine: Machine, gpu: Gpu) -> Gpu:
    """Cap NVML's maximum link by the slot's. A slot that the current link exceeds is virtual, and is ignored."""

    def best(now: int | None, card: int | None, slot: int | None) -> int | None:
        return slot if card and slot and (now or 0) <= slot < card else card

    link, slot = gpu.link, _link(machine, f"{DEVICES}/{gpu.address}")
    generation = best(link.generation, link.max_generation, slot.max_generation)
    width = best(link.width, link.max_width, slot.max_width)
    return replace(gpu, link=replace(link, max_generation=generation, max_width=width))


def count_nvswitches(machine: Machine) -> int | None:
    switches = (
        (machine.number(f"{device}/vendor"), _class(machine, device)) == (_NVIDIA, _BRIDGE << 8 | 0x80)
        and (machine.number(f"{device}/device") or 0) >= _FIRST_NVSWITCH
        for device in _all(machine)
    )
    return sum(switches) if machine.names(DEVICES) else None


def _all(machine: Machine) -> list[str]:
    return sorted(machine.glob(DEVICES, "*"))


def _class(machine: Machine, device: str) -> int:
    """A device's PCI class and subclass."""
    return (machine.number(f"{device}/class") or 0) >> 8


def _gpu(machine: Machine, device: str) -> Gpu:
    vendor, model = machine.number(f"{device}/vendor"), machine.number(f"{device}/device")
    fatal, other = (_errors(machine, device, kind) for kind in ("fatal", "nonfatal"))
    # A card that fell off the bus reads as all ones. The vendor ID can't show this: an SR-IOV function's is all ones.
    revision_and_class = machine.data(f"{device}/config", 12)[8:]
    return Gpu(
        vendor=_VENDORS.get(vendor, "other") if vendor else None,
        name=_name(machine, vendor, model) if vendor and model else None,
        address=base_name(device),
        pci_id=f"{vendor:04x}:{model:04x}" if vendor and model else None,
        driver=machine.driver(device),
        lost=revision_and_class == b"\xff" * 4 if revision_and_class else None,
        link=_link(machine, device),
        health=Health(
            aer_correctable=_errors(machine, device, "correctable"),
            aer_uncorrectable=None if fatal is None or other is None else fatal + other,
        ),
    )


def _name(machine: Machine, vendor: int, model: int) -> str | None:
    listed = next(filter(None, map(machine.text, _NAME_LISTS)), "")
    models = find(rf"^{vendor:04x}  .*\n((?:[\t#].*\n?)*)", listed)
    return find(rf"^\t{model:04x}  (.+)", models or "")


def _errors(machine: Machine, device: str, kind: str) -> int | None:
    return integer(find(r"^TOTAL_ERR_\w+ (\d+)", machine.text(f"{device}/aer_dev_{kind}")))


def _link(machine: Machine, device: str) -> Link:
    """The slowest link between the GPU and the CPU. Recent AMD cards have an internal switch, so all hops count."""
    hops = route(machine, device)

    def generation(which: str) -> int | None:
        speeds = (find(r"^(2\.5|\d+)(?:\.0)? GT/s", machine.text(f"{hop}/{which}_link_speed")) for hop in hops)
        return min((_GENERATIONS[speed] for speed in speeds if speed in _GENERATIONS), default=None)

    def width(which: str) -> int | None:
        widths = (machine.number(f"{hop}/{which}_link_width") for hop in hops)
        return min((lanes for lanes in widths if lanes and 0 < lanes <= 32), default=None)

    return Link(generation("current"), width("current"), generation("max"), width("max"))
