"""A transposed convolution that doubles each axis, and a softmax across classes: a segmentation head."""

import math
from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of Model. The first case is the default.
CASES: dict[str, dict[str, Any]] = {
    "segmentation_head": dict(input=(4, 32, 48, 48, 48), out_channels=14),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "odd_sizes": dict(input=(2, 6, 3, 4, 5), out_channels=5),
}

LEVEL = 2
DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first", "channels_last")


class Model(nn.Module):
    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = nn.ConvTranspose3d(channels, out_channels, 3, stride=2, padding=1, output_padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.conv(x).softmax(1)


def get_inputs(case: str = "segmentation_head") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "segmentation_head") -> list[Any]:
    layer = (CASES | CHECK_CASES)[case]
    return [layer["input"][1], layer["out_channels"]]


def get_flops(case: str = "segmentation_head") -> int:
    """Of the convolution: two for each product that lands inside the output."""
    layer = (CASES | CHECK_CASES)[case]
    batch, channels, *extents = layer["input"]
    return 2 * batch * channels * layer["out_channels"] * math.prod(3 * extent - 1 for extent in extents)
