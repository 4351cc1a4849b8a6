"""One `max_shapes` plan against exact plans, over a grid of sizes.

python -m benchmarks.shapes.grid --device cuda [--cases bert resnet50-1 resnet50-12] [--torch-compile] [--json FILE]

A model's capacity is the largest of its cases in each axis. Every plan is compiled first, side by side. Besides Trivet
this needs torch, transformers, onnxscript and onnxruntime. The exit status is 1 if any step failed.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

import platformdirs

import trivet
from benchmarks.harness import machine
from benchmarks.harness.processes import Remote, Worker, WorkerError
from benchmarks.harness.progress import timed
from benchmarks.harness.timing import pace_of, race
from benchmarks.models.cases import Case, parse_case
from benchmarks.models.check import TOLERANCES
from benchmarks.shapes.sweep import AXES, Point, Sweep, Sweeper
from trivet.runtime import DeviceInfo, open_device
from trivet.runtime.host import cores

_GRIDS = {
    "bert": "1@2 1@32 1@128 1@512 3@77 32@16 8@200 32@128 13@333 32@512",
    "resnet50": "1 2 3 5 8 12 16 23 32",
    "yolov8n": "1@32x32 1@224x320 1@384x640 1@640x640 2@480x352 1@1280x1280 4@640x640 3@736x992 4@1280x1280",
}
_HEADER = """\
| Case | Exact, ms | One plan, ms | Ratio | torch.compile, ms | First run's extra ms: exact, one plan | Difference |
|---|---|---|---|---|---|---|"""


class Run:
    def __init__(self, sweeps: list[Sweep], device: DeviceInfo, options: argparse.Namespace) -> None:
        self._sweeps, self._device, self._options = sweeps, device, options
        self._machine = machine.describe([device])
        self._workers: list[Worker] = []
        self._points: dict[str, list[Point]] = {sweep.model: [] for sweep in sweeps}
        self._errors: dict[str, dict[str, float]] = {}  # Against ONNX Runtime.
        self.failures: list[str] = []

    def execute(self) -> None:
        compilers, models = ThreadPoolExecutor(cores()), ThreadPoolExecutor(2 * len(self._sweeps))
        try:
            sweepers = models.map(partial(self._prepare, compilers), self._sweeps)
            peers = models.map(self._prepare_peer, self._sweeps)
            ready = list(zip(self._sweeps, sweepers, peers, strict=True))
            print(*(f"{name}: {fact}" for name, fact in self._machine.items()), sep="; ")
            with machine.keep_awake([self._device]):
                for sweep, sweeper, peer in ready:
                    if sweeper:
                        self._time(sweep, sweeper, peer)
        finally:
            compilers.shutdown(wait=False, cancel_futures=True)
            for worker in self._workers:
                worker.kill()
            self._save()

    def _prepare(self, compilers: ThreadPoolExecutor, sweep: Sweep) -> Remote | None:
        """Export the model, fill the cache with its plans, and check the one plan against ONNX Runtime."""
        with self._step(sweep.model):
            worker = self._worker()
            with timed(f"{sweep.model}, export"):
                worker.run(sweep.export)
            compiles = compilers.map(partial(self._compile, sweep), [None, *sweep.cases])
            sweeper = worker.keep(partial(Sweeper, sweep))
            list(compiles)
            self._errors[sweep.model] = sweeper.call("load", seconds=self._options.time_limit)
            return sweeper

    def _compile(self, sweep: Sweep, case: Case | None) -> None:
        label = f"{case.name}, compile" if case else f"{sweep.model}, compile one plan"
        with self._step(label), timed(label), contextlib.closing(self._worker()) as worker:
            worker.run(partial(sweep.compile, case), self._options.time_limit)

    def _prepare_peer(self, sweep: Sweep) -> Remote | None:
        if not self._options.torch_compile:
            return None
        with self._step(label := f"{sweep.model}, torch.compile"), timed(label):
            return self._worker().keep(sweep.torch_compile, self._options.time_limit)

    def _time(self, sweep: Sweep, sweeper: Remote, peer: Remote | None) -> None:
        print(f"\n{_HEADER}", flush=True)
        points = self._points[sweep.model]
        for case in sweep.cases:
            with self._step(case.name):
                point, pace = sweeper.call("resize", case), pace_of(self._device)
                turns = [partial(sweeper.call, "turn", plan, pace) for plan in point.plans]
                if peer:
                    with self._step(f"{case.name}, torch.compile"):
                        peer.call("resize", case)
                        point.peer_errors = sweeper.call("check", peer.call("outputs"))
                        turns.append(partial(peer.call, "turn", "device_ms", pace))
                point.device_ms = dict(zip((*point.plans, "torch.compile"), race(turns, pace.rounds), strict=False))
                points.append(point)
                print(_row(point), flush=True)
            self._save()
        if points:
            print(f"\n{summary(points)} It has {len(points)} of {len(sweep.cases)} cases.", end=" ")
            print(f"The error against ONNX Runtime is {max(self._errors[sweep.model].values()):.0e}.", flush=True)

    def _worker(self) -> Worker:
        self._workers.append(worker := Worker("grid"))
        return worker

    @contextlib.contextmanager
    def _step(self, name: str) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            self.failures.append(f"{name}: {error}")
            print(f"Failed: {self.failures[-1]}", file=sys.stderr)

    def _save(self) -> None:
        if self._options.json:
            points = {model: [asdict(p) | {"ratio": p.ratio} for p in each] for model, each in self._points.items()}
            found = {"machine": self._machine, "errors": self._errors, "failures": self.failures, "points": points}
            self._options.json.write_text(json.dumps(found, indent=1))


def summary(points: list[Point]) -> str:
    worst = max(points, key=lambda point: point.ratio)
    slowest_start = max(point.plans["one plan"].first_run_extra_ms for point in points)
    return (
        f"The geometric mean is {statistics.geometric_mean(point.ratio for point in points):.2f}, and the worst "
        f"{worst.ratio:.2f}, for {worst.case}. A first run takes at most {slowest_start:.2f} ms more."
    )


def _row(point: Point) -> str:
    times = {name: f"{latency.median:.3f}" for name, latency in point.device_ms.items()}
    extras = ", ".join(f"{plan.first_run_extra_ms:.2f}" for plan in point.plans.values())
    return (
        f"| {point.case} | {times['exact']} | {times['one plan']} | {point.ratio:.2f} "
        f"| {times.get('torch.compile', '')} | {extras} | {max(point.errors.values()):.0e} |"
    )


def parse_grids(words: list[str]) -> dict[str, list[Case]]:
    """The cases of each model. A model's bare name stands for its whole grid."""
    grids: dict[str, list[Case]] = {}
    for word in words:
        for case in map(parse_case, [f"{word}-{size}" for size in _GRIDS[word].split()] if word in _GRIDS else [word]):
            if case.model not in AXES:
                raise ValueError(f"{case.model} has no grid; choose among {', '.join(AXES)}")
            grids.setdefault(case.model, []).append(case)
    return grids


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, exports = parser.add_argument, platformdirs.user_cache_path("trivet-benchmarks")
    add("--device", default="auto")
    add("--cases", nargs="+", default=list(_GRIDS), help="MODEL-BATCH[@SIZE], or a model for its whole grid")
    add("--precision", choices=list(TOLERANCES), default="fp16")
    add("--torch-compile", action="store_true", help="on CUDA or the CPU, also time torch.compile(dynamic=True)")
    add("--time-limit", type=float, default=600, metavar="SECONDS", help="for each compile; default: 600")
    add("--exports", type=Path, default=exports, metavar="DIR", help="where exports are kept; default: %(default)s")
    add("--cache", type=Path, metavar="DIR", help="keep plans and kernels, Inductor's too, for later runs")
    add("--json", type=Path, metavar="FILE", help="write the results here as they come, with each launch's time")
    options = parser.parse_args()
    try:
        grids = parse_grids(options.cases)
        with contextlib.closing(open_device(options.device)) as opened:
            device = opened.info
    except (ValueError, trivet.TrivetError) as error:
        parser.error(str(error))
    if options.torch_compile and device.backend not in ("cuda", "cpu"):
        parser.error(f"torch.compile doesn't run on {device}")
    sweeps = [Sweep(tuple(cases), device.name, options.precision, options.exports) for cases in grids.values()]
    with tempfile.TemporaryDirectory() as scratch:
        cache = (options.cache or Path(scratch)).resolve()
        os.environ |= {"TRIVET_CACHE": str(cache / "grid"), "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor/dynamic")}
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(min(cores(), 4))  # Every model has such a pool.
        run = Run(sweeps, device, options)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the workers end too.
        run.execute()
    return 1 if run.failures else 0


if __name__ == "__main__":
    sys.exit(main())
