"""Building and controlling the mocks of the GPU vendors' drivers."""

import ctypes
import dataclasses
import functools
import subprocess

import numpy as np
from cuda.pathfinder import find_nvidia_header_directory

from tests.helpers import C_SOURCES, native
from trivet.compiler.codegen.cc import compiler_command
from trivet.compiler.codegen.programs import scratch_folder
from trivet.runtime import backends, dlpack
from trivet.runtime.backends.gpu.context import Context
from trivet.runtime.backends.gpu.device import GpuBackend
from trivet.runtime.backends.gpu.driver import Driver


def cuda_options():
    headers = find_nvidia_header_directory("cudart")
    assert headers, "These tests need cuda.h: pip install nvidia-cuda-runtime"
    return [f"-I{headers}"]


def hip_options():
    return [f"-I{native.header('hip/hip_runtime_api.h')}", "-D__HIP_PLATFORM_AMD__"]


def build(source, library, *options):
    library.write_bytes(_built(source, *options))
    return library


@functools.cache
def _built(source, *options):
    with scratch_folder() as folder:
        options = [*options, *cuda_options(), "-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", "mock.so", "-ldl"]
        subprocess.run([*compiler_command(), C_SOURCES / source, *options], cwd=folder, check=True)
        return (folder / "mock.so").read_bytes()


def use_only(monkeypatch, vendor, *libraries):
    """Make this driver and the CPU the machine's only back ends."""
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


class Framework:
    """Another user of the mock GPU, with a stream of its own. The GPU's memory is really the host's."""

    def __init__(self, backend, index=0):
        self.device = dlpack.DEVICE_TYPES[backend], index
        self._driver = Driver(backends.BACKENDS[backend].vendor)
        self._context = Context(self._driver, self._driver.get("device_get", 0))
        self._queued = []  # The arrays that its stream refers to.

    def tensor(self, array):
        """It holds the array's values only once the stream has run."""
        return Tensor(self, self._copy(array.ctypes.data, array, source=array))

    def read(self, tensor):
        """Queue a copy of a tensor, and let go of it. The array is filled once the stream has run."""
        capsule = tensor.__dlpack__(stream=self._context.stream, max_version=(1, 0))
        found = dlpack.tensor_in(capsule)
        assert (found.device_type, found.device_id) == tensor.__dlpack_device__() == self.device
        return self._copy(found.data, np.empty(tensor.shape, tensor.dtype))

    def make_wait(self, stream):
        with self._context:
            event = self._context.create_event().value
            self._driver.call("event_record", event, self._context.stream)
            self._driver.call("stream_wait", stream, event, 0)

    def synchronize(self):
        with self._context:
            self._driver.call("stream_synchronize", self._context.stream)

    def close(self):
        self._context.close()

    def _copy(self, address, like, source=None):
        target = np.zeros_like(like)
        self._queued += [source, target]
        with self._context:
            self._driver.call("copy", target.ctypes.data, address, target.nbytes, self._context.stream)
        return target


@dataclasses.dataclass
class Tensor:
    framework: Framework
    array: np.ndarray

    def __dlpack_device__(self):
        return self.framework.device

    def __dlpack__(self, stream):
        self.framework.make_wait(stream)
        return self.array.__dlpack__()
