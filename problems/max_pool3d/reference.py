"""Max pooling in 3-D, as in U-Nets for volumes and in the stems of video models."""

from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of nn.MaxPool3d. The first case is the default.
# fmt: off
CASES: dict[str, dict[str, Any]] = {
    "unet_pool": dict(input=(2, 64, 96, 96, 96), kernel_size=2),
    "slowfast_stem": dict(input=(8, 64, 16, 112, 112), kernel_size=(1, 3, 3), stride=(1, 2, 2), padding=(0, 1, 1)),
    "resnet3d_stem": dict(input=(4, 64, 64, 64, 64), kernel_size=3, stride=2, padding=1),
    "i3d_mixed": dict(input=(8, 256, 16, 28, 28), kernel_size=3, stride=1, padding=1),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "overhanging_window": dict(input=(1, 2, 4, 6, 6), kernel_size=3, stride=2, ceil_mode=True),
    "dilated_with_indices": dict(input=(2, 3, 6, 5, 9), kernel_size=2, stride=(1, 2, 3), padding=1, dilation=(3, 1, 2), return_indices=True),
    "gaps_between_windows": dict(input=(2, 3, 7, 8, 9), kernel_size=(1, 2, 2), stride=(2, 3, 4)),
    "empty_batch": dict(input=(0, 2, 4, 4, 4), kernel_size=2),
}
# fmt: on

DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first", "channels_last")
BACKWARD = True
ALLOW_TF32 = False


class Model(nn.MaxPool3d):
    pass


def get_inputs(case: str = "unet_pool") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "unet_pool") -> list[Any]:
    layer = (CASES | CHECK_CASES)[case]
    defaults = {"stride": None, "padding": 0, "dilation": 1, "return_indices": False, "ceil_mode": False}
    return [layer["kernel_size"], *(layer.get(name, default) for name, default in defaults.items())]
