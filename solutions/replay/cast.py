"""Autocast's conversions of a layer's parameters and of their gradients, which PyTorch launches one by one."""

import functools
from typing import Any

import torch

from solutions import tensors
from solutions.kernel import Kernel, Layout, Plan
from solutions.machine import machine_of

_HALVES = (torch.float16, torch.bfloat16)


def plan(half: torch.dtype, widen: bool, first: int, second: int = 0) -> Plan:
    return Plan("replay/cast.cu", half, {"kWiden": widen}, {"first": first, "second": second})


@functools.lru_cache(maxsize=4096)
def _kernel(device: torch.device, *arguments: Any) -> Kernel:
    unused = Layout((0,) * 5, (0,) * 5)
    return Kernel(plan(*arguments), unused, unused, machine_of(device))


def _is_flat(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and tensor.is_contiguous(memory_format=tensors.weight_format(tensor))


def cast(weight: Any, bias: Any, dtype: torch.dtype) -> list[Any]:
    """Either may be None. Autograd does not see it."""
    given = [each for each in (weight, bias) if each is not None]
    types = {dtype, *(each.dtype for each in given)}
    half = next((each for each in _HALVES if types == {each, torch.float32}), None)
    if half is None or not all(each.dtype != dtype and _is_flat(each) for each in given):
        return [None if each is None else each.to(dtype) for each in (weight, bias)]
    made = [None if t is None else t.new_empty_strided(t.shape, t.stride(), dtype=dtype) for t in (weight, bias)]
    counts = [each.numel() for each in given]
    pairs: list[Any] = [
        tensor for pair in zip((weight, bias), made, strict=True) if pair[0] is not None for tensor in pair
    ]
    pairs += [None] * (4 - len(pairs))
    with tensors.on_device(given[0]):
        _kernel(given[0].device, half, dtype != half, *counts)(*pairs)
    return made
