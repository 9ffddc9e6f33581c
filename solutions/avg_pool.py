"""Average pooling in three dimensions: checks the arguments, and runs each pass."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from solutions import library, tensors
from solutions.kernel import Kernel, Layout
from solutions.pool import plans
from solutions.stencil.geometry import Role
from solutions.stencil.run import Family
from solutions.windows import Sizes, per_axis, pooling_windows

_FAMILY = Family(plans.choose, pooling=True)
_NUMBERS = "int[] kernel_size, int[] stride, int[] padding, bool ceil_mode, bool count_include_pad, int? divisor"
_windows = functools.lru_cache(maxsize=4096)(pooling_windows)


def _describe(x: torch.Tensor, *numbers: Any) -> Layout:
    tensors.check_alike(x)
    windows = pooling_windows(x.shape[2:], *numbers[:4])
    return tensors.dense_as((*x.shape[:2], *(window.out_extent for window in windows)), x)


def _kernel(role: Role, source: torch.Tensor, target: torch.Tensor, *numbers: Any) -> Kernel:
    windows = _windows((source if role == "forward" else target).shape[2:], *map(tuple, numbers[:3]), numbers[3])
    return _FAMILY.kernel(role, windows, source, target, plans.Counting(*numbers[4:]))


def _bind(y: torch.Tensor, x: torch.Tensor, *numbers: Any) -> library.Launch:
    return _kernel("forward", x, y, *numbers)


def _empty_gradient(dy: torch.Tensor, size: Sequence[int], channels_last: bool, *numbers: Any) -> torch.Tensor:
    return tensors.empty(tensors.dense(size, channels_last), dy)


def _gradient(dy: torch.Tensor, size: Sequence[int], channels_last: bool, *numbers: Any) -> torch.Tensor:
    dy, dx = tensors.in_layout(dy, channels_last), _empty_gradient(dy, size, channels_last)
    if size[0]:
        with tensors.on_device(dy):
            _kernel("input", dy, dx, *numbers)(dy, dx)
    return dx


def _save(ctx: Any, x: torch.Tensor, *numbers: Any) -> None:
    ctx.input, ctx.numbers = tensors.layout_of(x), numbers


def _derivative(ctx: Any, dy: torch.Tensor) -> list[torch.Tensor]:
    return [POOL_BACKWARD(dy, ctx.input.size, tensors.is_channels_last(ctx.input), *ctx.numbers)]


def _save_backward(ctx: Any, dy: torch.Tensor, size: Sequence[int], channels_last: bool, *numbers: Any) -> None:
    ctx.numbers = numbers


POOL = library.Forward("avg_pool3d", f"Tensor input, {_NUMBERS}", _describe, _bind)
POOL_BACKWARD = library.define(
    "avg_pool3d_backward",
    f"(Tensor grad, SymInt[] size, bool channels_last, {_NUMBERS}) -> Tensor",
    _gradient,
    _empty_gradient,
)
# Pooling is linear, so each pass is the other's derivative.
library.differentiate(POOL.operator, _save, _derivative)
library.differentiate(POOL_BACKWARD, _save_backward, lambda ctx, dx: [POOL.operator(dx, *ctx.numbers)])


def avg_pool3d(
    input: torch.Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`torch.nn.functional.avg_pool3d`. The output has the input's layout."""
    tensors.check_input(input, 3)
    if divisor_override is not None and not (isinstance(divisor_override, int) and 0 < abs(divisor_override) < 2**63):
        raise ValueError(f"divisor_override must be an integer other than 0, or None, but is {divisor_override!r}")
    kernel = per_axis("kernel_size", kernel_size, 3)
    stride = kernel if stride is None or stride in ((), []) else per_axis("stride", stride, 3)
    counting = bool(ceil_mode), bool(count_include_pad), divisor_override
    return POOL(out, input.dim() == 5, input, kernel, stride, per_axis("padding", padding, 3, least=0), *counting)


class AvgPool3d(nn.AvgPool3d):
    """`nn.AvgPool3d`, through `avg_pool3d`."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        geometry = self.kernel_size, self.stride, self.padding
        return avg_pool3d(input, *geometry, self.ceil_mode, self.count_include_pad, self.divisor_override)
