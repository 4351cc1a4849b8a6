"""How compiling grows with a model.

    python -m benchmarks.compiler.scaling [--target T] [--nodes N...] [--gigabytes G...]

Each model is compiled by a new process with an empty cache. Its seconds are those of the processor, native compilers
included, so other load on the machine changes them little.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_WIDTH, _LARGE_WIDTH = 64, 4096


def _layers(count: int) -> Iterator[onnx.NodeProto]:
    """Deep and narrow, as a transformer is."""
    layers = count // 5
    for i in range(layers):
        x, y = f"t{i}" if i else "x", f"t{i + 1}" if i + 1 < layers else "y"
        yield helper.make_node("LayerNormalization", [x, "v"], [f"a{i}"])
        yield helper.make_node("MatMul", [f"a{i}", f"w{i}"], [f"b{i}"])
        yield helper.make_node("Add", [f"b{i}", "v"], [f"c{i}"])
        yield helper.make_node("Relu", [f"c{i}"], [f"d{i}"])
        yield helper.make_node("Add", [f"d{i}", x], [y])


def _chain(count: int) -> Iterator[onnx.NodeProto]:
    """Nothing but pointwise ops, all of which could fuse."""
    names = ["x", *(f"t{i}" for i in range(1, count)), "y"]
    for i in range(count):
        op = ("Add", "Tanh", "Mul", "Neg")[i % 4]
        yield helper.make_node(op, [names[i], "v"][: 2 - i % 2], [names[i + 1]])


def _skips(count: int) -> Iterator[onnx.NodeProto]:
    """A U: every tensor on the way down is alive until the way up."""
    depth = count // 4
    down, up = ["x", *(f"d{i}" for i in range(depth))], ["y", *(f"u{i}" for i in range(1, depth)), f"d{depth - 1}"]
    for i in range(depth):
        yield helper.make_node("MatMul", [down[i], f"w{i}"], [f"a{i}"])
        yield helper.make_node("Tanh", [f"a{i}"], [down[i + 1]])
    for i in reversed(range(depth)):
        yield helper.make_node("Softmax", [up[i + 1]], [f"b{i}"])
        yield helper.make_node("Add", [f"b{i}", down[i]], [up[i]])


GRAPHS = {"layers": _layers, "chain": _chain, "skips": _skips}


def write_model(path: Path, nodes: list[onnx.NodeProto], width: int) -> None:
    """With seeded weights, which go one at a time into a file beside it."""
    rng, data = np.random.default_rng(0), path.with_suffix(".data")
    weights = [numpy_helper.from_array(rng.random(width, np.float32), "v")]
    with data.open("wb") as file:
        for name in (name for node in nodes for name in node.input if name.startswith("w")):
            tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=(width, width))
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=data.name)
            tensor.external_data.add(key="offset", value=str(file.tell()))
            weights.append(tensor)
            ((rng.random((width, width), np.float32) - 0.5) / width).tofile(file)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, (8, width)) for name in "xy")
    graph = helper.make_graph(nodes, path.stem, [x], [y], weights)
    path.write_bytes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString())


def measure(title: str, nodes: list[onnx.NodeProto], width: int, target: str) -> str:
    with tempfile.TemporaryDirectory() as name:
        model = Path(name, "model.onnx")
        write_model(model, nodes, width)
        command = [sys.executable, "-m", "trivet", "compile", model, "-o", f"{name}/model.trivet", "--target", target]
        environment = os.environ | {"TRIVET_CACHE": f"{name}/cache"}
        process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"Compiling {title} ended with status {process.returncode}.")
        weights, seconds = model.with_suffix(".data").stat().st_size, usage.ru_utime + usage.ru_stime
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"| {title} | {len(nodes):,} | {weights / 1e6:,.0f} MB | {seconds:.1f} s | {peak / 1e6:,.0f} MB |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compiler.scaling", description=__doc__)
    parser.add_argument("--target", default="sm_90")
    parser.add_argument("--nodes", type=int, nargs="*", default=[1000, 10_000], help="sizes of the graphs")
    parser.add_argument("--gigabytes", type=float, nargs="*", default=[0.25, 2.5], help="sizes of the weights")
    options = parser.parse_args()
    print("| Graph | Nodes | Weights | Processor time | Peak memory |\n|---|---|---|---|---|", flush=True)
    for title, graph in GRAPHS.items():
        for count in options.nodes:
            print(measure(title, list(graph(count)), _WIDTH, options.target), flush=True)
    for gigabytes in options.gigabytes:
        layers = max(round(gigabytes * 1e9 / (4 * _LARGE_WIDTH**2)), 1)
        print(measure("wide layers", list(_layers(5 * layers)), _LARGE_WIDTH, options.target), flush=True)


if __name__ == "__main__":
    main()
