"""Holds one model in a runner, with the judge's weights and buffers."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from harness.build import guarded_memory
from harness.device.shared import Buffer, Handle, Slot
from harness.problem import models
from harness.problem.state import Registry, holder_of, same, tensors_of
from harness.runner.constructor import Giving, as_held, as_reference
from harness.runner.requests import Construct, Weight, Weights


class Instance:
    def __init__(self, factory: Any, request: Construct, device: torch.device) -> None:
        self.device = device
        self._buffers: dict[str, Buffer] = {}
        self._weights: dict[str, Weight] = {}
        self._tensors: dict[str, torch.Tensor] = {}  # The loaded ones, as they were before any call.
        self._copies: list[tuple[Slot, torch.Tensor]] = []
        giving = Giving(request.given, self.buffer("weights", request.weights), request.recipe.dtype)
        registry = Registry(giving.on_new)

        def construct(*arguments: Any) -> nn.Module:
            with giving if request.given else contextlib.nullcontext():
                return factory(*arguments)

        def example() -> list[Any]:
            return tree_map_only(Slot, self.buffer("inputs", request.inputs).view, request.arguments)

        self.model = models.build(construct, request.recipe, device, registry, example)
        self.manifest = registry.manifest(self.model, request.recipe.dtype) if request.describe else []
        self.compiled: Callable[..., Any] = self.model
        self.shared_bytes = 0
        self.peak_bytes = 0  # Allocated by the hungriest call so far.
        self.pending: tuple[list[Any], ...] | None = None  # A forward pass's outputs, cotangents and leaves.
        self.keys: list[str] = []  # Of the dicts in that pass's result.

    def buffer(self, role: str, handle: Handle) -> Buffer:
        if role in self._buffers and self._buffers[role].handle != handle:
            self._buffers.pop(role).close()
        if role not in self._buffers:
            self._buffers[role] = Buffer.attach(handle, self.device)
        return self._buffers[role]

    def inputs(self, handle: Handle, slots: Any) -> Any:
        """Puts tensors in place of the slots. Under emulation they are guarded copies, until `return_inputs`."""
        buffer = self.buffer("inputs", handle)

        def guarded(slot: Slot) -> torch.Tensor:
            self._copies.append((slot, span := buffer.span(slot).clone()))
            return torch.empty(0, dtype=slot.dtype).set_(span.untyped_storage(), 0, slot.shape, slot.stride)

        return tree_map_only(Slot, guarded if guarded_memory.is_installed() else buffer.view, slots)

    def return_inputs(self) -> None:
        """Lets the judge see what a call has written to the copies of its inputs."""
        while self._copies:
            slot, span = self._copies.pop()
            self._buffers["inputs"].span(slot).copy_(span)

    def _given(self, name: str, shape: torch.Size) -> torch.Tensor:
        return as_held(self._weights[name], self._buffers["weights"], shape)

    def load(self, request: Weights) -> None:
        self.buffer("weights", request.buffer)
        self._weights, held, stored = request.weights, tensors_of(self.model), self.model.state_dict()
        given = {name: self._given(name, held[name].shape) for name in self._weights}
        self.model.load_state_dict({name: t.clone() for name, t in given.items() if name in stored}, strict=False)
        for name in given.keys() - stored.keys():
            held[name].detach().copy_(given[name])
        held |= self.model.state_dict(keep_vars=True)
        self._tensors = {name: held[name] for name in given}
        self.shared_bytes = sum({tensor.data_ptr(): tensor.nbytes for tensor in self._tensors.values()}.values())

    def reset(self, names: Sequence[str]) -> None:
        """Gives these tensors the values that they were loaded with."""
        for name in names:
            self._tensors[name].data.copy_(self._given(name, self._tensors[name].shape))

    def put_back(self, names: Sequence[str]) -> None:
        """Undoes a call's replacement of these tensors, since what took their place may be a view of an input."""
        for name in names:
            setattr(*holder_of(self.model, name), self._tensors[name])

    def state(self, names: Sequence[str]) -> list[torch.Tensor]:
        """Returns these tensors as they are now, in the form and the type of the reference's."""
        held = {name: getattr(*holder_of(self.model, name)).detach() for name in names}
        return [self.as_reference(n, t).to(self.device, self._weights[n].slot.dtype) for n, t in held.items()]

    def as_reference(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return as_reference(self._weights[name], tensor)

    def changed_weights(self, updated: Sequence[str]) -> list[str]:
        """Lists the loaded tensors that the model has changed, other than those that it should update."""
        now = self._tensors | self.model.state_dict(keep_vars=True)
        watched = {name: now[name] for name in self._tensors if name not in updated}
        return [name for name, held in watched.items() if not same(held, self._given(name, self._tensors[name].shape))]

    def close(self) -> None:
        for buffer in self._buffers.values():
            buffer.close()
