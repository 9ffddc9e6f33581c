"""A depthwise convolution, a batch norm and SiLU, and the mean that EfficientNet's squeeze takes of them."""

import math
from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of Model. The first case is the default.
CASES: dict[str, dict[str, Any]] = {
    "efficientnet": dict(input=(128, 144, 56, 56), kernel_size=3),
    "efficientnet_k5": dict(input=(128, 672, 14, 14), kernel_size=5),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "odd_sizes": dict(input=(3, 6, 7, 9), kernel_size=5),
}

LEVEL = 2
DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first", "channels_last")
ALLOW_TF32 = False


class Model(nn.Module):
    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, kernel_size, padding=kernel_size // 2, groups=channels, bias=False)
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        y = nn.functional.silu(self.norm(self.conv(x)))
        return y, y.mean((2, 3), keepdim=True)


def get_inputs(case: str = "efficientnet") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "efficientnet") -> list[Any]:
    layer = (CASES | CHECK_CASES)[case]
    return [layer["input"][1], layer["kernel_size"]]


def get_flops(case: str = "efficientnet") -> int:
    """Of the convolution: two for each product whose tap lies inside the input."""
    layer = (CASES | CHECK_CASES)[case]
    (batch, channels, *extents), rim = layer["input"], layer["kernel_size"] // 2
    taps = math.prod(extent * layer["kernel_size"] - rim * (rim + 1) for extent in extents)
    return 2 * batch * channels * taps
