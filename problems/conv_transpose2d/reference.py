"""Transposed 2-D convolution, as in the decoders of U-Nets and in image generators."""

from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of nn.ConvTranspose2d. The first case is the default.
# fmt: off
CASES: dict[str, dict[str, Any]] = {
    "unet_last_up": dict(input=(8, 128, 196, 196), out_channels=64, kernel_size=2, stride=2),
    "dcgan_mid": dict(input=(256, 256, 16, 16), out_channels=128, kernel_size=4, stride=2, padding=1, bias=False),
    "dcgan_out": dict(input=(512, 64, 32, 32), out_channels=3, kernel_size=4, stride=2, padding=1, bias=False),
    "cyclegan_up": dict(input=(16, 128, 128, 128), out_channels=64, kernel_size=3, stride=2, padding=1, output_padding=1),
    "fcn_8s": dict(input=(8, 21, 70, 70), out_channels=21, kernel_size=16, stride=8, bias=False),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "odd_rows": dict(input=(2, 12, 5, 9), out_channels=10, kernel_size=3, stride=2, padding=1),
    "unlike_axes": dict(input=(1, 6, 4, 7), out_channels=4, kernel_size=(2, 5), stride=(3, 1), padding=(0, 3), output_padding=(2, 1), dilation=2, groups=2),
    "no_batch_axis": dict(input=(8, 4, 5), out_channels=3, kernel_size=4, stride=2, padding=1, bias=False),
    "empty_batch": dict(input=(0, 4, 3, 3), out_channels=2, kernel_size=2),
}
# fmt: on

DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first", "channels_last")
BACKWARD = True


class Model(nn.ConvTranspose2d):
    pass


def get_inputs(case: str = "unet_last_up") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "unet_last_up") -> list[Any]:
    layer = (CASES | CHECK_CASES)[case]
    defaults = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "bias": True, "dilation": 1}
    optional = [layer.get(name, default) for name, default in defaults.items()]
    return [layer["input"][-3], layer["out_channels"], layer["kernel_size"], *optional]


def get_flops(case: str = "unet_last_up") -> int:
    """Two for each product that lands inside the output."""
    shape = (CASES | CHECK_CASES)[case]["input"]
    layer = nn.ConvTranspose2d(*get_init_inputs(case), device="meta")  # type: ignore[misc]
    flops = 2 * (shape[0] if len(shape) == 4 else 1) * layer.in_channels * layer.out_channels // layer.groups
    for axis, extent in enumerate(shape[-2:]):
        stride, dilation, padding = layer.stride[axis], layer.dilation[axis], int(layer.padding[axis])
        reached = [i * stride + k * dilation for i in range(extent) for k in range(layer.kernel_size[axis])]
        last = reached[-1] - padding + layer.output_padding[axis]
        flops *= sum(padding <= at <= last for at in reached)
    return flops
