"""Holds one model in a runner, with the judge's weights and buffers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from harness.device.shared import Buffer, Handle
from harness.problem import models
from harness.runner.requests import Construct, Weights


class Instance:
    def __init__(self, factory: Any, request: Construct, device: torch.device) -> None:
        self.device = device
        self._buffers: dict[str, Buffer] = {}
        self._given = self._views(request.weights)
        self._factory = factory
        with nn.modules.module.register_module_module_registration_hook(self._preload):
            self.model = models.build(factory, request.recipe, device)
        self.compiled: Callable[..., Any] = self.model
        self.shared_bytes = 0
        self.peak_bytes = 0  # Allocated by the hungriest call so far.
        self.pending: tuple[list[Any], ...] | None = None  # A forward pass's outputs, cotangents and leaves.

    def buffer(self, role: str, handle: Handle) -> Buffer:
        if role in self._buffers and self._buffers[role].handle != handle:
            self._buffers.pop(role).close()
        if role not in self._buffers:
            self._buffers[role] = Buffer.attach(handle, self.device)
        return self._buffers[role]

    def _views(self, weights: Weights) -> dict[str, torch.Tensor]:
        buffer = self.buffer("weights", weights.buffer)
        return {name: buffer.view(slot) for name, slot in weights.slots.items()}

    def _preload(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        """Gives a layer its weights as the constructor assigns it, so that the constructor may go on to pack them."""
        if type(parent) is self._factory and child is not None:
            for key, tensor in child.state_dict(prefix=f"{name}.").items():
                if key in self._given and self._given[key].shape == tensor.shape:
                    tensor.copy_(self._given[key])

    def load(self, weights: Weights) -> None:
        self._given = self._views(weights)
        self.model.load_state_dict({name: tensor.clone() for name, tensor in self._given.items()}, strict=False)
        state = self.model.state_dict()
        self.shared_bytes = sum({state[name].data_ptr(): state[name].nbytes for name in self._given}.values())

    def changed_weights(self) -> list[str]:
        """Lists the weights that the model has changed, without the buffers of a model in training mode."""
        state = self.model.state_dict(keep_vars=True)
        watched = [
            n for n in self._given if n in state and (isinstance(state[n], nn.Parameter) or not self.model.training)
        ]
        return [name for name in watched if not _same(state[name].detach(), self._given[name])]

    def close(self) -> None:
        for buffer in self._buffers.values():
            buffer.close()


def _same(held: torch.Tensor, given: torch.Tensor) -> bool:
    given = given.to(held.device, held.dtype)
    if torch.equal(held, given):
        return True
    return held.shape == given.shape and bool(((held == given) | (held.isnan() & given.isnan())).all())
