"""`--binary`: the GPU libraries and the GPU code of a program or a library, which is neither run nor loaded."""

import mmap
import re
import shutil
from dataclasses import replace
from pathlib import Path

from trivet.diagnosis.results import BinaryProbe, GpuCode, LoadedLibrary
from trivet.errors import InputError
from trivet.tools.doctor.collectors import libraries
from trivet.tools.doctor.machine import Machine, find
from trivet.tools.doctor.probes.dynamic_loader import DynamicLoader, Elf, read_elf
from trivet.tools.doctor.probes.fatbin import gpu_code

_DRIVER = "libcuda.so.1"
_NAMED_FOR_RELEASE = "cudart|nvrtc|nvrtc-builtins|nvJitLink|nvfatbin"  # Their files carry the toolkit's version.
_NAMED_FOR_MAJOR = r"cublas|cublasLt|nvblas|npp\w+|nvjpeg|cupti"
_NAMED_OTHERWISE = r"cufftw?|curand|cusolver\w*|cusparse|cufile|nvToolsExt"
_VENDORS = re.compile(
    rf"lib({_NAMED_FOR_RELEASE}|{_NAMED_FOR_MAJOR}|{_NAMED_OTHERWISE}|cuda|nvidia-[\w-]+|cudnn\w*|cusparseLt|cutensor\w*"
    r"|nccl|nvshmem\w*|nvinfer\w*|amdhip64|hiprtc|hsa-runtime64|amd_comgr|rccl|MIOpen"
    r"|(hip|roc)(blas|blaslt|fft|rand|solver|sparse))(-[0-9a-f]{8})?\.so"
)


def inspect(given: str, machine: Machine) -> BinaryProbe:
    path = _locate(given)
    if not (root := read_elf(path)):
        return _without_libraries(path)
    loader = DynamicLoader(root, machine)
    loaded = list(loader.walk())
    others = [elf for library, elf in loaded if elf and not _is_for_gpus(library)]
    code = [found for elf in (root, *others) if (found := _code(elf.path, elf.relocatable))]
    names = [library.name for library, _ in loaded]
    runtime = any("libcudart" in name for name in names) or any("gfx" not in each.target_sets[0][0] for each in code)
    if runtime and _DRIVER not in names:  # CUDA's runtime, linked in or not, opens the driver by itself.
        library, driver = loader.find(_DRIVER, (root,))
        loaded += [(library, driver)] if driver else []
    shown = [_described(library, elf, machine) for library, elf in loaded if _is_for_gpus(library) or not elf]
    return BinaryProbe(path, tuple(shown), tuple(code))


def _locate(given: str) -> str:
    path = given if Path(given).exists() else shutil.which(given)
    if not (path and Path(path).is_file()):
        problem = "is not a file" if path else "does not exist"
        raise InputError(f"{given!r} {problem}. Give --binary a program or a shared library.")
    return path


def _without_libraries(path: str) -> BinaryProbe:
    """Inspect a file that is not ELF. An archive, a bare fat binary or a Windows program can hold GPU code."""
    with Path(path).open("rb") as file:
        start = file.read(4)
    if Path(path).stat().st_size and start != b"\x7fELF" and (code := _code(path)):
        return BinaryProbe(path, code=(code,))
    if start.startswith(b"#!"):
        raise InputError(f"{path} is a script. Give --binary the program or library that it runs, or use --python.")
    problem = "is a damaged ELF file" if start == b"\x7fELF" else "is no ELF file, and holds no GPU code"
    raise InputError(f"{path} {problem}. Give --binary a program or a shared library.")


def _code(path: str, relocatable: range = range(0)) -> GpuCode | None:
    with Path(path).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return gpu_code(path, data, relocatable)


def _is_for_gpus(library: LoadedLibrary) -> bool:
    return bool(_VENDORS.match(Path(library.name).name))


def _described(library: LoadedLibrary, elf: Elf | None, machine: Machine) -> LoadedLibrary:
    if not _is_for_gpus(library):
        return library
    path = library.path or library.name
    stub = bool(elf) and libraries.kind_of(machine, Path(library.name).name, path) == "stub"
    return replace(library, gpu=True, toolkit=_toolkit(path, found=bool(elf)), stub=stub)


def _toolkit(path: str, found: bool) -> str | None:
    """The CUDA release that a library belongs to, from its file name or, failing that, from its folder's name."""
    name, folder = Path(path).name, find(r"/cu(?:da-)?(1\d(?:\.\d+)?)/", path)
    if found and (release := find(rf"lib(?:{_NAMED_FOR_RELEASE})\.so\.(\d+\.\d+)\.\d", name)):
        return release
    if major := find(rf"lib(?:{_NAMED_FOR_RELEASE}|{_NAMED_FOR_MAJOR})(?:-\w+)?\.so\.(\d\d?)\b", name):
        return folder if folder and folder.startswith(major) else major
    return folder if re.match(rf"lib({_NAMED_OTHERWISE})\.", name) else None
