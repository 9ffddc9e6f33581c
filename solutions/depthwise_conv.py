"""Depthwise convolution in two and three dimensions: checks the arguments, and runs each pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from solutions import convolution, library, tensors
from solutions.depthwise import box
from solutions.depthwise.plans import STENCILS
from solutions.kernel import Layout
from solutions.windows import Padding, Sizes

# The axes of each format, in the order that makes [C, M, kH, kW].
WEIGHT_FORMATS = {"hwcm": (2, 3, 0, 1), "mchw": (1, 0, 2, 3), "mhwc": (3, 0, 1, 2)}


def describe(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *geometry: Any) -> Layout:
    tensors.check_alike(x, weight=weight, bias=bias)
    if weight.dim() != x.dim() or weight.shape[1] != 1 or 0 in weight.shape or weight.shape[0] % x.shape[1]:
        raise ValueError(
            f"weight must have shape [a multiple of the input's {x.shape[1]} channels, 1, {x.dim() - 2} kernel sizes], "
            f"but has {tuple(weight.shape)}"
        )
    return convolution.describe(x, weight, bias, *geometry)


def _bind(y: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: Any, *geometry: Any) -> library.Launch:
    kernel = STENCILS.kernel("forward", convolution.windows(x, weight, *geometry), x, y)
    return lambda x, weight, bias, y: kernel(x, weight.contiguous(), tensors.contiguous(bias), y)


def _bind_backward(
    dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, wanted: Sequence[bool], *geometry: Any
) -> convolution.Backward:
    windows, last = convolution.windows(x, weight, *geometry), tensors.is_channels_last(tensors.layout_of(x))
    allocate = convolution.empty_gradients(x, weight, dy.shape[1], wanted)
    source, dx = tensors.in_layout(dy, last), allocate(x.new_empty(0, device="meta"))[0]
    dx_too, copies = dx is not None and x.is_contiguous() and dx.stride() == x.stride(), source is not dy
    for_weight = STENCILS.kernel("weight", windows, x, source, *wanted[1:], dx_too) if any(wanted[1:]) else None
    joint = for_weight is not None and for_weight.plan.file == box.GRADIENTS
    for_input = None if dx is None or joint else STENCILS.kernel("input", windows, source, dx)

    def backward(dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> convolution.Gradients:
        dy = tensors.in_layout(dy, last) if copies else dy
        gradients = dx, dweight, dbias = allocate(x)
        if for_weight:
            for_weight(x, dy, dweight, dbias, *((weight.contiguous(), dx) if joint else ()))
        if for_input:
            for_input(dy, weight.contiguous(), None, dx)
        return gradients

    return backward


DEPTHWISE = convolution.Convolution("depthwise_conv", convolution.GEOMETRY, describe, _bind, _bind_backward)


def _convolve(axes: int, out: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any, *geometry: Any) -> torch.Tensor:
    tensors.check_input(x, axes)
    return DEPTHWISE(out, x.dim() == axes + 2, x, weight, bias, *convolution.geometry(axes, *geometry))


def depthwise_conv3d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`torch.nn.functional.conv3d` with one group a channel. The output has the input's layout.

    `padding` is "valid", "same" (at any stride, with the odd element at the end), one number, or a number or a pair
    (before, after) for each axis.
    """
    return _convolve(3, out, input, weight, bias, stride, padding, dilation)


def depthwise_conv2d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    weight_format: str = "torch",
    out: torch.Tensor | None = None,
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
    return _convolve(2, out, input, weight, bias, stride, padding, dilation)


class _Depthwise(convolution.AnyPadding):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if self.groups != self.in_channels:
            raise ValueError(f"groups must equal in_channels ({self.in_channels}), but is {self.groups}")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        axes = len(self.kernel_size)
        if input.dim() > axes and input.shape[-axes - 1] != self.in_channels:
            raise ValueError(f"input of shape {tuple(input.shape)} must have {self.in_channels} channels")
        return _convolve(axes, None, input, self.weight, self.bias, self.stride, self.padding, self.dilation)


class DepthwiseConv2d(_Depthwise, nn.Conv2d):
    """`nn.Conv2d` with `groups == in_channels`, through `depthwise_conv2d`."""


class DepthwiseConv3d(_Depthwise, nn.Conv3d):
    """`nn.Conv3d` with `groups == in_channels`, through `depthwise_conv3d`."""
