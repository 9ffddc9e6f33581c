"""Makes each pass of a layer a call by either route, which can be planned or entered in a contest."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from solutions.geometry import POOLS, Arguments, Layout, machine_of
from solutions.ops.max_pooling import POOLING
from solutions.replay import recording
from solutions.routing import forms, routes
from solutions.routing.passes import ours as ours_of
from solutions.runtime import clock, torch_private
from solutions.runtime.contest import PYTORCH, Contest, Trial
from solutions.runtime.kernel import Kernel, is_observed, kernels_of, observed
from solutions.runtime.selection import OURS, Route


@dataclass(frozen=True)
class LayerCall:
    """A layer on one kind of input."""

    arguments: Arguments
    layouts: tuple[Layout | None, ...]  # Of the input, the weights and the bias.
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, arguments: Arguments, x: torch.Tensor, weight: Any, bias: Any) -> "LayerCall":
        return cls.as_given(arguments, *forms.form_of(arguments, x, weight).operands(x, weight, bias))

    @classmethod
    def as_given(cls, arguments: Arguments, x: torch.Tensor, *rest: Any) -> "LayerCall":
        """Takes sizes that are left open as they were in the traced call. Only speed depends on them."""

        def layout(tensor: torch.Tensor) -> Layout:
            size, stride = (tuple(map(torch_private.example_of, each)) for each in (tensor.shape, tensor.stride()))
            return Layout(size, stride)

        return cls(arguments, tuple(None if t is None else layout(t) for t in (x, *rest)), x.dtype, x.device)

    def operands(self) -> list[torch.Tensor | None]:
        return [None if layout is None else clock.sample(layout, self.dtype, self.device) for layout in self.layouts]


def wanted_gradients(*operands: torch.Tensor | None) -> tuple[bool, ...]:
    return tuple(torch.is_grad_enabled() and each is not None and each.requires_grad for each in operands)


def _first(result: Any) -> torch.Tensor:
    return result[0] if isinstance(result, tuple) else result


def _pool_step(arguments: Arguments, x: torch.Tensor, dy: torch.Tensor) -> Callable[[bool], object]:
    """Returns a pool's call with gradients, its backward pass included."""
    with torch.inference_mode(False):
        leaf = (x.clone() if x.is_inference() else x.detach()).requires_grad_()

    def step(ours: bool) -> object:
        # The engine's own threads would add the same wait to both sides.
        with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            if not (ours and is_observed()):
                return torch.autograd.grad(_first(routes.forward(arguments, ours, leaf, None, None)), leaf, dy)
            # Planning may happen inside a checkpoint, which would count what autograd saves.
            planned = POOLING[arguments.kind].passes(arguments, leaf)
            kept = [*planned.forward([x.detach()], 0), None][1]
            return planned.gradients([dy, None, kept], 1)

    return step


def passes(arguments: Arguments, operands: Sequence[Any], wanted: tuple[bool, ...]) -> list[Callable[[bool], object]]:
    """Returns the three passes, and then the last two in one call, which may have kernels of its own.

    Each takes whether to go by our route. `wanted` says which operands have gradients.
    A pool's call with gradients stands for all but the first.
    """
    x, weight, bias = operands
    with observed(lambda *launch: None):
        dy = _first(routes.forward(arguments, True, x, weight, bias))
    dy.normal_(generator=torch.Generator(dy.device))
    if arguments.kind in POOLS:
        step = _pool_step(arguments, x, dy) if wanted[0] else lambda ours: None
        return [lambda ours: routes.forward(arguments, ours, x, None, None), step, step, step]
    own = ours_of(arguments)

    def gradients(*asked: bool) -> Callable[[bool], object]:
        bits = recording.bits(asked)
        return lambda ours: (
            own.gradients((dy, x, weight), bits) if ours else routes.gradients(arguments, False, (dy, x, weight), asked)
        )

    return [
        lambda ours: own.forward(operands, 0) if ours else routes.forward(arguments, False, x, weight, bias),
        gradients(wanted[0], False, False),
        gradients(False, *wanted[1:]),
        gradients(*wanted),
    ]


def tuned_kernels(call: Callable[[bool], object]) -> list[Kernel] | None:
    """Lists the kernels of our route. Returns None if one is a general kernel, which is never worth timing."""
    kernels = kernels_of(lambda: call(True))
    return None if any(kernel.plan.general for kernel in kernels) else kernels


def routed_kernels(
    arguments: Arguments, route: Route, operands: Sequence[Any], wanted: tuple[bool, ...]
) -> list[list[Kernel] | None]:
    """Lists the kernels of each pass of a route, with None for a pass that only a general kernel takes."""
    *calls, together = passes(arguments, operands, wanted)
    if all(route[1:]) and tuned_kernels(together) is not None:
        calls[1:] = together, together
    return [tuned_kernels(call) if ours else [] for ours, call in zip(route, calls, strict=True)]


def less_general(route: Route, found: Sequence[list[Kernel] | None]) -> Route:
    """Takes what `routed_kernels` found, and leaves to PyTorch the passes that only a general kernel takes."""
    return tuple(ours and kernels is not None for ours, kernels in zip(route, found, strict=True))


def contests(entry: LayerCall, wanted: tuple[bool, ...], exact: bool) -> list[Contest | None]:
    """Makes the contests that `selection` asks for. Unless they are `exact`, sizes of one octave share them."""
    sizes = entry.layouts
    if not exact and (x := entry.layouts[0]):
        octaves = (x.size[0].bit_length(), x.size[1], *(n.bit_length() for n in x.size[2:]))
        sizes = Layout(octaves, (x.channels_last,)), *sizes[1:]
    setting = f"{entry.arguments} {sizes} {entry.dtype} {torch_private.tf32_allowed()} {machine_of(entry.device)}"
    planned = passes(entry.arguments, entry.operands(), wanted)

    def trial(index: int, ours: bool) -> tuple[Trial]:
        def prepare() -> Callable[[], object]:
            return functools.partial(passes(entry.arguments, entry.operands(), wanted)[index], ours)

        return (Trial(f"pass {index} {wanted * (index > 0)} {ours} of {setting}", prepare, ours),)

    def contest(index: int) -> Contest:
        own = {} if tuned_kernels(planned[index]) is None else {OURS: trial(index, True)}
        return Contest(entry.device, {PYTORCH: trial(index, False), **own})

    runs = [True, wanted[0], *[True] * 2 * any(wanted[1:])]
    return [contest(index) if each else None for index, each in enumerate(runs)]
