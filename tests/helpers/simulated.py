"""Running hand-written CUDA source in the simulator."""

import functools

import numpy as np

from trivet.compiler.codegen.nvrtc import Nvrtc
from trivet.runtime.device import Span
from trivet.targets import named
from trivet.tools.simulator import Simulator

TARGET = named("sm_90")

DEVICE = Simulator(TARGET)


@functools.cache
def load(source):
    Nvrtc().build(source, TARGET)  # Whatever is simulated here is real CUDA.
    return DEVICE.load(DEVICE.build(source, TARGET), "subject")


def upload(array):
    span = Span(DEVICE.allocate(array.nbytes), 0, array.nbytes)
    DEVICE.upload(span, array)
    return span


def download(span, dtype=np.float32):
    array = np.empty(span.nbytes // np.dtype(dtype).itemsize, dtype)
    DEVICE.download(span, array)
    return array
