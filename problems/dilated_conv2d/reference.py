"""Dilated 2-D convolution, as in DeepLab, dilated ResNets and context networks."""

from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of nn.Conv2d. The first case is the default.
# fmt: off
CASES: dict[str, dict[str, Any]] = {
    "aspp_r12": dict(input=(8, 2048, 65, 65), out_channels=256, kernel_size=3, padding=12, dilation=12, bias=False),
    "aspp_r36": dict(input=(8, 2048, 65, 65), out_channels=256, kernel_size=3, padding=36, dilation=36, bias=False),
    "resnet_d2": dict(input=(16, 256, 65, 65), out_channels=256, kernel_size=3, padding=2, dilation=2, bias=False),
    "resnext_d2": dict(input=(16, 512, 65, 65), out_channels=512, kernel_size=3, padding=2, dilation=2, groups=32, bias=False),
    "context_d16": dict(input=(8, 32, 512, 512), out_channels=32, kernel_size=3, padding=16, dilation=16),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "same_with_two_dilations": dict(input=(1, 3, 28, 31), out_channels=4, kernel_size=(3, 5), dilation=(2, 3), padding="same"),
    "odd_channel_counts": dict(input=(2, 47, 12, 20), out_channels=1, kernel_size=3, padding=4, dilation=4),
    "only_the_centre_tap": dict(input=(2, 16, 9, 9), out_channels=8, kernel_size=3, padding=12, dilation=12),
    "grouped_with_pairs": dict(input=(2, 32, 9, 10), out_channels=16, groups=4, kernel_size=3, stride=2, padding=((0, 1), (2, 0))),
    "empty_batch": dict(input=(0, 4, 5, 5), out_channels=4, kernel_size=3),
}
# fmt: on

DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first", "channels_last")
BACKWARD = True
ALLOW_TF32 = True


class Model(nn.Conv2d):
    """Also takes `padding` as pairs (before, after), and as "same" at any stride, with the odd element at the end."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        *rest: Any,
        **keywords: Any,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, 0, *rest, **keywords)
        self.padding = padding

    def pairs(self, extents: Any) -> list[tuple[int, int]]:
        if self.padding == "same":
            axes = zip(extents, self.kernel_size, self.stride, self.dilation, strict=True)
            totals = [max((n - 1) // s * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in axes]
            return [(total // 2, total - total // 2) for total in totals]
        padding: Any = 0 if self.padding == "valid" else self.padding
        return [(p, p) if isinstance(p, int) else p for p in ([padding] * 2 if isinstance(padding, int) else padding)]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        pairs = self.pairs(input.shape[-2:])
        if any(before != after for before, after in pairs):
            input, pairs = nn.functional.pad(input, [side for pair in pairs[::-1] for side in pair]), [(0, 0)] * 2
        padding = [before for before, _ in pairs]
        return nn.functional.conv2d(input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


def get_inputs(case: str = "aspp_r12") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "aspp_r12") -> list[Any]:
    layer = (CASES | CHECK_CASES)[case]
    defaults = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "bias": True}
    optional = [layer.get(name, default) for name, default in defaults.items()]
    return [layer["input"][-3], layer["out_channels"], layer["kernel_size"], *optional]


def get_flops(case: str = "aspp_r12") -> int:
    """Two for each product whose tap lies inside the input."""
    shape = (CASES | CHECK_CASES)[case]["input"]
    layer = Model(*get_init_inputs(case), device="meta")
    flops = 2 * (shape[0] if len(shape) == 4 else 1) * layer.out_channels * layer.in_channels // layer.groups
    axes = zip(shape[-2:], layer.kernel_size, layer.stride, layer.dilation, layer.pairs(shape[-2:]), strict=True)
    for extent, size, stride, dilation, (before, after) in axes:
        starts = range(-before, extent + after - (size - 1) * dilation, stride)
        flops *= sum(0 <= start + k * dilation < extent for start in starts for k in range(size))
    return flops
