"""The kernel's modules, how it was booted, and what DKMS has built for it."""

import re
from collections.abc import Iterable
from dataclasses import replace

from trivet.diagnosis.facts import DkmsModule, LinuxKernel, System
from trivet.tools.doctor.machine import Machine, base_name

_MODULE = re.compile(
    r"nvidia(_(uvm|drm|modeset|peermem))?|nouveau|nova(_core|_drm)?|vfio_pci|amdgpu|radeon|i915|xe"
    r"|nvgpu|panfrost|panthor|mali_kbase|msm|v3d|dxgkrnl|ib_uverbs"
)
_PARAMETER = re.compile(
    r"nomodeset$|(\w+_)?iommu[.=]|pci=|pcie_a\w+=|lockdown=|module\.sig_enforce"
    r"|(nvidia|nouveau|amdgpu|radeon|vfio)[\w-]*\."
)
_MODPROBE_FOLDERS = ("/etc/modprobe.d", "/run/modprobe.d", "/usr/lib/modprobe.d", "/lib/modprobe.d")


def collect(machine: Machine, system: System) -> LinuxKernel:
    loaded = re.findall(r"^\S+", machine.text("/proc/modules"), re.MULTILINE) + machine.names("/sys/module")
    booted = machine.text("/proc/cmdline").split()
    kernel = LinuxKernel(
        modules=_for_gpus(loaded) if loaded else None,
        parameters=tuple(filter(_PARAMETER.match, booted)) if booted else None,
    )
    if system.container or system.wsl:  # The files in here do not belong to the running kernel.
        return kernel
    modules = f"/lib/modules/{machine.kernel}"
    listed = machine.text(f"{modules}/modules.dep") + "\n" + machine.text(f"{modules}/modules.builtin")
    on_disk = re.findall(r"^(?:[^:\n]*/)?([\w-]+)\.ko", listed, re.MULTILINE)
    return replace(
        kernel,
        installed=_for_gpus(on_disk) if on_disk else None,
        blacklisted=_for_gpus(_blacklisted(machine, booted)),
        secure_boot=_secure_boot(machine),
        headers=machine.exists(f"{modules}/build/Makefile"),
        dkms=_dkms(machine),
    )


def _for_gpus(names: Iterable[str]) -> tuple[str, ...]:
    """The GPU modules among `names`, as `lsmod` spells them. Debian's files have names such as nvidia-current-uvm."""
    plain = (re.sub(r"_(current|open|tesla|legacy|\d{3}(xx)?)", "", name.replace("-", "_")) for name in names)
    return tuple(sorted(set(filter(_MODULE.fullmatch, plain))))


def _blacklisted(machine: Machine, booted: list[str]) -> list[str]:
    # If several folders have a file of the same name, modprobe reads only the first.
    files = {base_name(path): path for folder in _MODPROBE_FOLDERS[::-1] for path in machine.glob(folder, "*.conf")}
    names: list[str] = []
    for words in (line.split() for path in files.values() for line in machine.text(path).splitlines()):
        match words:
            case ["blacklist", name, *_] | ["alias", name, "off"]:
                names.append(name)
            case ["install", name, command] if base_name(command) in ("false", "true"):
                names.append(name)
    for key, _, value in (word.partition("=") for word in booted):
        if key in ("modprobe.blacklist", "module_blacklist", "rd.driver.blacklist"):
            names += value.split(",")
    return names


def _secure_boot(machine: Machine) -> bool | None:
    if not machine.exists("/sys/firmware/efi"):
        return False if machine.names("/sys/firmware") else None
    for variable in machine.glob("/sys/firmware/efi/efivars", "SecureBoot-*"):
        if len(value := machine.data(variable)) == 5:  # Four bytes of attributes come first.
            # `mokutil --disable-validation` leaves it on in the firmware, and off for the kernel.
            waivers = machine.glob("/sys/firmware/efi/efivars", "MokSBStateRT-*")
            return value[4] == 1 and not any(machine.data(waiver)[4:] == b"\1" for waiver in waivers)
    return None


def _dkms(machine: Machine) -> tuple[DkmsModule, ...]:
    """Read DKMS's build tree, because `dkms status` is slow and often needs root."""
    modules = []
    for pattern in ("nvidia*/[0-9]*", "amdgpu/[0-9]*"):
        for folder in machine.glob("/var/lib/dkms", pattern):
            name, version = folder.split("/")[-2:]
            kernels = (path.split("/")[-4] for path in machine.glob(folder, "[0-9]*/*/module/*.ko*"))
            if name != "nvidia-fs":  # GPUDirect Storage, which is no part of the driver
                modules.append(DkmsModule(name.partition("-")[0], version, tuple(dict.fromkeys(kernels))))
    return tuple(modules)
