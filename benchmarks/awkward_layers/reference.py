"""Layers that are hard to keep near the floor: channels that fill no vector, small groups, and pools over small images.

This is a problem for `harness.eval`, but it is not scored.
"""

from typing import Any

import torch
from torch import nn

# `input` is the input's shape. The other keys are arguments of nn.Conv2d or, without `out_channels`, of nn.AvgPool2d.
CASES: dict[str, dict[str, Any]] = {
    "channels_21": dict(input=(8, 21, 256, 256), out_channels=21, kernel_size=3, padding=4, dilation=4),
    "groups_of_8": dict(input=(32, 256, 56, 56), out_channels=256, kernel_size=3, padding=1, groups=32, bias=False),
    "pool_12_of_14": dict(input=(128, 512, 14, 14), kernel_size=12, stride=1),
    "pool_6_of_7": dict(input=(256, 1024, 7, 7), kernel_size=6, stride=1),
}
CHECK_CASES: dict[str, dict[str, Any]] = {
    "small_convolution": dict(input=(1, 6, 7, 9), out_channels=6, kernel_size=3, padding=2, dilation=2, groups=2),
    "small_pool": dict(input=(2, 5, 7, 7), kernel_size=6, stride=1),
}

DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first", "channels_last")
BACKWARD = True


class Model(nn.Sequential):
    def __init__(self, channels: int, keywords: dict[str, Any]) -> None:
        super().__init__(nn.Conv2d(channels, **keywords) if "out_channels" in keywords else nn.AvgPool2d(**keywords))


def get_inputs(case: str = "channels_21") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "channels_21") -> list[Any]:
    keywords = dict((CASES | CHECK_CASES)[case])
    return [keywords.pop("input")[1], keywords]


def get_flops(case: str = "channels_21") -> int:
    """Counts two for each product of a convolution, padding included. Bytes bound all these layers."""
    (layer,) = Model(*get_init_inputs(case))
    batch, _, height, width = (CASES | CHECK_CASES)[case]["input"]
    return 2 * batch * height * width * layer.weight.numel() if isinstance(layer, nn.Conv2d) else 0
