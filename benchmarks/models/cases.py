"""What is measured. Every process imports this, so it imports no framework."""

import re
from dataclasses import dataclass

Size = tuple[int, ...]
"""An image's height and width, a text's tokens, a matrix's rows and columns, or the side of a square product."""

_NETWORKS = {
    "resnet50": ("ResNet-50", (224, 224)),
    "resnet18": ("ResNet-18", (224, 224)),
    "bert": ("BERT-base", (128,)),
    "minilm": ("MiniLM-L6", (128,)),
    "vit": ("ViT-B/16", (224, 224)),
    "yolov8n": ("YOLOv8n", (640, 640)),
    "lraspp": ("LR-ASPP", (512, 512)),
}
# Built by their makers' libraries (`architectures/`). Each has its usual batch too.
_WIDE = {
    "vae": ("Stable Diffusion's decoder", (64, 64), 1),
    "unet": ("Diffusion U-Net", (64, 64), 8),
    "mobilevit": ("MobileViT-S", (224, 224), 32),
    "deberta": ("DeBERTa-v3-small", (512,), 8),
    "llama": ("Llama-3.2-1B, 4 layers", (2048,), 1),
    "resnext": ("ResNeXt-50", (224, 224), 32),
    "lstm": ("Bidirectional LSTM", (200,), 16),
    "densenet": ("DenseNet-121", (224, 224), 32),
    "whisper": ("Whisper-base's encoder", (3000,), 1),
    "depth": ("Depth Anything", (518, 518), 1),
    "r3d": ("R3D-18", (16, 112, 112), 8),
    "efficientnet": ("EfficientNet-B0", (224, 224), 32),
    "convnext": ("ConvNeXt-T", (224, 224), 32),
    "swin": ("Swin-T", (224, 224), 32),
    "t5": ("T5-small's encoder", (512,), 8),
    "segformer": ("SegFormer-B0", (512, 512), 8),
    "regnet": ("RegNetY-3.2GF", (224, 224), 32),
    "wav2vec2": ("wav2vec 2.0", (160000,), 1),
    "hifigan": ("HiFi-GAN", (500,), 1),
}
_SWEPT = {
    "textunet": ("U-Net with cross-attention", (64, 64), 2),
    "dit": ("DiT-XL/2, 4 layers", (32, 32), 8),
    "vaeencoder": ("Stable Diffusion's encoder", (512, 512), 1),
    "taesd": ("TAESD's decoder", (64, 64), 1),
    "swin2sr": ("Swin2SR, 4 layers", (256, 256), 1),
    "sam": ("SAM's encoder, 3 layers", (1024, 1024), 1),
    "clip": ("CLIP ViT-B/32, 4 layers", (224, 224), 32),
    "cliptext": ("CLIP's text encoder, 4 layers", (77,), 32),
    "detr": ("DETR", (640, 640), 4),
    "rtdetr": ("RT-DETR", (640, 640), 4),
    "retinanet": ("RetinaNet", (640, 640), 4),
    "deeplab": ("DeepLabv3", (520, 520), 4),
    "conformer": ("Conformer, 3 layers", (160000,), 4),
    "univnet": ("UnivNet", (500,), 4),
    "videomae": ("VideoMAE, 3 layers", (16, 224, 224), 4),
    "r2plus1d": ("R(2+1)D-18", (16, 112, 112), 4),
    "gpt2": ("GPT-2, 3 layers", (1024,), 2),
    "modernbert": ("ModernBERT, 3 layers", (2048,), 4),
    "inception": ("Inception v3", (299, 299), 32),
    "shufflenet": ("ShuffleNet V2", (224, 224), 32),
    "mobilenet": ("MobileNetV3", (224, 224), 32),
    "maxvit": ("MaxViT-Nano", (256, 256), 32),
    "mixer": ("MLP-Mixer-S", (224, 224), 32),
    "resnest": ("ResNeSt-26", (224, 224), 32),
}
_UNSEEN = {
    "xception": ("Xception-41", (299, 299), 16),
    "coatnet": ("CoAtNet-0", (224, 224), 32),
    "res2net": ("Res2Net-50", (224, 224), 32),
    "ssd": ("SSD300", (300, 300), 8),
    "pythia": ("Pythia-160M, 6 layers", (1024,), 4),
    "convbert": ("ConvBERT, 6 layers", (256,), 16),
    "ast": ("AST, 6 layers", (1024,), 4),
    "dac": ("DAC's decoder", (256,), 1),
    "timesformer": ("TimeSformer, 4 layers", (8, 224, 224), 4),
    "pixart": ("PixArt, 4 layers", (64, 64), 2),
}
_ARCHITECTURES = _WIDE | _SWEPT | _UNSEEN
_NETWORKS |= {model: (title, size) for model, (title, size, _) in _ARCHITECTURES.items()}
# Single kernels, mostly in fp16, which show a device's peak rates. The last three read and write some 250 MiB each way.
_KERNELS = {
    "matmul": ("Matmul", (4096,)),
    "portable": ("Matmul, by the portable loop", (4096,)),  # As on a GPU without TMA and `wgmma`.
    "int8": ("Matmul in int8", (4096,)),
    "fp8": ("Matmul in fp8", (4096,)),
    "elementwise": ("Elementwise", (32768, 4096)),
    "layernorm": ("LayerNorm", (163840, 768)),
    "softmax": ("Softmax", (131072, 1024)),
}
MODELS = _NETWORKS | _KERNELS  # Each with its title and its usual size.
PRETRAINED = ("resnet50", "bert", "minilm")

