"""Gives a convolution module every form of padding. The modes other than zeros are a padded copy."""

from collections.abc import Sequence
from typing import Any

import torch

from solutions.geometry import Padding, Sizes, checked_padding, is_channels_last, paddings_of, per_axis
from solutions.ops.checks import check_input, check_tensor
from solutions.runtime import torch_private

MODES = ("zeros", "reflect", "replicate", "circular")


def _borders(x: torch.Tensor, axis: int, before: int, after: int, mode: str) -> list[torch.Tensor]:
    extent = x.shape[axis]
    if mode == "replicate":
        sizes = ([count if each == axis else -1 for each in range(x.dim())] for count in (before, after))
        return [x.narrow(axis, at, 1).expand(size) for at, size in zip((0, extent - 1), sizes, strict=True)]
    if max(before, after) > extent - (mode == "reflect"):
        raise ValueError(f"padding {(before, after)} is too wide for padding_mode {mode!r} on an axis of size {extent}")
    if mode == "reflect":
        return [x.narrow(axis, 1, before).flip(axis), x.narrow(axis, extent - 1 - after, after).flip(axis)]
    return [x.narrow(axis, extent - before, before), x.narrow(axis, 0, after)]


def padded(x: torch.Tensor, paddings: Sequence[tuple[int, int]], mode: str) -> torch.Tensor:
    """Pads the last axes, and keeps the layout. On a GPU, the gradients of PyTorch's own `pad` do not repeat."""
    if x.dim() == len(paddings) + 1:
        return padded(x[None], paddings, mode)[0]
    last = is_channels_last(x)
    x = x.movedim(1, -1) if last else x
    for axis, (before, after) in enumerate(paddings, 1 if last else 2):
        if before or after:
            head, tail = _borders(x, axis, before, after, mode)
            x = torch.cat([head, x, tail], axis)
    return x.movedim(-1, 1) if last else x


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
        checked_padding(padding, len(self.kernel_size))
        self.padding = (padding,) * len(self.kernel_size) if isinstance(padding, int) else padding  # type: ignore[assignment]

    def _operands(self, input: torch.Tensor) -> tuple[Any, Any, Any, Any, Any, Any]:
        """Returns a convolution's arguments, up to its dilation."""
        if self.padding_mode == "zeros":
            return input, self.weight, self.bias, self.stride, self.padding, self.dilation
        if self.padding_mode not in MODES:
            raise ValueError(f"padding_mode must be one of {', '.join(MODES)}, but is {self.padding_mode!r}")
        check_tensor("input", input)
        check_input(input, axes := len(self.kernel_size))
        stride, dilation = per_axis("stride", self.stride, axes), per_axis("dilation", self.dilation, axes)
        pairs = paddings_of(
            input.shape[-axes:], self.kernel_size, stride, checked_padding(self.padding, axes), dilation
        )
        return padded(input, pairs, self.padding_mode), self.weight, self.bias, stride, 0, dilation
