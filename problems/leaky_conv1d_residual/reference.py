"""Leaky ReLU, a dilated convolution and a residual: a step of HiFi-GAN's block."""

from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of Model. The first case is the default.
CASES: dict[str, dict[str, Any]] = {
    "hifigan": dict(input=(16, 64, 65536), kernel_size=7, dilation=3),
    "hifigan_last": dict(input=(16, 32, 131072), kernel_size=11, dilation=1),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "odd_sizes": dict(input=(2, 12, 301), kernel_size=7, dilation=3),
}

LEVEL = 2
DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first",)


class Model(nn.Module):
    def __init__(self, channels: int, kernel_size: int, dilation: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, kernel_size, padding=kernel_size // 2 * dilation, dilation=dilation)

    def forward(self, x: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        return self.conv(nn.functional.leaky_relu(x, 0.1)) + skip


def get_inputs(case: str = "hifigan") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"]) for _ in range(2)]


def get_init_inputs(case: str = "hifigan") -> list[Any]:
    layer = (CASES | CHECK_CASES)[case]
    return [layer["input"][1], layer["kernel_size"], layer["dilation"]]


def get_flops(case: str = "hifigan") -> int:
    """Of the convolution: two for each product whose tap lies inside the input."""
    layer = (CASES | CHECK_CASES)[case]
    (batch, channels, length), rim = layer["input"], layer["kernel_size"] // 2
    return 2 * batch * channels**2 * (length * layer["kernel_size"] - rim * (rim + 1) * layer["dilation"])
