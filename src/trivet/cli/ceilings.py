"""A device's roofline ceilings: its matmul throughput and memory bandwidth, measured with Trivet's own kernels."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from trivet import api
from trivet.runtime import DeviceInfo, Executable

if TYPE_CHECKING:
    import onnx

_log = logging.getLogger("trivet")
_MATMUL_SIZES = 256, 512, 1024, 2048, 4096
_MATMUL_SECONDS = 0.1  # The most that one run should take.
_PIECE_BYTES = 128 << 20  # Every device can bind a buffer of this size as one argument.
_MOST_PIECES = 4
_MEMORY_FOR_A_PIECE = 4 << 30
_RUNS = 3
_TIMING_SECONDS = 0.3  # Lets an idle GPU raise its clock. The fastest run counts, so a later power cap does not.


@dataclass(frozen=True)
class Ceilings:
    flops_per_second: float
    matmul_dtype: str
    matmul_size: int
    bytes_per_second: float  # Read plus written.
    copy_bytes: int

    def bound(self, flops: int, traffic_bytes: int) -> tuple[Literal["compute", "memory"], float]:
        """Whether a kernel is bound by compute or by memory, and the seconds that it would take at that ceiling."""
        computing, moving = flops / self.flops_per_second, traffic_bytes / self.bytes_per_second
        return ("compute", computing) if computing > moving else ("memory", moving)


def measure_ceilings(device: DeviceInfo, dtype: str) -> Ceilings:
    """Raises `ToolchainError` if nothing here compiles for the device."""
    _log.info("Measuring the ceilings of %s.", device.name)
    size = _MATMUL_SIZES[0]
    seconds = _time_matmul(device, size, dtype)
    if larger := [n for n in _MATMUL_SIZES[1:] if seconds * (n / size) ** 3 <= _MATMUL_SECONDS]:
        size = larger[-1]
        seconds = _time_matmul(device, size, dtype)
    pieces = 1 if device.software else min(max(device.memory_bytes // _MEMORY_FOR_A_PIECE, 1), _MOST_PIECES)
    copied = pieces * _PIECE_BYTES
    return Ceilings(2 * size**3 / seconds, dtype, size, 2 * copied / _time_copy(device, pieces), copied)


def _time_matmul(device: DeviceInfo, size: int, dtype: str) -> float:
    """The numbers are random, since zeros draw less power and so run faster."""
    stored, precision = ("float32", "tf32") if dtype == "tfloat32" else (dtype, None)
    x, w = np.random.default_rng(0).random((2, size, size), np.float32).astype(stored) - 0.5
    with api.load(_model("MatMul", [x], {"w": w}), device.name, precision=precision) as session:
        session.run({"x0": x})
        return _fastest(session.executable({"x0": x.shape}))


def _time_copy(device: DeviceInfo, pieces: int) -> float:
    piece = np.empty(_PIECE_BYTES // 4, np.float32)
    with api.load(_model("Identity", [piece] * pieces, {}), device.name) as session:
        return _fastest(session.executable({spec.name: piece.shape for spec in session.inputs}))


def _fastest(executable: Executable) -> float:
    times: list[float] = []
    until = time.monotonic() + _TIMING_SECONDS
    while len(times) < _RUNS or time.monotonic() < until:
        times.append(executable.time())
    return min(times)


def _model(op: str, inputs: list[NDArray[Any]], weights: Mapping[str, NDArray[Any]]) -> onnx.ModelProto:
    """`y0 = op(x0, *weights)` and so on, where each x and y has the type and shape of one of `inputs`."""
    from onnx import helper, numpy_helper

    def declared(prefix: str) -> list[onnx.ValueInfoProto]:
        return [
            helper.make_tensor_value_info(f"{prefix}{i}", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for i, x in enumerate(inputs)
        ]

    nodes = [helper.make_node(op, [f"x{i}", *weights], [f"y{i}"]) for i in range(len(inputs))]
    constants = [numpy_helper.from_array(weight, name) for name, weight in weights.items()]
    graph = helper.make_graph(nodes, op, declared("x"), declared("y"), constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])
