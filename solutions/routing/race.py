"""Builds the kernels that a layer's passes need, and times each pass against PyTorch's."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from solutions import tensors
from solutions.kernel import Kernel, Layout, planning
from solutions.routing import layer as routes
from solutions.routing.layer import Layer

# Ours must win by this much, since a model's own call also pays for choosing the route.
LEAST_GAIN, LEAST_SAVED_SECONDS = 1.05, 10e-6
ROUNDS, ROUND_SECONDS, MOST_CALLS = 3, 2e-3, 20


@dataclass(frozen=True)
class Entry:
    """A layer on one kind of input."""

    layer: Layer
    layouts: tuple[Layout | None, ...]  # Of the input, the weights and the bias.
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, layer: Layer, x: torch.Tensor, weight: Any, bias: Any) -> "Entry":
        x, *rest = routes.form_of(layer, x, weight).operands(x, weight, bias)
        return cls(layer, tuple(None if t is None else tensors.layout_of(t) for t in (x, *rest)), x.dtype, x.device)

    def _random(self, layout: Layout) -> torch.Tensor:
        room = 1 + sum((size - 1) * stride for size, stride in zip(layout.size, layout.stride, strict=True))
        values = torch.randn(room, generator=torch.Generator(self.device), dtype=self.dtype, device=self.device)
        return values.as_strided(layout.size, layout.stride)

    def operands(self) -> list[torch.Tensor | None]:
        return [None if layout is None else self._random(layout) for layout in self.layouts]


def passes(layer: Layer, operands: Sequence[Any], wanted: tuple[bool, ...]) -> list[Callable[[bool], object]]:
    """The three passes, and then the last two in one call, which may have kernels of its own.

    Each takes whether to go by our route. `wanted` says which operands have gradients.
    """
    x, weight, bias = operands
    with planning():
        dy = routes.forward(layer, True, x, weight, bias)
    dy.normal_(generator=torch.Generator(dy.device))
    return [
        lambda ours: routes.forward(layer, ours, x, weight, bias),
        lambda ours: routes.gradients(layer, ours, dy, x, weight, (wanted[0], False, False)),
        lambda ours: routes.gradients(layer, ours, dy, x, weight, (False, *wanted[1:])),
        lambda ours: routes.gradients(layer, ours, dy, x, weight, wanted),
    ]


def kernels_of(call: Callable[[bool], object]) -> list[Kernel] | None:
    """Not yet built. None if one is a general kernel, which is never worth timing."""
    with planning() as kernels:
        call(True)
    return None if any("general" in kernel.plan.file for kernel in kernels) else kernels


def build(kernels: Iterable[Kernel], progress: bool) -> None:
    pending = [kernel for kernel in dict.fromkeys(kernels) if not kernel.is_built]
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        list(
            tqdm(pool.map(Kernel.build, pending), "building kernels", len(pending), disable=not (progress and pending))
        )
    finally:
        pool.shutdown(cancel_futures=True)


def seconds(call: Callable[[], object], device: torch.device) -> float:
    """Of calls back to back, which take the longer of the host's time and the device's."""

    def timed(count: int) -> float:
        torch.cuda.synchronize(device)
        began = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize(device)
        return (time.perf_counter() - began) / count

    call()
    count = min(int(ROUND_SECONDS / timed(1)) + 1, MOST_CALLS)
    return min(timed(count) for _ in range(ROUNDS))


def wins(call: Callable[[bool], object], device: torch.device) -> tuple[bool, str]:
    theirs, ours = seconds(lambda: call(False), device), seconds(lambda: call(True), device)
    won = theirs > LEAST_GAIN * ours and theirs - ours > LEAST_SAVED_SECONDS
    return won, f"timed at {ours * 1e3:.3f} ms against PyTorch's {theirs * 1e3:.3f} ms"
