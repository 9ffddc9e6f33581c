"""How soon a fused network answers on a new size, and in a new process."""

import copy
import multiprocessing
import random
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch

import solutions
from benchmarks.networks.comparing import captured, in_turns, taken
from benchmarks.networks.models import NETWORKS

# The dimension that varies, the first two sizes, and the later ones.
VARIED = {
    "resnet50": (0, (16, 32), [24, *(n for n in range(64, 0, -1) if n != 24)]),
    "hifigan": (1, (256, 512), random.Random(0).sample(range(128, 1025), 200)),
}
COMPARED, SLOW_SECONDS = 3, 0.5
SIZES_TITLES = (
    "Network|First size s|Second size s|Third size s|Later sizes, median s|Slowest s|Sizes over 0.5 s"
    "|Time over that of a model made for the size"
)
RESTART_TITLES = "Network|Process|Compiled s|Fused s"


def _prepared(name: str) -> tuple[Any, torch.Tensor]:
    model, x = NETWORKS[name].prepared(channels_last=True)
    return model.eval().bfloat16(), x.bfloat16()


@torch.no_grad()
def on_sizes(name: str) -> list[str]:
    (model, x), (dim, first, later) = _prepared(name), VARIED[name]
    x = torch.cat([x, x], dim)

    def call(fused: Any, size: int) -> Any:
        return partial(fused, x.narrow(dim, 0, size).clone())

    ours, ratios = solutions.fuse(copy.deepcopy(model)), []
    start = [f"{taken(call(ours, size)).ms / 1e3:.1f}" for size in first]
    seconds = {size: taken(call(ours, size)).ms / 1e3 for size in later}
    for size in random.Random(0).sample(later, COMPARED):
        found, made = in_turns([captured(call(each, size)) for each in (ours, solutions.fuse(copy.deepcopy(model)))], 1)
        ratios.append(f"{found.ms / made.ms:.2f} at {size}")
    figures = seconds[later[0]], statistics.median(seconds.values()), max(seconds.values())
    slow = ", ".join(str(size) for size in later if seconds[size] > SLOW_SECONDS) or "none"
    return [name, *start, *(f"{each:.2f}" for each in figures), slow, ", ".join(ratios)]


@torch.no_grad()
def first_call_seconds(name: str, fused: bool) -> float:
    torch.backends.cudnn.benchmark = True
    model, x = _prepared(name)
    return taken(lambda: (solutions.fuse if fused else torch.compile)(model)(x)).ms / 1e3  # type: ignore[operator]


def on_restart(name: str) -> Iterator[list[str]]:
    """Each side runs in two new processes, of which the first fills the caches if they are empty."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for process in ("first", "second"):
            yield [name, process, *(f"{each:.1f}" for each in pool.map(first_call_seconds, [name] * 2, (False, True)))]
