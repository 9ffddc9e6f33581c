"""The call cache: it keeps what it took to launch a call, for the next one like it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from solutions.runtime import torch_private

MOST_CALLS = 8192
CALLS: dict[tuple[Any, ...], Any] = {}
_HERE = contextlib.nullcontext()

Bound = TypeVar("Bound")


def bound(bind: Callable[[Any, Any], Bound], tensors: Sequence[torch.Tensor | None], values: Sequence[Any]) -> Bound:
    """Returns `bind(tensors, values)`, which may depend on the tensors' layouts and types but must not keep them."""
    key = (
        bind,
        torch_private.tf32_allowed(),
        *[None if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15) for t in tensors],
        *[tuple(each) if type(each) is list else each for each in values],
    )
    if (found := CALLS.get(key)) is None:
        if len(CALLS) >= MOST_CALLS:
            CALLS.clear()
        found = CALLS[key] = bind(tensors, values)
    return found


def on_device(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Makes the tensor's GPU the current one, at almost no cost if it is already."""
    elsewhere = (index := tensor.get_device()) >= 0 and index != torch_private.current_device()
    return torch.cuda.device(tensor.device) if elsewhere else _HERE
