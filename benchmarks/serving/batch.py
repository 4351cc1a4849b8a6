"""A batch job's throughput beside a bare loop's and the disk's, and its memory at 10,000 and 100,000 files.

python -m benchmarks.serving.batch [--device cuda] [--only throughput|memory] [--folder DIR]
"""

import argparse
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

import trivet
from trivet.api import build, device_target, read_onnx
from trivet.runtime import host

_IMAGE = 3, 224, 224
_DISTINCT = 1024  # Files with data of their own, far more than a processor caches. The others are links to them.
_STEPS = "device", "read", "stack", "wait", "write"
_BAR = 0.7
_FLAT = 1.1
_SMALL = '<ir_version: 9, opset_import: ["": 20]> small (float[n, 16] x) => (float[n, 16] y) { y = Softmax(x) }'


def resnet50() -> onnx.ModelProto:
    """With seeded weights, its norms folded, and an open batch."""
    rng, nodes, weights = np.random.default_rng(0), [], []

    def node(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def weight(scale: float, *shape: int) -> str:
        weights.append(numpy_helper.from_array(rng.standard_normal(shape, np.float32) * scale, f"w{len(weights)}"))
        return weights[-1].name

    def conv(x: str, before: int, after: int, side: int = 1, stride: int = 1) -> str:
        parameters = weight((before * side * side) ** -0.5, after, before, side, side), weight(0.1, after)
        return node("Conv", x, *parameters, strides=[stride] * 2, pads=[side // 2] * 4)

    x, width = node("Relu", conv("images", 3, 64, 7, 2)), 64
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for inner, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            stride = 2 if block == 0 and inner > 64 else 1
            y = node("Relu", conv(node("Relu", conv(x, width, inner)), inner, inner, 3, stride))
            shortcut = x if block else conv(x, width, 4 * inner, 1, stride)
            x, width = node("Relu", node("Add", conv(y, inner, 4 * inner), shortcut)), 4 * inner
    x = node("Gemm", node("Flatten", node("GlobalAveragePool", x)), weight(0.02, width, 1000), weight(0.1, 1000))
    given, result = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])
        for name, shape in (("images", _IMAGE), (x, [1000]))
    )
    graph = helper.make_graph(nodes, "resnet50", [given], [result], weights)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)])


def _fill(folder: Path, indices: range, shape: tuple[int, ...]) -> None:
    folder.mkdir(exist_ok=True)
    for index in indices:
        if index < _DISTINCT:
            np.save(folder / f"{index:06}.npy", np.random.default_rng(index).random(shape, np.float32))
        else:
            os.link(folder / f"{index % _DISTINCT:06}.npy", folder / f"{index:06}.npy")


def throughput(folder: Path, options: argparse.Namespace) -> bool:
    model, inputs = folder / "resnet50.onnx", folder / "images"
    onnx.save(resnet50(), model)
    _fill(inputs, range(options.files), _IMAGE)
    images = np.stack([np.load(inputs / f"{index:06}.npy") for index in range(options.batch_size)])
    with trivet.load(model, options.device, precision=options.precision) as session:
        print(f"ResNet-50 on {session.device.description}, batch {options.batch_size}")
        session.run({"images": images[:1]})  # The job uses this plan too, and now finds both in the cache.
        ((name, expected),) = session.run({"images": images}).items()
        start, runs = time.perf_counter(), 0
        while time.perf_counter() < start + 2:
            session.run({"images": images})
            runs += 1
        bare = runs * options.batch_size / (time.perf_counter() - start)
    print(f"Bare loop: {bare:,.0f} images a second")
    os.sync()

    met = []
    for workers in options.workers or [None]:
        outputs = folder / f"logits-{workers}"
        flags = ["--batch-size", options.batch_size, *(["--workers", workers] if workers else [])]
        flags += ["--precision", options.precision] if options.precision else []
        summary, seconds, _ = _job(model, inputs, outputs, "--device", options.device, *flags)
        steady, whole, spent = summary["files_per_second"], options.files / seconds, summary["seconds"]
        print(f"Job of {options.files:,} files, with {workers or 'the default'} workers:")
        print(f"  steady state  {steady:9,.0f} a second, {steady / bare:.0%} of the bare loop")
        print(f"  whole command {whole:9,.0f} a second, {whole / bare:.0%}: {seconds:.1f} s", end="")
        print(f", of which the walk took {spent['walk']:.1f} and the first batch {spent['start']:.1f}")
        steps = (f"{step} {spent[step] / options.files * 1e6:,.0f}" for step in _STEPS)
        print(f"  microseconds a file: {', '.join(steps)}")
        met.append(steady >= _BAR * bare)
    nbytes = (outputs / "000000.npy.npz").stat().st_size
    for label, size in ("reads", 0), ("reads and writes", nbytes):
        rate = _disk_rate(inputs, folder / label, options.files, size)
        print(f"The same {label} alone, on every core: {rate:,.0f} files a second, {rate / bare:.0%} of the bare loop")
    actual = np.stack([np.load(outputs / f"{index:06}.npy.npz")[name] for index in range(options.batch_size)])
    np.testing.assert_array_equal(actual, expected)
    return met[0]


