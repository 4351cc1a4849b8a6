"""PyTorch as a peer, with its data on the device and, on CUDA, its work captured in a CUDA graph."""

import contextlib
import fcntl
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import onnx
import torch
import torch._dynamo.config
import torch._inductor.config
from onnx import numpy_helper
from torch import Tensor, nn
from torch._inductor.runtime.benchmarking import benchmarker
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.harness.contender import Contender
from benchmarks.harness.timing import QUEUED, Clock, Timer, host_timer
from benchmarks.models.cases import Case
from benchmarks.models.check import Arrays, relative_errors
from benchmarks.models.files import Files
from benchmarks.models.networks import NETWORKS, Encoder
from trivet.runtime.host import cores

_ATTENTION = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class _Function(Contender):
    """A function of tensors. It must keep them alive, since a CUDA graph knows only their addresses."""

    def __init__(self, function: Callable[..., object], inputs: Sequence[Tensor], names: Sequence[str]) -> None:
        self._function, self._inputs, self._names = function, inputs, names
        self._graph: _CudaGraph | None = None

    def compile(self) -> None:
        if self._inputs[0].is_cuda:
            self._graph = _CudaGraph(self._call)
        else:
            self._call()

    def outputs(self) -> Arrays:
        results = self._graph.results() if self._graph else self._call()
        return {name: tensor.cpu().numpy() for name, tensor in zip(self._names, results, strict=True)}

    def timer(self, clock: Clock) -> Timer:
        return self._graph.time if self._graph else host_timer(self._call)

    @torch.no_grad()
    def _call(self) -> Sequence[Tensor]:
        results = self._function(*self._inputs)
        return results if isinstance(results, tuple) else (results,)


class Network(_Function):
    """Channels last, with BatchNorm folded and fused attention. Given Inductor's `settings`, it is compiled."""

    def __init__(
        self,
        case: Case,
        device: str,
        precision: str,
        settings: Mapping[str, object] | None = None,
        *,
        dynamic: bool = False,
    ) -> None:
        settings = None if settings is None else dict(settings)
        self._attention = _ATTENTION[settings.pop("attention")] if settings and "attention" in settings else None
        torch.set_num_threads(cores() if device == "cpu" else 1)  # Idle ones spin, and other cases want the cores.
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        self._placement = _select(device), torch.float16 if precision == "fp16" else torch.float32
        self._module, inputs = _for_inference(case, *self._placement, dynamic), _inputs(case, *self._placement)
        tensors = *self._module.parameters(), *self._module.buffers(), *inputs
        self._resident_bytes = sum(tensor.nbytes for tensor in tensors)
        function = self._module if settings is None else _compiled(self._module, settings, case, dynamic)
        super().__init__(function, inputs, NETWORKS[case.model].outputs)
        ones = torch.ones(8, 8, 8, 8).to(*self._placement)
        nn.functional.conv2d(ones, ones) @ ones[0, 0, :1]  # Load the libraries now, and not while others wait.

    @torch.no_grad()
    def choose_algorithms(self) -> None:
        """cuDNN times each convolution when it first meets it, and the compiled model inherits the choice."""
        if any(isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) for layer in self._module.modules()):
            self._module(*self._inputs)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def compile(self) -> None:
        with contextlib.nullcontext() if self._attention is None else sdpa_kernel(self._attention):
            super().compile()

    def resize(self, case: Case) -> None:
        """Give a dynamic one the inputs of another size, and a CUDA graph for them."""
        self._inputs = _inputs(case, *self._placement)
        self.compile()

    def findings(self, files: Files) -> dict[str, object]:
        """Its memory leaves out the libraries' standing workspaces, and the second copies that freezing makes."""
        memory = self._resident_bytes + self._graph.peak_bytes if self._graph else None
        return super().findings(files) | {"memory_bytes": memory}


class Product(_Function):
    """`torch.matmul`, which on CUDA is cuBLAS. The constant may lie either way round, as it may for Trivet."""

    def __init__(self, files: Files, device: str, *, transposed: bool) -> None:
        (constant,) = onnx.load(files.model).graph.initializer
        x, matrix = (
            torch.tensor(array, device=_select(device))
            for array in (files.feeds()["x"], numpy_helper.to_array(constant))
        )
        super().__init__(torch.matmul, [x, matrix.T.contiguous().T if transposed else matrix], ["y"])


class ByteProduct(_Function):
    """cuBLASLt's product of int8, or its scaled one of fp8 in the default precision. Both operands lie along K."""

    def __init__(self, files: Files, device: str) -> None:
        matrix, *scale = map(numpy_helper.to_array, onnx.load(files.model).graph.initializer)
        dtype, place = torch.float8_e4m3fn if scale else torch.int8, _select(device)
        x, rows = (
            torch.tensor(x.view("int8"), device=place).view(dtype) for x in (files.feeds()["x"], matrix.T.copy())
        )
        scales = [torch.tensor(float(each), device=place) for each in 2 * scale]
        function = functools.partial(torch._scaled_mm, out_dtype=torch.float16) if scale else torch._int_mm
        super().__init__(function, [x, rows.T, *scales], ["y"])


class Copy(_Function):
    """Moves as many bytes as the case does and computes nothing, by the driver's copy or by a kernel."""

    def __init__(self, files: Files, device: str, *, by_kernel: bool) -> None:
        x = torch.tensor(files.feeds()["x"], device=_select(device))
        super().__init__((lambda x: x * 1) if by_kernel else torch.clone, [x], ["x"])

    def findings(self, files: Files) -> dict[str, object]:
        return {"errors": relative_errors(self.outputs(), files.feeds())}


