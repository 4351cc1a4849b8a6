"""The simulator's verdict on right kernels and on planted faults, beside compute-sanitizer's.

python -m benchmarks.tools.sanitizer [--hang]
"""

import argparse
import multiprocessing
import shutil
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from trivet.runtime import backends
from trivet.tools.kernelcheck import cubin, gpu, sanitizer
from trivet.tools.kernelcheck.check import check
from trivet.tools.kernelcheck.simulation import Dialect, Simulation
from trivet.tools.kernelcheck.source import Source
from trivet.tools.kernelcheck.spec import Spec

EXAMPLES = Path(__file__).parents[2] / "examples" / "kernels"
SIZES = [1, 33, 257]


@dataclass(frozen=True)
class Variant:
    """An example, perhaps with a fault planted by one replacement."""

    name: str
    example: str
    kind: str | None = None  # What the simulator must find.
    tool: str | None = None  # The tool of compute-sanitizer that looks for that, if any does.
    old: str = ""
    new: str = ""

    def write(self, folder):
        """Copy the examples to `folder`, plant the fault, and return the paths of the source and the spec."""
        shutil.copytree(EXAMPLES, folder, dirs_exist_ok=True)
        path = folder / f"{self.example}.cu"
        assert self.old in path.read_text()
        path.write_text(path.read_text().replace(self.old, self.new, 1))
        return path, path.with_suffix(".py")


RIGHT = [Variant(name, name) for name in ("vector_add", "matmul", "reduce", "transpose", "softmax", "histogram")]
FAULTS = [
    Variant("wrong sign", "vector_add", "wrong-value", None, "a[i] + b[i]", "a[i] - b[i]"),
    Variant("last element skipped", "vector_add", "unwritten-output", None, "i < n", "i < n - 1"),
    Variant("input cleared", "vector_add", "changed-input", None, "b[i];", "b[i], ((float *)a)[i] = 0;"),
    Variant("global read overrun", "reduce", "out-of-bounds", "memcheck", "i < n", "i <= n"),
    Variant("global write overrun", "transpose", "out-of-bounds", "memcheck", "y + j < width", "y + j <= width"),
    Variant("shared write overrun", "softmax", "out-of-bounds", "memcheck", "x / warpSize] =", "x * 32] ="),
    Variant("shared read overrun", "reduce", "out-of-bounds", "memcheck", "partial[0]", "partial[n * 4096]"),
    Variant("misaligned load", "vector_add", "misaligned", "memcheck", "a[i]", "*(float *)((char *)a + i)"),
    Variant("missing barrier", "matmul", "race", "racecheck", "__syncthreads();  //", "//"),
    Variant("race between blocks", "reduce", "race", None, "atomicAdd(total, partial[0])", "*total += partial[0]"),
    Variant("unset shared memory", "histogram", "unset-read", None, "local[bin] = 0;", ";"),
    Variant(
        "divergent barrier", "reduce", "divergent-barrier", "synccheck", "step];\n   ", "step];\n    if (tid < step)"
    ),
]
HANG = Variant("endless loop", "vector_add", "hang", None, "if (i < n)", "while (*(volatile float *)a >= 0);")


def read_spec(path):
    spec = Spec(path)
    spec.sizes = SIZES
    return spec


def compare(variant):
    """Whether the two agree, and the lines that say so."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, spec = variant.write(Path(folder))
            runs = check(source, read_spec(spec), "cuda", time_limit=3).runs
    except Exception:
        return False, [f"{variant.name}: broke", traceback.format_exc()]
    simulator, plain, *tools = runs
    flagged = [run.name.split()[-1] for run in tools if run.findings]
    kinds = [finding.kind for finding in simulator.findings]
    theirs = [finding.kind for run in tools for finding in run.findings]
    # After a fault that ends the kernel, only memcheck runs.
    if any(run.obstacle for run in (simulator, *tools)) or not (flagged or len(tools) == len(sanitizer.TOOLS)):
        agrees, verdict = False, "NOT COMPARED"
    elif variant.kind and not variant.tool:
        agrees, verdict = variant.kind in kinds, "compute-sanitizer has no such check"
    else:
        agrees = variant.kind in {*kinds} & {*theirs} if variant.kind else not any(run.findings for run in runs)
        verdict = "agree" if agrees else "DISAGREE"
    on_gpu = [finding.kind for finding in plain.findings] + ["faulted"] * bool(plain.obstacle and flagged)
    columns = ", ".join(kinds), ", ".join(on_gpu), ", ".join(flagged)
    otherwise = "-" if verdict == "NOT COMPARED" else "clean"
    lines = [row(variant.name, *(column or otherwise for column in columns), verdict)]
    if plain.timing and not variant.kind:
        lines.append(f"    {plain.timing}")
    for run in runs:
        for each in filter(None, [*run.findings, run.obstacle]):
            if not agrees or each.kind in theirs:
                lines.append(f"    {run.name}: {each.message} (line {each.line.number if each.line else 'unknown'})")
    return agrees, lines


def row(*columns):
    return "".join(f"{column:<{width - 1}} " for column, width in zip(columns, (22, 32, 26, 22, 1), strict=True))


def hang():
    """Show that the time limit ends a kernel that hangs a GPU. It bypasses `check`, which would not launch one."""
    device = backends.BACKENDS["cuda"].devices()[0]
    with tempfile.TemporaryDirectory() as name:
        path, spec = HANG.write(Path(name))
        source, target = Source(path), device.targets[0]
        simulation = Simulation(source, read_spec(spec), Dialect(cubin.defines(target)), Path(name), time_limit=1)
        runs = gpu.check(simulation, cubin.build(source, simulation.unit, simulation.kernel, target), device)
        runs.insert(0, simulation.check("simulator"))
    kinds = [", ".join(finding.kind for finding in run.findings) for run in runs[:2]]
    print(row(HANG.name, *kinds, "-", "compute-sanitizer has no such check"))
    return kinds == ["hang", "hang"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hang", action="store_true", help="also hang the GPU for a few seconds, and end that")
    options, began, results = parser.parse_args(), time.monotonic(), []
    print(row("Kernel", "Simulator", "GPU", "compute-sanitizer", "Verdicts"))
    # Each worker runs four tools at once. They are spawned, since this process has threads by now.
    with ProcessPoolExecutor(8, multiprocessing.get_context("spawn")) as pool:
        for agrees, lines in pool.map(compare, [*RIGHT, *FAULTS]):
            print(*lines, sep="\n", flush=True)
            results.append(agrees)
    if options.hang:
        results.append(hang())
    print(f"{sum(results)} of {len(results)} as expected, in {time.monotonic() - began:.0f} s")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
