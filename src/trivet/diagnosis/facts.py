"""What is known about a machine: read from it by the collectors, loaded from a file, or picked out of a bug report.

Every field has a default, so a bug report can fill just a few. None means "not known", which no rule may take for
"absent": an empty tuple or False says that somebody looked and found nothing. Versions are dotted text, as printed.
These records are also the saved format, so a field may be added but not renamed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from trivet.diagnosis.results import Link, ProbeResults

Vendor = Literal["nvidia", "amd", "intel", "other"]


@dataclass(frozen=True)
class System:
    os: str | None = None  # "linux", "windows" or "darwin"
    release: str | None = None  # "Ubuntu 24.04.1 LTS"
    kernel: str | None = None
    machine: str | None = None  # "x86_64"
    wsl: int | None = None  # 1 or 2, and 0 outside WSL
    container: str | None = None  # "docker", "podman", "kubernetes", "gvisor" and so on; "" outside one
    locked_memory: int | None = None  # `ulimit -l` in bytes; -1 for no limit
    address_space: int | None = None  # `ulimit -v`, likewise


@dataclass(frozen=True)
class Soc:
    """A system on a chip, whose GPU is not on the PCI bus."""

    model: str | None = None  # "NVIDIA Jetson AGX Orin Developer Kit"
    chip: str | None = None  # "nvidia,tegra234", "rockchip,rk3588", "apple,silicon"
    l4t: str | None = None  # A Jetson's software release: "36.4.3"
    drivers: tuple[str, ...] = ()  # The kernel drivers of its render nodes: "panthor"


@dataclass(frozen=True)
class Health:
    """One reading of a GPU's sensors and error counters."""

    utilization: int | None = None  # Percent
    temperature: float | None = None  # Celsius
    slowdown_temperature: float | None = None
    power: float | None = None  # Watts
    power_limit: float | None = None
    default_power_limit: float | None = None
    # Any of "power_cap", "hw_slowdown", "sw_thermal", "hw_thermal" and "power_brake". Idling is not listed.
    throttled: tuple[str, ...] | None = None
    ecc: bool | None = None
    ecc_corrected: int | None = None  # Since the driver loaded
    ecc_uncorrected: int | None = None
    remap_pending: bool | None = None  # Bad memory will be retired at the next reset
    remap_failed: bool | None = None
    aer_correctable: int | None = None  # PCIe errors since boot
    aer_uncorrectable: int | None = None


@dataclass(frozen=True)
class Gpu:
    """One GPU: what the PCI bus, NVML and amdgpu say of it, joined by its address."""

    vendor: Vendor | None = None
    name: str | None = None
    address: str | None = None  # "0000:01:00.0"
    pci_id: str | None = None  # "10de:2335"
    driver: str | None = None  # The kernel driver bound to it; "" if none is
    index: int | None = None  # Its index in NVML or KFD. None for a GPU that a container sees but was not given
    capability: str | None = None  # "9.0"
    gfx: str | None = None  # "gfx1031"
    memory: int | None = None  # Bytes
    memory_used: int | None = None
    vbios: str | None = None
    compute_mode: str | None = None  # "default", "exclusive" or "prohibited"
    mig: bool | None = None
    fabric: str | None = None  # On NVSwitch: "not_started", "in_progress", "completed" or "failed"
    lost: bool | None = None  # It no longer answers on the bus
    link: Link = field(default_factory=Link)
    health: Health = Health()


@dataclass(frozen=True)
class Nvidia:
    """NVIDIA's driver."""

    module_version: str | None = None  # Of the loaded kernel module: "580.95.05"
    open_module: bool | None = None
    library_version: str | None = None  # Of the user-space libraries
    cuda_version: str | None = None  # The newest CUDA that the driver fully supports: "13.0"
    nvml: bool | None = None  # Whether NVML started
    # Why NVML failed, in nvidia-smi's words ("Driver/library version mismatch"), or how it hung or crashed.
    nvml_error: str | None = None
    nvswitches: int | None = None
    fabric_manager_version: str | None = None  # "" if it is not installed
    fabric_manager_running: bool | None = None  # Not known in a container, which can't see the host's processes


@dataclass(frozen=True)
class DkmsModule:
    name: str | None = None  # "nvidia", "amdgpu"
    version: str | None = None
    kernels: tuple[str, ...] = ()  # The kernel versions that it is built for


