"""The wide set: nineteen architectures that are timed untuned."""

import torch
from torch import Tensor, nn

from benchmarks.models.architectures.parts import (
    Architectures,
    Call,
    from_timm,
    from_transformers,
    images,
    normal,
    tokens,
)
from benchmarks.models.cases import Size


def _vae(_: Size) -> nn.Module:
    """Stable Diffusion's decoder, which makes 8x8 pixels of each latent one."""
    from diffusers.models.autoencoders.vae import Decoder

    blocks = {"up_block_types": ("UpDecoderBlock2D",) * 4, "block_out_channels": (128, 256, 512, 512)}
    return Decoder(in_channels=4, layers_per_block=2, **blocks)


def _unet(_: Size) -> nn.Module:
    """A small diffusion U-Net, at one step."""
    from diffusers import UNet2DModel

    model = UNet2DModel(
        block_out_channels=(128, 256, 512),
        layers_per_block=1,
        attention_head_dim=64,
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    )
    return Call(model, lambda m, x: m(x, x.new_full((len(x),), 10), return_dict=False)[0])


def _r3d(_: Size) -> nn.Module:
    from torchvision.models.video import r3d_18

    return r3d_18()


def _time_first(size: Size, batch: int) -> dict[str, Tensor]:
    return {"x": torch.randn(*size, batch, 256)}


_llama = from_transformers(
    "LlamaModel",
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=4,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=8000,
    use_cache=False,
)
_deberta = from_transformers(
    "DebertaV2Model",
    hidden_size=768,
    num_hidden_layers=6,
    num_attention_heads=12,
    intermediate_size=3072,
    vocab_size=30000,
    relative_attention=True,
    position_buckets=256,
    pos_att_type=["p2c", "c2p"],
    share_att_key=True,
)
_whisper = from_transformers(
    "WhisperModel",
    lambda m, x: m.encoder(x)[0],
    d_model=512,
    encoder_layers=6,
    encoder_attention_heads=8,
    encoder_ffn_dim=2048,
    decoder_layers=1,
    decoder_attention_heads=8,
)

ARCHITECTURES: Architectures = {
    "vae": (normal(4), _vae),
    "unet": (images, _unet),
    "mobilevit": (images, from_timm("mobilevit_s")),
    "deberta": (tokens(30000), _deberta),
    "llama": (tokens(8000), _llama),
    "resnext": (images, from_timm("resnext50_32x4d")),
    "lstm": (_time_first, lambda _: Call(nn.LSTM(256, 256, 2, bidirectional=True))),
    "densenet": (images, from_timm("densenet121")),
    "whisper": (normal(80), _whisper),
    "depth": (images, from_transformers("DepthAnythingForDepthEstimation", initializer_range=0.05)),
    "r3d": (images, _r3d),
    "efficientnet": (images, from_timm("efficientnet_b0")),
    "convnext": (images, from_timm("convnext_tiny")),
    "swin": (images, from_timm("swin_tiny_patch4_window7_224")),
    "t5": (tokens(30000), from_transformers("T5EncoderModel")),
    "segformer": (images, from_transformers("SegformerForSemanticSegmentation", num_labels=150)),
    "regnet": (images, from_timm("regnety_032")),
    "wav2vec2": (normal(), from_transformers("Wav2Vec2Model")),
    "hifigan": (normal(after=(80,)), from_transformers("SpeechT5HifiGan", nn.Module.__call__, initializer_range=0.03)),
}
