"""Times two models in turns, and measures how far a result is from the exact one."""

import datetime
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

import solutions
from solutions.graph.candidates.folding import FOLDED

WARM_ROUNDS, ROUNDS = 2, 21


class Taken(NamedTuple):
    ms: float
    peak_gb: float


def taken(call: Callable[[], object], steps: int = 1) -> Taken:
    """The host waits for the GPU only after all the steps. The time is that of one."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    for _ in range(steps):
        call()
    torch.cuda.synchronize()
    return Taken((time.perf_counter() - began) * 1e3 / steps, torch.cuda.max_memory_allocated() / 1e9)


def in_turns(calls: Sequence[Callable[[], object]], steps: int) -> list[Taken]:
    """Returns each call's median time and its peak of memory."""
    rounds = [[taken(call, steps) for call in calls] for _ in range(WARM_ROUNDS + ROUNDS)][WARM_ROUNDS:]
    return [Taken(statistics.median(t.ms for t in each), each[-1].peak_gb) for each in zip(*rounds, strict=True)]


def captured(call: Callable[[], object]) -> Callable[[], object]:
    """Captures a warm call in a CUDA graph, and returns what replays it."""
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        call()
    return graph.replay


def time_cells(theirs: Taken, ours: Taken) -> list[str]:
    return [f"{theirs.ms:.2f}", f"{ours.ms:.2f}", f"{theirs.ms / ours.ms:.2f}x"]


def error_of(found: torch.Tensor, exact: torch.Tensor) -> float:
    return ((found.float() - exact).norm() / exact.norm()).item()


def error_cell(found: torch.Tensor, exact: torch.Tensor) -> str:
    return f"{error_of(found, exact):.2e}"


def circumstances(fused: torch.nn.Module, steps: int) -> dict[str, object]:
    """Returns the last fields of a record. A model that is `folded` skips products by an exact rewrite."""
    date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    run = {"steps": steps, "device": torch.cuda.get_device_name(), "torch": torch.__version__, "date": date}
    return {"folded": FOLDED in solutions.report(fused), **run}