class PinnedCopy(Contender):
    """Moves a network's inputs from pinned memory to the GPU, and then its expected outputs back."""

    def __init__(self, files: Files, device: str) -> None:
        def pinned(arrays: Arrays) -> list[Tensor]:
            return [torch.tensor(array).pin_memory() for array in arrays.values()]

        self._names, device = list(files.expected()), _select(device)
        self._uploads = [(x.to(device), x) for x in pinned(files.feeds())]
        self._downloads = [(x, x.to(device)) for x in pinned(files.expected())]
        for result, _ in self._downloads:
            result.zero_()

    def outputs(self) -> Arrays:
        for target, source in *self._uploads, *self._downloads:
            target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        return {name: result.numpy() for name, (result, _) in zip(self._names, self._downloads, strict=True)}

    def timer(self, clock: Clock) -> Timer:
        return host_timer(self.outputs)


def autotune_in_turns(lock: Path) -> None:
    """Let processes compile side by side, but keep Inductor's measurements from overlapping."""
    measure = benchmarker.benchmark_gpu

    def alone(*arguments: object, **keywords: object) -> object:
        with lock.open("w") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            return measure(*arguments, **keywords)

    benchmarker.benchmark_gpu = alone


class _CudaGraph:
    def __init__(self, step: Callable[[], Sequence[Tensor]]) -> None:
        self._graph, self._stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        side = torch.cuda.Stream()
        side.wait_stream(self._stream)
        with torch.cuda.stream(side):
            for _ in range(3):  # Compiling and autotuning can't happen during a capture.
                step()
        with torch.cuda.graph(self._graph, stream=side):
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            self._results = step()
            self.peak_bytes = torch.cuda.max_memory_allocated() - before

    def results(self) -> Sequence[Tensor]:
        self.time()
        return self._results

    def time(self) -> float:
        """One replay between two events and behind others, just as `Executable.time` does it."""
        start, end = self._events
        for _ in range(QUEUED):
            self._graph.replay()
        start.record(self._stream)
        self._graph.replay()
        end.record(self._stream)
        self._stream.synchronize()
        return start.elapsed_time(end) / 1e3


class _MaskOnDevice(nn.Module):
    """Hands an encoder a finished additive mask.

    Given a 2-D one, `transformers` may ask the host whether it pads anything, which a CUDA graph can't record; and the
    boolean mask that it makes would be converted again in every layer. So would one whose rows are not aligned.
    """

    def __init__(self, encoder: Encoder, dtype: torch.dtype) -> None:
        super().__init__()
        self.encoder, self.dtype = encoder, dtype

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> tuple[Tensor, ...]:
        batch, tokens = attention_mask.shape
        padding = nn.functional.pad(attention_mask, (0, -tokens % 16)) == 0
        mask = padding[:, None, None, :].expand(batch, 1, tokens, -1).to(self.dtype) * torch.finfo(self.dtype).min
        return self.encoder(input_ids, mask[..., :tokens], token_type_ids)


def _select(device: str) -> str:
    if device != "cpu":
        torch.cuda.set_device(device)
    return device


def _compiled(module: nn.Module, settings: Mapping[str, object], case: Case, dynamic: bool) -> Callable[..., object]:
    """The settings are global: as `options=` they would reach Inductor but not Dynamo, which then freezes nothing."""
    threads = min(cores(), 4)  # Every case has such a pool.
    for name, value in {"freezing": True, "compile_threads": threads, **settings}.items():
        setattr(torch._inductor.config, name, value)
    torch._dynamo.config.recompile_limit = 32  # Even a dynamic one compiles again when a size breaks a guard.
    return torch.compile(module, fullgraph=not case.is_architecture, dynamic=dynamic)


def _for_inference(case: Case, device: str, dtype: torch.dtype, dynamic: bool) -> nn.Module:
    """The module on the device: channels last, with each BatchNorm folded into its convolution.

    In a library's module, adjacent layers need not run in turn. There, Inductor's freezing does the folding.
    """
    module = NETWORKS[case.model].build(case, dynamic=dynamic)
    for parent in [] if case.is_architecture else list(module.modules()):
        for (name, layer), (next_name, following) in itertools.pairwise(list(parent.named_children())):
            if isinstance(layer, nn.Conv2d) and isinstance(following, nn.BatchNorm2d):
                setattr(parent, name, nn.utils.fuse_conv_bn_eval(layer, following))
                setattr(parent, next_name, nn.Identity())
    if isinstance(module, Encoder):
        module = _MaskOnDevice(module, dtype)
    for layer in module.eval().to(device, dtype).modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d):
            layer.to(memory_format=_CHANNELS_LAST[layer.weight.ndim])
    return module


def _inputs(case: Case, device: str, dtype: torch.dtype) -> list[Tensor]:
    def placed(x: Tensor) -> Tensor:
        is_image = x.ndim in _CHANNELS_LAST and x.shape[1] <= 4
        layout = _CHANNELS_LAST[x.ndim] if is_image else torch.contiguous_format
        return x.to(device, dtype if x.is_floating_point() else x.dtype, memory_format=layout)

    return list(map(placed, NETWORKS[case.model].inputs(case).values()))
