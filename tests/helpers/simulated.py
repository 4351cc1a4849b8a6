"""Running hand-written CUDA source in the simulator."""

import functools

import numpy as np

from trivet.compiler.codegen.nvrtc import Nvrtc
from trivet.runtime.device import Call, Span
from trivet.targets import named
from trivet.tools.simulator import Simulator

TARGET = named("sm_90")
DEVICE = Simulator(TARGET)


@functools.cache
def load(source, check_with_nvrtc=True):
    if check_with_nvrtc:  # This shows that the simulated source is real CUDA.
        Nvrtc().build(source, TARGET)
    return DEVICE.load(DEVICE.build(source, TARGET), "subject")


def launch(kernel, *spans, grid=1, threads=64, shared=1024, dependent_launch=False, maps=(), device=DEVICE):
    device.replay(device.record([Call(kernel, grid, threads, shared, spans, dependent_launch, tuple(maps))]))


def upload(array):
    span = Span(DEVICE.allocate(array.nbytes), 0, array.nbytes)
    DEVICE.upload(span, array)
    return span


def download(span, dtype=np.float32):
    array = np.empty(span.nbytes // np.dtype(dtype).itemsize, dtype)
    DEVICE.download(span, array)
    return array
