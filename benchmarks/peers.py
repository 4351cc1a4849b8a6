"""What Trivet is timed against, each set up to do its best. A peer's library is imported only when it starts."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.cases import Case
from benchmarks.check import TOLERANCES, Arrays
from trivet.runtime.device import DeviceInfo
from trivet.runtime.host import cores

Started = tuple[Arrays, Callable[[], object]]
"""What a peer computed from the case's inputs, and a step that computes it again and returns when that is done."""

_NCNN_MODELS = ("resnet50", "yolov8n")
# Its other options keep their defaults: fp16 storage, and cooperative matrices where the device has them.
_NCNN_SETTINGS = {
    "Winograd on": {"use_winograd_convolution": True},
    "Winograd off": {"use_winograd_convolution": False},
    "Winograd off, fp32 sums": {"use_winograd_convolution": False, "use_fp16_arithmetic": False},
}
_NCNN_TOLERANCE = 5e-2  # It sums in fp16 by default. Trivet's own limit could rule out its fastest setting.


@dataclass(frozen=True)
class Peer:
    name: str
    precision: str
    start: Callable[[], Started]
    tolerance: float
    host_to_host: bool  # Or else its data stays on the device.


def peers_for(case: Case, device: DeviceInfo, precision: str, *, torch_compile: bool) -> list[Peer]:
    if device.backend == "cpu":
        return [Peer("ONNX Runtime", "fp32", partial(_onnx_runtime, case), TOLERANCES["fp32"], host_to_host=True)]
    if device.backend == "cuda":
        start = partial(_pytorch, case, device.name, precision)
        modes = {"PyTorch eager": False} | ({"torch.compile": True} if torch_compile else {})
        return [
            Peer(f"{name}, CUDA graph", precision, partial(start, compiled), TOLERANCES[precision], host_to_host=False)
            for name, compiled in modes.items()
        ]
    if device.backend == "vulkan" and case.name in _NCNN_MODELS and (case.batch, precision) == (1, "fp16"):
        return [
            Peer(f"ncnn, {name}", precision, partial(_ncnn, case, device, settings), _NCNN_TOLERANCE, host_to_host=True)
            for name, settings in _NCNN_SETTINGS.items()
        ]
    return []


def _onnx_runtime(case: Case) -> Started:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()  # As many as Trivet starts.
    # Its threads spin within a run, where that helps it, but not into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(case.model, options, providers=["CPUExecutionProvider"])
    names = list(case.expected())
    step = partial(session.run, names, case.feeds())
    return dict(zip(names, step(), strict=True)), step


def _pytorch(case: Case, device: str, precision: str, compiled: bool) -> Started:
    from benchmarks.pytorch import start_graph

    return start_graph(case, device=device, precision=precision, compiled=compiled)


def _ncnn(case: Case, device: DeviceInfo, settings: dict[str, bool]) -> Started:
    import ncnn

    from benchmarks.ncnn_model import convert

    gpus = [ncnn.get_gpu_info(index).device_name() for index in range(ncnn.get_gpu_count())]
    same = [index for index, name in enumerate(gpus) if name in device.description]
    if not same:  # It would run on the CPU instead.
        raise RuntimeError(f"ncnn does not find {device.description}, only {gpus}")
    net = ncnn.Net()
    for option, value in {"use_vulkan_compute": True, **settings}.items():
        setattr(net.opt, option, value)
    net.set_vulkan_device(same[0])
    with tempfile.TemporaryDirectory() as scratch:
        layers, weights = Path(scratch, "model.param"), Path(scratch, "model.bin")
        convert(case.model, layers, weights)
        if net.load_param(str(layers)) or net.load_model(str(weights)) or not net.opt.use_vulkan_compute:
            raise RuntimeError("ncnn can't load the model on Vulkan")
    ((input_name, images),), (output_name,) = case.feeds().items(), case.expected()

    def step() -> np.ndarray:
        with net.create_extractor() as extractor:
            extractor.input(input_name, ncnn.Mat(images[0]))
            status, output = extractor.extract(output_name)
        if status:
            raise RuntimeError(f"ncnn failed with status {status}")
        return np.asarray(output)[None]

    return {output_name: step()}, step
