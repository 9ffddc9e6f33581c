"""The type and the layout in which PyTorch would run a layer's call."""

from typing import Any, NamedTuple

import torch

from solutions.geometry import Arguments, is_channels_last, last_format
from solutions.ops.library import is_autocast


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """Returns None where autocast is off, and on a device that we do not serve, which may not have it."""
    kind = "cuda" if tensor.is_cuda else tensor.device.type
    return torch.get_autocast_dtype(kind) if kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind) else None


def dtype_of(arguments: Arguments, tensor: torch.Tensor) -> torch.dtype:
    """Returns the type in which the layer takes this operand."""
    lower = autocast_dtype(tensor) if arguments.kind != "pool" and is_autocast(tensor) else None
    return tensor.dtype if lower is None else lower


class Form(NamedTuple):
    """What a call's operands must become."""

    dtype: torch.dtype  # Autocast's, if that is on.
    reorders: bool  # As in PyTorch, weights can make the input channels last.

    def input(self, x: torch.Tensor) -> torch.Tensor:
        x = x.to(dtype=self.dtype)
        return x.contiguous(memory_format=last_format(x)) if self.reorders else x

    def operands(self, x: torch.Tensor, weight: Any, bias: Any) -> list[Any]:
        return [self.input(x), *[None if t is None else t.to(dtype=self.dtype) for t in (weight, bias)]]


def _asks_for_channels_last(arguments: Arguments, weight: torch.Tensor) -> bool:
    """With one tap, only the strides of the axes of one element tell."""
    return is_channels_last(weight) or (arguments.kind == "pointwise" and weight.stride(1) == 1 < weight.stride(-1))


def form_of(arguments: Arguments, x: torch.Tensor, weight: Any) -> Form:
    reorders = weight is not None and _asks_for_channels_last(arguments, weight) and not is_channels_last(x)
    return Form(dtype_of(arguments, x), reorders)
