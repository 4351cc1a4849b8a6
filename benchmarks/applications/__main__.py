"""Installs real applications, runs each with and without `trivet exec`, and compares their results and their times.

python -m benchmarks.applications [NAME...] [--device cpu] [--runs 3] [--environments DIR] [--models DIR]

Each time is of a whole process, with Trivet's cache warm. The exit status is 1 if any application fails or differs.
"""

import argparse
import compileall
import json
import math
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
import venv
from dataclasses import dataclass
from pathlib import Path

import trivet

_PROGRAMS = Path(__file__).with_name("programs")
_ROOT = Path(__file__).parents[2]
_REQUIREMENTS = {  # optimum needs an older transformers and hub client than the others do.
    "apps": ["onnx", "onnxruntime", "rapidocr==3.10.*", "fastembed==0.10.*", "piper-tts==1.8.*", "ultralytics==8.4.*"],
    "optimum": ["optimum-onnx[onnxruntime]==0.1.*", "sentence-transformers==5.7.*", "sentencepiece"],
}
_WRITTEN_IN = {
    "sentence-transformer": "optimum",
    "whisper-tiny": "optimum",
    "t5-small": "optimum",
    "smollm2": "optimum",
}
_NOTICE = "Trivet stands in for ONNX Runtime"


@dataclass(frozen=True)
class Application:
    title: str
    program: str
    environment: str
    folders: tuple[str, ...]  # Its arguments. They are written from last to first.
    tolerance: float = 0  # For a number. Text and integers must be the same.


APPLICATIONS = {
    "rapidocr": Application("RapidOCR", "ocr", "apps", ("pages",), 1e-3),
    "fastembed": Application("fastembed", "embed", "apps", ("minilm",), 1e-4),
    "piper": Application("Piper", "speak", "apps", ("piper",), 2e-3),
    "ultralytics": Application("Ultralytics", "detect", "apps", ("yolo11n",), 1e-3),
    "sentence-transformers": Application("sentence-transformers", "encode", "optimum", ("sentence-transformer",), 1e-4),
    "whisper": Application("optimum, Whisper-tiny", "transcribe", "optimum", ("whisper-tiny", "speech", "piper")),
    "t5": Application("optimum, T5-small", "translate", "optimum", ("t5-small",)),
    "smollm2": Application("optimum, SmolLM2-135M", "chat", "optimum", ("smollm2",)),
}


class Failure(Exception):
    """An application did not run, or gave another result."""


@dataclass(frozen=True)
class Run:
    result: object
    seconds: float
    cpu_seconds: float


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._ready: set[str] = set()

    def measure(self, application: Application) -> str:
        """Its row of the table. The two take turns, so that a change in the machine's load falls on both."""
        folders = [self._folder(name) for name in reversed(application.folders)][::-1]
        plain = [self._python(application.environment), _PROGRAMS / f"{application.program}.py", *folders]
        prefixed = [sys.executable, "-m", "trivet", "exec", "--device", self._options.device, "--", *plain]
        first = _run(prefixed, on_trivet=True)
        pairs = [(_run(plain, on_trivet=False), _run(prefixed, on_trivet=True)) for _ in range(self._options.runs)]
        worst = max(difference(run.result, pairs[0][0].result) for run in (first, *(ours for _, ours in pairs)))
        if worst > application.tolerance:
            raise Failure(f"a number differs by {worst:.2g}")
        clock = "cpu_seconds" if self._options.cpu_time else "seconds"
        theirs, ours = (statistics.median(getattr(run, clock) for run in runs) for runs in zip(*pairs, strict=True))
        times = f"{theirs:.1f} s | {ours:.1f} s | {ours / theirs:.2f} | {getattr(first, clock):.0f} s"
        return f"| {application.title} | {times} | {f'{worst:.0e}' if worst else 'None'} |"

    def _python(self, name: str) -> Path:
        folder = self._options.environments / name
        if name not in self._ready and not (self._options.reuse and folder.exists()):
            venv.create(folder, with_pip=True, symlinks=True)
            _check([folder / "bin/python", "-m", "pip", "install", "--quiet", *_REQUIREMENTS[name]])
        self._ready.add(name)
        return folder / "bin/python"

    def _folder(self, name: str) -> Path:
        if not (folder := self._options.models / name).exists():
            shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
            partial.mkdir(parents=True)
            _check([self._python(_WRITTEN_IN.get(name, "apps")), _PROGRAMS / "prepare.py", name, partial])
            partial.rename(folder)
        return folder


def difference(found: object, expected: object) -> float:
    """The largest between any two numbers. All else must be equal, and there must be something to compare."""
    if isinstance(found, float) and isinstance(expected, float) and math.isfinite(found - expected):
        return abs(found - expected)
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected) > 0:
        return max(map(difference, found, expected))
    if found != expected or expected in ([], "", None):
        raise Failure(f"{found!r:.100} where ONNX Runtime gives {expected!r:.100}")
    return 0


def _run(command: list[object], *, on_trivet: bool) -> Run:
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = _check(command)
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    if (_NOTICE in done.stderr) != on_trivet:
        raise Failure("it ran on the wrong runtime")
    return Run(json.loads(done.stdout.splitlines()[-1]), seconds, sum(after[:2]) - sum(before[:2]))


def _check(command: list[object]) -> subprocess.CompletedProcess[str]:
    variables = os.environ | {"YOLO_AUTOINSTALL": "false", "YOLO_OFFLINE": "true"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=variables)
    if done.returncode:
        print(done.stderr[-2000:], file=sys.stderr)
        raise Failure(done.stderr.strip().rpartition("\n")[2][:200])
    return done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(APPLICATIONS)}; by default, all")
    parser.add_argument("--device", default="cpu", help="Trivet's; ONNX Runtime takes the CPU")
    parser.add_argument("--runs", type=int, default=3, help="timed runs of each, of which the median counts")
    parser.add_argument("--environments", type=Path, default=_ROOT / ".venv-applications", help="holds the two venvs")
    parser.add_argument("--reuse", action="store_true", help="install nothing in an environment that exists")
    parser.add_argument("--models", type=Path, default=_ROOT / "build/applications", help="holds models and inputs")
    parser.add_argument("--cpu-time", action="store_true", help="count the processors' time, on a busy machine")
    options = parser.parse_args()
    if options.runs < 1 or set(options.names) - set(APPLICATIONS):
        parser.error(f"give at least one run, and names from: {', '.join(APPLICATIONS)}")
    compileall.compile_dir(Path(trivet.__file__).parent, quiet=1)  # As pip has done for the applications.
    bench, failed = Bench(options), False
    print("| Application | ONNX Runtime | `trivet exec` | Ratio | First run | Largest difference |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in options.names or APPLICATIONS:
        try:
            print(bench.measure(APPLICATIONS[name]), flush=True)
        except Failure as failure:
            failed = True
            print(f"| {APPLICATIONS[name].title} | Failed: {failure} | | | | |", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
