"""What Trivet is timed against, each set up to do its best. A peer's library is imported only in its own process."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness.contender import Contender, Entrant
from benchmarks.harness.options import Inductor, Options
from benchmarks.harness.results import PINNED_COPY
from benchmarks.harness.timing import Clock, Timer, clock_of, host_timer
from benchmarks.models.cases import Case
from benchmarks.models.check import TOLERANCES, Arrays
from benchmarks.models.files import Files
from trivet.runtime.device import DeviceInfo
from trivet.runtime.host import cores

PYTORCH = "PyTorch"  # The process that exports a case, and so has imported it.

_NCNN_MODELS = ("resnet50", "yolov8n")
# Its other options keep their defaults: fp16 storage, and cooperative matrices where the device has them.
_NCNN_SETTINGS = {
    "Winograd on": {"use_winograd_convolution": True},
    "Winograd off": {"use_winograd_convolution": False},
    "Winograd off, fp32 sums": {"use_winograd_convolution": False, "use_fp16_arithmetic": False},
}
_LOOSE_TOLERANCE = 5e-2  # Trivet's own limit could rule out a peer that rounds more, or sums in fp16 as ncnn does.


def peers_for(case: Case, device: DeviceInfo, options: Options) -> Iterator[Entrant]:
    files, precision = options.files[case], options.timed_precision(case, device)
    if device.backend == "cuda" or (device.backend == "cpu" and options.inductor):
        yield from _pytorch_peers(case, device, options)
    if device.backend == "cpu" and case.is_network:
        make = partial(_onnx_runtime, files)
        yield Entrant("ONNX Runtime", device, "fp32", make, TOLERANCES["fp32"], "host_ms", process="ONNX Runtime")
    if device.backend == "vulkan" and case.model in _NCNN_MODELS and (case.batch, precision) == (1, "fp16"):
        for name, settings in _NCNN_SETTINGS.items():
            make = partial(_ncnn, files, device, settings)
            yield Entrant(f"ncnn, {name}", device, precision, make, _LOOSE_TOLERANCE, "host_ms", process="ncnn")


def _pytorch_peers(case: Case, device: DeviceInfo, options: Options) -> Iterator[Entrant]:
    files, precision, on_gpu = options.files[case], options.timed_precision(case, device), device.backend == "cuda"
    if on_gpu and precision == "fp32":  # People who want speed from fp32 turn this on.
        precision = "tf32"

    def peer(name: str, make: Callable[[], Contender], process: str = PYTORCH) -> Entrant:
        tolerance, clock = _LOOSE_TOLERANCE if case.is_architecture else TOLERANCES[precision], clock_of(case, device)
        steps = {"needs_export": process == PYTORCH, "chooses_algorithms": on_gpu and case.is_network}
        return Entrant(name, device, precision, make, tolerance, clock, process, **steps)

    if case.is_network:
        # Dynamo does not trace an LSTM, which is one call of cuDNN.
        inductors = [inductor for inductor in options.inductor if case in inductor.cases and case.model != "lstm"]
        only_compiled = case.is_architecture and inductors
        if not only_compiled:
            yield peer("PyTorch eager", partial(_pytorch, "Network", case, device.name, precision))
        for inductor in inductors:
            make = partial(_torch_compile, case, device.name, precision, inductor, options.cache)
            first = only_compiled and inductor is inductors[0]  # Many cases' processes must fit in memory together.
            yield peer(inductor.name, make, process=PYTORCH if first else f"{inductor.name} on {device}")
        if on_gpu:
            make = partial(_pytorch, "PinnedCopy", files, device.name)
            yield Entrant(PINNED_COPY, device, "fp32", make, 0, "host_ms", process=PYTORCH)
    elif case.model in ("matmul", "portable"):
        for name, transposed in {"torch.matmul": False, "torch.matmul, transposed weights": True}.items():
            yield peer(name, partial(_pytorch, "Product", files, device.name, transposed=transposed))
    elif case.model in ("int8", "fp8"):
        name = "torch._int_mm" if case.model == "int8" else "torch._scaled_mm"
        yield peer(name, partial(_pytorch, "ByteProduct", files, device.name))
    else:
        for name, by_kernel in {"Copy, by the driver": False, "Copy, by a kernel": True}.items():
            yield peer(name, partial(_pytorch, "Copy", files, device.name, by_kernel=by_kernel))


def _pytorch(kind: str, *arguments: object, **keywords: object) -> Contender:
    from benchmarks.peers import pytorch

    return getattr(pytorch, kind)(*arguments, **keywords)


def _torch_compile(case: Case, device: str, precision: str, inductor: Inductor, cache: Path) -> Contender:
    """Each set of settings has a cache of its own, so that none inherits another's autotuning."""
    digest = hashlib.sha256(inductor.name.encode()).hexdigest()[:8]
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache.resolve() / "inductor" / digest)
    from benchmarks.peers import pytorch

    pytorch.autotune_in_turns(cache / "autotuning.lock")
    return pytorch.Network(case, device, precision, inductor.settings)


class _HostToHost(Contender):
    def __init__(self, run: Callable[[], Arrays]) -> None:
        self._run = run

    def outputs(self) -> Arrays:
        return self._run()

    def timer(self, clock: Clock) -> Timer:
        return host_timer(self._run)


def _onnx_runtime(files: Files) -> Contender:
    from benchmarks.models.reference import onnx_runtime

    return _HostToHost(partial(onnx_runtime(files.model, cores()), files.feeds()))  # As many threads as Trivet starts.


def _ncnn(files: Files, device: DeviceInfo, settings: dict[str, bool]) -> Contender:
    import ncnn

    from benchmarks.peers.ncnn_model import convert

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
        convert(files.model, layers, weights)
        if net.load_param(str(layers)) or net.load_model(str(weights)) or not net.opt.use_vulkan_compute:
            raise RuntimeError("ncnn can't load the model on Vulkan")
    ((input_name, images),), (output_name,) = files.feeds().items(), files.expected()

    def run() -> Arrays:
        with net.create_extractor() as extractor:
            extractor.input(input_name, ncnn.Mat(images[0]))
            status, output = extractor.extract(output_name)
        if status:
            raise RuntimeError(f"ncnn failed with status {status}")
        return {output_name: np.asarray(output)[None]}

    return _HostToHost(run)
