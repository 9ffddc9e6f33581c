"""Computes the reference's answers to the current inputs: PyTorch's own, and the oracle's.

An answer is the outputs, then the inputs that the reference writes to, then the tensors of its state that it updates.
In a backward run it is the gradients.
"""

import contextlib
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from harness.device.shared import Slot
from harness.errors import UsageError
from harness.judge import stress
from harness.judge.inputs import Inputs
from harness.judge.modes import RoundToTf32
from harness.judge.oracle.widening import copy_of, widened, widened_model, widening
from harness.judge.oracle.without_cudnn import WithoutCudnn
from harness.judge.problem import Mode, Problem
from harness.problem import models
from harness.problem.state import tensors_of
from harness.runner.requests import Gradients


@dataclass(frozen=True)
class Nudge:
    """Shrinks each input element by up to `ulps` units in its last place, which makes every rounding fall anew."""

    seed: int
    ulps: float


@dataclass
class Reference:
    problem: Problem
    model: nn.Module
    inputs: Inputs
    dtype: torch.dtype = torch.float32
    tf32: bool = False
    updated: list[str] = field(default_factory=list)  # The tensors of the model that a call changes.
    stateful: bool = False  # Whether a call changes anything that a later one reads, so that it must run on a copy.
    gradients: Gradients | None = None
    oracle: str = "float64"

    @property
    def is_blind(self) -> bool:
        """Says whether the oracle has the run's own precision, and so cannot measure PyTorch's error."""
        return self.oracle == "native" or self.dtype == torch.float64

    def native(
        self, round_to_tf32: bool | Literal["down"] = False, mode: Mode | None = None, nudge: Nudge | None = None
    ) -> list[torch.Tensor]:
        """Returns PyTorch's own answer. `mode` sees the calls of the forward pass."""
        torch.backends.cudnn.allow_tf32 = self.tf32
        with RoundToTf32(round_to_tf32 == "down") if round_to_tf32 and self.tf32 else contextlib.nullcontext():
            return self._answer(False, mode, nudge)

    def exact(self) -> list[torch.Tensor]:
        """Returns the oracle's answer, in float64 where that runs, and else in the most precise type that does."""
        ladder = ["float64", "float32", "native"] if self.dtype.itemsize < 4 else ["float64", "native"]
        for self.oracle in ladder[ladder.index(self.oracle) : -1]:  # noqa: B020
            with contextlib.suppress(UsageError, torch.OutOfMemoryError, MemoryError):
                return self.exact_again()
        self.oracle = "native"
        return self.exact_again()

    def exact_again(
        self, mode: Mode | None = None, nudge: Nudge | None = None, outputs: bool = False
    ) -> list[torch.Tensor]:
        """Runs the oracle in the type that `exact` has found. With `outputs`, a backward run stops at those."""
        torch.backends.cudnn.allow_tf32 = False
        if self.oracle == "native":
            return self._answer(False, mode, nudge, outputs)
        with widening(self.dtype, getattr(torch, self.oracle)):
            return self._answer(True, mode, nudge, outputs)

    def _arguments(self, widen: bool, nudge: Nudge | None) -> list[Any]:
        written = [self.inputs.slots[index] for index in self.inputs.written]

        def prepare(slot: Slot) -> torch.Tensor:
            tensor = self.inputs.view(slot).clone() if nudge or slot in written else self.inputs.view(slot)
            if nudge and tensor.is_floating_point() and not stress.is_mask(tensor):
                stress.vary(tensor, nudge.seed, min(nudge.ulps * torch.finfo(self.dtype.to_real()).eps, 0.5))
            return widened(tensor) if widen else tensor

        return tree_map_only(Slot, prepare, self.inputs.arguments)

    def _answer(
        self, widen: bool, mode: Mode | None, nudge: Nudge | None, outputs_only: bool = False
    ) -> list[torch.Tensor]:
        model = widened_model(self.model) if widen else copy_of(self.model) if self.stateful else self.model
        arguments = self._arguments(widen, nudge)
        if self.gradients is None or outputs_only:
            # An alias keeps its shape if the reference changes that of its argument.
            written = [models.tensors_in(arguments)[index].detach() for index in self.inputs.written]
            outputs, _ = self.problem.call(model, arguments, mode)
            state = tensors_of(model) if self.updated else {}
            effects = [] if outputs_only else [*written, *(state[name].detach() for name in self.updated)]
            # An output that is a view of the shared inputs would change when a solution overwrites them.
            shared = {self.inputs.view(slot).untyped_storage().data_ptr() for slot in self.inputs.slots}
            return [y.to(self.inputs.device, copy=y.untyped_storage().data_ptr() in shared) for y in outputs + effects]
        arguments, leaves = models.differentiable(arguments, self.gradients.inputs, self.inputs.written)
        leaves += [model.get_parameter(name) for name in self.gradients.parameters]
        outputs, _ = self.problem.call(model, arguments, mode, grad=True)
        cotangents = [
            self.inputs.view(slot).to(y.dtype) if slot else None
            for slot, y in zip(self.inputs.cotangents, outputs, strict=True)
        ]
        quicker = WithoutCudnn() if widen and self.inputs.device.type == "cuda" else contextlib.nullcontext()
        with self.problem.blamed("its backward pass"), quicker:
            found = models.gradients(outputs, cotangents, leaves)
        return [each if each is None else each.resolve_conj().resolve_neg() for each in found]  # type: ignore[misc]
