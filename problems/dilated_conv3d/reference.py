"""Dilated 3-D convolution, as in HighResNet and DMFNet, and the stem of a U-Net."""

from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of nn.Conv3d. The first case is the default.
# fmt: off
CASES: dict[str, dict[str, Any]] = {
    "highresnet_d2": dict(input=(1, 32, 96, 96, 96), out_channels=32, kernel_size=3, padding=2, dilation=2, bias=False),
    "highresnet_d4": dict(input=(1, 64, 96, 96, 96), out_channels=64, kernel_size=3, padding=4, dilation=4, bias=False),
    "dmfnet_d3": dict(input=(4, 128, 32, 32, 32), out_channels=128, kernel_size=3, padding=3, dilation=3, groups=16, bias=False),
    "unet_stem": dict(input=(2, 4, 128, 128, 128), out_channels=32, kernel_size=3, padding=1),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "no_batch_axis_with_bias": dict(input=(2, 5, 5, 5), out_channels=3, kernel_size=2, dilation=2),
    "every_axis_differs": dict(input=(2, 16, 6, 9, 12), out_channels=33, kernel_size=(3, 5, 2), stride=(2, 1, 1), padding=(4, 2, 0)),
    "few_in_many_out": dict(input=(1, 2, 9, 9, 9), out_channels=729, kernel_size=2),
    "same_at_stride_2": dict(input=(2, 8, 5, 6, 7), out_channels=8, groups=2, kernel_size=3, stride=2, padding="same"),
}
# fmt: on

DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first", "channels_last")
BACKWARD = True
ALLOW_TF32 = True


class Model(nn.Conv3d):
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
        return [(p, p) if isinstance(p, int) else p for p in ([padding] * 3 if isinstance(padding, int) else padding)]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        pairs = self.pairs(input.shape[-3:])
        if any(before != after for before, after in pairs):
            input, pairs = nn.functional.pad(input, [side for pair in pairs[::-1] for side in pair]), [(0, 0)] * 3
        padding = [before for before, _ in pairs]
        return nn.functional.conv3d(input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


def get_inputs(case: str = "highresnet_d2") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "highresnet_d2") -> list[Any]:
    layer = (CASES | CHECK_CASES)[case]
    defaults = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "bias": True}
    optional = [layer.get(name, default) for name, default in defaults.items()]
    return [layer["input"][-4], layer["out_channels"], layer["kernel_size"], *optional]


def get_flops(case: str = "highresnet_d2") -> int:
    """Two for each product whose tap lies inside the input."""
    shape = (CASES | CHECK_CASES)[case]["input"]
    layer = Model(*get_init_inputs(case), device="meta")
    flops = 2 * (shape[0] if len(shape) == 5 else 1) * layer.out_channels * layer.in_channels // layer.groups
    axes = zip(shape[-3:], layer.kernel_size, layer.stride, layer.dilation, layer.pairs(shape[-3:]), strict=True)
    for extent, size, stride, dilation, (before, after) in axes:
        starts = range(-before, extent + after - (size - 1) * dilation, stride)
        flops *= sum(0 <= start + k * dilation < extent for start in starts for k in range(size))
    return flops
