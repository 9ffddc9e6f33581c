"""Average pooling in 3-D, as in DenseNets, PoolFormers, the heads of video models and registration losses."""

from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of nn.AvgPool3d. The first case is the default.
# fmt: off
CASES: dict[str, dict[str, Any]] = {
    "densenet": dict(input=(8, 128, 32, 56, 56), kernel_size=2, stride=2),
    "overlap_down": dict(input=(8, 32, 64, 128, 128), kernel_size=3, stride=2, padding=1),
    "poolformer": dict(input=(8, 64, 16, 56, 56), kernel_size=3, stride=1, padding=1, count_include_pad=False),
    "ragged": dict(input=(8, 64, 31, 57, 57), kernel_size=3, stride=2, ceil_mode=True),
    "video_head": dict(input=(64, 2048, 8, 7, 7), kernel_size=(8, 7, 7), stride=1),
    "local_ncc": dict(input=(5, 1, 160, 192, 224), kernel_size=9, stride=1, padding=4, divisor_override=1),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "overhanging_window": dict(input=(1, 1, 4, 4, 4), kernel_size=3, stride=2, ceil_mode=True),
    "window_starts_in_padding": dict(input=(1, 2, 5, 5, 5), kernel_size=2, stride=2, padding=1, ceil_mode=True),
    "even_window_with_padding": dict(input=(1, 2, 4, 4, 4), kernel_size=2, stride=1, padding=1, count_include_pad=False),
    "gaps_between_windows": dict(input=(2, 3, 7, 8, 9), kernel_size=(1, 2, 2), stride=(2, 3, 4), divisor_override=5),
    "empty_batch": dict(input=(0, 2, 4, 4, 4), kernel_size=2),
    "whole_volume": dict(input=(3, 6, 2, 4, 5), kernel_size=(2, 4, 5)),
}
# fmt: on

DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first", "channels_last")
BACKWARD = True
ALLOW_TF32 = False


class Model(nn.AvgPool3d):
    pass


def get_inputs(case: str = "densenet") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "densenet") -> list[Any]:
    layer = (CASES | CHECK_CASES)[case]
    defaults = {"stride": None, "padding": 0, "ceil_mode": False, "count_include_pad": True, "divisor_override": None}
    return [layer["kernel_size"], *(layer.get(name, default) for name, default in defaults.items())]
