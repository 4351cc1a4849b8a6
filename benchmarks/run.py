"""Checks Trivet against ONNX Runtime on real networks, in fp32 and fp16, then times it beside its peers.

The peers are PyTorch in a CUDA graph on a GPU, and ONNX Runtime on the CPU. Besides Trivet this needs torch,
transformers, onnxscript and onnxruntime. The exit status is 1 if any step failed.
"""

import argparse
import contextlib
import dataclasses
import json
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, wait
from pathlib import Path

import platformdirs

import trivet
from benchmarks import check, machine
from benchmarks.cases import Case, prepare
from benchmarks.measure import measure
from benchmarks.models import NETWORKS
from benchmarks.results import Result, markdown
from trivet.files import atomic_write
from trivet.runtime import open_device
from trivet.runtime.host import cores


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=list(NETWORKS), default=list(NETWORKS), help="default: all")
    add("--batch", type=int, default=1)
    add("--device", default="auto")
    add("--precision", choices=list(check.TOLERANCES), help="the one to time; default: fp16 on a GPU, else fp32")
    add("--tune", type=float, default=0, metavar="SECONDS", help="also tune each model, for this long")
    add("--pretrained", action="store_true", help="download trained weights; yolov8n stays seeded")
    add("--torch-compile", action="store_true", help="on CUDA, also time torch.compile")
    add("--check-only", action="store_true", help="check Trivet's outputs, and time nothing")
    add("--save", type=Path, metavar="DIR", help="keep artifacts and inputs, for `trivet run` under a sanitizer")
    add("--json", type=Path, metavar="FILE", help="write the results here too, after each model")
    exports = platformdirs.user_cache_path("trivet-benchmarks")
    add("--exports", type=Path, default=exports, metavar="DIR", help="where exports are kept; default: %(default)s")
    options = parser.parse_args()
    if options.batch < 1 or options.tune < 0:
        parser.error("--batch must be at least 1, and --tune at least 0")
    try:
        for folder in filter(None, (options.exports, options.save, options.json and options.json.parent)):
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"can't make the folder {error.filename}: {error.strerror}")
    return options


def in_new_process(function: Callable[..., object], *arguments: object) -> Future:
    """A pool for each call, since a crash breaks a whole pool and a CUDA fault a whole process."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return future


def main() -> int:
    options = parse_options()
    try:
        with contextlib.closing(open_device(options.device)) as opened:
            device = opened.info
    except trivet.TrivetError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    options.precision = options.precision or ("fp32" if device.backend == "cpu" else "fp16")
    facts = machine.describe(device)

    cases = [
        Case(name, options.batch, options.pretrained and NETWORKS[name].pretrained is not None, options.exports)
        for name in dict.fromkeys(options.models)
    ]
    missing = [case for case in cases if not case.folder.exists()]
    exports = {case: in_new_process(prepare, case, max(1, cores() // len(missing))) for case in missing}
    for case in missing:
        print(f"{case.name}: exporting to {case.folder}", file=sys.stderr)
    wait(exports.values())  # Nothing is timed while an export competes for the cores.

    results = []
    for case in cases:
        result = Result(case.name, case.weights, case.batch)
        with result.attempt("benchmark"):
            if case in exports:
                exports[case].result()
            result = in_new_process(measure, case, device, options).result()
        results.append(result)
        if options.json:
            report = {"machine": facts, "tune_seconds": options.tune, "results": list(map(dataclasses.asdict, results))}
            with atomic_write(options.json) as file:
                file.write(json.dumps(report, indent=2).encode())
    print(markdown(facts, results))
    return int(any(result.failures for result in results))


if __name__ == "__main__":
    sys.exit(main())
