"""Says which tensors an exported model takes, and holds a call to that. AOTInductor's code checks none of it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch


class Open(NamedTuple):
    """A size that is `scale * symbol + shift`, with the symbol from `low` to `high`."""

    symbol: str
    scale: int
    shift: int
    low: int
    high: int


class Input(NamedTuple):
    name: str
    dtype: str
    device: str  # Its type.
    sizes: Sequence[int | Open]
    order: list[int]  # Of its dimensions in memory, the outermost first.

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Input":
        return cls(**{**stored, "sizes": [each if isinstance(each, int) else Open(*each) for each in stored["sizes"]]})

    def _check_size(self, dim: int, size: int, symbols: dict[str, tuple[int, str]]) -> None:
        wanted, where = self.sizes[dim], f"dimension {dim} of {self.name}"
        if isinstance(wanted, int):
            if size != wanted:
                raise ValueError(f"{where} is {size}, but was exported as {wanted}: open it in dynamic_shapes")
            return
        value, rest = divmod(size - wanted.shift, wanted.scale)
        if rest or not wanted.low <= value <= wanted.high:
            low, high = (wanted.scale * end + wanted.shift for end in (wanted.low, wanted.high))
            span = f"{low} to {high}" + f" in steps of {wanted.scale}" * (wanted.scale > 1)
            raise ValueError(f"{where} is {size}, but was exported for {span}: export again with a wider range")
        if (first := symbols.setdefault(wanted.symbol, (value, where)))[0] != value:
            raise ValueError(f"{where} is {size}, but was exported to follow {first[1]}, with which it does not agree")

    def fitted(self, x: Any, device: torch.device, symbols: dict[str, tuple[int, str]]) -> torch.Tensor:
        """Returns the tensor, or a copy in the exported layout. `symbols` holds those that other inputs have set."""
        device = device if self.device == device.type else torch.device(self.device)
        if not torch.is_tensor(x):
            raise TypeError(f"{self.name} must be a tensor, but is {type(x).__name__}")
        if (str(x.dtype), x.device, x.dim()) != (self.dtype, device, len(self.sizes)):
            raise ValueError(
                f"{self.name} must be {self.dtype} on {device} with {len(self.sizes)} dimensions, as it was exported, "
                f"but is {x.dtype} on {x.device} with {x.dim()}"
            )
        for dim, size in enumerate(x.shape):
            self._check_size(dim, size, symbols)
        return in_order(x, self.order)


def in_order(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    """Returns the tensor if it is dense in this order and aligned, and otherwise such a copy."""
    plain = type(x) is torch.Tensor and not (x.is_neg() or x.is_conj() or x.data_ptr() % 16)
    if plain and x.permute(order).is_contiguous():
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x.detach())
