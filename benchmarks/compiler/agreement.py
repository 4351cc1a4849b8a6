"""Do real models agree with ONNX Runtime, and do their attention and norms fuse?

python -m benchmarks.compiler.agreement export models            # Needs PyTorch and the network.
python -m benchmarks.compiler.agreement check models --device cpu
python -m benchmarks.compiler.agreement strip models outlines    # Small enough to carry to an offline machine,
python -m benchmarks.compiler.agreement check outlines --device cuda vulkan  # which draws seeded weights for them.
"""

import argparse
import json
import multiprocessing
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import trivet
from benchmarks.models.check import TOLERANCES, Arrays, relative_errors
from trivet.runtime.host import cores

MODELS = {  # Each with how many attentions and norms it has.
    "bert": (12, 25),
    "bert-legacy": (12, 25),
    "vit": (12, 25),
    "distilgpt2": (6, 13),
    "whisper-encoder": (4, 9),
    "minilm-quantised": (6, 13),
    "text-detector": (0, 0),
    "resnet18": (0, 0),
    "resnet18-legacy": (0, 0),
}
_FLOAT = onnx.TensorProto.FLOAT
_WHOLE_BYTES = 10 << 20  # A smaller model keeps its weights when it is stripped,
_SMALL_TENSOR = 4096  # as do biases and the like.


def export(folder: Path, name: str) -> None:
    import torch

    from benchmarks.models.pretrained import WRITERS

    torch.manual_seed(1)
    inputs = WRITERS[name](folder / f"{name}.onnx")
    np.savez(folder / f"{name}.npz", **{key: tensor.numpy() for key, tensor in inputs.items()})


def strip(source: Path, folder: Path) -> None:
    """Copy a model, with only the mean and deviation of each large weight, in its `doc_string`."""
    model = onnx.load(source)
    for tensor in model.graph.initializer if model.ByteSize() > _WHOLE_BYTES else ():
        values = numpy_helper.to_array(tensor)
        if values.size > _SMALL_TENSOR and values.dtype.name in ("float32", "int8", "uint8") and values.std() < 1e3:
            moments = json.dumps([float(values.mean()), float(values.std())])
            tensor.CopyFrom(onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type))
            tensor.doc_string = moments
    for node in model.graph.node:
        del node.metadata_props[:]
    onnx.save(model, folder / source.name)


def prepare(source: Path, scratch: Path) -> tuple[Path, Arrays, Arrays]:
    """The model to run, its inputs, and ONNX Runtime's outputs."""
    return with_given_quantisers(load(source), dict(np.load(source.with_suffix(".npz"))), scratch / source.name)


def load(source: Path) -> onnx.ModelProto:
    draw_weights(model := onnx.load(source))
    return model


def with_given_quantisers(
    model: onnx.ModelProto, feeds: Arrays, path: Path, also_given: Sequence[str] = ()
) -> tuple[Path, Arrays, Arrays]:
    """One last bit can tip a rounding, and each such tips more in the next layer, in any engine.

    So every quantiser is given the reference's operand, and what it would have been given is compared.
    """
    feeds, operands = dict(feeds), (node.input[0] for node in model.graph.node if "DynamicQuantize" in node.op_type)
    cuts = list(dict.fromkeys([*(name for name in operands if name not in feeds), *also_given]))
    model.graph.output.extend(helper.make_tensor_value_info(name, _FLOAT, None) for name in cuts)
    onnx.save(model, path)
    expected = reference(path)(feeds)
    for name in cuts:
        feeds[f"given {name}"] = expected[name]
        model.graph.input.append(helper.make_tensor_value_info(f"given {name}", _FLOAT, expected[name].shape))
    for node in model.graph.node:
        wanted = [*also_given, *cuts * ("DynamicQuantize" in node.op_type)]
        node.input[:] = [f"given {name}" if name in wanted else name for name in node.input]
    if cuts:
        onnx.save(model, path)
    return path, feeds, expected


def draw_weights(model: onnx.ModelProto) -> None:
    rng = np.random.default_rng(0)
    for tensor in (tensor for tensor in model.graph.initializer if tensor.doc_string.startswith("[")):
        (mean, deviation), dtype = json.loads(tensor.doc_string), helper.tensor_dtype_to_np_dtype(tensor.data_type)
        values = (rng.random(tuple(tensor.dims), np.float32) - 0.5) * (deviation * 12**0.5) + mean
        values = values if dtype.kind == "f" else values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        tensor.raw_data = values.astype(dtype, copy=False).tobytes()


def reference(model: Path | bytes) -> Callable[[Arrays], Arrays]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))


def compare(path: Path, feeds: Arrays, expected: Arrays, device: str, precision: str) -> tuple[bool, str]:
    """Whether it passes, and its figures."""
    start = time.monotonic()
    with trivet.load(path, device, precision=None if precision == "fp32" else precision) as session:
        error = max(relative_errors(session.run(feeds), expected).values())
        launches = session.executable({name: array.shape for name, array in feeds.items()}).plan.launches
    templates = Counter(launch.template for launch in launches)
    # A norm that is left in pieces has other names, or takes several launches.
    norms = sum(launch.template == "reduce" and "LayerNormalization" in launch.ops for launch in launches)
    attentions, all_norms = MODELS[path.stem]
    passed = error <= TOLERANCES[precision] and (templates["attention"], norms) == (attentions, all_norms)
    fused = f"attention {templates['attention']:2}/{attentions:<2}  norms {norms:2}/{all_norms:<2}"
    return passed, f"error {error:.1e}  {fused}  {len(launches):3} launches  {time.monotonic() - start:3.0f} s"


def check(sources: list[Path], devices: list[str], precisions: list[str], jobs: int) -> bool:
    """Print a line for each run as it ends. Each has a process of its own, so that one fault spoils no other."""
    context, passes = multiprocessing.get_context("spawn"), []
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(jobs, context, max_tasks_per_child=1) as pool:
        runs: dict[Future[tuple[bool, str]], str] = {}
        for ready in as_completed([pool.submit(prepare, source, Path(scratch)) for source in sources]):
            path, *arrays = ready.result()
            for device, precision in product(devices, precisions):
                runs[pool.submit(compare, path, *arrays, device, precision)] = f"{path.stem:17} {device:8} {precision}"
        for run in as_completed(runs):
            passed, figures = (False, repr(run.exception())) if run.exception() else run.result()
            print(f"{runs[run]}  {'ok    ' if passed else 'FAILED'}  {figures}", flush=True)
            passes.append(passed)
    return all(passes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["export", "strip", "check"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("outlines", type=Path, nargs="?", default="outlines", help="where `strip` writes")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--device", nargs="+", default=["cpu"])
    parser.add_argument("--precision", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    parser.add_argument("--jobs", type=int, default=cores(), help="processes, each of which may take 3 GB")
    args = parser.parse_args()
    sources = [args.folder / f"{name}.onnx" for name in args.models]
    if args.action == "export":
        args.folder.mkdir(parents=True, exist_ok=True)
        for name in args.models:
            export(args.folder, name)
    elif missing := [source for source in sources if not source.exists()]:
        parser.error(f"{missing[0]} is missing. Run `export` first.")
    elif args.action == "strip":
        args.outlines.mkdir(parents=True, exist_ok=True)
        for source in sources:
            shutil.copy(source.with_suffix(".npz"), args.outlines)
            strip(source, args.outlines)
    else:
        sys.exit(not check(sources, args.device, args.precision, args.jobs))


if __name__ == "__main__":
    main()
