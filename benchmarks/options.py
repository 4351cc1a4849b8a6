"""The command line."""

import argparse
import contextlib
import math
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from benchmarks.cases import MODELS, PRETRAINED, Case
from benchmarks.check import TOLERANCES
from trivet.runtime import DeviceInfo, open_device

_DESCRIPTION = """
Checks Trivet against ONNX Runtime on real networks, in fp32 and fp16, then times it beside its peers: PyTorch in a CUDA
graph on CUDA, ncnn on Vulkan, and ONNX Runtime on the CPU. Besides Trivet this needs torch, transformers, onnxscript
and onnxruntime, and ncnn for Vulkan. The exit status is 1 if any step failed.
"""


@dataclass(frozen=True)
class Options:
    cases: list[Case]
    devices: list[DeviceInfo]
    targets: list[str]
    precision: str | None
    tune: dict[str, float]  # Seconds for each case, by the device's name.
    peers: bool
    torch_compile: bool
    check_only: bool
    cache: Path
    save: Path | None
    json: Path | None
    log: Path | None

    def timed_precision(self, case: Case, device: DeviceInfo) -> str:
        wanted = self.precision or ("fp32" if device.backend == "cpu" else "fp16")
        return wanted if wanted in case.precisions else case.precisions[0]


def parse_options(scratch: Path) -> Options:
    """This opens each device, and raises a `TrivetError` for one that doesn't work."""
    parser = _parser()
    given = parser.parse_args()
    if given.batch < 1:
        parser.error("--batch must be at least 1")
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
    tune = dict.fromkeys(devices, 0.0)
    for where, seconds in sorted(given.tune, key=lambda budget: len(budget[0])):  # The more exact name wins.
        chosen = [name for name, device in devices.items() if where in ("", name, device.backend)]
        if not chosen:
            parser.error(f"--tune names {where}, but the devices are {', '.join(devices)}")
        tune |= dict.fromkeys(chosen, seconds)

    return Options(
        cases=[
            Case(name, 1 if name == "matmul" else given.batch, given.pretrained and name in PRETRAINED, given.exports)
            for name in dict.fromkeys(given.models)
        ],
        devices=list(devices.values()),
        targets=given.target,
        precision=given.precision,
        tune=tune,
        peers=not given.no_peers,
        torch_compile=given.torch_compile,
        check_only=given.check_only,
        cache=given.cache or scratch,
        save=given.save,
        json=given.json,
        log=given.log,
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=_DESCRIPTION)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=MODELS, help="default: all")
    add("--batch", type=int, default=1)
    add("--device", action="append", help="default: auto; if repeated, one artifact for them all is checked too")
    add("--target", action="append", default=[], help="also check this target, on each device that runs it")
    add("--precision", choices=list(TOLERANCES), help="the one to time; default: fp16 on a GPU, else fp32")
    add(
        "--tune",
        action="append",
        type=_budget,
        default=[],
        metavar="[DEVICE=]SECONDS",
        help="also tune each model for this long, on every device or on the one named; may be repeated",
    )
    add("--pretrained", action="store_true", help=f"download trained weights for {', '.join(PRETRAINED)}")
    add("--torch-compile", action="store_true", help="on CUDA, also time torch.compile")
    add("--no-peers", action="store_true", help="time Trivet alone")
    add("--check-only", action="store_true", help="check Trivet's outputs, and time nothing")
    add("--cache", type=Path, metavar="DIR", help="keep kernels and tuning records, which later runs replay or improve")
    add("--save", type=Path, metavar="DIR", help="keep artifacts and inputs, for `trivet run` under a sanitizer")
    add("--json", type=Path, metavar="FILE", help="write the results here as they come, with each launch's time")
    add("--log", type=Path, metavar="FILE", help="append Trivet's debug log, which has each tuning candidate's time")
    exports = platformdirs.user_cache_path("trivet-benchmarks")
    add("--exports", type=Path, default=exports, metavar="DIR", help="where exports are kept; default: %(default)s")
    return parser


def _budget(text: str) -> tuple[str, float]:
    device, _, seconds = text.rpartition("=")
    with contextlib.suppress(ValueError):
        if 0 <= float(seconds) < math.inf:
            return device, float(seconds)
    raise argparse.ArgumentTypeError(f"give seconds, as in 30 or cuda=30, not {text!r}")
