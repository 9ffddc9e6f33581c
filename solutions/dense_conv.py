"""Dense and grouped convolution in two and three dimensions, with any dilation."""

from typing import Any

import torch
from torch import nn

from solutions import convolution, library, tensors
from solutions.dense import passes
from solutions.kernel import Layout
from solutions.windows import Padding, Sizes, checked_groups


def _describe(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, groups: int, *geometry: Any) -> Layout:
    tensors.check_alike(x, weight=weight, bias=bias)
    if weight.dim() != x.dim() or 0 in weight.shape:
        raise ValueError(f"weight must have {x.dim()} dimensions and not be empty, but has shape {tuple(weight.shape)}")
    if groups < 1 or weight.shape[0] % groups:
        raise ValueError(f"groups must be a divisor of the weight's {len(weight)} filters, but is {groups!r}")
    if x.shape[1] != groups * weight.shape[1]:
        raise ValueError(
            f"input of shape {tuple(x.shape)} must have {groups * weight.shape[1]} channels, "
            f"for weight of shape {tuple(weight.shape)} and groups={groups}"
        )
    return convolution.describe(x, weight, bias, *geometry)


def _passes(x: torch.Tensor, weight: torch.Tensor, groups: int, *geometry: Any) -> passes.Passes:
    return passes.Passes(convolution.windows(x, weight, *geometry), x.shape[0], groups, weight, transposed=False)


def _bind(y: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: Any, *numbers: Any) -> library.Launch:
    return _passes(x, weight, *numbers).convolver(x, y, to_big=False)


def _bind_backward(dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, wanted: Any, *numbers: Any) -> Any:
    return _passes(x, weight, *numbers).backward(dy, x, weight, wanted)


DENSE = convolution.Convolution("conv", f"int groups, {convolution.GEOMETRY}", _describe, _bind, _bind_backward)


def _convolve(axes: int, out: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any, groups: int, *rest: Any) -> Any:
    tensors.check_input(x, axes)
    geometry = convolution.geometry(axes, *rest)
    return DENSE(out, x.dim() == axes + 2, x, weight, bias, checked_groups(groups), *geometry)


def conv2d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`torch.nn.functional.conv2d`, with `padding` as in `depthwise_conv3d`. The output has the input's layout."""
    return _convolve(2, out, input, weight, bias, groups, stride, padding, dilation)


def conv3d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """As `conv2d`, in three dimensions."""
    return _convolve(3, out, input, weight, bias, groups, stride, padding, dilation)


class _Dense(convolution.AnyPadding):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        geometry = self.stride, self.padding, self.dilation
        return _convolve(len(self.kernel_size), None, input, self.weight, self.bias, self.groups, *geometry)


class Conv2d(_Dense, nn.Conv2d):
    """`nn.Conv2d`, through `conv2d`."""


class Conv3d(_Dense, nn.Conv3d):
    """`nn.Conv3d`, through `conv3d`."""
