"""Finding the GPU vendors' shared libraries. The doctor's children import this, so it imports nothing slow."""

import ctypes
import importlib.util
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def in_wheels(package: str, pattern: str) -> list[str]:
    """The matching paths in a package, which is not imported."""
    spec = importlib.util.find_spec(package)
    folders = (spec.submodule_search_locations if spec else None) or ()
    return [str(path) for folder in folders for path in sorted(Path(folder).glob(pattern))]


def of_rocm(name: str) -> tuple[str, ...]:
    """The pip SDK's copy comes first, since PyTorch would load it later, and two runtimes can't share tensors."""
    sdk = in_wheels("_rocm_sdk_core", f"lib/{name}.so*")
    return *sdk, f"{name}.so.7", f"{name}.so.6", f"{name}.so", f"/opt/rocm/lib/{name}.so"


DRIVERS = {
    "cuda": ("libcuda.so.1",),
    "rocm": of_rocm("libamdhip64"),
    "vulkan": ("libvulkan.so.1", "libvulkan.so"),
}


def load(names: Sequence[str]) -> ctypes.CDLL:
    """The one that the process has loaded already, or else the first that loads. `OSError` if none does."""
    for name in names:
        with suppress(OSError):
            return ctypes.CDLL(name, os.RTLD_NOLOAD)
    absent, broken = list[OSError](), list[OSError]()
    for name in names:
        try:
            return ctypes.CDLL(name)
        except OSError as error:
            (absent if str(error).startswith(f"{name}: cannot open") else broken).append(error)
    raise (broken or absent)[0]  # A library that is there, but lacks another, says more than one that is not.
