"""Builds and calls a model. The judge and the runners share this, so that both sides are treated alike."""

import contextlib
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from harness.problem.state import Registry

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Recipe:
    arguments: Sequence[Any]
    seed: int
    dtype: torch.dtype | None  # None leaves the model's own.
    channels_last: bool
    train: bool
    lazy: bool = False  # Whether the reference makes weights on its first call.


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


def build(
    factory: Callable[..., nn.Module],
    recipe: Recipe,
    device: torch.device,
    registry: Registry | None = None,
    example: Callable[[], list[Any]] | None = None,
) -> nn.Module:
    """Builds a model. One that makes its weights on its first call gets that call here, on the `example` arguments."""
    seed_everything(recipe.seed, device)
    with registry.watching() if registry else contextlib.nullcontext():
        model = factory(*tree_map_only(torch.Tensor, torch.clone, list(recipe.arguments)))
    if not isinstance(model, nn.Module):
        raise TypeError(f"{type(model).__name__} is not a torch.nn.Module")
    if registry:
        registry.name(model)
    _place(model, recipe, device)
    if example and (recipe.lazy or any(map(nn.parameter.is_lazy, model.parameters()))):
        arguments = tree_map_only(torch.Tensor, torch.clone, example())
        seed_everything(recipe.seed + 1, device)
        with torch.no_grad():
            model(*arguments)
        _place(model, recipe, device)
    return model


def _place(model: nn.Module, recipe: Recipe, device: torch.device) -> None:
    model.to(device)
    if recipe.dtype or recipe.channels_last:
        model._apply(lambda t: convert(t, device, recipe.dtype, recipe.channels_last and not nn.parameter.is_lazy(t)))
    model.train(recipe.train)


def flatten(output: Any) -> list[Any]:
    """Returns the leaves of a model's result without its Nones. Those of a dict come in the order of its keys."""
    if isinstance(output, dict):
        output = [output[key] for key in sorted(output, key=str)]
    if isinstance(output, list | tuple):
        return [leaf for item in output for leaf in flatten(item)]
    return [] if output is None else [output]


def keys(output: Any, path: str = "") -> list[str]:
    """Lists the keys of the dicts in a model's result, in the order of `flatten`, each with the keys above it."""
    if isinstance(output, dict):
        paths = {key: f"{path}[{key!r}]" for key in sorted(output, key=str)}
        return [each for key, inner in paths.items() for each in (inner, *keys(output[key], inner))]
    return [each for item in output for each in keys(item, path)] if isinstance(output, list | tuple) else []


def tensors_in(arguments: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]


def differentiable(
    arguments: list[Any], wanted: Sequence[int], written: Sequence[int]
) -> tuple[list[Any], list[torch.Tensor]]:
    """Returns the arguments for a forward pass, and the `wanted` input tensors, which now require gradients.

    Autograd forbids writing to a leaf, so the inputs that are `written` are replaced by copies.
    """
    tensors = tensors_in(arguments)
    leaves = [tensors[index].requires_grad_() for index in wanted]
    with torch.enable_grad():
        copies = {id(tensors[index]): tensors[index].clone() for index in written}
    return tree_map_only(torch.Tensor, lambda tensor: copies.get(id(tensor), tensor), arguments), leaves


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
