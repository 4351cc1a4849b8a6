"""Times networks that ONNX Runtime's quantiser made int8, beside the same ones in floats, and checks their outputs.

    python -m benchmarks.quantised resnet50-32 resnet50-1 bert-32 --device cuda [--tune 60] [--profile]
    python -m benchmarks.quantised resnet50-8 minilm-1 --device cpu --pretrained [--form dynamic]

On a GPU both models run with precision="fp16", and on a CPU in their own types, beside ONNX Runtime.
It needs PyTorch and transformers to export them.
"""

import argparse
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import trivet
from benchmarks.harness.timing import Timer, device_timer, host_timer, pace_of, race, take_turn
from benchmarks.models.cases import Case, parse_case
from benchmarks.models.check import TOLERANCES, Arrays, relative_errors, require_agreement
from benchmarks.models.files import Files
from benchmarks.models.reference import onnx_runtime
from trivet.runtime import Executable
from trivet.runtime.host import cores

_SAMPLES = 8  # Are exported, calibrate the model and are checked. A larger batch repeats them.
_SPREAD = 2
_LEVELS = onnxruntime.GraphOptimizationLevel


def prepare(case: Case, form: str, root: Path) -> tuple[Files, Path]:
    """The float model's files, and the quantised model."""
    files = Files(root / f"{case.model}-{case.weights}")
    if not (quantised := files.folder / f"{form}.onnx").exists():
        from benchmarks.quantised.models import write

        root.mkdir(parents=True, exist_ok=True)
        write(replace(case, batch=_SAMPLES), form, quantised)
    return files, quantised


def _reference(model: Path, feeds: Arrays, level: onnxruntime.GraphOptimizationLevel) -> Arrays:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 3
    options.add_session_config_entry("session.x64quantprecision", "1")  # Or its sums of two products saturate on AVX2.
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


def check(files: Files, quantised: Path, outputs: dict[str, Arrays], count: int, precision: str | None) -> str:
    """One flipped rounding flips others, so the measure of an error is how far ONNX Runtime is from itself.

    In halves, roundings flip from the start, and the measure is how far quantising has moved the model.
    """
    feeds = {name: x[:count] for name, x in files.feeds().items()}
    ours, *floats = ({name: x[:count] for name, x in each.items()} for each in outputs.values())
    plain, optimised = (_reference(quantised, feeds, x) for x in (_LEVELS.ORT_DISABLE_ALL, _LEVELS.ORT_ENABLE_ALL))
    exact = _reference(files.model, feeds, _LEVELS.ORT_ENABLE_ALL)
    for each in floats:
        require_agreement(relative_errors(each, exact), TOLERANCES[precision or "fp32"])
    error, spread, moved = (max(relative_errors(x, plain).values()) for x in (ours, optimised, exact))
    report = f"differs from ONNX Runtime by {error:.1e}, which does from itself by {spread:.1e}"
    report += f" and from the float model by {moved:.1e}"
    require_agreement(
        {f"int8 {report}. It": error}, max(_SPREAD * spread, moved if precision else 0, TOLERANCES["fp32"])
    )
    return report


def profile(executable: Executable, feeds: Arrays) -> str:
    """Each launch alone, so the times add up to more than a run takes."""
    seconds = np.median([executable.time_launches(feeds) for _ in range(5)], axis=0)
    launches = zip(executable.plan.launches, seconds, strict=True)
    return "\n".join(f"{1e6 * time:8.1f} us  {x.template} {x.summary}  {x.schedule}" for x, time in launches)


def run(case: Case, options: argparse.Namespace) -> None:
    files, quantised = prepare(case, options.form, options.folder)
    feeds = {name: np.resize(x, (case.batch, *x.shape[1:])) for name, x in files.feeds().items()}
    shapes, on_cpu = {name: x.shape for name, x in feeds.items()}, options.device == "cpu"
    precision, timers, outputs = None if on_cpu else "fp16", dict[str, Timer](), dict[str, Arrays]()
    with ExitStack() as stack:
        for label, path in ({"int8": quantised} | ({} if options.alone else {"floats": files.model})).items():
            session = trivet.load(path, options.device, precision=precision, shapes=shapes, tune=options.tune)
            outputs[label], executable = stack.enter_context(session).run(feeds), session.executable(shapes)
            timers[label] = host_timer(partial(session.run, feeds)) if on_cpu else device_timer(executable, feeds)
            if options.profile and label == "int8":
                print(profile(executable, feeds))
        if options.only == "compile":
            return
        if options.only != "check":
            if on_cpu:
                timers["ONNX Runtime in int8"] = host_timer(partial(onnx_runtime(quantised, cores()), feeds))
            pace = pace_of(session.device)
            latencies = race([partial(take_turn, timer, pace) for timer in timers.values()], pace.rounds)
            times = {label: latency.median for label, latency in zip(timers, latencies, strict=True)}
            listed = "; ".join(f"{label} {ms:.3f} ms" for label, ms in times.items())
            gain = "" if options.alone else f"{times['floats'] / times['int8']:.2f} times {precision or 'fp32'}, "
            print(f"{case.name}: {listed}; {gain}{1e3 * case.batch / times['int8']:,.0f} a second", flush=True)
    if options.only != "time":
        print(f"{case.name}: {check(files, quantised, outputs, min(case.batch, _SAMPLES), precision)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["resnet50-32", "resnet50-1", "bert-32"], help="MODEL-BATCH")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--form", choices=["qdq", "qoperator", "dynamic"], default="qdq")
    parser.add_argument("--pretrained", action="store_true")
    parser.add_argument("--tune", type=float, default=0, help="seconds for each model")
    parser.add_argument("--alone", action="store_true", help="leave the float model out, and so its tuning")
    parser.add_argument("--profile", action="store_true", help="list the int8 model's launches")
    parser.add_argument("--folder", type=Path, default=Path("build/quantised"), help="where the models are kept")
    parser.add_argument("--only", choices=["export", "compile", "check", "time"])
    options = parser.parse_args()
    for case in (parse_case(name, pretrained=options.pretrained) for name in options.cases):
        if options.only == "export":
            prepare(case, options.form, options.folder)
        else:
            run(case, options)


if __name__ == "__main__":
    main()
