"""Ten architectures that were chosen without being compiled, so that they show whether gains are general."""

import torch
from torch import Tensor, nn

from benchmarks.models.architectures.parts import (
    Architectures,
    Call,
    detector_heads,
    frames,
    from_timm,
    from_torchvision,
    from_transformers,
    images,
    normal,
    tokens,
)
from benchmarks.models.cases import Size


def _pixart(size: Size) -> nn.Module:
    """Four layers of a text-to-image transformer, at one step and with one prompt."""
    from diffusers import PixArtTransformer2DModel

    def step(m: nn.Module, x: Tensor, prompt: Tensor) -> Tensor:
        unused = {"resolution": None, "aspect_ratio": None}
        return m(x, prompt.expand(len(x), -1, -1), x.new_full((len(x),), 10), unused, return_dict=False)[0]

    model = PixArtTransformer2DModel(num_layers=4, sample_size=size[0], caption_channels=4096)
    # It squeezes an axis that is not 1. PyTorch ignores that, but exports it as a Squeeze that ONNX forbids.
    model.proj_out.register_forward_hook(lambda layer, inputs, output: output.unsqueeze(1))
    return Call(model, step, prompt=torch.randn(1, 120, 4096))


_pythia = from_transformers(
    "GPTNeoXModel",
    hidden_size=768,
    num_hidden_layers=6,
    num_attention_heads=12,
    intermediate_size=3072,
    use_cache=False,
)

ARCHITECTURES: Architectures = {
    "xception": (images, from_timm("xception41")),
    "coatnet": (images, from_timm("coatnet_0_rw_224")),
    "res2net": (images, from_timm("res2net50_26w_4s")),
    "ssd": (images, from_torchvision("ssd300_vgg16", detector_heads, weights_backbone=None)),
    "pythia": (tokens(50000), _pythia),
    "convbert": (tokens(30000), from_transformers("ConvBertModel", num_hidden_layers=6)),
    "ast": (normal(after=(128,)), from_transformers("ASTModel", num_hidden_layers=6)),
    "dac": (normal(1024), from_transformers("DacModel", lambda m, x: m.decoder(x))),
    "timesformer": (frames, from_transformers("TimesformerModel", num_hidden_layers=4)),
    "pixart": (normal(4), _pixart),
}
