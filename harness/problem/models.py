"""Builds and calls a model. The judge and the runners share this, so that both sides are treated alike."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Recipe:
    arguments: Sequence[Any]
    seed: int
    dtype: torch.dtype | None  # None leaves the model's own.
    channels_last: bool
    train: bool


def seed_everything(seed: int, device: torch.device) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def convert(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype | None, channels_last: bool) -> torch.Tensor:
    tensor = tensor.to(device, dtype if dtype and tensor.is_floating_point() else tensor.dtype)
    if channels_last and tensor.dim() in _CHANNELS_LAST:
        return tensor.contiguous(memory_format=_CHANNELS_LAST[tensor.dim()])
    return tensor


def build(factory: Callable[..., nn.Module], recipe: Recipe, device: torch.device) -> nn.Module:
    seed_everything(recipe.seed, device)
    model = factory(*tree_map_only(torch.Tensor, torch.clone, list(recipe.arguments)))
    if not isinstance(model, nn.Module):
        raise TypeError(f"{type(model).__name__} is not a torch.nn.Module")
    model.to(device)
    if recipe.dtype or recipe.channels_last:
        model._apply(lambda tensor: convert(tensor, device, recipe.dtype, recipe.channels_last))
    model.train(recipe.train)
    return model


def flatten(output: Any) -> list[Any]:
    """Returns the leaves of a model's result without its Nones. Those of a dict come in the order of its keys."""
    if isinstance(output, dict):
        output = [output[key] for key in sorted(output, key=str)]
    if isinstance(output, list | tuple):
        return [leaf for item in output for leaf in flatten(item)]
    return [] if output is None else [output]


def gradients(
    outputs: Sequence[torch.Tensor], cotangents: Sequence[torch.Tensor | None], leaves: Sequence[torch.Tensor]
) -> list[torch.Tensor | None]:
    """Returns each leaf's gradient, or None where the outputs that have a cotangent do not depend on the leaf."""
    pairs = [(y, dy) for y, dy in zip(outputs, cotangents, strict=True) if dy is not None and y.requires_grad]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    if not pairs or not wanted:
        return [None] * len(leaves)
    found = iter(torch.autograd.grad([y for y, _ in pairs], wanted, [dy for _, dy in pairs], allow_unused=True))
    return [next(found) if leaf.requires_grad else None for leaf in leaves]


def manifest(model: nn.Module) -> list[tuple[str, list[int], bool]]:
    """Lists the name and shape of each tensor in the model's state, and whether it is a parameter."""
    state = model.state_dict(keep_vars=True).items()
    return [(name, list(t.shape), isinstance(t, nn.Parameter)) for name, t in state if isinstance(t, torch.Tensor)]
