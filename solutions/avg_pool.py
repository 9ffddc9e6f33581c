"""Average pooling in three dimensions: checks the arguments, and runs each pass."""

import functools
from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable

from solutions import tensors
from solutions.pool import plans
from solutions.stencil.run import Family
from solutions.windows import Sizes, per_axis, pooling_windows

_FAMILY = Family(plans.choose, pooling=True)
_windows = functools.lru_cache(maxsize=4096)(pooling_windows)


def _forward(x: torch.Tensor, windows: Any, counting: plans.Counting) -> torch.Tensor:
    size = (*x.shape[:2], *(window.out_extent for window in windows))
    y = tensors.empty(tensors.dense(size, tensors.is_channels_last(tensors.layout_of(x))), x)
    if len(x):
        _FAMILY.run("forward", windows, (x, y), (x, y), counting)
    return y


class _Pooling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, windows: Any, counting: plans.Counting) -> torch.Tensor:
        ctx.layer = x.shape, tensors.is_channels_last(tensors.layout_of(x)), windows, counting
        return _forward(x, windows, counting)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        size, channels_last, windows, counting = ctx.layer
        dy, dx = tensors.in_layout(dy, channels_last), tensors.empty(tensors.dense(size, channels_last), dy)
        if len(dx):
            _FAMILY.run("input", windows, (dy, dx), (dy, dx), counting)
        return dx, None, None


def avg_pool3d(
    input: torch.Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> torch.Tensor:
    """`torch.nn.functional.avg_pool3d`. The output has the input's layout."""
    tensors.check_input(input, 3)
    tensors.check_alike(input)
    if divisor_override is not None and not (isinstance(divisor_override, int) and 0 < abs(divisor_override) < 2**63):
        raise ValueError(f"divisor_override must be an integer other than 0, or None, but is {divisor_override!r}")
    kernel = per_axis("kernel_size", kernel_size, 3)
    stride = kernel if stride is None or stride in ((), []) else per_axis("stride", stride, 3)
    windows = _windows(input.shape[-3:], kernel, stride, per_axis("padding", padding, 3, least=0), bool(ceil_mode))
    counting = plans.Counting(bool(count_include_pad), divisor_override)
    run: Any = _Pooling.apply if torch.is_grad_enabled() else _forward
    return run(input, windows, counting) if input.dim() == 5 else run(input[None], windows, counting)[0]


class AvgPool3d(nn.AvgPool3d):
    """`nn.AvgPool3d`, through `avg_pool3d`."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        geometry = self.kernel_size, self.stride, self.padding
        return avg_pool3d(input, *geometry, self.ceil_mode, self.count_include_pad, self.divisor_override)
