"""Every copy of the GPU libraries that Linux's dynamic loader can find, in search order. None of them is loaded."""

import re
from collections.abc import Iterator
from typing import Literal

from trivet.diagnosis.facts import Library
from trivet.tools.doctor.machine import Machine, base_name, find

_NAME = re.compile(
    r"libcuda\.so|lib(cuda|nvidia-ml|nvidia-ptxjitcompiler|cudart|cublas|cublasLt|cudnn|cusparse|nccl|nvrtc|nvJitLink"
    r"|amdhip64|hsa-runtime64|rocblas|vulkan|EGL|Xext)\.so\.\d+"
)
_ELF, _ELF_32 = b"\x7fELF", b"\x7fELF\1"
_LARGEST_STUB = 1 << 20


def collect(machine: Machine) -> tuple[Library, ...] | None:
    if machine.os != "linux":
        return None
    found: dict[tuple[str, str], Library] = {}
    for name, path, source in search(machine, _NAME):
        real = machine.resolve(path)
        version = find(r"\.so\.(\d+(?:\.\d+)+)$", real)
        found.setdefault((name, real), Library(name, path, version, source, kind_of(machine, name, real)))
    return tuple(found.values())


def search(machine: Machine, wanted: re.Pattern[str]) -> Iterator[tuple[str, str, str]]:
    """The name, path and source of each file that a 64-bit program could get for a name that matches."""
    for name, path, source in _candidates(machine):
        if wanted.fullmatch(name) and machine.exists(path) and machine.data(path, len(_ELF_32)) != _ELF_32:
            yield name, path, source


def _candidates(machine: Machine) -> Iterator[tuple[str, str, str]]:
    for path in re.findall(r"[^:\s]+", machine.environment.get("LD_PRELOAD", "")):
        # A preloaded library is matched by its soname, whatever its file is called.
        name = re.sub(r"^(libcuda|libnvidia-ml)\.so.*", r"\1.so.1", base_name(path))
        yield re.sub(r"(\.so\.\d+)[\d.]*$", r"\1", name), path, "LD_PRELOAD"
    if listed := machine.environment.get("LD_LIBRARY_PATH"):
        for folder in re.split("[:;]", listed):
            yield from ((base_name(path), path, "LD_LIBRARY_PATH") for path in machine.glob(folder or ".", "lib*"))
    for name, path in re.findall(r"^\t(\S+) \(.*\) => (.+)", machine.run("ldconfig", "-p"), re.MULTILINE):
        yield name, path, "system"
    triplet = f"lib/{machine.architecture}-linux-gnu"
    for folder in (triplet, f"usr/{triplet}", "lib64", "usr/lib64", "lib", "usr/lib"):
        yield from ((base_name(path), path, "system") for path in machine.glob(f"/{folder}", "lib*"))


def kind_of(machine: Machine, name: str, real: str) -> Literal["normal", "stub", "compat", "wsl"]:
    if real.startswith("/usr/lib/wsl/"):
        return "wsl"
    if "/stubs/" in real or (name.startswith(("libcuda.", "libnvidia-ml.")) and _looks_like_stub(machine, real)):
        return "stub"
    return "compat" if "/compat/" in real or "/cuda-compat/" in real else "normal"


def _looks_like_stub(machine: Machine, path: str) -> bool:
    """Recognise a stub that was copied out of `stubs/`: it is small, and calls neither `ioctl` nor `dlopen`."""
    data = machine.data(path, _LARGEST_STUB)
    return data.startswith(_ELF) and len(data) < _LARGEST_STUB and b"ioctl" not in data and b"dlopen" not in data