def _disk_rate(inputs: Path, outputs: Path, files: int, nbytes: int) -> float:
    cores = host.cores()
    outputs.mkdir()
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(cores, context) as pool:
        gate = manager.Barrier(cores)
        shares = [range(first, files, cores) for first in range(cores)]
        futures = [pool.submit(_copy_files, gate, inputs, outputs, share, nbytes) for share in shares]
        starts, ends = zip(*(future.result() for future in futures), strict=True)
    return files / (max(ends) - min(starts))


def _copy_files(gate: Any, inputs: Path, outputs: Path, indices: range, nbytes: int) -> tuple[float, float]:
    """A job's calls to the file system, and nothing else."""
    draft, buffer = Path(tempfile.mkdtemp(dir=outputs)) / "draft", memoryview(bytearray(1 << 20))
    gate.wait()
    start = time.monotonic()
    for index in indices:
        with (inputs / f"{index:06}.npy").open("rb", buffering=0) as file:
            file.readinto(buffer)
        if nbytes:
            draft.write_bytes(buffer[:nbytes])
            os.link(draft, outputs / f"{index:06}.npy.npz")
            draft.unlink()
    return start, time.monotonic()


def memory(folder: Path, options: argparse.Namespace) -> bool:
    model, inputs = folder / "small.trivet", folder / "small"
    target = device_target(options.device)  # With an artifact, no compile adds to either run.
    build(read_onnx(onnx.parser.parse_model(_SMALL)), [target], [{"x": (32, 16)}], None).save(model)
    peaks = []
    print("Peak resident MiB, with all files in one folder\n  Files  Command  All processes  Seconds")
    for before, files in itertools.pairwise([0, 10_000, 100_000]):
        _fill(inputs, range(before, files), (1, 16))
        _, seconds, (own, *others) = _job(model, inputs, folder / f"rows-{files}", "--device", options.device)
        peaks.append((own, own + sum(others)))
        print(f"{files:7,} {peaks[-1][0]:8.1f} {peaks[-1][1]:14.1f} {seconds:8.1f}")
    return all(large <= _FLAT * small for small, large in zip(*peaks, strict=True))


def _job(*arguments: object) -> tuple[dict[str, Any], float, list[float]]:
    """The summary, the seconds, and the peak MiB of each process, the command's own first."""
    command = [sys.executable, "-m", "trivet", "batch", *map(str, arguments), "--json"]
    start, peaks = time.perf_counter(), {}
    with tempfile.TemporaryFile() as out, subprocess.Popen(command, stdout=out) as process:
        while process.poll() is None:
            for pid, resident in _process_tree(process.pid):
                peaks[pid] = max(peaks.get(pid, 0), resident)
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.25)
        seconds = time.perf_counter() - start
        out.seek(0)
        if process.returncode:
            raise RuntimeError(f"The job ended with status {process.returncode}: {out.read(2000).decode()}")
        return json.load(out), seconds, list(peaks.values())


def _process_tree(root: int) -> Iterator[tuple[int, float]]:
    """This process and those below it, each with its most resident MiB so far, or else its present ones."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, KeyError):
            fields = {name: rest for name, *rest in map(str.split, (path / "status").read_text().splitlines())}
            found[int(path.name)] = int(fields["PPid:"][0]), int(fields.get("VmHWM:", fields["VmRSS:"])[0]) / 1024
    family = [root] if root in found else []
    for pid in family:
        family += [child for child, (parent, _) in found.items() if parent == pid]
        yield pid, found[pid][1]


def main() -> None:
    parts = {"throughput": throughput, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="fp16", help='"" for fp32')
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--files", type=int, default=100_000, help="for the throughput")
    parser.add_argument("--workers", type=int, nargs="+", help="try each; 0 is the default, and the first is judged")
    parser.add_argument("--folder", help="on the disk to measure; by default, the temporary one")
    options = parser.parse_args()
    options.precision = options.precision or None
    sys.stdout.reconfigure(line_buffering=True)
    missed = []
    for name in [options.only] if options.only else parts:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            try:
                met = parts[name](Path(folder), options)
            except Exception:  # The other part is still worth having.
                traceback.print_exc()
                met = False
        print(f"The bar for {name} is {'met' if met else 'MISSED'} ({time.perf_counter() - start:.0f} s).\n")
        missed += [] if met else [name]
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
