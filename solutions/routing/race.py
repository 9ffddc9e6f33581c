"""Builds the kernels that a layer's passes need, and times each pass against PyTorch's."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from solutions import tensors
from solutions.kernel import Kernel, Layout, planning
from solutions.routing import forms
from solutions.routing import layer as routes
from solutions.routing.layer import Layer
from solutions.routing.passes import ours as ours_of
from solutions.routing.selection import Cost

ROUNDS, ROUND_SECONDS, MOST_CALLS = 3, 1e-3, 8
CLOCKS_PER_SECOND = 2e9


@dataclass(frozen=True)
class Entry:
    """A layer on one kind of input."""

    layer: Layer
    layouts: tuple[Layout | None, ...]  # Of the input, the weights and the bias.
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, layer: Layer, x: torch.Tensor, weight: Any, bias: Any) -> "Entry":
        x, *rest = forms.form_of(layer, x, weight).operands(x, weight, bias)
        return cls(layer, tuple(None if t is None else tensors.layout_of(t) for t in (x, *rest)), x.dtype, x.device)

    def _random(self, layout: Layout) -> torch.Tensor:
        room = 1 + sum((size - 1) * stride for size, stride in zip(layout.size, layout.stride, strict=True))
        values = torch.randn(room, generator=torch.Generator(self.device), dtype=self.dtype, device=self.device)
        return values.as_strided(layout.size, layout.stride)

    def operands(self) -> list[torch.Tensor | None]:
        return [None if layout is None else self._random(layout) for layout in self.layouts]


def passes(
    layer: Layer, operands: Sequence[Any], wanted: tuple[bool, ...], taped: bool = False
) -> list[Callable[[bool], object]]:
    """The three passes, and then the last two in one call, which may have kernels of its own.

    Each takes whether to go by our route. `wanted` says which operands have gradients. Only passes that
    are not `taped` can be planned.
    """
    x, weight, bias = operands
    with planning():
        dy = routes.forward(layer, True, x, weight, bias)
    dy.normal_(generator=torch.Generator(dy.device))
    own = ours_of(layer, taped)

    def gradients(*asked: bool) -> Callable[[bool], object]:
        bits = routes.bits(asked)
        return lambda ours: (
            own.gradients((dy, x, weight), bits) if ours else routes.gradients(layer, False, dy, x, weight, asked)
        )

    return [
        lambda ours: own.forward(operands, 0) if ours else routes.forward(layer, False, x, weight, bias),
        gradients(wanted[0], False, False),
        gradients(False, *wanted[1:]),
        gradients(*wanted),
    ]


def kernels_of(call: Callable[[bool], object]) -> list[Kernel] | None:
    """Not yet built. None if one is a general kernel, which is never worth timing."""
    with planning() as kernels:
        call(True)
    return None if any("general" in kernel.plan.file for kernel in kernels) else kernels


def build(kernels: Iterable[Kernel], progress: bool) -> None:
    """Each starts as soon as it is given."""
    pool, pending, jobs = ThreadPoolExecutor(len(os.sched_getaffinity(0))), [], {}
    try:
        for kernel in (each for each in kernels if not each.is_built):
            pending.append(kernel)
            # Layers often share a source, and a second builder would only wait for the first.
            if (source := kernel.plan.source()) not in jobs:
                jobs[source] = pool.submit(kernel.build)
        for job in tqdm(as_completed(jobs.values()), "building kernels", len(jobs), disable=not (progress and jobs)):
            job.result()
    finally:
        pool.shutdown(cancel_futures=True)
    for kernel in pending:
        kernel.build()


def cost(call: Callable[[], object], device: torch.device) -> Cost:
    def timed(count: int, wait: float) -> Cost:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        torch.cuda._sleep(int(wait * CLOCKS_PER_SECOND))  # Meanwhile the host queues the calls.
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
