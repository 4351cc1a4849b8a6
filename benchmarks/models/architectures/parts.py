"""Ways to draw inputs and to build modules. A library is imported only when it is needed, since each takes seconds."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.models.cases import Size

Draw = Callable[[Size, int], dict[str, Tensor]]
Build = Callable[[Size], nn.Module]
Architectures = dict[str, tuple[Draw, Build]]


class Call(nn.Module):
    """A model as a function of one tensor. It is given the `fixed` ones too, and by default gives its first result."""

    def __init__(self, model: nn.Module, call: Callable[..., Tensor] | None = None, **fixed: Tensor) -> None:
        super().__init__()
        self.model, self.call = model, call
        for name, tensor in fixed.items():
            self.register_buffer(name, tensor)

    def forward(self, x: Tensor) -> Tensor:
        return self.call(self.model, x, **self._buffers) if self.call else self.model(x, **self._buffers)[0]


def normal(*before: int, after: Size = ()) -> Draw:
    """Of shape [batch, *before, *size, *after]."""
    return lambda size, batch: {"x": torch.randn(batch, *before, *size, *after)}


def tokens(vocabulary: int) -> Draw:
    return lambda size, batch: {"x": torch.randint(vocabulary, (batch, *size))}


def frames(size: Size, batch: int) -> dict[str, Tensor]:
    """A video with its time before its channels."""
    return {"x": torch.randn(batch, size[0], 3, *size[1:])}


images = normal(3)


def settled(module: nn.Module, size: Size) -> nn.Module:
    """Make every branch count, since libraries start some at zero, and set BatchNorm's statistics to one batch's."""
    norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d)]
    for norm in norms:
        norm.momentum = 1.0
        norm.weight.fill_(0.7 if norm.weight.any() else 0.2)
        norm.bias.fill_(0.5)
    for layer in module.modules():
        if isinstance(getattr(layer, "gamma", None), nn.Parameter):
            layer.gamma.fill_(0.3)
        if isinstance(layer, nn.Linear) and not layer.weight.any():
            layer.reset_parameters()
    if norms:
        module.train()(torch.randn(2, 3, *size))
    return module


def from_timm(name: str) -> Build:
    def build(size: Size) -> nn.Module:
        import timm

        return settled(timm.create_model(name), size)

    return build


def from_torchvision(name: str, call: Callable[..., Tensor] = nn.Module.__call__, **settings: object) -> Build:
    def build(size: Size) -> nn.Module:
        import torchvision

        return settled(Call(torchvision.models.get_model(name, **settings), call), size)

    return build


def detector_heads(m: nn.Module, x: Tensor) -> Tensor:
    """Every anchor's box and scores from a detector of torchvision's, before any is suppressed."""
    return torch.cat(list(m.head(list(m.backbone(x).values())).values()), dim=-1)


def from_transformers(kind: str, call: Callable[..., Tensor] | None = None, **settings: object) -> Build:
    """By the name of its class, and what differs from that class's default configuration."""

    def build(size: Size) -> nn.Module:
        import transformers

        model = getattr(transformers, kind)
        return settled(Call(_without_weight_norm(model(model.config_class(**settings))), call), size)

    return build


def _without_weight_norm(model: nn.Module) -> nn.Module:
    """It is only for training, and people remove it before they deploy."""
    for layer in list(model.modules()):
        if nn.utils.parametrize.is_parametrized(layer, "weight"):
            nn.utils.parametrize.remove_parametrizations(layer, "weight")
    return model
