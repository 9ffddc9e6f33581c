"""A convolution, a group norm and SiLU, as in the autoencoder of a diffusion model."""

import math
from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of Model. The first case is the default.
CASES: dict[str, dict[str, Any]] = {
    "vae": dict(input=(8, 128, 256, 256), out_channels=128, kernel_size=3, groups=32),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "odd_sizes": dict(input=(3, 5, 9, 11), out_channels=12, kernel_size=3, groups=4),
}

LEVEL = 2
DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first", "channels_last")


class Model(nn.Module):
    def __init__(self, channels: int, out_channels: int, kernel_size: int, groups: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, out_channels, kernel_size, padding=kernel_size // 2)
        self.norm = nn.GroupNorm(groups, out_channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.silu(self.norm(self.conv(x)))


def get_inputs(case: str = "vae") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "vae") -> list[Any]:
    layer = (CASES | CHECK_CASES)[case]
    return [layer["input"][1], layer["out_channels"], layer["kernel_size"], layer["groups"]]


def get_flops(case: str = "vae") -> int:
    """Of the convolution: two for each product whose tap lies inside the input."""
    layer = (CASES | CHECK_CASES)[case]
    (batch, channels, *extents), rim = layer["input"], layer["kernel_size"] // 2
    taps = math.prod(extent * layer["kernel_size"] - rim * (rim + 1) for extent in extents)
    return 2 * batch * channels * layer["out_channels"] * taps
