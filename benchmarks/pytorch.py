"""PyTorch as a peer on CUDA: channels last, with BatchNorm folded, and captured in a CUDA graph."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from benchmarks.cases import Case
from benchmarks.check import Arrays
from benchmarks.models import NETWORKS, Encoder


@torch.no_grad()
def start_graph(case: Case, *, device: str, precision: str, compiled: bool) -> tuple[Arrays, Callable[[], None]]:
    torch.cuda.set_device(device)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    module, inputs = _for_inference(case, device, torch.float16 if precision == "fp16" else torch.float32)
    if compiled:
        module = torch.compile(module, options={"freezing": True})
    graph = _CudaGraph(module, inputs)
    graph.replay()
    outputs = zip(NETWORKS[case.name].outputs, graph.outputs, strict=True)
    return {name: tensor.cpu().numpy() for name, tensor in outputs}, graph.replay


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
    module = NETWORKS[case.name].build(pretrained=case.pretrained)
    for parent in list(module.modules()):
        for (name, layer), (next_name, following) in itertools.pairwise(list(parent.named_children())):
            if isinstance(layer, nn.Conv2d) and isinstance(following, nn.BatchNorm2d):
                setattr(parent, name, nn.utils.fuse_conv_bn_eval(layer, following))
                setattr(parent, next_name, nn.Identity())
    if isinstance(module, Encoder):
        module = _MaskOnDevice(module, dtype)
    placement = {"device": device, "dtype": dtype, "memory_format": torch.channels_last}
    inputs = map(torch.from_numpy, case.feeds().values())
    return module.eval().to(**placement), [x.to(**placement) if x.ndim == 4 else x.to(device) for x in inputs]
