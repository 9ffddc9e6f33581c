"""Computes the reference's answers to the current inputs: PyTorch's own, and the oracle's."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from harness.device.shared import Slot
from harness.errors import UsageError
from harness.judge.inputs import Inputs
from harness.judge.modes import RoundToTf32
from harness.judge.problem import Problem
from harness.problem import models
from harness.runner.requests import Gradients


@dataclass
class Reference:
    problem: Problem
    model: nn.Module
    inputs: Inputs
    dtype: torch.dtype = torch.float32
    tf32: bool = False
    mutates_inputs: bool = False
    gradients: Gradients | None = None  # If set, an answer is these gradients and not the outputs.
    oracle: str = "float64"

    def forward(self, model: nn.Module, arguments: list[Any], grad: bool = False) -> list[torch.Tensor]:
        with self.problem.blamed("its forward pass"), torch.set_grad_enabled(grad):
            outputs = models.flatten(model(*arguments))
            if not outputs:
                raise ValueError("it returned nothing")
            exact = {float: torch.float64}
            return [y if isinstance(y, torch.Tensor) else torch.tensor(y, dtype=exact.get(type(y))) for y in outputs]

    def _answer(self, model: nn.Module, widen: bool) -> list[torch.Tensor]:
        def prepare(slot: Slot) -> torch.Tensor:
            tensor = self.inputs.view(slot)
            return _widened(tensor, self.mutates_inputs) if widen else tensor.clone() if self.mutates_inputs else tensor

        arguments = tree_map_only(Slot, prepare, self.inputs.arguments)
        if self.gradients is None:
            # An output that is a view of the shared inputs would change when a solution overwrites them.
            shared = {self.inputs.view(slot).untyped_storage().data_ptr() for slot in self.inputs.slots}
            outputs = self.forward(model, arguments)
            return [
                y.clone() if y.untyped_storage().data_ptr() in shared else y.to(self.inputs.device) for y in outputs
            ]
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        leaves = [tensors[index].requires_grad_() for index in self.gradients.inputs]
        leaves += [model.get_parameter(name) for name in self.gradients.parameters]
        outputs = self.forward(model, arguments, grad=True)
        cotangents = [
            self.inputs.view(slot).to(y.dtype) if slot else None
            for slot, y in zip(self.inputs.cotangents, outputs, strict=True)
        ]
        with self.problem.blamed("its backward pass"):
            return models.gradients(outputs, cotangents, leaves)  # type: ignore[return-value]

    def native(self, round_to_tf32: bool = False) -> list[torch.Tensor]:
        """Returns PyTorch's own answer."""
        torch.backends.cudnn.allow_tf32 = self.tf32
        with RoundToTf32() if round_to_tf32 and self.tf32 else contextlib.nullcontext():
            return self._answer(self._fresh_model(), widen=False)

    def _fresh_model(self) -> nn.Module:
        return copy.deepcopy(self.model) if self.model.training else self.model

    def exact(self) -> list[torch.Tensor]:
        """Returns the oracle's answer, in float64 where that runs, and else in the most precise type that does."""
        torch.backends.cudnn.allow_tf32 = False
        ladder = ["float64", "float32", "native"] if self.dtype.itemsize < 4 else ["float64", "native"]
        for self.oracle in ladder[ladder.index(self.oracle) : -1]:  # noqa: B020
            try:
                with _default_dtype(getattr(torch, self.oracle)):
                    return self._answer(_widened_model(self.model), widen=True)
            except (UsageError, torch.OutOfMemoryError, MemoryError):
                pass
        self.oracle = "native"
        return self._answer(self._fresh_model(), widen=False)


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _widened(tensor: torch.Tensor, always_copy: bool = False) -> torch.Tensor:
    dtype = torch.get_default_dtype()
    wide = dtype if tensor.is_floating_point() else dtype.to_complex() if tensor.is_complex() else tensor.dtype
    return tensor.to(wide, copy=always_copy)


def _widened_model(model: nn.Module) -> nn.Module:
    try:
        wide = copy.deepcopy(model)._apply(_widened)
    except Exception as error:
        raise UsageError("the model cannot be copied") from error
    for module in wide.modules():
        vars(module).update({name: _widened(t) for name, t in vars(module).items() if isinstance(t, torch.Tensor)})
    return wide
