"""Building and steering the stand-ins for the GPU vendors' drivers."""

import ctypes
import dataclasses
import subprocess
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory

import native
from trivet.codegen.cc import compiler_command
from trivet.runtime import backends
from trivet.runtime.gpu import GpuBackend


def cuda_options():
    headers = find_nvidia_header_directory("cudart")
    assert headers, "These tests need cuda.h: pip install nvidia-cuda-runtime"
    return [f"-I{headers}"]


def hip_options():
    return [f"-I{native.header('hip/hip_runtime_api.h')}", "-D__HIP_PLATFORM_AMD__"]


def build(source, library, *options):
    options = [*options, *cuda_options(), "-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", library, "-ldl"]
    subprocess.run([*compiler_command(), Path(__file__).with_name(source), *options], check=True)
    return library


def use_only(monkeypatch, vendor, *libraries):
    """Leave the machine this one driver, and its CPU."""
    backend = GpuBackend(dataclasses.replace(vendor, libraries=tuple(map(str, libraries))))
    monkeypatch.setattr(backends, "BACKENDS", {vendor.backend: backend, "cpu": backends.BACKENDS["cpu"]})


class Mock:
    """A fresh copy of a mock driver, whose variables `mock_x` are the items "x"."""

    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self.library, f"mock_{name}").value

    def set(self, **values):
        for name, value in values.items():
            if isinstance(value, str):
                (ctypes.c_char * 64).in_dll(self.library, f"mock_{name}").value = value.encode()
            else:
                ctypes.c_int.in_dll(self.library, f"mock_{name}").value = value

    def fail(self, name, status, after=0, sticky=False):
        self.set(fail_name=name, fail_status=status, fail_after=after, sticky=sticky)
