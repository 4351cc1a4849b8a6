"""LR-ASPP on MobileNetV3-Large from its published structure: semantic segmentation for phones."""

from collections.abc import Callable

from torch import Tensor, nn

CLASSES = 21

Activation = Callable[[], nn.Module]


def conv(
    inputs: int, outputs: int, activation: Activation, kernel: int = 1, dilation: int = 1, **options: int
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2 * dilation, dilation=dilation, bias=False, **options),
        nn.BatchNorm2d(outputs, eps=1e-3),
        activation(),
    )


def resize(x: Tensor, like: Tensor) -> Tensor:
    return nn.functional.interpolate(x, like.shape[2:], mode="bilinear")


class SqueezeExcite(nn.Module):
    """Scales each channel by a gate that sees the means of all."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        squeezed = -(-channels // 32) * 8  # A quarter, in multiples of 8.
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, squeezed, 1),
            nn.ReLU(),
            nn.Conv2d(squeezed, channels, 1),
            nn.Hardsigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x)


class Block(nn.Module):
    """An inverted residual: widens, filters each channel by itself, and narrows again."""

    def __init__(
        self,
        inputs: int,
        wide: int,
        outputs: int,
        kernel: int,
        activation: Activation,
        *,
        gated: bool = False,
        stride: int = 1,
        dilation: int = 1,
    ) -> None:
        super().__init__()
        self.residual = stride == 1 and inputs == outputs
        self.layers = nn.Sequential(
            conv(inputs, wide, activation) if wide != inputs else nn.Identity(),
            conv(wide, wide, activation, kernel, dilation, stride=stride, groups=wide),
            SqueezeExcite(wide) if gated else nn.Identity(),
            conv(wide, outputs, nn.Identity),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.residual else self.layers(x)


class LrAspp(nn.Module):
    """[N, 3, H, W] to [N, 21, H, W]: a score for each class at each pixel."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone8 = nn.Sequential(
            conv(3, 16, nn.Hardswish, 3, stride=2),
            Block(16, 16, 16, 3, nn.ReLU),
            Block(16, 64, 24, 3, nn.ReLU, stride=2),
            Block(24, 72, 24, 3, nn.ReLU),
            Block(24, 72, 40, 5, nn.ReLU, gated=True, stride=2),
        )
        self.backbone16 = nn.Sequential(
            Block(40, 120, 40, 5, nn.ReLU, gated=True),
            Block(40, 120, 40, 5, nn.ReLU, gated=True),
            Block(40, 240, 80, 3, nn.Hardswish, stride=2),
            Block(80, 200, 80, 3, nn.Hardswish),
            Block(80, 184, 80, 3, nn.Hardswish),
            Block(80, 184, 80, 3, nn.Hardswish),
            Block(80, 480, 112, 3, nn.Hardswish, gated=True),
            Block(112, 672, 112, 3, nn.Hardswish, gated=True),
            # Where the classifier halves the map once more, this dilates.
            Block(112, 672, 160, 5, nn.Hardswish, gated=True, dilation=2),
            Block(160, 960, 160, 5, nn.Hardswish, gated=True, dilation=2),
            Block(160, 960, 160, 5, nn.Hardswish, gated=True, dilation=2),
            conv(160, 960, nn.Hardswish),
        )
        self.features = conv(960, 128, nn.ReLU)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(960, 128, 1, bias=False), nn.Sigmoid())
        self.classify8, self.classify16 = nn.Conv2d(40, CLASSES, 1), nn.Conv2d(128, CLASSES, 1)

    def forward(self, images: Tensor) -> Tensor:
        fine = self.backbone8(images)
        coarse = self.backbone16(fine)
        context = resize(self.features(coarse) * self.gate(coarse), fine)
        return resize(self.classify8(fine) + self.classify16(context), images)
