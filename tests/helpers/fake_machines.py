"""Folders that stand in for machines: their /sys, /proc, /dev, libraries and programs."""

import json
import os
from pathlib import Path

from trivet.tools.doctor.machine import Machine

KERNEL = "6.8.0-45-generic"
LIB = "/usr/lib/x86_64-linux-gnu"
DRIVER = b"\x7fELF\2 dlopen ioctl"
STUB = b"\x7fELF\2 cuInit"


class Tree:
    def __init__(self, root):
        self.root = Path(root).resolve()
        self.root.mkdir(parents=True, exist_ok=True)
        self.printed = {}

    def at(self, path):
        path = self.root / path.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, files, folder=""):
        for name, content in files.items():
            self.at(f"{folder}/{name}").write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())
        return self

    def link(self, path, target):
        self.at(path).unlink(missing_ok=True)
        self.at(path).symlink_to(os.path.relpath(self.at(target), self.at(path).parent))

    def program(self, path, answers):
        """`answers` maps a first argument, or "" for any, to what it prints."""
        self.write({path: ""}).at(path).chmod(0o755)
        self.printed[path] = answers

    def library(self, folder, name, version, content=DRIVER):
        real = f"{folder}/{name.partition('.so')[0]}.so.{version}"
        self.write({real: content}).link(f"{folder}/{name}", real)

    def pci(self, route, vendor, device, kind=0x030000, driver=None, link=None, **files):
        """`route` is the addresses from the root port down. `link` is GT/s and lanes: now, and at most."""
        folder, address = f"/sys/devices/pci0000:00/{route}", route.rpartition("/")[2]
        files |= dict(vendor=f"{vendor:#06x}", device=f"{device:#06x}", **{"class": f"{kind:#08x}"})
        if link:
            files |= dict(current_link_speed=f"{link[0]:.1f} GT/s PCIe", current_link_width=link[1])
            files |= dict(max_link_speed=f"{link[2]:.1f} GT/s PCIe", max_link_width=link[3])
        self.write(files, folder).link(f"/sys/bus/pci/devices/{address}", folder)
        if driver:
            self.link(f"/sys/bus/pci/drivers/{driver}/{address}", folder)
            self.link(f"{folder}/driver", f"/sys/bus/pci/drivers/{driver}")
        return folder

    def icd(self, path, library):
        self.write({path: json.dumps({"file_format_version": "1.0.1", "ICD": {"library_path": library}})})

    def toolkit(self, home, version, targets="sm_75 sm_86 sm_90", gcc=13):
        release = f"nvcc: NVIDIA (R) Cuda compiler driver\nCuda compilation tools, release {version}, V{version}.131"
        self.program(f"{home}/bin/nvcc", {"--version": release, "--list-gpu-code": targets.replace(" ", "\n")})
        refusals = f"#error gcc versions later than {gcc} are not\n#error clang version must be less than 18 and"
        self.write({"bin/nvcc.profile": "", "include/crt/host_config.h": refusals}, home)

    def machine(self, os="linux", kernel=KERNEL, architecture="x86_64", host="box", denied=(), **variables):
        printed = self.printed

        class Fake(Machine):
            def run(self, name, *arguments):
                path = name if "/" in name else next(iter(self.programs(name, "/sbin")), "")
                answers = printed.get(self.resolve(path), {})
                return answers.get("".join(arguments[:1]), answers.get("", ""))

            def usable(self, path):
                return path not in denied

        return Fake(
            str(self.root), {"PATH": "/usr/bin", "HOME": "/home/ada"} | variables, os, kernel, architecture, host
        )


def ubuntu(root):
    """A desktop without a GPU."""
    tree = Tree(root).write(
        {
            "/etc/os-release": 'NAME="Ubuntu"\nPRETTY_NAME="Ubuntu 24.04.1 LTS"',
            "/etc/group": f"root:x:12345:\nrender:x:{os.getegid()}:",
            "/proc/self/status": "Name:\tpython\nUid:\t1000\t1000\t1000\t1000\nGid:\t701\t701\t701\t701\nGroups:\t ",
            "/proc/self/limits": "Max locked memory 8388608 9999999 bytes\nMax address space unlimited unlimited bytes",
            "/proc/1/comm": "systemd",
            "/proc/1/cgroup": "0::/init.scope",
            "/proc/cmdline": "BOOT_IMAGE=/vmlinuz root=UUID=0b1c2d3e-1111-2222-3333-444455556666 ro quiet",
            "/proc/modules": "ext4 1 0 - Live 0x0",
            f"/lib/modules/{KERNEL}/modules.dep": "kernel/fs/ext4.ko.zst:",
            f"/lib/modules/{KERNEL}/build/Makefile": "",
            "/sys/firmware/acpi/tables": "",
            "/dev/null": "",
        }
    )
    tree.pci("0000:00:00.0", 0x8086, 0x4660, 0x060000)
    tree.program("/usr/bin/gcc", {"--version": "gcc (Ubuntu 13.2.0-23ubuntu4) 13.2.0\nCopyright (C) 2023"})
    return tree


