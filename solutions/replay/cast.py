"""Autocast's conversions of a layer's parameters and of their gradients, which PyTorch launches one by one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from solutions.geometry import Machine, is_flat, machine_of
from solutions.runtime import Operands, Plan
from solutions.runtime.cache import bound
from solutions.runtime.kernel import Kernel


class Counts(NamedTuple):
    first: int
    second: int = 0


def plan(given: torch.dtype, wanted: torch.dtype, machine: Machine, counts: Counts) -> Plan:
    widens = wanted == torch.float32
    return Plan("replay/cast.cu", given if widens else wanted, machine, {"kWiden": widens}, counts)


def _bind(given: Sequence[torch.Tensor], wanted: Sequence[torch.dtype]) -> Kernel | None:
    pair = {given[0].dtype, *wanted}
    plain = all(each.dtype == given[0].dtype and each.numel() and is_flat(each) for each in given)
    if not plain or pair not in ({torch.float32, torch.float16}, {torch.float32, torch.bfloat16}):
        return None
    return Kernel(plan(given[0].dtype, wanted[0], machine_of(given[0].device), Counts(*(t.numel() for t in given))))


def cast(weight: Any, bias: Any, dtype: torch.dtype) -> list[Any]:
    """Converts the two tensors, either of which may be None. Autograd does not see it."""
    given = [each for each in (weight, bias) if each is not None]
    if not (given and (kernel := bound(_bind, given, [dtype]))):
        return [None if each is None else each.to(dtype) for each in (weight, bias)]
    made: list[Any] = [
        None if t is None else t.new_empty_strided(t.shape, t.stride(), dtype=dtype) for t in (weight, bias)
    ]
    kernel.launch(
        Operands(bias, made[1]) if weight is None else Operands(weight, made[0], bias=bias, bias_gradient=made[1])
    )
    return made
