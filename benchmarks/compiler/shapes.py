"""Memory and the cache's size while one session meets hundreds of shapes.

python -m benchmarks.compiler.shapes [--device cuda] [--precision fp16] [--shapes 300]
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import trivet
from trivet.runtime import Device, open_device
from trivet.runtime.device import Resource

_LAYER = """<ir_version: 9, opset_import: ["": 20]>
layer (int64[length] ids) => (float[length, 256] y) {
    x = Gather(table, ids) h = MatMul(x, up) g = Gelu(h) o = MatMul(g, down) s = Add(o, x)
    y = LayerNormalization(s, gain)
}"""
_WEIGHTS = {"table": (30_000, 256), "up": (256, 1024), "down": (1024, 256), "gain": (256,)}
_REPORTS = 6


class _Meter:
    """Counts the bytes and the kernels that a device holds."""

    def __init__(self, device: Device) -> None:
        self.nbytes = self.kernels = 0
        allocate, load = device.allocate, device.load
        device.allocate = lambda nbytes: self._count(allocate(nbytes), nbytes, 0)
        device.load = lambda binary, entry: self._count(load(binary, entry), 0, 1)

    def _count(self, resource: Resource, nbytes: int, kernels: int) -> Resource:
        release = resource.release

        def counted_release() -> None:
            self.nbytes, self.kernels = self.nbytes - nbytes, self.kernels - kernels
            release()

        self.nbytes, self.kernels = self.nbytes + nbytes, self.kernels + kernels
        resource.release = counted_release
        return resource


def _model() -> onnx.ModelProto:
    model, rng = onnx.parser.parse_model(_LAYER), np.random.default_rng(0)
    for name, shape in _WEIGHTS.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 16, name))
    return model


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision")
    parser.add_argument("--shapes", type=int, default=300)
    options = parser.parse_args()
    device = open_device(options.device)
    meter, seconds = _Meter(device), []
    print(f"{device.info.description}\nShapes  Host MiB  Device MiB  Kernels  Cache MiB  Median s for a new shape")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRIVET_CACHE"] = cache
        with trivet.load(_model(), device, precision=options.precision) as session:
            for count, length in enumerate(np.random.default_rng(0).permutation(options.shapes) + 1, 1):
                start = time.perf_counter()
                session.run({"ids": np.arange(length)})
                seconds.append(time.perf_counter() - start)
                if count == 1 or count % max(options.shapes // _REPORTS, 1) == 0:
                    stored = sum(path.stat().st_size for path in Path(cache).rglob("*.cached"))
                    print(
                        f"{count:6} {_resident_bytes() / 2**20:9.1f} {meter.nbytes / 2**20:11.1f} {meter.kernels:8} "
                        f"{stored / 2**20:10.1f} {statistics.median(seconds):25.2f}",
                        flush=True,
                    )
                    seconds.clear()
    print(f"Once closed: {meter.nbytes} bytes and {meter.kernels} kernels on the device.")


if __name__ == "__main__":
    main()
