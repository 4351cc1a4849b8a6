"""The operating system, what it runs inside, and this process's limits."""

from trivet.diagnosis.facts import System
from trivet.tools.doctor.machine import Machine, find, integer

_MARKERS = {"/run/.containerenv": "podman", "/.dockerenv": "docker", "/.singularity.d": "apptainer"}
_GVISOR = "#1 SMP Sun Jan 10 15:06:54 PST 2016"  # The kernel build that gVisor always reports.


def collect(machine: Machine) -> System:
    if machine.os != "linux":
        return System(machine.os, _release(machine), machine.kernel, machine.architecture, wsl=0)
    return System(
        os=machine.os,
        release=_release(machine),
        kernel=machine.kernel,
        machine=machine.architecture,
        wsl=_wsl(machine),
        container=_container(machine),
        locked_memory=_limit(machine, "locked memory"),
        address_space=_limit(machine, "address space"),
    )


def _release(machine: Machine) -> str | None:
    if machine.os == "windows":
        return f"Windows {machine.kernel}"
    if machine.os == "darwin":
        version = machine.run("sw_vers", "-productVersion").strip()
        return f"macOS {version}".strip()
    described = machine.text("/etc/os-release") or machine.text("/usr/lib/os-release")
    return find(r"""^PRETTY_NAME=["']?([^"'\r\n]+)""", described)


def _wsl(machine: Machine) -> int:
    if machine.kernel.endswith("-Microsoft"):
        return 1
    # A kernel that the user built can have any name.
    return 2 if "microsoft" in machine.kernel or machine.exists("/dev/dxg") or machine.exists("/run/WSL") else 0


def _container(machine: Machine) -> str:
    if _GVISOR in machine.text("/proc/version"):
        return "gvisor"
    groups = machine.text("/proc/1/cgroup")
    if "KUBERNETES_SERVICE_HOST" in machine.environment or "kubepods" in groups:
        return "kubernetes"
    for marker, name in _MARKERS.items():
        if machine.exists(marker):
            return name
    return (
        find(r"\A(?!wsl)([a-z-]+)\Z", machine.text("/run/systemd/container"))
        or find(r"/(docker|lxc|containerd)\b", groups)
        or find(r"^\S+ \S+ \S+ \S+ / .* - overlay .*?/(docker|containerd)/", machine.text("/proc/self/mountinfo"))
        or ""
    )


def _limit(machine: Machine, name: str) -> int | None:
    soft = find(rf"^Max {name}\s+(\S+)", machine.text("/proc/self/limits"))
    return -1 if soft == "unlimited" else integer(soft)
