"""A U-Net that segments images. It pools on the way down, and interpolates and concatenates on the way up."""

from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of Model. The first case is the default.
CASES: dict[str, dict[str, Any]] = {
    "segmentation": dict(input=(16, 3, 256, 256), widths=(32, 64, 128, 256, 512), classes=4),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "odd_sizes": dict(input=(2, 3, 7, 9), widths=(8, 8), classes=3),
}

LEVEL = 3
DTYPES = ("bfloat16",)
LAYOUTS = ("channels_last",)


def twice(channels: int, out_channels: int) -> nn.Sequential:
    layers = nn.Sequential()
    for taken in channels, out_channels:
        layers += nn.Sequential(nn.Conv2d(taken, out_channels, 3, padding=1, bias=False), nn.BatchNorm2d(out_channels))
        layers.append(nn.ReLU())
    return layers


class Model(nn.Module):
    def __init__(self, channels: int, widths: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(twice, (channels, *widths), widths))
        self.up = nn.ModuleList(twice(widths[i] + widths[i + 1], widths[i]) for i in reversed(range(len(widths) - 1)))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips: list[torch.Tensor] = []
        for block in self.down:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for block in self.up:
            skip = skips.pop()
            x = block(torch.cat([nn.functional.interpolate(x, skip.shape[2:], mode="bilinear"), skip], 1))
        return self.head(x)


def get_inputs(case: str = "segmentation") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "segmentation") -> list[Any]:
    network = (CASES | CHECK_CASES)[case]
    return [network["input"][1], network["widths"], network["classes"]]
