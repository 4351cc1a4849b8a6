"""An exported program beside `session.run` on the same device, from host memory to host memory.

python -m benchmarks.export --device vulkan resnet50-1 yolov8n-1

Both have the same untuned plan, and both are checked against ONNX Runtime. They take turns, and a figure is the median
of the rounds' medians. Python copies its outputs into new arrays, while the C library lends its own memory.
"""

import argparse
import multiprocessing
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import platformdirs

import trivet
from benchmarks.harness.machine import keep_awake
from benchmarks.harness.timing import host_timer, pace_of, race, take_turn
from benchmarks.models.cases import parse_case
from benchmarks.models.check import TOLERANCES, relative_errors, require_agreement
from benchmarks.models.files import files_of

_CASES = "lraspp-1", "yolov8n-1", "minilm-1", "resnet50-1", "resnet50-32", "yolov8n-32"
_REPEATS = 200


def prepare(case, files, folder, device, precision):
    """Export the model, build it, and write its inputs."""
    if not files.folder.exists():
        from benchmarks.models.export import export

        export(case, files)
    options = ["--device", device, *["--precision", precision] * (precision != "fp32")]
    for command in (
        [sys.executable, "-m", "trivet", "export", files.model, "-o", folder, "--name", "net", *options],
        ["cmake", "-S", folder, "-B", folder],
        ["cmake", "--build", folder, "--parallel", "2"],
    ):
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    for number, array in enumerate(files.feeds().values()):
        array.tofile(folder / f"input{number}")


def measure(files, folder, device, precision):
    feeds, expected = files.feeds(), files.expected()
    tensors = [f"input{i}" for i in range(len(feeds))] + [f"output{i}" for i in range(len(expected))]

    def exported():
        command = [folder / "net_run", "--repeat", str(_REPEATS), "net.weights", device, *tensors]
        return float(re.search(r"runs: (\S+) ms", subprocess.check_output(command, cwd=folder, text=True))[1])

    with trivet.load(files.model, device, precision=None if precision == "fp32" else precision) as session:
        pace, outputs = pace_of(session.device), session.run(feeds)
        with keep_awake([session.device]):
            times = race([exported, partial(take_turn, host_timer(lambda: session.run(feeds)), pace)], pace.rounds)
    results = {
        name: np.fromfile(folder / f"output{i}", array.dtype).reshape(array.shape)
        for i, (name, array) in enumerate(outputs.items())
    }
    for each in outputs, results:
        require_agreement(errors := relative_errors(each, expected), TOLERANCES[precision])
    return *times, max(errors.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=_CASES, help="As `benchmarks.run` takes them.")
    parser.add_argument("--device", default="vulkan")
    parser.add_argument("--precision", choices=["fp16", "fp32"], default="fp16")
    parser.add_argument("--exports", type=Path, default=platformdirs.user_cache_path("trivet-benchmarks"))
    given = parser.parse_args()
    given.exports.mkdir(parents=True, exist_ok=True)
    cases = [parse_case(name, 1, pretrained=False) for name in given.cases]
    with tempfile.TemporaryDirectory() as scratch:
        jobs = [(files_of(x, given.exports), Path(scratch, x.stem), given.device, given.precision) for x in cases]
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            list(pool.map(prepare, cases, *zip(*jobs, strict=True)))
        print("| Case | Exported, ms | Python, ms | Ratio | Error |\n|---|---|---|---|---|")
        for case, job in zip(cases, jobs, strict=True):
            exported, python, error = measure(*job)
            times = " | ".join(f"{x.median:.3f} ({x.low:.3f} to {x.high:.3f})" for x in (exported, python))
            print(f"| {case.name} | {times} | {exported.median / python.median:.2f} | {error:.1e} |", flush=True)


if __name__ == "__main__":
    main()