SUITES = {
    "batch-1": ("resnet50-1", "bert-1", "vit-1", "yolov8n-1", "lraspp-1"),
    "batch-32": ("resnet50-32", "bert-32", "vit-32", "yolov8n-32"),
    "held-out": ("resnet18-8@320x256", "minilm-5@77"),  # Nobody works on these, so they show whether gains are general.
    "kernels": ("matmul", "elementwise", "layernorm", "softmax"),
}
SUITES["headline"] = tuple(name for suite in SUITES.values() for name in suite)
SUITES |= {
    suite: tuple(f"{model}-{batch}" for model, (_, _, batch) in models.items())
    for suite, models in {"wide": _WIDE, "swept": _SWEPT, "unseen": _UNSEEN}.items()
}
SUITES["fp32"] = ("resnet50-32:fp32", "bert-32:fp32", "resnet50-32:tf32", "bert-32:tf32")
SUITES["8-bit"] = ("int8", "fp8")
SUITES["host"] = ("resnet50-32", "yolov8n-32", "segformer-8")  # They move the most bytes for their time.

_NAME = re.compile(r"(\w+)(?:-([1-9]\d*))?(?:@([1-9]\d*(?:x[1-9]\d*)*))?(?::(fp32|tf32|fp16))?")


@dataclass(frozen=True)
class Case:
    """One model, with one set of weights, at one batch and input size."""

    model: str
    batch: int
    size: Size
    pretrained: bool = False
    precision: str | None = None  # The only one that it is run in, whatever the options say.

    @property
    def name(self) -> str:
        """What `parse_case` takes."""
        batch = f"-{self.batch}" if self.is_network else ""
        size = "" if self.size == MODELS[self.model][1] else "@" + "x".join(map(str, self.size))
        return f"{self.model}{batch}{size}" + (f":{self.precision}" if self.precision else "")

    @property
    def stem(self) -> str:
        """For the names of files. A colon would divide a search path."""
        return self.name.replace(":", "-")

    @property
    def title(self) -> str:
        return MODELS[self.model][0]

    @property
    def is_network(self) -> bool:
        return self.model in _NETWORKS

    @property
    def is_architecture(self) -> bool:
        """Whether it is a library's own module. Those are many, so PyTorch is their reference and their only peer."""
        return self.model in _ARCHITECTURES

    @property
    def group(self) -> str:
        """The networks that it shares a table and a mean with."""
        if self.precision:
            return f"In {self.precision}"
        for title, models in {"Wide set": _WIDE, "Swept set": _SWEPT, "Unseen set": _UNSEEN}.items():
            if self.model in models:
                return title
        return "Held out" if self.name in SUITES["held-out"] else f"Batch {self.batch}"

    @property
    def weights(self) -> str:
        return "pretrained" if self.pretrained else "seeded"

    @property
    def precisions(self) -> tuple[str, ...]:
        if self.precision:
            return (self.precision,)
        return ("fp32", "fp16") if self.is_network else ("fp16",)

    def precision_option(self, precision: str) -> str | None:
        """What Trivet's `precision=` takes for it."""
        return precision if self.is_network and precision != "fp32" else None


def parse_case(name: str, batch: int = 1, *, pretrained: bool = False) -> Case:
    """MODEL[-BATCH][@SIZE][:PRECISION], with `batch` for a network whose name gives none."""
    match = _NAME.fullmatch(name)
    if not match or match[1] not in MODELS:
        raise ValueError(
            f"{name!r} is no case. Give MODEL[-BATCH][@SIZE][:PRECISION], as in resnet18-8@320x256, with a model among "
            f"{', '.join(MODELS)}; or one of the suites {', '.join(SUITES)}"
        )
    model, usual = match[1], MODELS[match[1]][1]
    size = tuple(map(int, match[3].split("x"))) if match[3] else usual
    if len(size) != len(usual):
        raise ValueError(f"{name!r} needs a size like {'x'.join(map(str, usual))}")
    if model in _KERNELS:
        if match[2] or match[4]:
            raise ValueError(
                f"{model} has no batch or precision. Give it a size, as in {model}@{'x'.join(map(str, usual))}"
            )
        return Case(model, 1, size)
    return Case(model, int(match[2] or batch), size, pretrained and model in PRETRAINED, match[4])
