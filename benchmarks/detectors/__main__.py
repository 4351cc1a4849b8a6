"""Checks detectors against ONNX Runtime, times them beside it, and measures what suppression adds to YOLO.

    python -m benchmarks.detectors --device cuda [--precision fp16] [yolo ssdlite ...]

It needs PyTorch and torchvision to export them, and for `ultralytics` that package too.
"""

import argparse
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

import trivet
from benchmarks.harness.timing import Timer, device_timer, host_timer, pace_of, race, take_turn
from benchmarks.models.check import TOLERANCES, Arrays, CheckError
from benchmarks.models.reference import onnx_runtime
from trivet.runtime import DeviceInfo, open_device
from trivet.runtime.host import cores

_USUAL, _OTHERS = ["yolo", "ssdlite", "faster_rcnn"], ["ultralytics", "faster_rcnn_resnet50"]


def detections(outputs: Arrays) -> np.ndarray:
    """A row of four coordinates, a score and a class for each."""
    if len(outputs) > 1:
        return np.column_stack([outputs[name] for name in ("boxes", "scores", "labels")])
    ((rows,),) = outputs.values()
    return rows[rows[:, 4] > 0]


def error_of(actual: Arrays, expected: Arrays, side: int) -> float:
    """The most that a detection differs from its counterpart, with coordinates as shares of the picture's side.

    Rounding may swap two whose scores are all but equal, so each is matched with the nearest of the other's.
    """
    ours, theirs = (detections(each) / [side, side, side, side, 1, 1] for each in (actual, expected))
    if len(ours) != len(theirs) or any(actual[name].shape != array.shape for name, array in expected.items()):
        raise CheckError(f"it finds {len(ours)} objects, and ONNX Runtime {len(theirs)}")
    distances = abs(ours[:, None] - theirs).max(-1)
    nearest = (distances.min(axis, initial=np.inf) for axis in (0, 1))
    return max(float(errors.max(initial=0)) for errors in (*nearest, abs(ours[:, 4] - theirs[:, 4])))


def check(folder: Path, device: str) -> str:
    """From an artifact, over all the pictures."""
    pictures, reference = np.load(folder / "pictures.npy"), onnx_runtime(folder / "model.onnx", cores())
    with tempfile.TemporaryDirectory() as temporary:
        start, path = time.perf_counter(), Path(temporary, "model.trivet")
        artifact = trivet.compile(folder / "model.onnx", _info(device).targets[0].name)
        seconds = time.perf_counter() - start
        artifact.save(path)
        with trivet.load(path, device) as session:
            results = [(session.run(feeds), reference(feeds)) for feeds in ({"images": x[None]} for x in pictures)]
    *counts, in_blank = found = [len(detections(expected)) for _, expected in results]
    if in_blank or not all(counts):
        raise CheckError(f"ONNX Runtime finds {found} objects, but only the last picture should have none")
    error = max(error_of(*result, max(pictures.shape)) for result in results)
    if not error <= TOLERANCES["fp32"]:
        raise CheckError(f"a detection is off by {error:.1e}")
    launches = len(artifact.plans[0].launches)
    return f"finds {found} objects, within {error:.0e} of ONNX Runtime; {launches} launches compile in {seconds:.1f} s"


def measure(folder: Path, device: str, precision: str | None) -> str:
    """Milliseconds for the first picture."""
    feeds, info = {"images": np.load(folder / "pictures.npy")[:1]}, _info(device)
    timers: dict[str, Timer] = {}
    if info.backend == "cpu":
        timers["ONNX Runtime"] = host_timer(partial(onnx_runtime(folder / "model.onnx", cores()), feeds))
    for label, path in ("", folder / "model.onnx"), (" without NMS", folder / "bare.onnx"):
        if path.exists():
            session = trivet.load(path, device, precision=precision)
            session.run(feeds)
            timers[f"host to host{label}"] = host_timer(partial(session.run, feeds))
            if info.backend != "cpu":
                timers[f"device{label}"] = device_timer(session.executable({"images": feeds["images"].shape}), feeds)
    pace = pace_of(info)
    latencies = race([partial(take_turn, timer, pace) for timer in timers.values()], pace.rounds)
    times = {label: latency.median for label, latency in zip(timers, latencies, strict=True)}
    added = {f"NMS adds, {x}": times[x] - times[f"{x} without NMS"] for x in times if f"{x} without NMS" in times}
    return "; ".join(f"{label} {ms:.3f} ms" for label, ms in (times | added).items())


def _info(device: str) -> DeviceInfo:
    with closing(open_device(device)) as opened:
        return opened.info


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=_USUAL, help=f"any of {', '.join(_USUAL + _OTHERS)}")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", help="of the timed runs; the check is always in fp32")
    parser.add_argument("--folder", type=Path, default=Path("build/detectors"), help="where the exports are kept")
    parser.add_argument("--only", choices=["export", "check", "time"])
    options = parser.parse_args()
    if unknown := set(options.models) - {*_USUAL, *_OTHERS}:
        parser.error(f"there is no model {unknown.pop()!r}")
    for name in options.models:
        folder = options.folder / name
        if not (folder / "pictures.npy").exists():
            from benchmarks.detectors.networks import write

            write(name, folder)
        if options.only in (None, "check"):
            print(f"{name} on {options.device}: {check(folder, options.device)}", flush=True)
        if options.only in (None, "time"):
            print(f"{name} on {options.device}: {measure(folder, options.device, options.precision)}", flush=True)


if __name__ == "__main__":
    main()
