"""Calls a reference twice, to learn what it computes with, what it returns, and what else a call changes."""

import pickle
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from harness.judge.inputs import Inputs
from harness.judge.modes import Survey
from harness.judge.oracle import compare, tolerance
from harness.judge.problem import Problem
from harness.problem import models
from harness.problem.state import holder_of, same, tensors_of


@dataclass
class Traits:
    outputs: list[torch.Tensor]
    keys: list[str]
    survey: Survey
    written: list[int]  # The positions of the input tensors that it writes to.
    updated: list[str]  # The tensors of its model that it changes, and that a user or a later call can see.
    returns_its_own: bool  # Whether an output is a tensor that its model keeps.
    drew: bool  # Whether it drew random numbers.
    makes_weights: bool = False  # Whether its first call does what a constructor would.
    is_random: bool = False
    has_hidden_state: bool = False  # Whether a later answer depends on this call in a way that no tensor shows.
    changed: list[str] = field(default_factory=list)  # All the tensors of its model that it changes.


def _random_state(device: torch.device) -> object:
    generators = [torch.default_generator, *torch.cuda.default_generators[: device.type == "cuda"]]
    states = [each.get_state().numpy().tobytes() for each in generators]
    return states, random.getstate(), pickle.dumps(numpy.random.get_state())


def _observe(problem: Problem, model: nn.Module, inputs: Inputs, before: dict[str, torch.Tensor]) -> Traits:
    originals = inputs.tensors()
    arguments = tree_map_only(torch.Tensor, torch.clone, originals)
    copies = [tensor.detach() for tensor in models.tensors_in(arguments)]
    versions, random_state = [each._version for each in copies], _random_state(inputs.device)
    outputs, keys = problem.call(model, arguments, survey := Survey())
    pairs = enumerate(zip(copies, versions, models.tensors_in(originals), strict=True))
    written = [index for index, (copy, version, old) in pairs if copy._version != version or not same(copy, old)]
    after, stored = tensors_of(model), model.state_dict(keep_vars=True)
    changed = [name for name, old in before.items() if name in after and not same(after[name], old)]
    kept = {tensor.untyped_storage().data_ptr() for tensor in after.values()}
    returns_its_own = any(y.untyped_storage().data_ptr() in kept for y in outputs)
    drew = random_state != _random_state(inputs.device)
    traits = Traits(outputs, keys, survey, written, [n for n in changed if n in stored], returns_its_own, drew)
    traits.outputs = [y.clone() for y in outputs] if returns_its_own else outputs
    traits.changed, traits.makes_weights = changed, any(name in stored for name in after.keys() - before.keys())
    return traits


def _agree(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    """Says whether two answers differ by no more than atomic sums can make them."""

    def close(a: torch.Tensor, b: torch.Tensor) -> bool:
        if a.shape != b.shape or not compare.is_inexact(a):
            return same(a, b)
        precision = tolerance.precision_of(a.dtype, a.dtype, tf32=False)
        return compare.needed_atol(b, a, precision.rtol) <= precision.least * compare.scale(a)

    return len(first) == len(second) and all(map(close, first, second))


def observe(problem: Problem, model: nn.Module, inputs: Inputs, build: Callable[[], nn.Module]) -> Traits:
    """Leaves `model` changed if the traits say so. `build` makes another like it."""
    before = {name: tensor.detach().clone() for name, tensor in tensors_of(model).items()}
    first = _observe(problem, model, inputs, before)

    def repeats(restored: list[str]) -> bool:
        now = tensors_of(model)
        for name in restored:
            if isinstance(now.get(name), nn.Parameter):
                now[name].detach().copy_(before[name])
            else:
                setattr(*holder_of(model, name), before[name].clone())
        random_state = _random_state(inputs.device)
        outputs, _ = problem.call(model, tree_map_only(torch.Tensor, torch.clone, inputs.tensors()))
        first.is_random = random_state != _random_state(inputs.device)
        return _agree(first.outputs, outputs)

    if first.makes_weights:
        return first
    if repeats(first.updated):
        # Numbers that only the first call draws are weights, and those that every call draws have no effect.
        first.makes_weights, first.is_random = first.drew and not first.is_random, False
    elif first.is_random:
        return first
    elif first.changed != first.updated and repeats(first.changed):
        first.updated = first.changed
    else:
        # A reference whose new model does not repeat either is only sensitive to the order of its atomic sums.
        again, _ = problem.call(build(), tree_map_only(torch.Tensor, torch.clone, inputs.tensors()))
        first.has_hidden_state = _agree(first.outputs, again)
        first.makes_weights = first.has_hidden_state and bool(tensors_of(model).keys() - before.keys())
        first.is_random = first.drew and not first.makes_weights  # cuDNN's dropout draws only its own first seed.
    return first
