"""Times each pass of a layer against PyTorch's."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from solutions.geometry import POOLS, Arguments, Layout
from solutions.ops.max_pooling import POOLING
from solutions.replay import recording
from solutions.routing import forms, routes
from solutions.routing.passes import ours as ours_of
from solutions.routing.routes import Route
from solutions.routing.selection import Cost
from solutions.runtime import torch_private
from solutions.runtime.kernel import Kernel, kernels_of, observed

ROUNDS, ROUND_SECONDS, MOST_CALLS = 3, 1e-3, 8
CLOCKS_PER_SECOND = 2e9


@dataclass(frozen=True)
class Entry:
    """A layer on one kind of input."""

    arguments: Arguments
    layouts: tuple[Layout | None, ...]  # Of the input, the weights and the bias.
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, arguments: Arguments, x: torch.Tensor, weight: Any, bias: Any) -> "Entry":
        x, *rest = forms.form_of(arguments, x, weight).operands(x, weight, bias)
        layouts = tuple(None if t is None else Layout(tuple(t.shape), t.stride()) for t in (x, *rest))
        return cls(arguments, layouts, x.dtype, x.device)

    def _random(self, layout: Layout) -> torch.Tensor:
        room = 1 + sum((size - 1) * stride for size, stride in zip(layout.size, layout.stride, strict=True))
        values = torch.randn(room, generator=torch.Generator(self.device), dtype=self.dtype, device=self.device)
        return values.as_strided(layout.size, layout.stride)

    def operands(self) -> list[torch.Tensor | None]:
        return [None if layout is None else self._random(layout) for layout in self.layouts]


def wanted_gradients(*operands: torch.Tensor | None) -> tuple[bool, ...]:
    return tuple(torch.is_grad_enabled() and each is not None and each.requires_grad for each in operands)


def _first(result: Any) -> torch.Tensor:
    return result[0] if isinstance(result, tuple) else result


def _pool_step(arguments: Arguments, x: torch.Tensor, dy: torch.Tensor, taped: bool) -> Callable[[bool], object]:
    """Returns a pool's call with gradients, its backward pass included."""
    with torch.inference_mode(False):
        leaf = (x.clone() if x.is_inference() else x.detach()).requires_grad_()

    def step(ours: bool) -> object:
        # The engine's own threads would add the same wait to both sides.
        with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            if taped or not ours:
                return torch.autograd.grad(_first(routes.forward(arguments, ours, leaf, None, None)), leaf, dy)
            # Planning may happen inside a checkpoint, which would count what autograd saves.
            planned = POOLING[arguments.kind].passes(arguments, leaf)
            kept = [*planned.forward([x.detach()], 0), None][1]
            return planned.gradients([dy, None, kept], 1)

    return step


def passes(
    arguments: Arguments, operands: Sequence[Any], wanted: tuple[bool, ...], taped: bool = False
) -> list[Callable[[bool], object]]:
    """Returns the three passes, and then the last two in one call, which may have kernels of its own.

    Each takes whether to go by our route. `wanted` says which operands have gradients. Only passes that
    are not `taped` can be planned. A pool's call with gradients stands for all but the first.
    """
    x, weight, bias = operands
    with observed(lambda *launch: None):
        dy = _first(routes.forward(arguments, True, x, weight, bias))
    dy.normal_(generator=torch.Generator(dy.device))
    if arguments.kind in POOLS:
        step = _pool_step(arguments, x, dy, taped) if wanted[0] else lambda ours: None
        return [lambda ours: routes.forward(arguments, ours, x, None, None), step, step, step]
    own = ours_of(arguments, taped)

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


def cost(call: Callable[[], object], device: torch.device) -> Cost:
    def timed(count: int, wait: float) -> Cost:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        torch_private.sleep(int(wait * CLOCKS_PER_SECOND))  # Meanwhile the host queues the calls.
        start.record()
        began = time.perf_counter()
        for _ in range(count):
            call()
        host = time.perf_counter() - began
        end.record()
        end.synchronize()
        return Cost(start.elapsed_time(end) * 1e-3 / count, host / count)

    with torch.cuda.device(device):
        call()
        first = timed(1, 0)
        count = min(int(ROUND_SECONDS / first.device) + 1, MOST_CALLS)
        return Cost(*map(min, zip(*[timed(count, 2 * count * first.host) for _ in range(ROUNDS)], strict=True)))
