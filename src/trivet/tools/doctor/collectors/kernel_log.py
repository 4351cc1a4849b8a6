"""The lines of the kernel's log that bear on GPUs."""

import re

from trivet.tools.doctor.collectors import pci
from trivet.tools.doctor.machine import Machine, base_name

_MOST_LINES, _MOST_COLUMNS = 200, 400
_STAMP = re.compile(r"^(<\d+>)?(\[[\s\d.]+\]\s*)?")
_ALWAYS = re.compile(r"NVRM|Lockdown:.*module|Loading of .*module.* is rejected")
_DRIVER = re.compile(r"(?i)(\[drm.*|misc )?(nvidia|nouveau|nova|amdgpu|kfd|vfio.pci|nvgpu|dxg|panfrost|panthor|mali)")
_TROUBLE = re.compile(r"(?i)error|fail|\b(fault|reset|hang)\b|time(d )?out|unknown|(un|not )supported|disagrees")
_BUS_TROUBLE = re.compile(r"\bAER\b|PCIe Bus Error|BAR \d+.*(no space|fail|can't)|Link Down")


def collect(machine: Machine) -> tuple[str, ...] | None:
    """None where only root may read the log. A line that repeats is kept once, at its last place."""
    journal = "journalctl", "--dmesg", "--quiet", "--no-pager", "--output=cat", "-n20000"
    log = machine.run("dmesg") or machine.run(*journal)
    if not log.strip():
        return None
    ours = [base_name(hop) for device in pci.devices(machine) for hop in pci.route(machine, device)]

    def matters(message: str) -> bool:
        if _ALWAYS.match(message) or (_DRIVER.match(message) and _TROUBLE.search(message)):
            return True
        return any(address in message for address in ours) and bool(_BUS_TROUBLE.search(message))

    lines = (line[:_MOST_COLUMNS].rstrip() for line in reversed(log.splitlines()))
    latest: dict[str, str] = {}
    for line in lines:
        if len(latest) < _MOST_LINES and matters(message := _STAMP.sub("", line)):
            latest.setdefault(message, line)
    return tuple(reversed(latest.values()))
