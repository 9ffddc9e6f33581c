"""An expansion, a depthwise layer, a squeeze gate and a projection: a block of EfficientNet in training."""

import math
from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of Model. The first case is the default.
CASES: dict[str, dict[str, Any]] = {
    "inverted_56": dict(input=(128, 24, 56, 56), kernel_size=3),
    "inverted_14": dict(input=(128, 112, 14, 14), kernel_size=5),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "odd_sizes": dict(input=(7, 24, 3, 5), kernel_size=3),
}

LEVEL = 2
TRAIN_MODE = True
BACKWARD = True
# In bfloat16, PyTorch's own gradient of `norm2.bias` misses the greatest tolerance on `inverted_56`: the mean that a
# norm's gradient subtracts is below the last place there. No answer could be judged.
DTYPES = ("float16",)
LAYOUTS = ("channels_first", "channels_last")


class Model(nn.Module):
    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__()
        wide, narrow = 6 * channels, channels // 4
        self.expand = nn.Conv2d(channels, wide, 1, bias=False)
        self.conv = nn.Conv2d(wide, wide, kernel_size, padding=kernel_size // 2, groups=wide, bias=False)
        self.squeeze, self.excite = nn.Conv2d(wide, narrow, 1), nn.Conv2d(narrow, wide, 1)
        self.project = nn.Conv2d(wide, channels, 1, bias=False)
        self.norm1, self.norm2, self.norm3 = (nn.BatchNorm2d(count) for count in (wide, wide, channels))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = nn.functional.silu(self.norm1(self.expand(x)))
        y = nn.functional.silu(self.norm2(self.conv(y)))
        gate = self.excite(nn.functional.silu(self.squeeze(y.mean((2, 3), keepdim=True))))
        return x + self.norm3(self.project(y * torch.sigmoid(gate)))


def get_inputs(case: str = "inverted_56") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "inverted_56") -> list[Any]:
    shape, *arguments = (CASES | CHECK_CASES)[case].values()
    return [shape[1], *arguments]


def get_flops(case: str = "inverted_56") -> int:
    """Of the convolutions: two for each product whose tap lies inside the input."""
    (batch, channels, *extents), size = (CASES | CHECK_CASES)[case].values()
    taps = math.prod(extent * size - size // 2 * (size // 2 + 1) for extent in extents)
    return 2 * batch * 6 * channels * (2 * channels * math.prod(extents) + taps + 2 * (channels // 4))
