"""The GPUs' device nodes, and whether this process may use them."""

import stat

from trivet.diagnosis.facts import DeviceNode
from trivet.tools.doctor.machine import Machine, base_name, find

_PATTERNS = (
    *("nvidiactl", "nvidia[0-9]*", "nvidia-uvm", "kfd", "dri/renderD*", "dxg"),
    *("nvmap", "nvhost-gpu", "nvgpu/igpu0/ctrl", "mali[0-9]"),  # Of systems on a chip
)


def collect(machine: Machine) -> tuple[DeviceNode, ...] | None:
    if not machine.names("/dev"):
        return None
    paths = (path for pattern in _PATTERNS for path in machine.glob("/dev", pattern))
    return tuple(filter(None, (_node(machine, path) for path in paths)))


def _node(machine: Machine, path: str) -> DeviceNode | None:
    if not (found := machine.stat(path)):
        return None
    status = machine.text("/proc/self/status")
    own, others = find(r"^Gid:\s+\d+\s+(\d+)", status), find(r"^Groups:(.*)", status) or ""
    return DeviceNode(
        path=path,
        usable=machine.usable(path),
        mode=stat.S_IMODE(found.st_mode),
        gid=found.st_gid,
        group=find(rf"^([^:\n]+):[^:\n]*:{found.st_gid}:", machine.text("/etc/group")) or "",
        member=str(found.st_gid) in (own, *others.split()) if own else None,
        driver=machine.driver(f"/sys/class/drm/{base_name(path)}/device") or None,
    )
