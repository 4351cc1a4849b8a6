"""What Trivet is timed against, each set up to do its best. A peer is a function from a case to a `Contender`."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from benchmarks.cases import Case
from benchmarks.models import Encoder
from benchmarks.timing import Contender
from trivet.runtime.host import cores


@dataclass(frozen=True)
class Peer:
    name: str
    precision: str
    start: Callable[[Case], Contender]


def peers_for(device: str, precision: str, *, torch_compile: bool) -> list[Peer]:
    """The peers on a device, named as Trivet names it: "cpu", "cuda:0"."""
    if device == "cpu":
        return [Peer("ONNX Runtime", "fp32", onnx_runtime)]
    graphed = partial(pytorch_graph, device=device, precision=precision)
    peers = [Peer("PyTorch eager, CUDA graph", precision, partial(graphed, compiled=False))]
    if torch_compile:
        peers.append(Peer("torch.compile, CUDA graph", precision, partial(graphed, compiled=True)))
    return peers


def onnx_runtime(case: Case) -> Contender:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()  # As many as Trivet starts.
    # Its threads spin within a run, where that helps it, but not into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(case.model, options, providers=["CPUExecutionProvider"])
    step = partial(session.run, case.network.outputs, dict(np.load(case.inputs)))
    return Contender(dict(zip(case.network.outputs, step(), strict=True)), step)


@torch.no_grad()
def pytorch_graph(case: Case, *, device: str, precision: str, compiled: bool) -> Contender:
    torch.cuda.set_device(device)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    module, inputs = _for_inference(case, device, torch.float16 if precision == "fp16" else torch.float32)
    if compiled:
        module = torch.compile(module, options={"freezing": True})
    graph = _CudaGraph(module, inputs)
    graph.replay()
    outputs = zip(case.network.outputs, graph.outputs, strict=True)
    return Contender({name: tensor.cpu().numpy() for name, tensor in outputs}, graph.replay)


class _CudaGraph:
    """One call of a module, captured. A graph knows only addresses, so this keeps their tensors alive."""

    def __init__(self, module: nn.Module, inputs: Sequence[Tensor]) -> None:
        self.module, self.inputs = module, inputs
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        side = torch.cuda.Stream()
        side.wait_stream(self.stream)
        with torch.inference_mode():
            with torch.cuda.stream(side):
                for _ in range(3):  # Compiling, and cuDNN's choice of algorithms, can't happen during a capture.
                    module(*inputs)
            with torch.cuda.graph(self.graph, stream=side):
                outputs = module(*inputs)
        self.outputs = outputs if isinstance(outputs, tuple) else (outputs,)

    def replay(self) -> None:
        self.graph.replay()
        self.stream.synchronize()


class _MaskOnDevice(nn.Module):
    """Hands an encoder a finished additive mask.

    Given a 2-D one, `transformers` may ask the host whether it pads anything, which a CUDA graph can't record; and the
    boolean mask that it makes would be converted again in every layer.
    """

    def __init__(self, encoder: Encoder, dtype: torch.dtype) -> None:
        super().__init__()
        self.encoder, self.dtype = encoder, dtype

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> tuple[Tensor, ...]:
        batch, tokens = attention_mask.shape
        padding = (attention_mask == 0)[:, None, None, :].expand(batch, 1, tokens, tokens)
        mask = padding.to(self.dtype) * torch.finfo(self.dtype).min
        return self.encoder(input_ids, mask, token_type_ids)


def _for_inference(case: Case, device: str, dtype: torch.dtype) -> tuple[nn.Module, list[Tensor]]:
    """The module and its inputs on the device: channels last, with each BatchNorm folded into its convolution."""
    module = case.module()
    for parent in list(module.modules()):
        for (name, layer), (next_name, following) in itertools.pairwise(list(parent.named_children())):
            if isinstance(layer, nn.Conv2d) and isinstance(following, nn.BatchNorm2d):
                setattr(parent, name, nn.utils.fuse_conv_bn_eval(layer, following))
                setattr(parent, next_name, nn.Identity())
    if isinstance(module, Encoder):
        module = _MaskOnDevice(module, dtype)
    placement = {"device": device, "dtype": dtype, "memory_format": torch.channels_last}
    inputs = map(torch.from_numpy, np.load(case.inputs).values())
    return module.eval().to(**placement), [x.to(**placement) if x.ndim == 4 else x.to(device) for x in inputs]
