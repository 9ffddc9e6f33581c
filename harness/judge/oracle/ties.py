"""Judges the indices that an order or an extreme returns by the values that they pick, since a tie has several."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from harness.judge.oracle.probes import leaves_ties_open
from harness.judge.oracle.steps import Margins, Sampler, Step

# For each function that returns indices, the position of its argument `dim`, and that argument's default.
_AXES = {"topk": (2, -1), "kthvalue": (2, -1), "sort": (1, -1), "argsort": (1, -1)}
_AXES |= dict.fromkeys(("argmax", "argmin", "max", "min", "median", "nanmedian"), (1, None))  # type: ignore[arg-type]


@dataclass
class _Choice:
    step: Step
    operand: torch.Tensor
    dim: int
    indices: torch.Tensor  # With as many dimensions as the operand.
    ties_are_open: bool


class ChoiceSampler(Sampler):
    """Also keeps the operand of each call that returns indices."""

    def __init__(self) -> None:
        super().__init__()
        self._choices: list[_Choice] = []

    def on_step(self, step: Step, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = super().on_step(step, func, args, kwargs)
        if step.name in _AXES and (isinstance(result, tuple) or step.name.startswith("arg")) and args[0].dim():
            (position, default), indices = _AXES[step.name], result[1] if isinstance(result, tuple) else result
            dim = args[position] if len(args) > position else kwargs.get("dim", kwargs.get("axis", default))
            operand = args[0].detach().clone()
            if dim is None:
                operand, dim, indices = operand.flatten(), 0, indices.flatten()
            indices = indices if indices.dim() == operand.dim() else indices.unsqueeze(dim)
            self._choices.append(_Choice(step, operand, dim, indices, leaves_ties_open(step, kwargs)))
        return result

    def equally_right(self, actual: torch.Tensor, expected: torch.Tensor, margins: Margins) -> torch.Tensor | None:
        """Returns a mask of the indices that pick as good a value, or None if `expected` is no call's indices."""
        for choice in self._choices:
            operand, dim, indices = choice.operand, choice.dim, choice.indices
            if expected.dim() == indices.dim() and expected.shape[dim] < indices.shape[dim]:
                indices = indices.narrow(dim, 0, expected.shape[dim])  # The output holds only the first of them.
            if indices.numel() != expected.numel() or not torch.equal(
                indices.flatten(), expected.flatten().to(indices)
            ):
                continue
            picked = actual.reshape(indices.shape).to(indices)
            inside = picked.clamp(0, operand.shape[dim] - 1)
            theirs, ours = operand.gather(dim, inside), operand.gather(dim, indices)
            right = (theirs == ours) & choice.ties_are_open
            if margin := margins.get((choice.step, 0)):
                right |= (theirs - ours).abs() < margin.of(theirs) + margin.of(ours)
            repeats = (picked.sort(dim).values.diff(dim=dim) == 0).any(dim, keepdim=True)
            return (right & (inside == picked) & ~repeats).reshape(expected.shape).to(expected.device)
        return None
