"""Times a call on the GPU and on the host apart."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from solutions.geometry import Layout
from solutions.runtime import torch_private

ROUND_SECONDS, MOST_CALLS = 5e-4, 8
AGREEING, AGREEMENT, MOST_ROUNDS = 3, 1.03, 15
CLOCKS_PER_SECOND = 2e9


class Cost(NamedTuple):
    """The seconds that a call takes the GPU and the host."""

    device: float
    host: float

    def __str__(self) -> str:
        return f"{self.device * 1e3:.3f} + {self.host * 1e3:.3f} ms"


def sample(layout: Layout, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Makes a tensor to time a call on. It has a generator of its own, and no value that a root would make NaN of."""
    room = 1 + sum((size - 1) * stride for size, stride in zip(layout.size, layout.stride, strict=True))
    drawn = dtype if dtype.is_floating_point else None
    values = torch.rand(room, generator=torch.Generator(device), dtype=drawn, device=device).to(dtype)
    return values.as_strided(layout.size, layout.stride)


def least_of(timed: Callable[[], Cost]) -> Cost:
    """Times until the least has been seen a few times. Another process on the GPU lengthens many rounds, unevenly."""
    found = [timed() for _ in range(AGREEING)]
    while len(found) < MOST_ROUNDS and sorted(found)[AGREEING - 1].device > AGREEMENT * min(found).device:
        found.append(timed())
    return Cost(*map(min, zip(*found, strict=True)))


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
        return least_of(lambda: timed(count, 2 * count * first.host))
