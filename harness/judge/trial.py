"""Holds the judge's side of one run: the current inputs and weights, in buffers that the runners map."""

import contextlib
import hashlib
import itertools
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from harness.device.shared import Buffer, lay_out, room_for
from harness.errors import Failure, UsageError
from harness.judge import weights
from harness.judge.inputs import Inputs, most_host_elements
from harness.judge.modes import Survey
from harness.judge.problem import Problem
from harness.judge.reference import Reference
from harness.judge.stress import Stress
from harness.options import Options, Run
from harness.problem import models
from harness.runner.requests import Call, Gradients, Weights

_numbers = itertools.count()


def recipe_for(problem: Problem, run: Run, options: Options, seed: int) -> models.Recipe:
    dtype, channels_last = getattr(torch, run.dtype) if run.dtype else None, run.layout == "channels_last"
    return models.Recipe(problem.init_inputs(run.case), seed, dtype, channels_last, options.mode == "train")


class Trial:
    """A trial owns shared buffers, so use it as a context manager."""

    def __init__(self, problem: Problem, run: Run, options: Options, device: torch.device) -> None:
        self.problem, self.run, self.options, self.device = problem, run, options, device
        self.number = next(_numbers)
        self._seeds = (self._seed(count) for count in itertools.count())
        seed = next(self._seeds)
        models.seed_everything(seed, device)
        self.recipe = recipe_for(problem, run, options, seed)
        self.inputs = Inputs(problem, run.case, self.recipe, device)
        self.reference = Reference(problem, self._build(), self.inputs)
        self.manifest = models.manifest(self.reference.model)
        self.outputs: Buffer | None = None
        self._differentiable: list[torch.Tensor | None] = []
        self._buffers = contextlib.ExitStack()

    def __enter__(self) -> "Trial":
        with contextlib.ExitStack() as on_error:
            on_error.callback(self._buffers.close)
            self._buffers.callback(self.inputs.close)
            state = self._state()
            slots, end = lay_out(state.values())
            self._weight_slots = dict(zip(state, slots, strict=True))
            self._weights = self._buffers.enter_context(contextlib.closing(Buffer.allocate(end, self.device)))
            self._publish_weights()
            self._survey()
            on_error.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._buffers.close()

    def _seed(self, count: int) -> int:
        text = f"{self.options.seed} {self.run.case} {count}"
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])

    def _build(self) -> nn.Module:
        with self.problem.blamed("Model(*get_init_inputs())"):
            return models.build(self.problem.model, self.recipe, self.device)

    def _state(self) -> dict[str, torch.Tensor]:
        state = self.reference.model.state_dict()
        return {name: state[name] for name, _, _ in self.manifest}

    def _publish_weights(self) -> None:
        for name, tensor in self._state().items():
            self._weights.write(self._weight_slots[name], tensor)

    def _survey(self) -> None:
        """Runs the reference once, to learn what it computes with and what it returns."""
        self.draw()
        generator = torch.cuda.default_generators[0] if self.device.type == "cuda" else torch.default_generator
        before = generator.get_state()
        with Survey() as survey:
            outputs = self.reference.forward(self.reference.model, self.inputs.tensors())
        if not torch.equal(before, generator.get_state()):
            raise UsageError(
                f"the reference {self.problem.path} draws random numbers in {self.options.mode} mode, "
                "so it has no single right answer"
            )
        self.reference.mutates_inputs = self.inputs.changed()
        declared = self.problem.allows_tf32
        self.reference.tf32 = self.options.tf32 and (survey.dense_convolution if declared is None else declared)
        self.uses_tensor_cores = survey.dense_convolution or survey.matrix_product
        floats = [t.dtype for t in (*self.inputs.slots, *outputs) if t.dtype.is_floating_point]  # type: ignore[attr-defined]
        self.reference.dtype = self.recipe.dtype or next(iter(floats), torch.float32)
        self.labels = ["the output"] if len(outputs) == 1 else [f"output {index}" for index in range(len(outputs))]
        self.moved_bytes = sum(slot.nbytes for slot in (*self.inputs.slots, *self._weight_slots.values()))
        self.moved_bytes += sum(y.nbytes for y in outputs)
        self.elements = sum(t.numel() for t in (*outputs, *map(self.inputs.view, self.inputs.slots)))
        if self.device.type == "cpu" and self.elements > most_host_elements():
            raise MemoryError(f"{self.elements:,} elements")
        if self.run.backward:
            outputs = self._choose_gradients(outputs)
            self.moved_bytes += sum(y.nbytes for y in outputs)
        self.dtypes = [y.dtype for y in outputs]
        self._buffers.callback(lambda: self.outputs.close() if self.outputs else None)
        self.make_room(outputs)

    def make_room(self, expected: list[torch.Tensor]) -> None:
        """Sizes the buffer that a runner copies its outputs to."""
        nbytes = sum(room_for(y.numel() * dtype.itemsize) for y, dtype in zip(expected, self.dtypes, strict=False))
        if self.outputs is None or self.outputs.handle.nbytes < room_for(nbytes):
            if self.outputs:
                self.outputs.close()
            self.outputs = Buffer.allocate(room_for(nbytes), self.device)

    def _choose_gradients(self, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        self._differentiable = [torch.empty_like(y, device="meta") if y.is_floating_point() else None for y in outputs]
        self.draw()
        inputs = [index for index, slot in enumerate(self.inputs.slots) if slot.dtype.is_floating_point]
        if self.reference.mutates_inputs:
            inputs = []
        parameters = [name for name, parameter in self.reference.model.named_parameters() if parameter.requires_grad]
        self.reference.gradients = Gradients(inputs, parameters, [])
        found: list[Any] = self.reference.native()
        self.keep_gradients(
            [index for index, gradient in zip(inputs, found, strict=False) if gradient is not None],
            [name for name, gradient in zip(parameters, found[len(inputs) :], strict=True) if gradient is not None],
        )
        return [gradient for gradient in found if gradient is not None]

    def keep_gradients(self, inputs: list[int], parameters: list[str]) -> None:
        if not inputs and not parameters:
            raise Failure("not_judged", "no_gradient", "there is no gradient to compare")
        self.reference.gradients = Gradients(inputs, parameters, [])
        self.labels = [f"the gradient of {name}" for name in (*(f"input {index}" for index in inputs), *parameters)]

    def draw(self, stress: Stress | None = None) -> None:
        self._last_draw = next(self._seeds), stress
        self.redraw()

    @property
    def stressed(self) -> bool:
        return self._last_draw[1] is not None

    def redraw(self) -> None:
        """Makes the last draw again, after something has overwritten it."""
        self.inputs.draw(*self._last_draw, self._differentiable)

    def draw_weights(self, movable: list[str]) -> None:
        """Builds a new model from a new seed, and redraws those tensors of `movable` that start as constants."""
        self.recipe = replace(self.recipe, seed=next(self._seeds))
        self.reference.model = self._build()
        weights.move_constants(self.reference.model, movable)
        self._publish_weights()

    def weights_for(self, names: dict[str, str]) -> Weights:
        slots = {theirs: self._weight_slots[ours] for ours, theirs in names.items()}
        return Weights(self.number, self._weights.handle, slots)

    def call_for(self, names: dict[str, str], **flags: Any) -> Call:
        assert self.inputs.buffer and self.outputs
        gradients = self.reference.gradients and Gradients(
            self.reference.gradients.inputs,
            [names[name] for name in self.reference.gradients.parameters],
            self.inputs.cotangents,
        )
        call = Call(
            self.number,
            self.inputs.buffer.handle,
            self.inputs.arguments,
            self.outputs.handle,
            self.reference.tf32,
            gradients,
        )
        return replace(call, **flags)
