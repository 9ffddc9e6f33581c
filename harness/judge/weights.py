"""Matches a solution's weights to the reference's, and draws new ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Sharing:
    method: str  # "name", "order", "seed", or "none" where the reference has no weights.
    names: dict[str, str]  # The solution's name for each of the reference's tensors that it has.


def match(reference: Sequence[Sequence[Any]], solution: Sequence[Sequence[Any]]) -> Sharing:
    """Takes two manifests. Tensors pair up by name, and the rest in their order among those of one shape."""
    if not reference:
        return Sharing("none", {})
    shapes = {name: shape for name, shape, _ in solution}
    names = {name: name for name, shape, _ in reference if shapes.get(name) == shape}
    method = "name"
    for name, shape, is_parameter in reference:
        if name in names:
            continue
        free = [other for other, size, kind in solution if (size, kind) == (shape, is_parameter)]
        free = [other for other in free if other not in names.values()]
        if free:
            names[name], method = free[0], "order"
        elif is_parameter:
            return Sharing("seed", {})
    return Sharing(method, names)


@torch.no_grad()
def move_constants(model: nn.Module, names: Sequence[str]) -> None:
    """Redraws what starts as one value, such as a norm's ones and zeros, keeping its sign. Masks and filters stay."""
    state = model.state_dict(keep_vars=True)
    for tensor in {id(state[name]): state[name] for name in names}.values():
        if tensor.is_floating_point() and tensor.numel() and bool((tensor == tensor.flatten()[0]).all()):
            noise = torch.rand_like(tensor) - 0.5
            tensor.copy_(torch.where(tensor == 0, noise, tensor * (1 + noise)))
