"""Checks that one artifact, built without a GPU, gives matching answers on several devices without the compiler."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import trivet
from benchmarks.harness.caches import Caches
from benchmarks.harness.options import Options
from benchmarks.harness.results import Entry
from benchmarks.models import check
from benchmarks.models.cases import Case

_NO_GPUS = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "-1",
    "VK_DRIVER_FILES": os.devnull,
    "VK_ICD_FILENAMES": os.devnull,
}
_COMPILER = {"onnx", *(f"trivet.{part}" for part in ("compiler", "frontend", "graph", "ir", "kernels", "codegen"))}

_RUN = """
import sys
import numpy as np
import trivet
artifact, inputs, *devices = sys.argv[1:]
for index, device in enumerate(devices):
    with trivet.load(artifact, device) as session:
        np.savez(f"{artifact}.{index}.npz", **session.run(dict(np.load(inputs))))
print(*sys.modules)
"""


def check_artifact(case: Case, options: Options) -> tuple[list[Entry], dict[str, float]]:
    """An entry for each device, and how far their answers differ.

    Call this in a new process: it hides the GPUs, which works only before any driver is loaded.
    """
    files, names = options.files[case], [device.name for device in options.devices]
    targets = [device.targets[0].name for device in options.devices]
    precision = options.timed_precision(case, options.devices[0])
    Caches(options.cache, case, options.devices[0]).use(tuned=False)
    with_gpus = dict(os.environ)
    os.environ.update(_NO_GPUS)
    artifact = trivet.compile(files.model, targets, shapes=files.shapes(), precision=case.precision_option(precision))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "model.trivet"
        artifact.save(path)
        command = [sys.executable, "-c", _RUN, path, files.inputs, *names]
        process = subprocess.run(command, env=with_gpus, stdout=subprocess.PIPE, text=True, check=False)
        if process.returncode:
            raise check.CheckError(f"running it ended with status {process.returncode}")
        if imported := _COMPILER.intersection(process.stdout.split()):
            raise check.CheckError(f"running it imported {', '.join(sorted(imported))}")
        answers = [dict(np.load(f"{path}.{index}.npz")) for index in range(len(names))]

    entries = [
        Entry(name, "Trivet, one artifact", precision, check.relative_errors(outputs, files.expected()), target=target)
        for name, target, outputs in zip(names, targets, answers, strict=True)
    ]
    differences = {
        f"{part} on {name}": error
        for name, outputs in zip(names[1:], answers[1:], strict=True)
        for part, error in check.relative_errors(outputs, answers[0]).items()
    }
    for errors in (*(entry.errors for entry in entries), differences):
        check.require_agreement(errors, check.TOLERANCES[precision])
    return entries, differences
