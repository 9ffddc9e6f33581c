"""The public functions for pooling. Each checks its arguments, and calls an operator that keeps the input's layout."""

from collections.abc import Sequence
from typing import Any

import torch

from solutions.geometry import Arguments, Sizes, per_axis
from solutions.geometry.arguments import checked_divisor, checked_flag, checked_output_size
from solutions.ops.checks import check_input
from solutions.ops.max_pooling import MAX_POOL
from solutions.ops.pooling import ADAPTIVE_POOL, POOL

OutputSize = int | Sequence[int | None] | None
Windows = tuple[int, Sizes, Sizes | None, Sizes]  # The number of axes, and the size, stride and padding.


def _windows(input: torch.Tensor, axes: int, size: Sizes, stride: Sizes | None, padding: Sizes) -> tuple[Any, Any, Any]:
    check_input(input, axes)
    kernel = per_axis("kernel_size", size, axes)
    unset = stride is None or (isinstance(stride, tuple | list) and not stride)
    return kernel, kernel if unset else per_axis("stride", stride, axes), per_axis("padding", padding, axes, least=0)


def _average(
    input: torch.Tensor, given: Windows, ceil_mode: bool, with_padding: bool, divisor: int | None
) -> Arguments:
    windows = _windows(input, *given)
    flags = checked_flag("ceil_mode", ceil_mode), checked_flag("count_include_pad", with_padding)
    return Arguments("pool", *windows, (), (), 1, *flags, checked_divisor(divisor))


def _adaptive(input: torch.Tensor, axes: int, output_size: OutputSize) -> Arguments:
    check_input(input, axes)
    return Arguments("adaptive_pool", stride=(1,) * axes, output_size=checked_output_size(output_size, axes))


def _maximum(input: torch.Tensor, given: Windows, dilation: Sizes, ceil_mode: bool, indices: bool) -> Arguments:
    windows = _windows(input, *given)
    gaps, indices = per_axis("dilation", dilation, len(windows[0])), checked_flag("return_indices", indices)
    return Arguments("max_pool", *windows, gaps, (), 1, checked_flag("ceil_mode", ceil_mode), indices=indices)


def avg_pool1d(
    input: torch.Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Computes `torch.nn.functional.avg_pool1d`."""
    windows = 1, kernel_size, stride, padding
    return POOL.call(_average, (windows, ceil_mode, count_include_pad, None), out, input)


def avg_pool2d(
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
    """Computes `torch.nn.functional.avg_pool2d`."""
    windows = 2, kernel_size, stride, padding
    return POOL.call(_average, (windows, ceil_mode, count_include_pad, divisor_override), out, input)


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
    """Computes `torch.nn.functional.avg_pool3d`."""
    windows = 3, kernel_size, stride, padding
    return POOL.call(_average, (windows, ceil_mode, count_include_pad, divisor_override), out, input)


def adaptive_avg_pool1d(
    input: torch.Tensor, output_size: OutputSize, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Computes `torch.nn.functional.adaptive_avg_pool1d`."""
    return ADAPTIVE_POOL.call(_adaptive, (1, output_size), out, input)


def adaptive_avg_pool2d(
    input: torch.Tensor, output_size: OutputSize, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Computes `torch.nn.functional.adaptive_avg_pool2d`."""
    return ADAPTIVE_POOL.call(_adaptive, (2, output_size), out, input)


def adaptive_avg_pool3d(
    input: torch.Tensor, output_size: OutputSize, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Computes `torch.nn.functional.adaptive_avg_pool3d`."""
    return ADAPTIVE_POOL.call(_adaptive, (3, output_size), out, input)


def max_pool1d(
    input: torch.Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    out: torch.Tensor | None = None,
) -> Any:
    """Computes `torch.nn.functional.max_pool1d`. With `return_indices`, it returns the maxima and their indices."""
    windows = 1, kernel_size, stride, padding
    return MAX_POOL.call(_maximum, (windows, dilation, ceil_mode, return_indices), out, input)


def max_pool2d(
    input: torch.Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    out: torch.Tensor | None = None,
) -> Any:
    """Computes `torch.nn.functional.max_pool2d`. With `return_indices`, it returns the maxima and their indices."""
    windows = 2, kernel_size, stride, padding
    return MAX_POOL.call(_maximum, (windows, dilation, ceil_mode, return_indices), out, input)


def max_pool3d(
    input: torch.Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    out: torch.Tensor | None = None,
) -> Any:
    """Computes `torch.nn.functional.max_pool3d`. With `return_indices`, it returns the maxima and their indices."""
    windows = 3, kernel_size, stride, padding
    return MAX_POOL.call(_maximum, (windows, dilation, ceil_mode, return_indices), out, input)
