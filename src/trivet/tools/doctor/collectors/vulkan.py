"""Vulkan's loader, and the drivers that it will try."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from trivet.diagnosis.facts import Icd, Library, Vulkan
from trivet.tools.doctor.collectors import libraries
from trivet.tools.doctor.machine import Machine, base_name, parent

_OVERRIDES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")


def collect(machine: Machine, found: Sequence[Library] | None) -> Vulkan:
    loader = None if found is None else any(library.name == "libvulkan.so.1" for library in found)
    # Windows lists its drivers in the registry.
    usual = None if machine.os == "windows" else _icds(machine, _usual_manifests(machine))
    for variable in _OVERRIDES:
        if machine.folders(variable):
            return Vulkan(loader, _icds(machine, _named_manifests(machine, variable)), variable, usual or ())
    return Vulkan(loader, usual)


def _named_manifests(machine: Machine, variable: str) -> list[str]:
    """The manifests that a variable names, directly or by folder. A missing one is kept, so that it is reported."""
    return [path for entry in machine.folders(variable) for path in machine.glob(entry, "*.json") or [entry]]


def _usual_manifests(machine: Machine) -> list[str]:
    home = machine.environment.get("HOME", "")
    folders = [
        *(machine.folders("XDG_CONFIG_HOME") or [f"{home}/.config"]),
        *(machine.folders("XDG_CONFIG_DIRS") or ["/etc/xdg"]),
        *("/usr/local/etc", "/etc"),
        *(machine.folders("XDG_DATA_HOME") or [f"{home}/.local/share"]),
        *(machine.folders("XDG_DATA_DIRS") or ["/usr/local/share", "/usr/share"]),
    ]
    searched = (path for folder in folders for path in machine.glob(f"{folder.rstrip('/')}/vulkan/icd.d", "*.json"))
    return [*_named_manifests(machine, "VK_ADD_DRIVER_FILES"), *searched]


def _icds(machine: Machine, manifests: Iterable[str]) -> tuple[Icd, ...]:
    named = {manifest: _library(machine, manifest) for manifest in manifests}
    bare = re.compile("|".join(re.escape(library) for library in named.values() if library))
    findable = {name for name, _, _ in libraries.search(machine, bare)} if named and machine.os == "linux" else None

    def icd(manifest: str, library: str | None) -> Icd:
        if library is None:
            return Icd(manifest, found=False)
        path = library.replace("\\", "/")
        found = None if findable is None else library in findable
        if "/" in path:
            found = machine.exists(path if re.match(r"(\w:)?/", path) else f"{parent(manifest) or '.'}/{path}")
        return Icd(manifest, library, found, software=bool(re.search("lvp|swiftshader", base_name(path))))

    # Distributions install a second manifest of each driver, for 32-bit programs.
    return tuple(icd(*each) for each in named.items() if not re.search(r"[._](i[3-6]86|armv\d\w*)\.json$", each[0]))


def _library(machine: Machine, manifest: str) -> str | None:
    with suppress(ValueError, RecursionError):
        match json.loads(machine.text(manifest)):
            case {"ICD": {"library_path": str(path)}} if path:
                return path
    return None
