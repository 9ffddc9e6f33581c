"""Transposed convolution of sequences, as in vocoders, audio codecs and source separation."""

from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of nn.ConvTranspose1d. The first case is the default.
# fmt: off
CASES: dict[str, dict[str, Any]] = {
    "hifigan_last": dict(input=(16, 64, 32768), out_channels=32, kernel_size=4, stride=2, padding=1),
    "hifigan_first": dict(input=(16, 512, 512), out_channels=256, kernel_size=16, stride=8, padding=4),
    "encodec": dict(input=(16, 256, 3000), out_channels=128, kernel_size=10, stride=5),
    "demucs_out": dict(input=(8, 48, 110250), out_channels=8, kernel_size=8, stride=4),
    "tasnet_out": dict(input=(16, 512, 7999), out_channels=1, kernel_size=16, stride=8, bias=False),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "output_padding_holds_sums": dict(input=(2, 12, 67), out_channels=5, kernel_size=7, stride=3, padding=3, output_padding=2),
    "mostly_bias": dict(input=(2, 4, 9), out_channels=6, kernel_size=2, stride=6, dilation=2, groups=2),
    "no_batch_axis": dict(input=(16, 21), out_channels=1, kernel_size=8, stride=4, bias=False),
    "empty_batch": dict(input=(0, 4, 3), out_channels=2, kernel_size=2),
}
# fmt: on

DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first",)
BACKWARD = True


class Model(nn.ConvTranspose1d):
    pass


def get_inputs(case: str = "hifigan_last") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "hifigan_last") -> list[Any]:
    layer = (CASES | CHECK_CASES)[case]
    defaults = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "bias": True, "dilation": 1}
    optional = [layer.get(name, default) for name, default in defaults.items()]
    return [layer["input"][-2], layer["out_channels"], layer["kernel_size"], *optional]


def get_flops(case: str = "hifigan_last") -> int:
    """Two for each product that lands inside the output."""
    shape = (CASES | CHECK_CASES)[case]["input"]
    layer = nn.ConvTranspose1d(*get_init_inputs(case), device="meta")  # type: ignore[misc]
    flops = 2 * (shape[0] if len(shape) == 3 else 1) * layer.in_channels * layer.out_channels // layer.groups
    for axis, extent in enumerate(shape[-1:]):
        stride, dilation, padding = layer.stride[axis], layer.dilation[axis], int(layer.padding[axis])
        reached = [i * stride + k * dilation for i in range(extent) for k in range(layer.kernel_size[axis])]
        last = reached[-1] - padding + layer.output_padding[axis]
        flops *= sum(padding <= at <= last for at in reached)
    return flops
