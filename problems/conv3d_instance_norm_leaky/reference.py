"""A 3-D convolution, an instance norm and leaky ReLU: nnU-Net's block."""

import math
from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of Model. The first case is the default.
CASES: dict[str, dict[str, Any]] = {
    "nnunet": dict(input=(2, 32, 128, 128, 128), out_channels=32, kernel_size=3),
    "nnunet_stem": dict(input=(2, 1, 128, 128, 128), out_channels=32, kernel_size=3),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "odd_sizes": dict(input=(2, 3, 5, 7, 9), out_channels=6, kernel_size=3),
}

LEVEL = 2
DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first", "channels_last")


class Model(nn.Module):
    def __init__(self, channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__()
        self.conv = nn.Conv3d(channels, out_channels, kernel_size, padding=kernel_size // 2)
        self.norm = nn.InstanceNorm3d(out_channels, affine=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.leaky_relu(self.norm(self.conv(x)))


def get_inputs(case: str = "nnunet") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "nnunet") -> list[Any]:
    layer = (CASES | CHECK_CASES)[case]
    return [layer["input"][1], layer["out_channels"], layer["kernel_size"]]


def get_flops(case: str = "nnunet") -> int:
    """Of the convolution: two for each product whose tap lies inside the input."""
    layer = (CASES | CHECK_CASES)[case]
    (batch, channels, *extents), rim = layer["input"], layer["kernel_size"] // 2
    taps = math.prod(extent * layer["kernel_size"] - rim * (rim + 1) for extent in extents)
    return 2 * batch * channels * layer["out_channels"] * taps
