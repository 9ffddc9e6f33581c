"""Max pooling in 2-D, as in the stems and stages of image classifiers and detectors."""

from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of nn.MaxPool2d. The first case is the default.
# fmt: off
CASES: dict[str, dict[str, Any]] = {
    "resnet_pool": dict(input=(128, 64, 112, 112), kernel_size=3, stride=2, padding=1),
    "vgg": dict(input=(32, 64, 224, 224), kernel_size=2),
    "squeezenet": dict(input=(128, 96, 109, 109), kernel_size=3, stride=2, ceil_mode=True),
    "inception": dict(input=(128, 256, 28, 28), kernel_size=3, stride=1, padding=1),
    "yolo_sppf": dict(input=(128, 512, 20, 20), kernel_size=5, stride=1, padding=2),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "overhanging_window": dict(input=(2, 3, 6, 8), kernel_size=3, stride=2, ceil_mode=True),
    "dilated_with_indices": dict(input=(1, 4, 9, 11), kernel_size=(3, 2), stride=(1, 3), padding=1, dilation=2, return_indices=True),
    "no_batch_axis": dict(input=(3, 7, 5), kernel_size=2, padding=1, ceil_mode=True),
    "empty_batch": dict(input=(0, 2, 4, 4), kernel_size=2),
}
# fmt: on

DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first", "channels_last")
BACKWARD = True
ALLOW_TF32 = False


class Model(nn.MaxPool2d):
    pass


def get_inputs(case: str = "resnet_pool") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "resnet_pool") -> list[Any]:
    layer = (CASES | CHECK_CASES)[case]
    defaults = {"stride": None, "padding": 0, "dilation": 1, "return_indices": False, "ceil_mode": False}
    return [layer["kernel_size"], *(layer.get(name, default) for name, default in defaults.items())]