@dataclass(frozen=True)
class LinuxKernel:
    """The running Linux kernel, as far as it concerns GPUs."""

    modules: tuple[str, ...] | None = None  # Loaded: "nvidia_uvm", "nouveau", "vfio_pci"
    installed: tuple[str, ...] | None = None  # On disk for this kernel
    blacklisted: tuple[str, ...] | None = None
    parameters: tuple[str, ...] | None = None  # From the boot command line: "nomodeset", "iommu=pt"
    secure_boot: bool | None = None
    headers: bool | None = None  # Whether this kernel's headers are installed
    dkms: tuple[DkmsModule, ...] | None = None
    log: tuple[str, ...] | None = None  # Lines about GPUs (Xid, AER, refused modules), oldest first. Often needs root


@dataclass(frozen=True)
class DeviceNode:
    """A device node that exists."""

    path: str = ""  # "/dev/nvidia0", "/dev/kfd", "/dev/dri/renderD128", "/dev/dxg"
    usable: bool | None = None  # Whether this process may read and write it
    mode: int | None = None
    gid: int | None = None
    group: str | None = None  # "" if the group has no name here, as often in a container
    member: bool | None = None  # Whether this process is in that group
    driver: str | None = None  # The kernel driver of a render node: "amdgpu"


@dataclass(frozen=True)
class Library:
    """One copy of a GPU library that the dynamic loader can find."""

    name: str = ""  # As programs ask for it: "libcuda.so.1", "libcudart.so.12"
    path: str | None = None
    version: str | None = None  # From the name of the file that `path` leads to: "580.95.05"
    source: str | None = None  # "LD_PRELOAD", "LD_LIBRARY_PATH" or "system"
    # "stub" is the toolkit's link-time placeholder, "compat" is cuda-compat, and "wsl" comes from Windows' driver.
    kind: Literal["normal", "stub", "compat", "wsl"] = "normal"


@dataclass(frozen=True)
class Icd:
    """A Vulkan driver's manifest."""

    manifest: str = ""
    library: str | None = None  # As the manifest names it; None if the manifest is missing or garbled
    found: bool | None = None  # Whether that library exists
    software: bool | None = None  # It runs on the CPU: lavapipe or SwiftShader


@dataclass(frozen=True)
class Vulkan:
    loader: bool | None = None
    icds: tuple[Icd, ...] | None = None  # What the loader will try
    override: str | None = None  # The variable that replaced the search: "VK_DRIVER_FILES" or "VK_ICD_FILENAMES"
    hidden: tuple[Icd, ...] = ()  # What the search would have found without that variable


@dataclass(frozen=True)
class Toolkit:
    """A CUDA toolkit or a ROCm installation."""

    path: str | None = None
    version: str | None = None  # "12.4"
    on_path: bool | None = None  # Its nvcc or hipcc is the first on PATH
    # The targets that its files list, which override Trivet's tables: nvcc's "sm_90", or rocBLAS's "gfx1030".
    targets: tuple[str, ...] | None = None
    max_gcc: int | None = None
    max_clang: int | None = None
    named: bool = False  # CUDA_HOME or CUDA_PATH leads to it, perhaps through a link


@dataclass(frozen=True)
class CppCompiler:
    """The host compiler that nvcc would call."""

    name: str | None = None  # "gcc", "clang" or "msvc"; "" if there is none
    version: str | None = None
    path: str | None = None


@dataclass(frozen=True)
class Facts:
    collected: str | None = None  # When, in ISO 8601
    system: System = System()
    soc: Soc | None = None
    gpus: tuple[Gpu, ...] | None = None
    nvidia: Nvidia = Nvidia()
    kernel: LinuxKernel = LinuxKernel()
    nodes: tuple[DeviceNode, ...] | None = None
    libraries: tuple[Library, ...] | None = None  # In the loader's order: the first of each name wins
    vulkan: Vulkan = Vulkan()
    toolkits: tuple[Toolkit, ...] | None = None  # The one on PATH comes first
    rocm: tuple[Toolkit, ...] | None = None
    compiler: CppCompiler = CppCompiler()
    variables: Mapping[str, str] = field(default_factory=dict)  # The variables that are set and affect GPUs
    results: ProbeResults = field(default_factory=ProbeResults)
