"""Dense and grouped convolution in two and three dimensions, with any dilation."""

import functools
from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable

from solutions import convolution, tensors
from solutions.dense import passes
from solutions.windows import Padding, Sizes


def _forward(groups: int, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, windows: Any) -> Any:
    channels_last = tensors.is_channels_last(tensors.layout_of(x))
    y = tensors.empty(tensors.dense((len(x), len(weight), *(w.out_extent for w in windows)), channels_last), x)
    if len(x):
        with tensors.on_device(x):
            layer = passes.Passes(windows, len(x), groups, weight, transposed=False)
            layer.convolve(x, bias, y, to_big=False)
    return y


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, groups: int, x: torch.Tensor, weight: torch.Tensor, bias: Any, windows: Any) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.layer = windows, groups, False
        return _forward(groups, x, weight, bias, windows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return None, *passes.gradients(x, weight, dy, ctx.layer, ctx.needs_input_grad[1:4]), None


def _convolve(axes: int, x: torch.Tensor, weight: torch.Tensor, bias: Any, geometry: Any, groups: int) -> torch.Tensor:
    tensors.check_input(x, axes)
    x, weight, bias = tensors.autocast(x, weight, bias)
    tensors.check_alike(x, weight=weight, bias=bias)
    if weight.dim() != axes + 2 or 0 in weight.shape:
        raise ValueError(
            f"weight must have {axes + 2} dimensions and not be empty, but has shape {tuple(weight.shape)}"
        )
    if not isinstance(groups, int) or groups < 1 or len(weight) % groups:
        raise ValueError(f"groups must be a divisor of the weight's {len(weight)} filters, but is {groups!r}")
    if x.shape[-axes - 1] != groups * weight.shape[1]:
        raise ValueError(
            f"input of shape {tuple(x.shape)} must have {groups * weight.shape[1]} channels, "
            f"for weight of shape {tuple(weight.shape)} and groups={groups}"
        )
    run = functools.partial(_Convolution.apply if torch.is_grad_enabled() else _forward, groups)
    return convolution.apply(run, x, weight, bias, geometry)


def conv2d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> torch.Tensor:
    """`torch.nn.functional.conv2d`, with `padding` as in `depthwise_conv3d`. The output has the input's layout."""
    return _convolve(2, input, weight, bias, (stride, padding, dilation), groups)


def conv3d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> torch.Tensor:
    """As `conv2d`, in three dimensions."""
    return _convolve(3, input, weight, bias, (stride, padding, dilation), groups)


class _Dense(convolution.AnyPadding):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        geometry = self.stride, self.padding, self.dilation
        return _convolve(len(self.kernel_size), input, self.weight, self.bias, geometry, self.groups)


class Conv2d(_Dense, nn.Conv2d):
    """`nn.Conv2d`, through `conv2d`."""


class Conv3d(_Dense, nn.Conv3d):
    """`nn.Conv3d`, through `conv3d`."""
