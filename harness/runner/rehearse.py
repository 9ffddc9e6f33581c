"""Calls a model for the sake of the builds that this sets off."""

import contextlib
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from harness import models
from harness.runner import baselines
from harness.runner.requests import Rehearse, Scene


def _play(scene: Scene, factory: Any, baseline: str | None, device: torch.device) -> None:
    def zeros(like: torch.Tensor) -> torch.Tensor:
        tensor = torch.zeros_like(like, device=device)
        tensor = models.convert(tensor, device, scene.recipe.dtype, scene.recipe.channels_last)
        return tensor.requires_grad_(scene.backward and tensor.is_floating_point())

    model = models.build(factory, scene.recipe, device)
    arguments = tree_map_only(torch.Tensor, zeros, scene.arguments)
    with torch.set_grad_enabled(scene.backward):
        outputs = models.flatten(baselines.callable_of(model, baseline)(*arguments))
    leaves = [leaf for leaf in (*tree_leaves(arguments), *model.parameters()) if isinstance(leaf, torch.Tensor)]
    models.gradients(outputs, [torch.zeros_like(output) for output in outputs], leaves)


def rehearse(request: Rehearse, factory: Any, baseline: str | None, device: torch.device) -> None:
    torch.backends.cudnn.allow_tf32 = request.tf32
    torch.backends.cudnn.benchmark = False  # Its choices die with this process.
    for scene in request.scenes:
        with contextlib.suppress(Exception):
            _play(scene, factory, baseline, device)
        torch.cuda.empty_cache()