def geforce(root):
    """An idle RTX 3090 in a slot of the third generation, with a driver and no toolkit."""
    tree = ubuntu(root)
    tree.pci("0000:00:01.0", 0x8086, 0x460D, 0x060400, "pcieport", link=(2.5, 16, 8, 16))
    tree.pci("0000:00:01.0/0000:01:00.0", 0x10DE, 0x2204, driver="nvidia", link=(2.5, 16, 16, 16))
    tree.pci("0000:00:01.0/0000:01:00.1", 0x10DE, 0x1AEF, 0x040300, "snd_hda_intel")
    tree.write(
        {
            "/proc/modules": "nvidia_uvm 1 0 - Live 0x0\nnvidia 1 1 nvidia_uvm, Live 0x0\next4 1 0 - Live 0x0",
            "/proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.14  Thu Feb 22\n"
            "GCC version:  gcc version 13.2.0",
            "/proc/driver/nvidia/gpus/0000:01:00.0/information": "Model: \t\t NVIDIA GeForce RTX 3090\n"
            "GPU UUID: \t GPU-0b1c2d3e-1111-2222-3333-444455556666\nVideo BIOS: \t 94.02.42.00.a9",
            f"/lib/modules/{KERNEL}/modules.dep": "dkms/nvidia.ko.zst:\ndkms/nvidia-uvm.ko: dkms/nvidia.ko",
            f"/var/lib/dkms/nvidia/550.54.14/{KERNEL}/x86_64/module/nvidia.ko.zst": "",
            "/etc/modprobe.d/nvidia.conf": "# blacklist nvidia\nblacklist nouveau\noptions nouveau modeset=0",
            **dict.fromkeys(["/dev/nvidia0", "/dev/nvidiactl", "/dev/nvidia-uvm"], ""),
        }
    )
    for name in ("libcuda.so.1", "libnvidia-ml.so.1", "libGLX_nvidia.so.0"):
        tree.library(LIB, name, "550.54.14")
    tree.library(LIB, "libvulkan.so.1", "1.3.275")
    tree.icd("/usr/share/vulkan/icd.d/nvidia_icd.json", "libGLX_nvidia.so.0")
    return tree


def radeon(root):
    """An RX 6700 XT, behind the switch that such a card has inside, in a slot of four lanes."""
    tree = ubuntu(root)
    tree.pci("0000:00:01.1", 0x1022, 0x1483, 0x060400, "pcieport", link=(16, 4, 16, 4))
    tree.pci("0000:00:01.1/0000:01:00.0", 0x1002, 0x1478, 0x060400, "pcieport", link=(16, 4, 16, 16))
    tree.pci("0000:00:01.1/0000:01:00.0/0000:02:00.0", 0x1002, 0x1479, 0x060400, "pcieport", link=(16, 16, 16, 16))
    route = "0000:00:01.1/0000:01:00.0/0000:02:00.0/0000:03:00.0"
    card = tree.pci(route, 0x1002, 0x73DF, driver="amdgpu", link=(16, 16, 16, 16))
    tree.write(dict(mem_info_vram_total=12 << 30, mem_info_vram_used=1 << 20, gpu_busy_percent=3), card)
    tree.write(dict(vbios_version="113-D5121100-101"), card)
    tree.write(dict(temp1_input=41000, temp1_crit=110000, power1_average=9000000), f"{card}/hwmon/hwmon3")
    tree.write(dict(power1_cap=186000000, power1_cap_default=186000000), f"{card}/hwmon/hwmon3")
    tree.link("/sys/class/drm/renderD128/device", card)
    tree.write(
        {
            "/sys/class/kfd/kfd/topology/nodes/0/properties": "cpu_cores_count 16\nsimd_count 0\nlocation_id 0",
            "/sys/class/kfd/kfd/topology/nodes/1/properties": "cpu_cores_count 0\nsimd_count 80\n"
            "gfx_target_version 100301\nlocation_id 768\ndomain 0\nunique_id 1234567890123",
            "/usr/share/misc/pci.ids": "1001  Kolter\n\t73df  Other\n1002  AMD\n\t73da  Navi 21\n# A note\n"
            "\t\t1002 73df  A board\n\t73df  Navi 22 [Radeon RX 6700 XT]\n1003  ULSI",
            "/proc/modules": "amdgpu 1 0 - Live 0x0",
            "/dev/kfd": "",
            "/dev/dri/renderD128": "",
            "/opt/rocm-6.2.2/.info/version": "6.2.2-116",
            "/opt/rocm-6.2.2/lib/rocblas/library/TensileLibrary_lazy_gfx1030.dat": "",
            "/opt/rocm-6.2.2/lib/rocblas/library/Kernels.so-000-gfx90a-xnack+.hsaco": "",
        }
    )
    tree.link("/opt/rocm", "/opt/rocm-6.2.2")
    return tree
