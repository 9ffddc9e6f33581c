"""What depthwise and dense convolutions share: their arguments, and the way to five dimensions and back."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from solutions.windows import Padding, Sizes, Window, checked_padding, convolution_windows, per_axis

_windows = functools.lru_cache(maxsize=4096)(convolution_windows)


def apply(
    run: Callable[..., torch.Tensor],
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    geometry: tuple[Sizes, Padding, Sizes],
) -> torch.Tensor:
    """Calls `run(x, weight, bias, windows)` on a batch of volumes. `geometry` is stride, padding and dilation."""
    axes, (stride, padding, dilation) = weight.dim() - 2, geometry
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have {len(weight)} elements, one a filter, but has shape {tuple(bias.shape)}")
    stride, dilation = per_axis("stride", stride, axes), per_axis("dilation", dilation, axes)
    windows = _windows(x.shape[-axes:], weight.shape[2:], stride, checked_padding(padding, axes), dilation)
    batched = x.dim() == axes + 2
    x = x if batched else x[None]
    if axes == 2:
        y = run(x.unsqueeze(2), weight.unsqueeze(2), bias, (Window(), *windows)).squeeze(2)
    else:
        y = run(x, weight, bias, windows)
    return y if batched else y[0]


class AnyPadding(nn.modules.conv._ConvNd):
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
