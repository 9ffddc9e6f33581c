"""A convolution, a batch norm, a residual and ReLU: the end of a ResNet's block."""

import math
from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of Model. The first case is the default.
CASES: dict[str, dict[str, Any]] = {
    "resnet18": dict(input=(128, 64, 56, 56), out_channels=64, kernel_size=3),
    "resnet50": dict(input=(128, 64, 56, 56), out_channels=256, kernel_size=1),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "odd_sizes": dict(input=(3, 5, 7, 9), out_channels=11, kernel_size=3),
}

LEVEL = 2
DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first", "channels_last")


class Model(nn.Module):
    def __init__(self, channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, x: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.norm(self.conv(x)) + skip)


def get_inputs(case: str = "resnet18") -> list[torch.Tensor]:
    layer = (CASES | CHECK_CASES)[case]
    batch, _, *extents = layer["input"]
    return [torch.randn(layer["input"]), torch.randn(batch, layer["out_channels"], *extents)]


def get_init_inputs(case: str = "resnet18") -> list[Any]:
    layer = (CASES | CHECK_CASES)[case]
    return [layer["input"][1], layer["out_channels"], layer["kernel_size"]]


def get_flops(case: str = "resnet18") -> int:
    """Of the convolution: two for each product whose tap lies inside the input."""
    layer = (CASES | CHECK_CASES)[case]
    (batch, channels, *extents), rim = layer["input"], layer["kernel_size"] // 2
    taps = math.prod(extent * layer["kernel_size"] - rim * (rim + 1) for extent in extents)
    return 2 * batch * channels * layer["out_channels"] * taps
