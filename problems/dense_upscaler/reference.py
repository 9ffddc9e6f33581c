"""An upscaler of densely connected blocks, as in ESRGAN. It enlarges an image four times along each axis."""

from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of Model. The first case is the default.
CASES: dict[str, dict[str, Any]] = {
    "times_4": dict(input=(4, 3, 256, 256), width=64, growth=32, layers=5, blocks=6),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "odd_sizes": dict(input=(2, 3, 5, 7), width=8, growth=8, layers=3, blocks=1),
}

LEVEL = 3
DTYPES = ("bfloat16",)
LAYOUTS = ("channels_last",)


def conv(channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(channels, out_channels, 3, padding=1)


class Dense(nn.Module):
    def __init__(self, width: int, growth: int, layers: int) -> None:
        super().__init__()
        self.growing = nn.ModuleList(conv(width + index * growth, growth) for index in range(layers - 1))
        self.last = conv(width + (layers - 1) * growth, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = x
        for layer in self.growing:
            features = torch.cat([features, nn.functional.leaky_relu(layer(features), 0.2)], 1)
        return x + 0.2 * self.last(features)


class Model(nn.Module):
    def __init__(self, channels: int, width: int, growth: int, layers: int, blocks: int) -> None:
        super().__init__()
        self.body = nn.Sequential(conv(channels, width), *(Dense(width, growth, layers) for _ in range(blocks)))
        self.nearest = nn.Sequential(nn.Upsample(scale_factor=2), conv(width, width), nn.LeakyReLU(0.2))
        self.shuffled = nn.Sequential(conv(width, 4 * width), nn.PixelShuffle(2), nn.LeakyReLU(0.2))
        self.head = conv(width, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.shuffled(self.nearest(self.body(x))))


def get_inputs(case: str = "times_4") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "times_4") -> list[Any]:
    network = (CASES | CHECK_CASES)[case]
    return [network["input"][1], network["width"], network["growth"], network["layers"], network["blocks"]]
