"""A residual network of bottleneck blocks, which classifies images. The default case is ResNet-50."""

from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of Model. The first case is the default.
CASES: dict[str, dict[str, Any]] = {
    "resnet50": dict(input=(128, 3, 224, 224), width=64, depths=(3, 4, 6, 3), classes=1000),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "odd_sizes": dict(input=(3, 3, 9, 11), width=4, depths=(1,), classes=7),
}

LEVEL = 3
DTYPES = ("bfloat16",)
LAYOUTS = ("channels_last",)


def normed(channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(out_channels))


class Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        narrow = normed(channels, width, 1), nn.ReLU(), normed(width, width, 3, stride), nn.ReLU()
        self.branch = nn.Sequential(*narrow, normed(width, 4 * width, 1))
        self.skip = nn.Identity() if (channels, stride) == (4 * width, 1) else normed(channels, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.branch(x) + self.skip(x))


class Model(nn.Module):
    def __init__(self, channels: int, width: int, depths: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.layers, channels = nn.Sequential(normed(channels, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)), width
        for stage, depth in enumerate(depths):
            for index in range(depth):
                self.layers.append(Bottleneck(channels, width << stage, 2 if stage and not index else 1))
                channels = 4 * width << stage
        self.head = nn.Linear(channels, classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(x).mean((2, 3)))


def get_inputs(case: str = "resnet50") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "resnet50") -> list[Any]:
    network = (CASES | CHECK_CASES)[case]
    return [network["input"][1], network["width"], network["depths"], network["classes"]]
