"""Time products of a few rows and cold weights, beside a copy: one large matrix, and decoders' layers.

    python -m benchmarks.compiler.gemv --device cuda
    python -m benchmarks.compiler.gemv --device vulkan --rows 8 1b-fp16 8b-int4

Each case is a chain of dependent layers with weights of their own, which together far exceed the cache. A decoder's
layer has its norms, its rotation, its gating and its residuals, but no attention. Outputs are checked against NumPy.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx.parser
from numpy.typing import NDArray
from onnx import numpy_helper

import trivet
from benchmarks.harness.timing import QUEUED
from trivet.cli.ceilings import measure_ceilings
from trivet.runtime import open_device

Array = NDArray[np.float32]

_BLOCK, _EPSILON = 32, 1e-5
_TOLERANCE = 1e-2
_SECONDS = 0.2


@dataclass(frozen=True)
class Chain:
    """With no `head`, a layer is one matrix of `hidden` by `width`, and the next reads the start of its result."""

    bits: int
    layers: int
    width: int
    hidden: int
    head: int = 0
    kv_heads: int = 0

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        up, qkv = (self.hidden, self.width), (self.width + 2 * self.kv_heads * self.head, self.width)
        return dict(qkv=qkv, out=(self.width,) * 2, gate=up, up=up, down=up[::-1]) if self.head else dict(up=up)

    @property
    def layer_bytes(self) -> float:
        return sum(n * k for n, k in self.matrices.values()) * (self.bits / 8 + 2 / _BLOCK * (self.bits < 16))


CHAINS = {
    "matrix-int4": Chain(4, 16, 4096, 14336),
    "matrix-fp16": Chain(16, 8, 4096, 14336),
    "135m-fp16": Chain(16, 30, 576, 1536, 64, 3),
    "1b-fp16": Chain(16, 6, 2048, 8192, 64, 8),
    "1b-int4": Chain(4, 12, 2048, 8192, 64, 8),
    "8b-int4": Chain(4, 6, 4096, 14336, 128, 8),
}


class Network:
    """A chain's model, and its answer for a seeded input, which are made together."""

    def __init__(self, chain: Chain, rows: int) -> None:
        self._chain, self._rng = chain, np.random.default_rng(0)
        self._matrices = {role: self._draw(*shape) for role, shape in chain.matrices.items()}
        self._nodes: list[str] = []
        self._weights: dict[str, NDArray[np.generic]] = {"zero": np.array([0]), "width": np.array([chain.width])}
        self._weights["last"] = np.array([-1])
        self.residuals: list[str] = []
        angles = self._rng.random((rows, 1, chain.head // 2), np.float32)
        self.feeds = {"x0": self._rng.standard_normal((rows, 1, chain.width), np.float32)}
        self.feeds |= {"cos": np.cos(angles), "sin": np.sin(angles)} if chain.head else {}
        x = self.feeds["x0"]
        for number in range(chain.layers):
            x = self._decoder_layer(number, x) if chain.head else self._matrix_layer(number, x)
        self.expected = x
        inputs = ", ".join(f"float{list(x.shape)} {name}" for name, x in self.feeds.items())
        self.model = onnx.parser.parse_model(f"""
            <ir_version: 11, opset_import: ["": 23, "com.microsoft": 1]>
            chain ({inputs}) => (float{list(x.shape)} x{chain.layers}) {{ {" ".join(self._nodes)} }}""")
        for name in list(self._weights):
            self.model.graph.initializer.append(numpy_helper.from_array(self._weights.pop(name), name))

    def _matrix_layer(self, i: int, x: Array) -> Array:
        y = self._product("up", i, f"x{i}", x)
        if i + 1 == self._chain.layers:  # To store only a part of it would take one more launch.
            self._nodes.append(f"x{i + 1} = Identity(up{i})")
            return y
        self._nodes.append(f"x{i + 1} = Slice(up{i}, zero, width, last)")
        return y[..., : self._chain.width]

    def _decoder_layer(self, i: int, x: Array) -> Array:
        width, head, cos, sin = self._chain.width, self._chain.head, self.feeds["cos"], self.feeds["sin"]
        qkv = self._product("qkv", i, f"before{i}", self._norm(f"before{i}", f"x{i}", x))
        heads = qkv.shape[-1] // head
        self._nodes.append(f"turned{i} = RotaryEmbedding<num_heads={heads}>(qkv{i}, cos, sin)")
        self._nodes.append(f"q{i} = Slice(turned{i}, zero, width, last)")
        low, high = np.split(qkv.reshape(len(x), heads, head), 2, -1)
        q = np.concatenate([low * cos - high * sin, high * cos + low * sin], -1).reshape(qkv.shape)[..., :width]
        x = self._residual(f"middle{i}", f"x{i}", f"out{i}", x + self._product("out", i, f"q{i}", q))
        normed = self._norm(f"after{i}", f"middle{i}", x)
        gate, up = (self._product(name, i, f"after{i}", normed) for name in ("gate", "up"))
        self._nodes.append(f"s{i} = Sigmoid(gate{i}) silu{i} = Mul(gate{i}, s{i}) gated{i} = Mul(silu{i}, up{i})")
        down = self._product("down", i, f"gated{i}", gate / (1 + np.exp(-gate)) * up)
        return self._residual(f"x{i + 1}", f"middle{i}", f"down{i}", x + down)

    def _residual(self, name: str, first: str, second: str, total: Array) -> Array:
        self._nodes.append(f"[add_{name}] {name} = Add({first}, {second})")
        self.residuals.append(f"add_{name}")
        return total

    def _norm(self, name: str, operand: str, x: Array) -> Array:
        self._weights[f"{name}_scale"] = scale = self._rng.uniform(0.5, 1.5, x.shape[-1]).astype(np.float32)
        self._nodes.append(f"{name} = RMSNormalization<epsilon={_EPSILON}>({operand}, {name}_scale)")
        normed: Array = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + np.float32(_EPSILON)) * scale
        return normed

    def _product(self, role: str, i: int, operand: str, x: Array) -> Array:
        """Each layer has the same rows in another order, which is quick to make."""
        (n, k), name, (codes, scales, matrix) = self._chain.matrices[role], f"{role}{i}", self._matrices[role]
        if self._chain.bits == 4:
            self._weights |= {f"{name}_codes": np.roll(codes, i, 0), f"{name}_scales": np.roll(scales, i, 0).ravel()}
            op = f"com.microsoft.MatMulNBits<K={k}, N={n}, bits=4, block_size={_BLOCK}>"
            self._nodes.append(f"{name} = {op}({operand}, {name}_codes, {name}_scales)")
        else:
            self._weights[f"{name}_weights"] = np.roll(matrix, i, 0)
            self._nodes.append(f"{name}_t = Transpose({name}_weights) {name} = MatMul({operand}, {name}_t)")
        return np.roll(x[:, 0] @ matrix.T, i, 1)[:, None]

    def _draw(self, n: int, k: int) -> tuple[NDArray[np.uint8], Array, Array]:
        """Codes, their scales, and the matrix that they stand for. It keeps the size of what it multiplies."""
        codes = np.frombuffer(self._rng.bytes(n * k // 2), np.uint8).reshape(n, k // _BLOCK, -1)
        scales = self._rng.uniform(-0.38, 0.38, (n, k // _BLOCK, 1)).astype(np.float32) / np.float32(k**0.5)
        matrix = np.stack([codes & 15, codes >> 4], -1).reshape(n, -1, _BLOCK).astype(np.float32)
        matrix -= 8
        matrix *= scales
        return codes, scales, matrix.reshape(n, k)


def build(name: str, rows: int, targets: Sequence[str], folder: Path) -> None:
    """Leave an artifact, and the arrays to check it with."""
    network = Network(CHAINS[name], rows)
    np.savez(folder / f"{name}-{rows}.npz", expected=network.expected, **network.feeds)  # type: ignore[arg-type]
    artifact = trivet.compile(network.model, targets, precision="fp16", keep_fp32=network.residuals)
    artifact.save(folder / f"{name}-{rows}.trivet")


def measure(name: str, rows: int, device: str, folder: Path, bandwidth: float) -> bool:
    chain, feeds = CHAINS[name], dict(np.load(folder / f"{name}-{rows}.npz"))
    expected = feeds.pop("expected")
    with trivet.load(folder / f"{name}-{rows}.trivet", device) as session:
        (actual,) = session.run(feeds).values()
        executable, times = session.executable({name: x.shape for name, x in feeds.items()}), list[float]()
        until = time.monotonic() + _SECONDS
        while time.monotonic() < until:
            times.append(executable.time(queued=QUEUED) / chain.layers)
    seconds, error = statistics.median(times), np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    launches, share = len(executable.plan.launches) // chain.layers, chain.layer_bytes / seconds / bandwidth
    print(f"{name:12} {rows:4} {launches:8} {seconds * 1e6:10.2f} {share:14.1%} {error:8.1e}", flush=True)
    return bool(error <= _TOLERANCE)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("chains", nargs="*", metavar="CHAIN", help=f"of {', '.join(CHAINS)} (default: all)")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--folder", type=Path, help="keep the artifacts there, and use any that are there already")
    parser.add_argument("--only-build", nargs="+", metavar="DEVICE", help="for these devices, and time nothing")
    options = parser.parse_args(arguments)
    names, infos = options.chains or list(CHAINS), []
    for device_name in options.only_build or [options.device]:
        with closing(open_device(device_name)) as device:
            infos.append(device.info)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        for name in (name for name in names if not (folder / f"{name}-{options.rows}.trivet").exists()):
            build(name, options.rows, [info.targets[0].name for info in infos], folder)
        if options.only_build:
            return 0
        bandwidth = measure_ceilings(infos[0], "float16").bytes_per_second
        print(f"{infos[0].description}, {infos[0].name}. A copy reads and writes {bandwidth / 1e12:.2f} TB/s.")
        print("Chain        Rows Launches µs a layer Share of a copy   Error")
        right = [measure(name, options.rows, infos[0].name, folder, bandwidth) for name in names]
    return 0 if all(right) else 1


if __name__ == "__main__":
    sys.exit(main())
