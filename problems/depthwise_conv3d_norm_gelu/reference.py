"""Depthwise 3-D convolution, a GroupNorm with one group a channel, and GELU, at the sizes of MedNeXt and X3D."""

from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of Model. The first case is the default.
CASES: dict[str, dict[str, Any]] = {
    "mednext_k5": dict(input=(2, 64, 64, 64, 64), kernel_size=5, padding=2),
    "x3d_res2": dict(input=(16, 54, 16, 56, 56), kernel_size=3, padding=1),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "odd_sizes": dict(input=(3, 5, 7, 9, 11), kernel_size=3, padding=1),
    "strided": dict(input=(2, 8, 6, 12, 16), kernel_size=(1, 3, 5), stride=2, padding=0),
    "one_plane": dict(input=(4, 2, 1, 10, 8), kernel_size=(1, 3, 3), padding=(0, 1, 1)),
}

LEVEL = 2
DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first", "channels_last")
ALLOW_TF32 = False


class Model(nn.Module):
    def __init__(self, channels: int, kernel_size: Any, stride: Any = 1, padding: Any = 0) -> None:
        super().__init__()
        # The norm would remove a bias, so no check could tell whether a solution adds it.
        self.conv = nn.Conv3d(channels, channels, kernel_size, stride, padding, groups=channels, bias=False)
        self.norm = nn.GroupNorm(channels, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.gelu(self.norm(self.conv(x)))


def get_inputs(case: str = "mednext_k5") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "mednext_k5") -> list[Any]:
    layer = (CASES | CHECK_CASES)[case]
    return [layer["input"][1], layer["kernel_size"], layer.get("stride", 1), layer["padding"]]


def get_flops(case: str = "mednext_k5") -> int:
    """Of the convolution: two for each product whose tap lies inside the input."""
    shape, conv = (CASES | CHECK_CASES)[case]["input"], Model(*get_init_inputs(case)).conv
    flops = 2 * shape[0] * shape[1]
    for extent, size, stride, pad in zip(shape[2:], conv.kernel_size, conv.stride, map(int, conv.padding), strict=True):
        starts = range(-pad, extent + pad - size + 1, stride)
        flops *= sum(min(start + size, extent) - max(start, 0) for start in starts)
    return flops
