"""Gives a constructor the reference's weights as it makes its own, so that it may go on to fold or pack them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from harness.device.shared import Buffer
from harness.problem.state import constant_of, extremes_of, is_plain
from harness.runner.requests import Given, Weight


def as_held(weight: Weight, buffer: Buffer, shape: torch.Size) -> torch.Tensor:
    """Returns one of the reference's tensors in the form in which a model holds it."""
    tensor = buffer.view(weight.slot)
    return (tensor.T if weight.transposed else tensor).reshape(shape)


def as_reference(weight: Weight, tensor: torch.Tensor) -> torch.Tensor:
    """Returns a model's tensor, or its gradient, in the form of the reference's."""
    tensor = tensor.T if weight.transposed else tensor
    shape = weight.slot.shape
    return tensor.reshape(shape) if tensor.shape != shape and tensor.numel() == math.prod(shape) else tensor


class Giving(TorchFunctionMode):
    """Writes each given tensor when it is made, and again after each call that initialises it."""

    def __init__(self, given: Mapping[int, Given], buffer: Buffer, dtype: torch.dtype | None) -> None:
        super().__init__()
        self._given, self._buffer, self._dtype = given, buffer, dtype
        self._watched: dict[int, tuple[torch.Tensor, Given]] = {}  # By the address of the tensor's memory.

    def on_new(self, serial: int, tensor: torch.Tensor) -> None:
        given = self._given.get(serial)
        if given and is_plain(tensor) and tensor.numel() == math.prod(given.weight.slot.shape):
            self._watched[tensor.data_ptr()] = tensor, given
            self._write(tensor, given)

    def _write(self, tensor: torch.Tensor, given: Given) -> None:
        if given.instead_of is None or constant_of(extremes_of(tensor, self._dtype)) == given.instead_of:
            tensor.data.copy_(as_held(given.weight, self._buffer, tensor.shape))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        first = next(iter([*args, *(kwargs or {}).values()]), None)
        writes = name.endswith("_") and not name.endswith("__")
        if writes and is_plain(first) and (watched := self._watched.get(first.data_ptr())):
            self._write(*watched)
        return result
