"""Depthwise convolution in two and three dimensions: checks the arguments, and runs each pass."""

from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable

from solutions import convolution, tensors
from solutions.depthwise.plans import STENCILS
from solutions.windows import Padding, Sizes

# The axes of each format, in the order that makes [C, M, kH, kW].
WEIGHT_FORMATS = {"hwcm": (2, 3, 0, 1), "mchw": (1, 0, 2, 3), "mhwc": (3, 0, 1, 2)}


def _forward(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, windows: Any) -> torch.Tensor:
    size = (len(x), len(weight), *(window.out_extent for window in windows))
    y = tensors.empty(tensors.dense(size, tensors.is_channels_last(tensors.layout_of(x))), x)
    if len(x):
        STENCILS.run(
            "forward", windows, (x, y), (x, weight.contiguous(), None if bias is None else bias.contiguous(), y)
        )
    return y


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, windows: Any) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.windows = windows
        return _forward(x, weight, bias, windows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_input, for_weight, for_bias, _ = ctx.needs_input_grad
        channels_last = tensors.is_channels_last(tensors.layout_of(x))
        dy = tensors.in_layout(dy, channels_last)
        make = x.new_empty if len(x) else x.new_zeros
        dx = tensors.empty(tensors.dense(x.shape, channels_last), x) if for_input else None
        dweight, dbias = make(weight.shape) if for_weight else None, make(len(weight)) if for_bias else None
        if len(x) and (for_weight or for_bias):
            STENCILS.run("weight", ctx.windows, (x, dy), (x, dy, dweight, dbias), for_weight, for_bias)
        if len(x) and dx is not None:
            STENCILS.run("input", ctx.windows, (dy, dx), (dy, weight.contiguous(), None, dx))
        return dx, dweight, dbias, None


def _convolve(axes: int, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *geometry: Any) -> Any:
    tensors.check_input(x, axes)
    x, weight, bias = tensors.autocast(x, weight, bias)
    tensors.check_alike(x, weight=weight, bias=bias)
    channels = x.shape[-axes - 1]
    if weight.dim() != axes + 2 or weight.shape[1] != 1 or 0 in weight.shape or len(weight) % channels:
        raise ValueError(
            f"weight must have shape [a multiple of the input's {channels} channels, 1, {axes} kernel sizes], "
            f"but has {tuple(weight.shape)}"
        )
    return convolution.apply(_Convolution.apply if torch.is_grad_enabled() else _forward, x, weight, bias, geometry)


def depthwise_conv3d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
) -> torch.Tensor:
    """`torch.nn.functional.conv3d` with one group a channel. The output has the input's layout.

    `padding` is "valid", "same" (at any stride, with the odd element at the end), one number, or a number or a pair
    (before, after) for each axis.
    """
    return _convolve(3, input, weight, bias, stride, padding, dilation)


def depthwise_conv2d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    weight_format: str = "torch",
) -> torch.Tensor:
    """As `depthwise_conv3d`, in two dimensions. The bias may also be a row or a column.

    For C channels and a multiplier M, `weight_format` is "torch" for [C * M, 1, kH, kW], "hwcm" for [kH, kW, C, M],
    "mchw" for [M, C, kH, kW], or "mhwc" for [M, kH, kW, C]. Gradients come back in the forms given.
    """
    if weight_format != "torch":
        if weight_format not in WEIGHT_FORMATS:
            known = ", ".join(["torch", *WEIGHT_FORMATS])
            raise ValueError(f"weight_format must be one of {known}, but is {weight_format!r}")
        tensors.check_input(input, 2)
        if weight.dim() != 4 or weight.shape[weight_format.index("c")] != input.shape[-3]:
            raise ValueError(
                f"weight of shape {tuple(weight.shape)} does not hold the input's {input.shape[-3]} channels "
                f"in weight_format {weight_format!r}"
            )
        weight = weight.permute(WEIGHT_FORMATS[weight_format]).flatten(0, 1).unsqueeze(1)
    if bias is not None and bias.dim() == 2 and 1 in bias.shape:
        bias = bias.flatten()
    return _convolve(2, input, weight, bias, stride, padding, dilation)


class _Depthwise(convolution.AnyPadding):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if self.groups != self.in_channels:
            raise ValueError(f"groups must equal in_channels ({self.in_channels}), but is {self.groups}")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        axes = len(self.kernel_size)
        if input.dim() > axes and input.shape[-axes - 1] != self.in_channels:
            raise ValueError(f"input of shape {tuple(input.shape)} must have {self.in_channels} channels")
        return _convolve(axes, input, self.weight, self.bias, self.stride, self.padding, self.dilation)


class DepthwiseConv2d(_Depthwise, nn.Conv2d):
    """`nn.Conv2d` with `groups == in_channels`, through `depthwise_conv2d`."""


class DepthwiseConv3d(_Depthwise, nn.Conv3d):
    """`nn.Conv3d` with `groups == in_channels`, through `depthwise_conv3d`."""
