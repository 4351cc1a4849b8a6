"""The command line."""

import argparse
import ast
import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from benchmarks.models.cases import MODELS, PRETRAINED, SUITES, Case, parse_case
from benchmarks.models.check import TOLERANCES
from benchmarks.models.files import Files, files_of
from benchmarks.reports import baseline
from trivet.runtime import DeviceInfo, open_device

_DESCRIPTION = """
Checks Trivet against ONNX Runtime on real networks, in fp32 and fp16, then times it beside its peers: PyTorch in a CUDA
graph on CUDA, ncnn on Vulkan, and ONNX Runtime on the CPU. Besides Trivet this needs torch, transformers, onnxscript
and onnxruntime; ncnn for Vulkan; and timm, torchvision and diffusers for the suites wide, swept and unseen, which are
checked against PyTorch in fp32. The exit status is 1 if any step failed.
"""
_DEFAULT_CASES = ("resnet50", "bert", "yolov8n", "minilm", "lraspp", "matmul")


@dataclass(frozen=True)
class Inductor:
    """One way to set up `torch.compile`, and the cases that it is tried on."""

    settings: dict[str, object]
    cases: list[Case]

    @property
    def name(self) -> str:
        words = (name if value is True else f"{name}={value}" for name, value in self.settings.items())
        return ", ".join(["torch.compile", *words])


@dataclass(frozen=True)
class Options:
    cases: list[Case]
    files: dict[Case, Files]
    devices: list[DeviceInfo]
    targets: list[str]
    precision: str | None
    one_precision: bool
    tune: dict[tuple[Case, str], float]  # Seconds, by the case and the device's name.
    peers: bool
    inductor: list[Inductor]
    check_only: bool
    time_limit: float
    deadline: float  # For all exports and compiles, by `time.monotonic`.
    baseline: str | None
    margin: float
    cache: Path
    save: Path | None
    json: Path | None
    log: Path | None

    def timed_precision(self, case: Case, device: DeviceInfo) -> str:
        wanted = self.precision or ("fp32" if device.backend == "cpu" else "fp16")
        return case.precisions[0] if len(case.precisions) == 1 else wanted


