"""Time many rows by a matrix of quantised weights, beside the same product with those weights in fp16.

    python -m benchmarks.compiler.weight_only --device cuda --rows 2048 256 64

Both kernels have their default schedules, and find their weights out of the cache. Both are checked against NumPy.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper, parser

from trivet.compiler.cache import Cache
from trivet.compiler.frontend import Model, read_model
from trivet.compiler.pipeline import build_binaries, compile_plan, tasks_of
from trivet.compiler.tuning.measure import DeviceRunner, Workload
from trivet.runtime import Device, Executable, open_device

_TOLERANCE = 1e-3  # Of the relative error. Rounding the results to fp16 makes about a fifth of that.
_CHECKED_ROWS = 8


@dataclass(frozen=True)
class Layer:
    """Seeded weights as a MatMulNBits, as a MatMul in fp16, and as floats."""

    packed: Model
    plain: Model
    weights: np.ndarray

    @classmethod
    def seeded(cls, n: int, k: int, bits: int = 4, block: int = 32) -> Layer:
        rng = np.random.default_rng(0)
        packed = rng.integers(0, 256, (n, k // block, block * bits // 8), np.uint8)
        scales = (rng.uniform(0.5, 1.5, (n, k // block, 1)) / 2**bits / 16).astype(np.float16)
        codes = np.stack([packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -1).reshape(n, -1, block)
        weights = ((codes - np.float32(2 ** (bits - 1))) * scales.astype(np.float32)).reshape(n, k)

        def model(node: str, **arrays: np.ndarray) -> Model:
            proto: onnx.ModelProto = parser.parse_model(f"""
                <ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1]>
                layer (float16[rows, {k}] x) => (float16[rows, {n}] y) {{ y = {node} }}""")
            proto.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in arrays.items())
            return read_model(proto)

        node = f"com.microsoft.MatMulNBits<K={k}, N={n}, bits={bits}, block_size={block}>(x, w, s)"
        plain = model("Gemm<transB=1>(x, w)", w=weights.astype(np.float16))
        return cls(model(node, w=packed, s=scales.ravel()), plain, weights)


def checked_seconds(device: Device, model: Model, x: np.ndarray, weights: np.ndarray) -> tuple[float, str]:
    """The time of the model's one launch, and its schedule."""
    target, shapes, cache = device.info.targets[0], {"x": x.shape}, Cache()
    artifact = compile_plan(model, target, shapes, cache=cache)
    with closing(Executable(device, artifact, artifact.plans[0])) as executable:
        y = executable.run({"x": x})["y"]
    rows = np.linspace(0, len(x) - 1, _CHECKED_ROWS).astype(int)
    expected = x[rows].astype(np.float32) @ weights.T
    if not (error := np.linalg.norm(y[rows] - expected) / np.linalg.norm(expected)) < _TOLERANCE:
        raise SystemExit(f"The result for {len(x)} rows has a relative error of {error:.2g}.")
    (task,) = tasks_of(model.to_graph(shapes), target, None)
    (binary,) = build_binaries([task], target, cache).values()
    with ExitStack() as resources, (runner := DeviceRunner(device, target, resources)).loaded([binary]):
        return Workload(runner, task, binary).seconds(binary), f"{type(binary.schedule).__name__} {binary.schedule}"


def main(arguments: Sequence[str] | None = None) -> None:
    options = argparse.ArgumentParser(
        "python -m benchmarks.compiler.weight_only", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    options.add_argument("--device", default="auto")
    options.add_argument("--rows", type=int, nargs="+", default=[2048, 256, 64])
    for name, default in dict(n=14336, k=4096, bits=4, block=32).items():
        options.add_argument(f"--{name}", type=int, default=default)
    given = options.parse_args(arguments)
    layer = Layer.seeded(given.n, given.k, given.bits, given.block)
    with closing(open_device(given.device)) as device:
        print(f"{device.info}: {given.n}x{given.k}, {given.bits} bits in blocks of {given.block}")
        print(f"{'Rows':>6}{'Packed, us':>12}{'TFLOP/s':>9}{'fp16, us':>10}{'Speed':>7}  Schedule")
        for rows in given.rows:
            x = np.random.default_rng(rows).standard_normal((rows, given.k), np.float32).astype(np.float16)
            (packed, schedule), (plain, _) = (
                checked_seconds(device, model, x, layer.weights) for model in (layer.packed, layer.plain)
            )
            rate = 2 * rows * given.n * given.k / packed / 1e12
            print(
                f"{rows:6}{packed * 1e6:12.1f}{rate:9.0f}{plain * 1e6:10.1f}{plain / packed:7.0%}  {schedule}",
                flush=True,
            )


if __name__ == "__main__":
    main()
