"""Transposed 3-D convolution, as in the decoders of U-Nets and the generators of 3-D GANs."""

from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of nn.ConvTranspose3d. The first case is the default.
# fmt: off
CASES: dict[str, dict[str, Any]] = {
    "unet_up": dict(input=(2, 64, 64, 64, 64), out_channels=32, kernel_size=2, stride=2),
    "unet_deep": dict(input=(2, 256, 16, 16, 16), out_channels=128, kernel_size=2, stride=2),
    "resunet_k3": dict(input=(4, 64, 32, 32, 32), out_channels=16, kernel_size=3, stride=2, padding=1, output_padding=1),
    "gan_mid": dict(input=(32, 128, 16, 16, 16), out_channels=64, kernel_size=4, stride=2, padding=1, bias=False),
    "gan_out": dict(input=(32, 64, 32, 32, 32), out_channels=1, kernel_size=4, stride=2, padding=1, bias=False),
    "mednext_up": dict(input=(2, 64, 64, 64, 64), out_channels=64, kernel_size=3, stride=2, padding=1, groups=64),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "output_padding_with_dilation": dict(input=(1, 1, 2, 2, 2), out_channels=1, kernel_size=2, dilation=2, output_padding=1),
    "output_padding_holds_sums": dict(input=(1, 16, 3, 7, 7), out_channels=3, kernel_size=3, stride=2, padding=1, output_padding=1),
    "stride_wider_than_kernel": dict(input=(2, 8, 3, 4, 5), out_channels=8, kernel_size=1, stride=2),
    "grouped_and_cropped": dict(input=(3, 6, 9, 8, 5), out_channels=12, kernel_size=1, stride=(1, 1, 3), padding=3, dilation=4, groups=6),
    "mostly_bias": dict(input=(1, 8, 4, 5, 6), out_channels=4, kernel_size=3, stride=2, padding=1, dilation=2),
    "pointwise_cells": dict(input=(2, 40, 3, 5, 12), out_channels=24, kernel_size=2, stride=2),
    "overlapping_taps": dict(input=(1, 32, 3, 9, 16), out_channels=32, kernel_size=4, stride=2, padding=1, bias=False),
    "one_output_channel": dict(input=(2, 24, 4, 13, 28), out_channels=1, kernel_size=4, stride=2, padding=1),
    "depthwise_odd_rows": dict(input=(2, 3, 5, 6, 9), out_channels=6, kernel_size=3, stride=2, padding=1, groups=3),
    "no_batch_axis": dict(input=(8, 3, 4, 5), out_channels=8, kernel_size=1, stride=2),
    "empty_batch": dict(input=(0, 4, 3, 3, 3), out_channels=2, kernel_size=2),
}
# fmt: on

DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first", "channels_last")
BACKWARD = True


class Model(nn.ConvTranspose3d):
    pass


def get_inputs(case: str = "unet_up") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "unet_up") -> list[Any]:
    layer = (CASES | CHECK_CASES)[case]
    defaults = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "bias": True, "dilation": 1}
    optional = [layer.get(name, default) for name, default in defaults.items()]
    return [layer["input"][-4], layer["out_channels"], layer["kernel_size"], *optional]


def get_flops(case: str = "unet_up") -> int:
    """Two for each product that lands inside the output."""
    shape = (CASES | CHECK_CASES)[case]["input"]
    layer = nn.ConvTranspose3d(*get_init_inputs(case), device="meta")  # type: ignore[misc]
    flops = 2 * (shape[0] if len(shape) == 5 else 1) * layer.in_channels * layer.out_channels // layer.groups
    for axis, extent in enumerate(shape[-3:]):
        stride, dilation, padding = layer.stride[axis], layer.dilation[axis], int(layer.padding[axis])
        reached = [i * stride + k * dilation for i in range(extent) for k in range(layer.kernel_size[axis])]
        flops *= sum(padding <= at <= max(reached) - padding + layer.output_padding[axis] for at in reached)
    return flops
