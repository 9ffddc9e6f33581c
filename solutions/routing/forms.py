"""The type and the layout in which PyTorch would run a layer's call."""

from typing import Any, NamedTuple

import torch

from solutions.geometry import POOLS, Arguments, is_channels_last, last_format
from solutions.ops.library import autocast_dtype, is_autocast


def dtype_of(arguments: Arguments, tensor: torch.Tensor) -> torch.dtype:
    """Returns the type in which the layer takes this operand."""
    lower = autocast_dtype(tensor) if arguments.kind not in POOLS and is_autocast(tensor) else None
    return tensor.dtype if lower is None else lower


class Form(NamedTuple):
    """What a call's operands must become."""

    dtype: torch.dtype  # Autocast's, if that is on.
    layout: torch.memory_format | None  # The one that the input is copied to, if any.
    border: tuple[Any, ...]

    def changes(self, x: torch.Tensor) -> bool:
        return x.dtype != self.dtype or self.layout is not None or bool(self.border)

    def input(self, x: torch.Tensor) -> torch.Tensor:
        x = torch.nn.functional.pad(x, self.border[1:], self.border[0]) if self.border else x
        x = x.to(dtype=self.dtype)
        return x if self.layout is None else x.contiguous(memory_format=self.layout)

    def operands(self, x: torch.Tensor, weight: Any, bias: Any) -> list[Any]:
        return [self.input(x), *[None if t is None else t.to(dtype=self.dtype) for t in (weight, bias)]]


def _asks_for_channels_last(arguments: Arguments, weight: torch.Tensor) -> bool:
    """With one tap, only the strides of the axes of one element tell."""
    return is_channels_last(weight) or (arguments.kind == "pointwise" and weight.stride(1) == 1 < weight.stride(-1))


def _layout(arguments: Arguments, x: torch.Tensor, weight: torch.Tensor) -> torch.memory_format | None:
    """As in PyTorch, a sequence is made contiguous, and weights can make an image or a volume channels last."""
    padded = bool(arguments.border)  # A padded copy may have either layout.
    if x.dim() == 3:
        return torch.contiguous_format if padded or not x.is_contiguous() else None
    reorders = _asks_for_channels_last(arguments, weight) and (padded or not is_channels_last(x))
    return last_format(x) if reorders else None


def form_of(arguments: Arguments, x: torch.Tensor, weight: Any) -> Form:
    return Form(dtype_of(arguments, x), None if weight is None else _layout(arguments, x, weight), arguments.border)
