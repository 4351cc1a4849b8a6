"""The host compiler that nvcc would call."""

from collections.abc import Sequence

from trivet.diagnosis.facts import CppCompiler, Toolkit
from trivet.tools.doctor.machine import Machine, find

_CCBIN = r"""(?:-ccbin|--compiler-bindir)[= ]+("[^"]+"|\S+)"""
_BANNERS = {"clang": r"clang version (\d[\d.]*)", "msvc": r"C/C\+\+ .*? (\d+\.\d[\d.]*)", "gcc": r"\) (\d+\.\d[\d.]*)"}


def collect(machine: Machine, toolkits: Sequence[Toolkit]) -> CppCompiler:
    if not (path := _path(machine, toolkits)):
        return CppCompiler("")
    banner = machine.run(path) if machine.os == "windows" else machine.run(path, "--version")
    for name, pattern in _BANNERS.items():
        if version := find(pattern, banner):
            return CppCompiler(name, version, path)
    return CppCompiler(path=path)


def _path(machine: Machine, toolkits: Sequence[Toolkit]) -> str | None:
    name = "cl" if machine.os == "windows" else "gcc"
    flags = " ".join(machine.environment.get(f"NVCC_{end}_FLAGS", "") for end in ("APPEND", "PREPEND"))
    chosen = (find(_CCBIN, flags) or machine.environment.get("NVCC_CCBIN", "")).strip('"').replace("\\", "/")
    if "/" in chosen:  # It names the program or its folder.
        return machine.program(chosen, name) or (chosen if machine.data(chosen, 1) else None)
    beside = [f"{toolkit.path}/bin" for toolkit in toolkits[:1]]  # nvcc looks there first.
    return next(iter(machine.programs(chosen or name, *beside)), None)
