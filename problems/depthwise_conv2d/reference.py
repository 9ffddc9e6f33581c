"""Depthwise 2-D convolution, as in ConvNeXt, MobileNet, EfficientNet and RepLKNet."""

from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of nn.Conv2d. The first case is the default.
# fmt: off
CASES: dict[str, dict[str, Any]] = {
    "convnext_s1": dict(input=(128, 96, 56, 56), out_channels=96, groups=96, kernel_size=7, padding=3),
    "convnext_s3": dict(input=(128, 384, 14, 14), out_channels=384, groups=384, kernel_size=7, padding=3),
    "mobilenet": dict(input=(128, 144, 56, 56), out_channels=144, groups=144, kernel_size=3, padding=1, bias=False),
    "mobilenet_down": dict(input=(128, 96, 112, 112), out_channels=96, groups=96, kernel_size=3, stride=2, padding=1, bias=False),
    "efficientnet": dict(input=(128, 240, 28, 28), out_channels=240, groups=240, kernel_size=5, padding=2, bias=False),
    "replknet": dict(input=(32, 128, 56, 56), out_channels=128, groups=128, kernel_size=31, padding=15, bias=False),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "same_with_even_kernel": dict(input=(2, 3, 9, 8), out_channels=3, groups=3, kernel_size=(2, 4), padding="same"),
    "kernel_wider_than_image": dict(input=(2, 5, 7, 7), out_channels=5, groups=5, kernel_size=13, padding=6),
    "more_than_65535_planes": dict(input=(9000, 8, 1, 3), out_channels=16, groups=8, kernel_size=1),
    "padding_in_pairs": dict(input=(3, 8, 10, 16), out_channels=8, groups=8, kernel_size=3, stride=2, padding=((0, 1), (2, 0))),
    "no_batch_axis": dict(input=(4, 6, 9), out_channels=8, groups=4, kernel_size=3, padding=2, dilation=2),
}
# fmt: on

DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first", "channels_last")
BACKWARD = True
ALLOW_TF32 = False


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


def get_inputs(case: str = "convnext_s1") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "convnext_s1") -> list[Any]:
    layer = (CASES | CHECK_CASES)[case]
    defaults = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "bias": True}
    optional = [layer.get(name, default) for name, default in defaults.items()]
    return [layer["input"][-3], layer["out_channels"], layer["kernel_size"], *optional]


def get_flops(case: str = "convnext_s1") -> int:
    """Two for each product whose tap lies inside the input."""
    shape = (CASES | CHECK_CASES)[case]["input"]
    layer = Model(*get_init_inputs(case), device="meta")
    flops = 2 * (shape[0] if len(shape) == 4 else 1) * layer.out_channels
    axes = zip(shape[-2:], layer.kernel_size, layer.stride, layer.dilation, layer.pairs(shape[-2:]), strict=True)
    for extent, size, stride, dilation, (before, after) in axes:
        starts = range(-before, extent + after - (size - 1) * dilation, stride)
        flops *= sum(0 <= start + k * dilation < extent for start in starts for k in range(size))
    return flops
