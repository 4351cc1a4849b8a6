"""Further architectures, which are swept for cliffs. The deep ones have fewer layers, since layers repeat."""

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


def _text_unet(_: Size) -> nn.Module:
    """Stable Diffusion 1's first levels, with heads of 40 and 80, and cross-attention to one prompt."""
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(320, 640, 640),
        layers_per_block=1,
        cross_attention_dim=768,
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
    )

    def step(m: nn.Module, x: Tensor, prompt: Tensor) -> Tensor:
        return m(x, x.new_full((len(x),), 10), prompt.expand(len(x), -1, -1), return_dict=False)[0]

    return Call(model, step, prompt=torch.randn(1, 77, 768))


def _dit(_: Size) -> nn.Module:
    from diffusers import DiTTransformer2DModel

    def step(m: nn.Module, x: Tensor) -> Tensor:
        label = torch.arange(len(x), device=x.device)
        return m(x, label + 10, label, return_dict=False)[0]

    return Call(DiTTransformer2DModel(num_layers=4), step)


def _vae_encoder(_: Size) -> nn.Module:
    from diffusers.models.autoencoders.vae import Encoder

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "block_out_channels": (128, 256, 512, 512)}
    return Encoder(out_channels=4, layers_per_block=1, **blocks)


def _taesd(_: Size) -> nn.Module:
    from diffusers import AutoencoderTiny

    return AutoencoderTiny().decoder


def _detections(m: nn.Module, x: Tensor) -> Tensor:
    found = m(x)
    return torch.cat([found.pred_boxes, found.logits], dim=-1)


_SCRATCH = {"weights_backbone": None}
_RESNET = {"model_type": "resnet", "out_features": ["stage4"]}
_SAM = {"num_hidden_layers": 3, "global_attn_indexes": [2], "initializer_range": 0.02}
_CONFORMER = {"num_hidden_layers": 3, "position_embeddings_type": "relative"}

ARCHITECTURES: Architectures = {
    "textunet": (normal(4), _text_unet),
    "dit": (normal(4), _dit),
    "vaeencoder": (images, _vae_encoder),
    "taesd": (normal(4), _taesd),
    "swin2sr": (images, from_transformers("Swin2SRForImageSuperResolution", depths=[2, 2], num_heads=[6, 6])),
    "sam": (images, from_transformers("SamVisionModel", **_SAM)),
    "clip": (images, from_transformers("CLIPVisionModelWithProjection", num_hidden_layers=4)),
    "cliptext": (tokens(49408), from_transformers("CLIPTextModel", num_hidden_layers=4)),
    "detr": (images, from_transformers("DetrForObjectDetection", _detections, backbone_config=_RESNET)),
    "rtdetr": (images, from_transformers("RTDetrForObjectDetection", _detections, decoder_layers=2)),
    "retinanet": (images, from_torchvision("retinanet_resnet50_fpn", detector_heads, **_SCRATCH)),
    "deeplab": (images, from_torchvision("deeplabv3_resnet50", lambda m, x: m(x)["out"], **_SCRATCH)),
    "conformer": (normal(), from_transformers("Wav2Vec2ConformerModel", **_CONFORMER)),
    "univnet": (normal(after=(100,)), from_transformers("UnivNetModel", lambda m, x: m(x, x[..., :64])[0])),
    "videomae": (frames, from_transformers("VideoMAEModel", num_hidden_layers=3)),
    "r2plus1d": (images, from_torchvision("r2plus1d_18")),
    "gpt2": (tokens(50257), from_transformers("GPT2LMHeadModel", n_layer=3, use_cache=False)),
    "modernbert": (tokens(50000), from_transformers("ModernBertModel", num_hidden_layers=3)),
    "inception": (images, from_timm("inception_v3")),
    "shufflenet": (images, from_torchvision("shufflenet_v2_x1_0")),
    "mobilenet": (images, from_timm("mobilenetv3_large_100")),
    "maxvit": (images, from_timm("maxvit_nano_rw_256")),
    "mixer": (images, from_timm("mixer_s16_224")),
    "resnest": (images, from_timm("resnest26d")),
}
