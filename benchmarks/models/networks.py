"""The benchmark networks as PyTorch modules, with seeded or pretrained weights, and their inputs.

`transformers` is imported only where it is needed, since that takes longer than many a case's export.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.models import lraspp, yolo
from benchmarks.models.architectures import ARCHITECTURES
from benchmarks.models.cases import Case, Size


class Classifier(nn.Module):
    """An image classifier from `transformers`, returning its logits alone."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).logits


class Encoder(nn.Module):
    """A BERT from `transformers`, returning its hidden states, and its pooled output if it has one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> tuple[Tensor, ...]:
        return self.model(input_ids, attention_mask, token_type_ids).to_tuple()


def image_inputs(size: Size, batch: int) -> dict[str, Tensor]:
    """Pictures in [0, 1] with detail at every scale. White noise would look the same to a network each time."""
    octaves = [torch.randn(batch, 3, *cells) for cells in ((1, 1), (4, 4), (16, 16), (64, 64), size)]
    return {"images": (sum(nn.functional.interpolate(x, size, mode="bilinear") for x in octaves) / 1.5).sigmoid()}


def text_inputs(size: Size, batch: int) -> dict[str, Tensor]:
    """Pairs of sentences of random words, each padded from a length of its own."""
    (tokens,) = size
    positions = torch.arange(tokens)
    lengths = torch.randint(tokens // 2, tokens - tokens // 16, (batch, 1))
    mask = (positions < lengths).long()
    words = torch.randint(2000, 30000, (batch, tokens))
    words[:, 0] = 101  # [CLS]
    return {"input_ids": words * mask, "attention_mask": mask, "token_type_ids": (positions >= lengths // 2) * mask}


def seed_weights(module: nn.Module) -> None:
    """Give every parameter a value that matters: by default biases are 0 and scales 1, which hides their loss."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.weight.normal_(0, layer.weight[0].numel() ** -0.5)
            if layer.bias is not None:
                layer.bias.normal_(0, 0.1)
        elif isinstance(layer, nn.LayerNorm):
            layer.weight.uniform_(0.7, 1.3)
            layer.bias.normal_(0, 0.1)
        elif isinstance(layer, nn.BatchNorm2d):
            # Centred on the activation's bend, each layer would amplify rounding errors, as no trained network does.
            layer.weight.uniform_(0.5, 1.0)
            layer.bias.normal_(0.5, 0.2)


def calibrate(module: nn.Module, images: Tensor) -> nn.Module:
    """Set BatchNorm's statistics to those of one batch, so that no layer's activations vanish or explode."""
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    module.train()(images)
    return module


def seeded_resnet(size: Size, **structure: object) -> nn.Module:
    from transformers import ResNetConfig, ResNetForImageClassification

    module = Classifier(ResNetForImageClassification(ResNetConfig(num_labels=1000, **structure)))
    seed_weights(module)
    for stage in module.model.resnet.encoder.stages:
        for block in stage.layers:  # A trained block adds only a little to its input.
            for parameter in block.layer[-1].normalization.parameters():
                parameter *= 0.3
    return calibrate(module, **image_inputs(size, 8))


def seeded_vit(size: Size) -> nn.Module:
    """Under SDPA's usual name, a trace or a capture gets a mask that hides nothing, and so no flash attention."""
    from transformers import AttentionInterface, ViTConfig, ViTForImageClassification

    AttentionInterface.register("unmasked", AttentionInterface()["sdpa"])
    config = ViTConfig(image_size=size, num_labels=1000, attn_implementation="unmasked")
    module = Classifier(ViTForImageClassification(config))
    seed_weights(module)
    return module


def seeded_yolo(size: Size) -> nn.Module:
    module = yolo.YoloV8n(*size)
    seed_weights(module)
    for branch in module.head.classes:
        branch[-1].bias -= 3  # Most cells hold no object.
    return calibrate(module, **image_inputs(size, 4))


def seeded_lraspp(size: Size) -> nn.Module:
    module = lraspp.LrAspp()
    seed_weights(module)
    for block in module.modules():
        if isinstance(block, lraspp.Block) and block.residual:  # A trained block adds only a little to its input.
            block.layers[-1][1].weight *= 0.3
    module.classify8.weight *= 0.25  # At full strength, this shortcut would hide errors in all the later layers.
    return calibrate(module, **image_inputs(size, 4))


def seeded_bert(_: Size, *, pooler: bool, **sizes: int) -> nn.Module:
    from transformers import BertConfig, BertModel

    module = Encoder(BertModel(BertConfig(attn_implementation="sdpa", **sizes), add_pooling_layer=pooler))
    seed_weights(module)
    for name, parameter in module.named_parameters():
        if ".output.dense." in name:  # At full strength, the layers would make all tokens alike.
            parameter *= 0.4
    return module


def pretrained_resnet() -> nn.Module:
    from transformers import ResNetForImageClassification

    return Classifier(ResNetForImageClassification.from_pretrained("microsoft/resnet-50"))


def pretrained_bert(repository: str, *, pooler: bool) -> nn.Module:
    from transformers import BertModel

    return Encoder(BertModel.from_pretrained(repository, attn_implementation="sdpa", add_pooling_layer=pooler))


@dataclass(frozen=True)
class Network:
    outputs: tuple[str, ...]
    draw_inputs: Callable[[Size, int], dict[str, Tensor]]
    seeded: Callable[[Size], nn.Module]
    pretrained: Callable[[], nn.Module] | None = None
    onnx_repository: str | None = None  # Has the pretrained weights as a ready `onnx/model.onnx`.

    @torch.no_grad()
    def build(self, case: Case, *, dynamic: bool = False) -> nn.Module:
        """A dynamic one takes other sizes than the case's too."""
        torch.manual_seed(0)
        module = self.pretrained() if case.pretrained else self.seeded(case.size)
        if isinstance(module, yolo.YoloV8n):
            module.head.dynamic = dynamic
        return module.eval().requires_grad_(False)

    def inputs(self, case: Case, seed: int = 1) -> dict[str, Tensor]:
        torch.manual_seed(seed)
        return self.draw_inputs(case.size, case.batch)


NETWORKS = {
    "resnet50": Network(("logits",), image_inputs, seeded_resnet, pretrained_resnet),
    "resnet18": Network(
        ("logits",),
        image_inputs,
        partial(seeded_resnet, layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512]),
    ),
    "vit": Network(("logits",), image_inputs, seeded_vit),
    "bert": Network(
        ("last_hidden_state", "pooler_output"),
        text_inputs,
        partial(seeded_bert, pooler=True),
        partial(pretrained_bert, "google-bert/bert-base-uncased", pooler=True),
    ),
    "yolov8n": Network(("detections",), image_inputs, seeded_yolo),
    "minilm": Network(
        ("last_hidden_state",),
        text_inputs,
        partial(seeded_bert, pooler=False, hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
        partial(pretrained_bert, "sentence-transformers/all-MiniLM-L6-v2", pooler=False),
        onnx_repository="Xenova/all-MiniLM-L6-v2",
    ),
    "lraspp": Network(("segments",), image_inputs, seeded_lraspp),
}
NETWORKS |= {model: Network(("y",), draw, build) for model, (draw, build) in ARCHITECTURES.items()}
