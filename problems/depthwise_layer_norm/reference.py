"""A depthwise convolution and a layer norm across channels: the start of ConvNeXt's block."""

import math
from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of Model. The first case is the default.
CASES: dict[str, dict[str, Any]] = {
    "convnext": dict(input=(128, 96, 56, 56), kernel_size=7),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "odd_sizes": dict(input=(2, 10, 7, 9), kernel_size=7),
}

LEVEL = 2
DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first", "channels_last")
ALLOW_TF32 = False


class Model(nn.Module):
    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, kernel_size, padding=kernel_size // 2, groups=channels)
        self.norm = nn.LayerNorm(channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(self.conv(x).permute(0, 2, 3, 1))


def get_inputs(case: str = "convnext") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "convnext") -> list[Any]:
    layer = (CASES | CHECK_CASES)[case]
    return [layer["input"][1], layer["kernel_size"]]


def get_flops(case: str = "convnext") -> int:
    """Of the convolution: two for each product whose tap lies inside the input."""
    layer = (CASES | CHECK_CASES)[case]
    (batch, channels, *extents), rim = layer["input"], layer["kernel_size"] // 2
    taps = math.prod(extent * layer["kernel_size"] - rim * (rim + 1) for extent in extents)
    return 2 * batch * channels * taps
