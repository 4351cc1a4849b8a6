"""What the live probes found: measurements and errors, with no verdicts. None means "not measured".

Rates are in bytes or operations a second. A PCI address is as sysfs writes it: "0000:3b:00.0".
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Failure:
    kind: Literal["error", "wrong", "timeout", "crash"]  # "wrong": it ran, and gave a wrong result.
    step: str
    message: str  # In the words of the driver, compiler or framework, where there are any.
    status: int | None = None  # The driver's or the CUDA runtime's number for it.


@dataclass(frozen=True)
class ProbeStep:
    """One probe step. It passed, unless it has a failure or a reason for being skipped."""

    name: str
    failure: Failure | None = None
    skipped: str | None = None


@dataclass(frozen=True)
class Link:
    """A PCIe link when it was read. An idle GPU slows its link, so this says little unless the GPU was busy."""

    generation: int | None = None
    width: int | None = None
    max_generation: int | None = None  # The best that both the card and its slot support.
    max_width: int | None = None
    bytes_per_second: float | None = None  # What `generation` and `width` carry one way, before packets' overhead.


@dataclass(frozen=True)
class MatmulRate:
    flops_per_second: float
    dtype: str
    method: str  # What was timed, in a few words.


@dataclass(frozen=True)
class Peer:
    """Copies from one device to another. Without `direct` access they pass through the host."""

    device: str
    direct: bool
    bytes_per_second: float | None = None


@dataclass(frozen=True)
class Stress:
    seconds: float
    rounds: int
    wrong_rounds: int
    first_flops_per_second: float | None = None  # Over the first tenth of the time,
    last_flops_per_second: float | None = None  # and over the last.
    min_clock_mhz: int | None = None
    max_clock_mhz: int | None = None
    max_watts: float | None = None
    limit_watts: float | None = None
    max_celsius: float | None = None
    throttles: tuple[str, ...] = ()  # Every reason seen, as `facts.Health.throttled` names them.


@dataclass(frozen=True)
class DeviceProbe:
    """The steps are, in order: properties, memory, kernel, host bandwidth, device bandwidth, matmul, streams, peers,
    nvcc and stress. Those that don't apply are left out, and so are those that a failure kept from running.
    """

    name: str  # "cuda:0"
    description: str = ""
    software: bool = False  # A GPU's API emulated on the CPU, such as lavapipe.
    architecture: str | None = None  # "sm_90", "gfx942"; None on Vulkan.
    pci_address: str | None = None
    memory_bytes: int | None = None
    steps: tuple[ProbeStep, ...] = ()
    upload_bytes_per_second: float | None = None
    download_bytes_per_second: float | None = None
    link: Link | None = None
    copy_bytes_per_second: float | None = None  # Within the device: read plus written.
    memory_bytes_per_second: float | None = None  # The peak, from the memory's clock and bus width.
    matmul: MatmulRate | None = None
    stream_speedup: float | None = None  # The speedup of four small kernels on four streams: from 1 to 4.
    peers: tuple[Peer, ...] = ()
    nvcc: str | None = None  # The nvcc that the step "nvcc" used.
    stress: Stress | None = None


@dataclass(frozen=True)
class BackendProbe:
    """`failure.step` is "load" if the library is missing, and "start" if it would not start or list its devices."""

    backend: str  # "cuda", "rocm" or "vulkan"
    failure: Failure | None = None
    devices: tuple[DeviceProbe, ...] = ()


@dataclass(frozen=True)
class FrameworkProbe:
    """An installed framework. `failure.step` is "start" (the interpreter), "import", "devices" or "operation"."""

    name: str  # "torch", "jax" or "onnxruntime"
    python: str
    version: str | None = None
    build: str | None = None  # "cuda", "rocm", "cpu" or another accelerator's name.
    build_version: str | None = None  # Of CUDA or ROCm: "12.8".
    packages: tuple[str, ...] = ()  # Its installed distributions: "onnxruntime-gpu 1.23.0", "jax-cuda12-plugin 0.7.0".
    architectures: tuple[str, ...] = ()  # "sm_90", "compute_120", "gfx942"; empty if it does not say.
    providers: tuple[str, ...] = ()  # ONNX Runtime's.
    devices: tuple[str, ...] = ()  # The GPUs that it sees.
    ran_on: Literal["gpu", "cpu"] | None = None  # "cpu" with a build for a GPU is a silent fallback.
    output: str = ""  # The end of its warnings, which often say why.
    failure: Failure | None = None
    skipped: str | None = None  # Why it was not imported.


@dataclass(frozen=True)
class LoadedLibrary:
    """A library that the dynamic loader would look for."""

    name: str  # "libcudart.so.12"
    needed_by: str
    path: str | None = None  # With links resolved. None: it is not found.
    found_by: str | None = None  # "RPATH", "LD_LIBRARY_PATH", "RUNPATH", "system", "LD_PRELOAD" or "path"
    gpu: bool = False  # Part of CUDA or ROCm.
    toolkit: str | None = None  # The CUDA release that it comes from, as far as can be told: "12" or "12.4".
    stub: bool = False  # For linking only.


@dataclass(frozen=True)
class GpuCode:
    """The device code in one file. Each target set belongs to some of its kernels, and says where those can run.

    A program may keep some kernels for one kind of card, and never call them on another.
    """

    path: str
    target_sets: tuple[tuple[str, ...], ...]  # Cubins "sm_90", "sm_90a", "sm_100f"; PTX "compute_90"; "gfx942".
    ptx_toolkit: str | None = None  # The newest CUDA release that wrote PTX in it: "12.8".


@dataclass(frozen=True)
class BinaryProbe:
    path: str
    libraries: tuple[LoadedLibrary, ...] = ()  # CUDA's and ROCm's libraries, and any other that is missing.
    code: tuple[GpuCode, ...] = ()  # Its own first, then that of the libraries that it loads, apart from NVIDIA's.


@dataclass(frozen=True)
class ProbeResults:
    backends: tuple[BackendProbe, ...] = ()
    frameworks: tuple[FrameworkProbe, ...] = ()
    binary: BinaryProbe | None = None

    @property
    def devices(self) -> list[DeviceProbe]:
        return [device for backend in self.backends for device in backend.devices]
