"""The padding modes other than zeros, as a padded copy."""

from collections.abc import Sequence

import torch

from solutions.geometry import is_channels_last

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
