"""Calls a model for the sake of the builds that this sets off."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from harness.problem import models
from harness.runner import baselines
from harness.runner.requests import ExampleCall, Precompile


def _call(example: ExampleCall, factory: Any, baseline: str | None, device: torch.device) -> None:
    def zeros(like: torch.Tensor) -> torch.Tensor:
        tensor = torch.zeros_like(like, device=device)
        tensor = models.convert(tensor, device, example.recipe.dtype, example.recipe.channels_last)
        return tensor.requires_grad_(example.backward and tensor.is_floating_point())

    model = models.build(factory, example.recipe, device)
    arguments = tree_map_only(torch.Tensor, zeros, example.arguments)
    with torch.set_grad_enabled(example.backward):
        outputs = models.flatten(baselines.callable_of(model, baseline)(*arguments))
    leaves = [leaf for leaf in (*tree_leaves(arguments), *model.parameters()) if isinstance(leaf, torch.Tensor)]
    models.gradients(outputs, [torch.zeros_like(output) for output in outputs], leaves)


class _Late(BaseException):
    """Interrupts a call. It is no Exception, because a compiler would catch that and go on."""


@contextlib.contextmanager
def _limit(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _Late

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def precompile(request: Precompile, factory: Any, baseline: str | None, device: torch.device) -> list[int]:
    """Calls the model on each example, and returns the indices of those that ran out of time."""
    torch.backends.cudnn.allow_tf32 = request.tf32
    torch.backends.cudnn.benchmark = False  # Its choices die with this process.
    late = []
    for index, example in enumerate(request.examples):
        try:
            with contextlib.suppress(Exception), _limit(request.seconds):
                _call(example, factory, baseline, device)
        except _Late:
            late.append(index)
        torch.cuda.empty_cache()
    return late
