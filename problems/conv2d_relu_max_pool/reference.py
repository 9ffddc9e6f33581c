"""A convolution, ReLU and max pooling, as in VGG and AlexNet."""

import math
from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of Model. The first case is the default.
CASES: dict[str, dict[str, Any]] = {
    "vgg": dict(input=(32, 64, 224, 224), out_channels=64, kernel_size=3, stride=1, padding=1, pool=2),
    "alexnet": dict(input=(256, 3, 224, 224), out_channels=64, kernel_size=11, stride=4, padding=2, pool=3),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "odd_sizes": dict(input=(2, 3, 19, 25), out_channels=10, kernel_size=3, stride=2, padding=1, pool=3),
}

LEVEL = 2
DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first", "channels_last")


class Model(nn.Module):
    def __init__(
        self, channels: int, out_channels: int, kernel_size: int, stride: int, padding: int, pool: int
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, out_channels, kernel_size, stride, padding)
        self.pool = nn.MaxPool2d(pool, 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.pool(torch.relu(self.conv(x)))


def get_inputs(case: str = "vgg") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "vgg") -> list[Any]:
    layer = (CASES | CHECK_CASES)[case]
    return [layer["input"][1], *(layer[name] for name in ("out_channels", "kernel_size", "stride", "padding", "pool"))]


def get_flops(case: str = "vgg") -> int:
    """Of the convolution: two for each product whose tap lies inside the input."""
    layer = (CASES | CHECK_CASES)[case]
    (batch, channels, *extents), size, pad = layer["input"], layer["kernel_size"], layer["padding"]
    starts = [range(-pad, extent + pad - size + 1, layer["stride"]) for extent in extents]
    taps = (
        sum(min(s + size, extent) - max(s, 0) for s in along) for along, extent in zip(starts, extents, strict=True)
    )
    return 2 * batch * channels * layer["out_channels"] * math.prod(taps)
