"""Puts Triton's interpreter behind its launches. Each kernel is compiled for a GPU first, and that finds its errors."""

import collections
import functools
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import Autotuner, JITFunction, OutOfResources

from harness.build import NotEmulated
from harness.build.journal import JOURNAL, Extension
from harness.errors import Failure, one_line
from harness.runner import compilations, no_gpu
from harness.runner.interpreter import semantics

H100 = (9, 0)
# The interpreter holds these as integers, and would do its arithmetic on those.
_NARROW_FLOAT = re.compile(r"(?:[<x]|: )(bf16|f8E\w+)\b")


@dataclass(frozen=True)
class Interpreted(Extension):
    """Stands in the journal for one kernel, as an emulated extension does for its own."""

    name: str = ""
    counts: collections.Counter[str] = field(default_factory=collections.Counter)

    def counter(self, name: str) -> int:
        return self.counts[name]

    def text(self, name: str) -> str:
        return self.name if name == "kernels" else ""


class Driver:
    """Answers what Triton asks of a GPU before a launch."""

    def __init__(self, capability: tuple[int, ...]) -> None:
        self._target = GPUTarget("cuda", 10 * capability[0] + capability[1], 32)

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def __getattr__(self, name: str) -> Any:
        raise NotEmulated(f"it uses {name} of Triton's driver, which needs a GPU")


@functools.cache
def _entry(function: Callable[..., Any]) -> Interpreted:
    JOURNAL.notify("emulating")
    place = Path(function.__code__.co_filename), function.__code__.co_firstlineno
    JOURNAL.loaded.append(entry := Interpreted(place[0], False, False, place, function.__name__))
    return entry


def _compiled(run: Callable[..., Any], kernel: JITFunction, *arguments: Any, **keywords: Any) -> Any:
    """Does what a launch on a GPU does before it starts the kernel. An error here would arise there too."""
    try:
        compiled = run(kernel, *arguments, warmup=True, **keywords)
        if (asked := compiled.metadata.shared) > (most := no_gpu.PROPERTIES.shared_memory_per_block_optin):
            raise OutOfResources(asked, most, "shared memory")
    except Exception as error:
        compilations.on_any_machine.append(error)
        raise
    return compiled


def _launch(
    run: Callable[..., Any], kernel: JITFunction, *arguments: Any, grid: Any, warmup: bool, **keywords: Any
) -> Any:
    compiled = _compiled(run, kernel, *arguments, grid=grid, **keywords)
    if warmup:
        return compiled
    if kernel.is_gluon():
        raise NotEmulated("it uses Gluon, which needs a GPU")
    if narrow := _NARROW_FLOAT.search(compiled.asm["ttir"]):
        raise NotEmulated(f"its kernel {kernel.__name__} uses {narrow[1]}, which Triton's interpreter does not follow")
    given = {each.name: each.default for each in kernel.params} | dict(zip(kernel.arg_names, arguments, strict=False))
    grid = tuple(grid(given | keywords) if callable(grid) else grid)
    entry, began = _entry(kernel.fn), time.thread_time_ns()
    try:
        semantics.interpret(kernel, compiled, grid, arguments, keywords)
    except Exception as error:
        cause = error.__cause__ or error
        if isinstance(cause, Failure | MemoryError):
            raise cause from None
        raise NotEmulated(f"Triton's interpreter cannot run its kernel {kernel.__name__}: {one_line(cause)}") from None
    entry.counts.update(launches=1, nanoseconds=time.thread_time_ns() - began)
    return compiled


def _tie(tuner: Autotuner, call: Callable[[], Any], quantiles: Any) -> list[float]:
    """Runs a configuration once, as its trial would change the arguments on a GPU too. The first that runs wins."""
    call()
    return [1.0] * len(quantiles)


def install(ahead_for: tuple[int, ...] | None) -> None:
    """`ahead_for` is as in `Load`. If it is set, a launch only fills Triton's cache."""
    triton.runtime.driver.set_active(Driver(ahead_for or H100))
    run = JITFunction.run

    def launch(*arguments: Any, warmup: bool, **keywords: Any) -> Any:
        return _launch(run, *arguments, warmup=warmup or ahead_for is not None, **keywords)

    JITFunction.run, Autotuner.do_bench = launch, _tie
