"""Times two models in turns, and measures how far a result is from the exact one."""

import copy
import datetime
import functools
import statistics
import time
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch

import solutions
from solutions.graph.candidates.folding import FOLDED
from solutions.graph.capture.frames import has_own_code

WARM_ROUNDS, ROUNDS = 2, 21
LONG_MS, LONG_ROUNDS = 500, 5  # A round that takes longer than this is repeated only so often.


class Taken(NamedTuple):
    ms: float
    peak_gb: float


@functools.cache
def _with_own_code(kind: Any) -> Any:
    old = kind.forward
    new = types.FunctionType(old.__code__.replace(), old.__globals__, old.__name__, old.__defaults__, old.__closure__)
    new.__kwdefaults__ = old.__kwdefaults__
    return type(kind.__name__, (kind,), {"forward": new, "__module__": kind.__module__})


def fused_copy(model: torch.nn.Module) -> torch.nn.Module:
    """The copy's modules get code of their own. Where one backend gives a function up, Dynamo does so for all."""
    for module in (twin := copy.deepcopy(model)).modules():
        if has_own_code(module):
            module.__class__ = _with_own_code(cast(Any, type(module)))
    return solutions.fuse(twin)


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
    *_, warm = ([taken(call, steps) for call in calls] for _ in range(WARM_ROUNDS))
    count = LONG_ROUNDS if sum(each.ms for each in warm) > LONG_MS else ROUNDS
    rounds = [[taken(call, steps) for call in calls] for _ in range(count)]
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
