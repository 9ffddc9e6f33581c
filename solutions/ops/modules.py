"""The public modules. Each takes the arguments and parameters of its `torch.nn` layer."""

from typing import Any

import torch
from torch import nn

from solutions.geometry import Padding, Sizes, checked_padding
from solutions.ops import functions
from solutions.runtime import torch_private


class AnyPadding(torch_private.ConvNd):
    """Takes the arguments of the torch.nn layer that follows it among a class's bases, and every form of padding."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        *arguments: Any,
        **keywords: Any,
    ) -> None:
        layer: Any = super()
        layer.__init__(in_channels, out_channels, kernel_size, stride, 0, *arguments, **keywords)
        if self.padding_mode != "zeros":
            raise ValueError(f"padding_mode must be 'zeros', but is {self.padding_mode!r}")
        checked_padding(padding, len(self.kernel_size))
        self.padding = (padding,) * len(self.kernel_size) if isinstance(padding, int) else padding  # type: ignore[assignment]


class Conv2d(AnyPadding, nn.Conv2d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return functions.conv2d(input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class Conv3d(AnyPadding, nn.Conv3d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return functions.conv3d(input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class _Depthwise(AnyPadding):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if self.groups != self.in_channels:
            raise ValueError(f"groups must equal in_channels ({self.in_channels}), but is {self.groups}")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        axes = len(self.kernel_size)
        if input.dim() > axes and input.shape[-axes - 1] != self.in_channels:
            raise ValueError(f"input of shape {tuple(input.shape)} must have {self.in_channels} channels")
        convolve = functions.depthwise_conv2d if axes == 2 else functions.depthwise_conv3d
        return convolve(input, self.weight, self.bias, self.stride, self.padding, self.dilation)


class DepthwiseConv2d(_Depthwise, nn.Conv2d):
    """An `nn.Conv2d` with `groups == in_channels` that runs `depthwise_conv2d`."""


class DepthwiseConv3d(_Depthwise, nn.Conv3d):
    """An `nn.Conv3d` with `groups == in_channels` that runs `depthwise_conv3d`."""


class ConvTranspose3d(nn.ConvTranspose3d):
    def forward(self, input: torch.Tensor, output_size: list[int] | None = None) -> torch.Tensor:
        functions.check_input(input, 3)
        padding: Any = self.padding
        stride, kernel, dilation = self.stride, self.kernel_size, self.dilation
        extra = torch_private.output_padding(self, input, output_size, stride, padding, kernel, 3, dilation)
        return functions.conv_transpose3d(input, self.weight, self.bias, stride, padding, extra, self.groups, dilation)


class AvgPool3d(nn.AvgPool3d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        geometry = self.kernel_size, self.stride, self.padding
        return functions.avg_pool3d(input, *geometry, self.ceil_mode, self.count_include_pad, self.divisor_override)
