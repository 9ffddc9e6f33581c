"""Convolution of sequences, as in speech encoders and vocoders."""

from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of nn.Conv1d. The first case is the default.
# fmt: off
CASES: dict[str, dict[str, Any]] = {
    "hifigan_block": dict(input=(16, 64, 32768), out_channels=64, kernel_size=7, padding=9, dilation=3),
    "wav2vec_first": dict(input=(8, 1, 160000), out_channels=512, kernel_size=10, stride=5, bias=False),
    "wav2vec_second": dict(input=(4, 512, 15999), out_channels=512, kernel_size=3, stride=2, bias=False),
    "whisper_stem": dict(input=(32, 80, 3000), out_channels=512, kernel_size=3, padding=1),
    "conformer": dict(input=(64, 512, 750), out_channels=512, kernel_size=31, padding=15, groups=512),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "even_kernel_on_odd_rows": dict(input=(2, 5, 301), out_channels=21, kernel_size=4, padding=5, dilation=3),
    "gaps_between_windows": dict(input=(3, 1, 50), out_channels=6, kernel_size=2, stride=5, bias=False),
    "kernel_longer_than_input": dict(input=(2, 6, 5), out_channels=6, kernel_size=9, padding=4, groups=6),
    "no_batch_axis": dict(input=(8, 19), out_channels=4, kernel_size=3, stride=2, groups=2),
    "empty_batch": dict(input=(0, 4, 9), out_channels=2, kernel_size=2),
}
# fmt: on

DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first",)
BACKWARD = True


class Model(nn.Conv1d):
    pass


def get_inputs(case: str = "hifigan_block") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "hifigan_block") -> list[Any]:
    layer = (CASES | CHECK_CASES)[case]
    defaults = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "bias": True}
    optional = [layer.get(name, default) for name, default in defaults.items()]
    return [layer["input"][-2], layer["out_channels"], layer["kernel_size"], *optional]


def get_flops(case: str = "hifigan_block") -> int:
    """Two for each product that reads inside the input."""
    *batch, _, length = (CASES | CHECK_CASES)[case]["input"]
    channels, filters, size, stride, padding, dilation, groups, _ = get_init_inputs(case)
    starts = range(-padding, length + padding - (size - 1) * dilation, stride)
    products = sum(0 <= start + k * dilation < length for start in starts for k in range(size))
    return 2 * (batch[0] if batch else 1) * channels * filters // groups * products
