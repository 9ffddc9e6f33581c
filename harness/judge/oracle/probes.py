"""Runs the oracle with the operands of its steps moved within their margins, which shows the other right answers."""

from collections.abc import Sequence
from typing import Any

import torch

from harness.judge.oracle.steps import COMPARISONS, ORDERS, Margins, Step, StepMode

MARKING_PAIRS = 6


class _WithGradientOf(torch.autograd.Function):
    """Has the values of its first argument and the gradient of its second."""

    @staticmethod
    def forward(context: Any, values: torch.Tensor, path: torch.Tensor) -> torch.Tensor:
        return values.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, gradient


def leaves_ties_open(step: Step, kwargs: dict[str, Any]) -> bool:
    return step.is_one_of(ORDERS) and not kwargs.get("stable")


def _each(change: Any, *results: Any) -> Any:
    """Applies `change` to a call's result, or to each part of one that is a tuple."""
    return type(results[0])([*map(change, *results)]) if isinstance(results[0], tuple) else change(*results)


class _Shifting(StepMode):
    def __init__(self, margins: Margins, seed: int, device: torch.device) -> None:
        super().__init__()
        self._margins, self._generator = margins, torch.Generator(device).manual_seed(seed)

    def _shifts(self, step: Step, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[int, torch.Tensor]:
        """Draws, for each operand, a shift of a half to the whole of each element's margin, up or down."""
        shifts = {}
        for index in step.operands(args):
            if margin := self._margins.get((step, index)):
                operand = args[index].detach()
                size = margin.of(operand)
                if leaves_ties_open(step, kwargs):
                    size += (operand.abs() + (margin.rms or 1)).nan_to_num_(0, 0) * 64 * torch.finfo(size.dtype).eps
                noise = torch.empty(operand.shape, dtype=operand.dtype, device=self._generator.device)
                noise.uniform_(-0.5, 0.5, generator=self._generator)
                shifts[index] = size.mul_(noise.add_(noise.sign(), alpha=0.5).to(size.device))
        return shifts

    @staticmethod
    def _shifted(func: Any, args: Sequence[Any], kwargs: Any, shifts: dict[int, torch.Tensor], sign: int) -> Any:
        """Makes the call on copies, so that one which works in place leaves `args` alone."""
        moved = [each.add(shifts[i], alpha=sign) if i in shifts else each for i, each in enumerate(args)]
        return func(*moved, **kwargs)


class Probe(_Shifting):
    """Takes each step on a shifted operand. Two probes of one seed and opposite signs take every step that is near."""

    def __init__(self, margins: Margins, seed: int, device: torch.device, sign: int) -> None:
        super().__init__(margins, seed, device)
        self._sign = sign

    def on_step(self, step: Step, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if 0 not in (shifts := self._shifts(step, args, kwargs)):
            return func(*args, **kwargs)
        with torch.no_grad():
            usual = func(first := args[0].clone(), *args[1:], **kwargs)

        def merge(usual: torch.Tensor, shifted: torch.Tensor) -> torch.Tensor:
            """Keeps the shift out of every value that has taken no step."""
            if step.is_one_of(COMPARISONS):  # Equal operands are one value on two paths, as in `x >= x.max()`.
                return torch.where(args[0] == (args[1] if args[1:] else kwargs["other"]), usual, shifted)
            if step.kind == "jump" or not usual.is_floating_point():
                return shifted
            if step.kind == "ramp":
                usual = torch.where((shifted.detach() - usual).abs() > 2 * shifts[0].abs(), shifted.detach(), usual)
            elif not step.is_one_of(ORDERS):  # A later step may ask which of the values are zero.
                usual = torch.where((usual == 0) != (shifted == 0), shifted.detach(), usual)
            return _WithGradientOf.apply(usual, shifted)

        result = _each(merge, usual, self._shifted(func, args, kwargs, shifts, self._sign))
        return args[0].copy_(result) if usual is first else result


class Marker(_Shifting):
    """Puts NaN where an operand is near a step, so that every output which depends on that step is NaN."""

    def on_step(self, step: Step, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def bends(up: torch.Tensor, down: torch.Tensor, usual: torch.Tensor) -> torch.Tensor:
            if not usual.is_floating_point() or usual.itemsize < 2:
                return torch.zeros_like(usual, dtype=torch.bool)
            return (up + down - 2 * usual).abs() > least_bend

        if not (margin := self._margins.get((step, 0))):
            return func(*args, **kwargs)
        near, least_bend = None, 0.02 * margin.share * margin.rms  # A smooth curve bends less than this.
        for _ in range(MARKING_PAIRS):
            shifts = self._shifts(step, args, kwargs)
            bent = _each(bends, *(self._shifted(func, args, kwargs, shifts, sign) for sign in (1, -1, 0)))
            near = bent if near is None else _each(torch.logical_or, near, bent)
        result = func(*args, **kwargs)
        return _each(lambda part, mask: part.masked_fill_(mask, torch.nan) if mask.any() else part, result, near)
