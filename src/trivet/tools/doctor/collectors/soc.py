"""Jetsons and other systems on a chip."""

from trivet.diagnosis.facts import Soc
from trivet.tools.doctor.machine import Machine, find

_TREES = ("/sys/firmware/devicetree/base", "/proc/device-tree")


def collect(machine: Machine) -> Soc | None:
    if machine.os == "darwin" and machine.architecture == "arm64":
        return Soc(machine.run("sysctl", "-n", "machdep.cpu.brand_string").strip() or None, "apple,silicon")
    model, compatible = (_property(machine, name) for name in ("model", "compatible"))
    # `compatible` lists the board first and the chip last. Containers hide the tree, but not a Jetson's release file.
    chips = [name for name in compatible.split("\0") if "," in name and not name.startswith("linux,")]
    release = machine.text("/etc/nv_tegra_release")
    major, revision = find(r"^# R(\d+)", release), find(r"REVISION: ([\d.]+)", release)
    l4t = f"{major}.{revision}" if major and revision else None
    if not (chips or l4t):
        return None
    devices = machine.glob("/sys/class/drm", "renderD*/device") + machine.glob("/sys/class/misc", "mali*/device")
    drivers = dict.fromkeys(filter(None, map(machine.driver, devices)))
    return Soc(model or None, chips[-1] if chips else "nvidia,tegra", l4t, tuple(drivers))


def _property(machine: Machine, name: str) -> str:
    return next(filter(None, (machine.text(f"{tree}/{name}") for tree in _TREES)), "")
