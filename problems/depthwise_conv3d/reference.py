"""Depthwise 3-D convolution, as in X3D, MedNeXt and 3D UX-Net."""

from typing import Any

import torch
from torch import nn

# `input` is the input's shape; the other keys are arguments of nn.Conv3d. The first case is the default.
# fmt: off
CASES: dict[str, dict[str, Any]] = {
    "x3d_res2": dict(input=(16, 54, 16, 56, 56), out_channels=54, groups=54, kernel_size=3, padding=1, bias=False),
    "x3d_down": dict(input=(16, 108, 16, 56, 56), out_channels=108, groups=108, kernel_size=3, stride=(1, 2, 2), padding=1, bias=False),
    "x3d_res4": dict(input=(16, 216, 16, 14, 14), out_channels=216, groups=216, kernel_size=3, padding=1, bias=False),
    "x3d_stem": dict(input=(16, 24, 16, 112, 112), out_channels=24, groups=24, kernel_size=(5, 1, 1), padding=(2, 0, 0), bias=False),
    "mednext_k5": dict(input=(2, 64, 64, 64, 64), out_channels=64, groups=64, kernel_size=5, padding=2),
    "uxnet_k7": dict(input=(2, 48, 48, 48, 48), out_channels=48, groups=48, kernel_size=7, padding=3),
    "multiplier": dict(input=(4, 32, 32, 64, 64), out_channels=64, groups=32, kernel_size=3, padding=2, dilation=2),
}

CHECK_CASES: dict[str, dict[str, Any]] = {
    "every_axis_differs": dict(input=(2, 3, 7, 10, 13), out_channels=6, groups=3, kernel_size=(2, 3, 5), stride=(1, 2, 3), padding=(0, 1, 4), dilation=(3, 1, 2)),
    "no_batch_axis": dict(input=(4, 5, 6, 7), out_channels=4, groups=4, kernel_size=3, padding=1),
    "empty_batch": dict(input=(0, 2, 4, 4, 4), out_channels=2, groups=2, kernel_size=3, padding=1),
    "stride_skips_input": dict(input=(2, 8, 4, 17, 17), out_channels=8, groups=8, kernel_size=3, stride=(1, 8, 8), padding=1),
    "long_weight_sum": dict(input=(8, 16, 16, 16, 16), out_channels=16, groups=16, kernel_size=1),
    "same_at_stride_2": dict(input=(2, 4, 5, 8, 12), out_channels=4, groups=4, kernel_size=3, stride=2, padding="same"),
}
# fmt: on

DTYPES = ("float32", "bfloat16")
LAYOUTS = ("channels_first", "channels_last")
BACKWARD = True
ALLOW_TF32 = False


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


def get_inputs(case: str = "x3d_res2") -> list[torch.Tensor]:
    return [torch.randn((CASES | CHECK_CASES)[case]["input"])]


def get_init_inputs(case: str = "x3d_res2") -> list[Any]:
    layer = (CASES | CHECK_CASES)[case]
    defaults = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "bias": True}
    optional = [layer.get(name, default) for name, default in defaults.items()]
    return [layer["input"][-4], layer["out_channels"], layer["kernel_size"], *optional]


def get_flops(case: str = "x3d_res2") -> int:
    """Two for each product whose tap lies inside the input."""
    shape = (CASES | CHECK_CASES)[case]["input"]
    layer = Model(*get_init_inputs(case), device="meta")
    flops = 2 * (shape[0] if len(shape) == 5 else 1) * layer.out_channels
    axes = zip(shape[-3:], layer.kernel_size, layer.stride, layer.dilation, layer.pairs(shape[-3:]), strict=True)
    for extent, size, stride, dilation, (before, after) in axes:
        starts = range(-before, extent + after - (size - 1) * dilation, stride)
        flops *= sum(0 <= start + k * dilation < extent for start in starts for k in range(size))
    return flops