def parse_options(scratch: Path) -> Options:
    """This opens each device, and raises a `TrivetError` for one that doesn't work."""
    parser = _parser()
    given = parser.parse_args()
    if given.batch < 1:
        parser.error("--batch must be at least 1")
    if given.baseline and given.check_only:
        parser.error("--baseline needs timings, which --check-only leaves out")
    files = list(filter(None, (given.json, given.log)))
    try:
        for folder in filter(None, (given.exports, given.save, given.cache, *(file.parent for file in files))):
            folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            file.open("a").close()
    except OSError as error:
        parser.error(f"can't write to {error.filename}: {error.strerror}")

    devices: dict[str, DeviceInfo] = {}
    for name in given.device or ["auto"]:
        with contextlib.closing(open_device(name)) as opened:
            devices[opened.info.name] = opened.info
    runnable = dict.fromkeys(target.name for device in devices.values() for target in device.targets)
    for target in given.target:
        if target not in runnable:
            parser.error(f"no chosen device runs the target {target}; they run {', '.join(runnable)}")
    try:
        names = [name for word in given.cases for name in SUITES.get(word, [word])]
        cases = list(dict.fromkeys(parse_case(name, given.batch, pretrained=given.pretrained) for name in names))
        tune = _budgets(given.tune, cases, list(devices.values()))
        extras = [_inductor(text, cases) for text in dict.fromkeys(given.inductor)]
    except ValueError as error:
        parser.error(str(error))

    return Options(
        cases=cases,
        files={case: files_of(case, given.exports) for case in cases},
        devices=list(devices.values()),
        targets=given.target,
        precision=given.precision,
        one_precision=given.one_precision,
        tune=tune,
        peers=not (given.no_peers or given.check_only),
        inductor=[Inductor({}, cases), *extras] if given.torch_compile else extras,
        check_only=given.check_only,
        time_limit=given.time_limit,
        deadline=time.monotonic() + given.prepare_limit,
        baseline=given.baseline,
        margin=given.margin,
        cache=given.cache or scratch,
        save=given.save,
        json=given.json,
        log=given.log,
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=_DESCRIPTION)
    add = parser.add_argument
    add(
        "--cases",
        "--models",
        nargs="+",
        default=_DEFAULT_CASES,
        metavar="CASE",
        help=f"MODEL[-BATCH][@SIZE][:PRECISION], as in resnet18-8@320x256, or a suite. Models: {', '.join(MODELS)}. "
        f"Suites: {', '.join(SUITES)}. Default: {' '.join(_DEFAULT_CASES)}",
    )
    add("--batch", type=int, default=1, help="for a network whose name gives none")
    add("--device", action="append", help="default: auto; if repeated, one artifact for them all is checked too")
    add("--target", action="append", default=[], help="also check this target, on each device that runs it")
    add("--precision", choices=list(TOLERANCES), help="the one to time; default: fp16 on a GPU, else fp32")
    add("--one-precision", action="store_true", help="check only the precision that is timed")
    add(
        "--tune",
        action="append",
        type=_budget,
        default=[],
        metavar="[WHERE=]SECONDS",
        help="also tune each case for this long, or those of one device, suite, model or case; may be repeated, and "
        "the narrowest wins",
    )
    add("--pretrained", action="store_true", help=f"download trained weights for {', '.join(PRETRAINED)}")
    add("--torch-compile", action="store_true", help="on CUDA or the CPU, also time torch.compile, with freezing")
    add(
        "--inductor",
        action="append",
        default=[],
        metavar="[CASES:]NAME[=VALUE][+...]",
        help="also time torch.compile with these settings of torch._inductor.config, as in "
        "bert:max_autotune_gemm+coordinate_descent_tuning; attention=cudnn, flash or efficient forces that kernel",
    )
    add(
        "--time-limit", type=_seconds, default=600, metavar="SECONDS", help="for each contender's compile; default: 600"
    )
    add(
        "--prepare-limit",
        type=_seconds,
        default=math.inf,
        metavar="SECONDS",
        help="give up all exports and compiles that are not done by then, and time the rest",
    )
    add("--no-peers", action="store_true", help="time Trivet alone")
    add("--check-only", action="store_true", help="check Trivet's outputs, and time nothing")
    add("--baseline", choices=baseline.ACTIONS, help="record this card's baseline, or fail on a regression from it")
    baseline.add_margin(parser)
    add("--cache", type=Path, metavar="DIR", help="keep kernels, Inductor's too, and tuning, which later runs replay")
    add("--save", type=Path, metavar="DIR", help="keep artifacts and inputs, for `trivet run` under a sanitizer")
    add("--json", type=Path, metavar="FILE", help="write the results here as they come, with each launch's time")
    add("--log", type=Path, metavar="FILE", help="append Trivet's debug log, which has each tuning candidate's time")
    exports = platformdirs.user_cache_path("trivet-benchmarks")
    add("--exports", type=Path, default=exports, metavar="DIR", help="where exports are kept; default: %(default)s")
    return parser


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"give seconds, as in 30, not {text!r}")


def _budget(text: str) -> tuple[str, float]:
    where, _, seconds = text.rpartition("=")
    return where, _seconds(seconds)


def _named(word: str, cases: Sequence[Case]) -> list[Case]:
    """Those of a suite, model or case, or all if there is no word."""
    return [case for case in cases if word in ("", case.model, case.name) or case.name in SUITES.get(word, ())]


def _budgets(
    given: Sequence[tuple[str, float]], cases: Sequence[Case], devices: Sequence[DeviceInfo]
) -> dict[tuple[Case, str], float]:
    def covered(where: str) -> list[tuple[Case, str]]:
        named = _named(where, cases)
        pairs = [(c, d.name) for c in cases for d in devices if c in named or where in (d.name, d.backend)]
        if not pairs:
            raise ValueError(f"--tune names {where}, which is no device, suite, model or case of this run")
        return pairs

    budgets = dict.fromkeys(covered(""), 0.0)
    for where, seconds in sorted(given, key=lambda budget: (-len(covered(budget[0])), len(budget[0]))):
        budgets |= dict.fromkeys(covered(where), seconds)
    return budgets


def _inductor(text: str, cases: Sequence[Case]) -> Inductor:
    where, _, words = text.rpartition(":")
    if not (named := _named(where, cases)):
        raise ValueError(f"--inductor names {where}, which is no suite, model or case of this run")
    settings: dict[str, object] = {}
    for word in words.split("+"):
        name, equals, value = word.partition("=")
        settings[name] = value if equals else True
        with contextlib.suppress(ValueError, SyntaxError):
            settings[name] = ast.literal_eval(value)
    return Inductor(settings, named)
