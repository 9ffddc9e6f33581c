"""The public modules. Each takes the arguments and parameters of its `torch.nn` layer."""

from collections.abc import Sized
from typing import Any, SupportsIndex

import torch
from torch import nn

from solutions.ops import functions, pool_functions
from solutions.ops.checks import check_input
from solutions.ops.padding import AnyPadding
from solutions.runtime import torch_private


class Conv1d(AnyPadding, nn.Conv1d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return functions.conv1d(*self._operands(input), self.groups)


class Conv2d(AnyPadding, nn.Conv2d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return functions.conv2d(*self._operands(input), self.groups)


class Conv3d(AnyPadding, nn.Conv3d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return functions.conv3d(*self._operands(input), self.groups)


class _Depthwise(AnyPadding):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if self.groups != self.in_channels:
            raise ValueError(f"groups must equal in_channels ({self.in_channels}), but is {self.groups}")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        check_input(input, axes := len(self.kernel_size))
        if input.shape[-axes - 1] != self.in_channels:
            raise ValueError(f"input of shape {tuple(input.shape)} must have {self.in_channels} channels")
        convolve = functions.depthwise_conv2d if axes == 2 else functions.depthwise_conv3d
        return convolve(*self._operands(input))


class DepthwiseConv2d(_Depthwise, nn.Conv2d):
    """An `nn.Conv2d` with `groups == in_channels` that runs `depthwise_conv2d`."""


class DepthwiseConv3d(_Depthwise, nn.Conv3d):
    """An `nn.Conv3d` with `groups == in_channels` that runs `depthwise_conv3d`."""


def _transposed_operands(layer: Any, input: torch.Tensor, output_size: list[int] | None) -> tuple[Any, ...]:
    stride, padding, kernel, dilation = layer.stride, layer.padding, layer.kernel_size, layer.dilation
    check_input(input, len(kernel))
    if output_size is not None and not (
        isinstance(output_size, Sized) and all(isinstance(n, SupportsIndex) for n in output_size)
    ):
        raise ValueError(f"output_size must be a list of integers, but is {output_size!r}")
    extra = torch_private.output_padding(layer, input, output_size, stride, padding, kernel, len(kernel), dilation)
    return input, layer.weight, layer.bias, stride, padding, extra, layer.groups, dilation


class ConvTranspose1d(nn.ConvTranspose1d):
    def forward(self, input: torch.Tensor, output_size: list[int] | None = None) -> torch.Tensor:
        return functions.conv_transpose1d(*_transposed_operands(self, input, output_size))


class ConvTranspose2d(nn.ConvTranspose2d):
    def forward(self, input: torch.Tensor, output_size: list[int] | None = None) -> torch.Tensor:
        return functions.conv_transpose2d(*_transposed_operands(self, input, output_size))


class ConvTranspose3d(nn.ConvTranspose3d):
    def forward(self, input: torch.Tensor, output_size: list[int] | None = None) -> torch.Tensor:
        return functions.conv_transpose3d(*_transposed_operands(self, input, output_size))


def _averaging(layer: Any) -> tuple[Any, Any, Any, bool, bool]:
    return layer.kernel_size, layer.stride, layer.padding, layer.ceil_mode, layer.count_include_pad


def _choosing(layer: Any) -> tuple[Any, ...]:
    return layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode, layer.return_indices


class AvgPool1d(nn.AvgPool1d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return pool_functions.avg_pool1d(input, *_averaging(self))


class AvgPool2d(nn.AvgPool2d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return pool_functions.avg_pool2d(input, *_averaging(self), self.divisor_override)


class AvgPool3d(nn.AvgPool3d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return pool_functions.avg_pool3d(input, *_averaging(self), self.divisor_override)


class AdaptiveAvgPool1d(nn.AdaptiveAvgPool1d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return pool_functions.adaptive_avg_pool1d(input, self.output_size)


class AdaptiveAvgPool2d(nn.AdaptiveAvgPool2d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return pool_functions.adaptive_avg_pool2d(input, self.output_size)


class AdaptiveAvgPool3d(nn.AdaptiveAvgPool3d):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return pool_functions.adaptive_avg_pool3d(input, self.output_size)


class MaxPool1d(nn.MaxPool1d):
    def forward(self, input: torch.Tensor) -> Any:
        return pool_functions.max_pool1d(input, *_choosing(self))


class MaxPool2d(nn.MaxPool2d):
    def forward(self, input: torch.Tensor) -> Any:
        return pool_functions.max_pool2d(input, *_choosing(self))


class MaxPool3d(nn.MaxPool3d):
    def forward(self, input: torch.Tensor) -> Any:
        return pool_functions.max_pool3d(input, *_choosing(self))
