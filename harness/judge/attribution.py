"""Decides whether the machine is to blame, since a solution must not be able to choose that it is not counted."""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from harness.errors import COMPILER_STOPPED, MACHINE_CLAIMS, MACHINE_FAULT, Failure, MachineFault
from harness.judge.context import JobContext
from harness.judge.runner_client import RunnerClient
from harness.judge.surroundings import surroundings_of
from harness.problem.kernels import languages_of

CONTROLS = Path(__file__).with_name("controls")
TRIES = 2  # A fault of the machine may have passed by the time that it is looked for.
MOST_SCRATCH_BYTES = 2 << 30  # A confined solution that has written more is what has filled the disk.
# A solution has taken the judge's memory if it holds this share of the machine's, and so many times its tensors.
HOARD_SHARE, HOARD_RATIO = 1 / 8, 8

T = TypeVar("T")


def require_languages(solution: Path) -> None:
    """Looks before the solution runs, since it may catch the error and fall back on PyTorch."""
    for language in languages_of(solution):
        if not importlib.util.find_spec(language.module.partition(".")[0]):
            message = f"it uses {language.title}, which this machine lacks: pip install {language.package}"
            raise Failure("not_judged", "no_toolchain", message)


def _bytes_under(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += Path(parent, name).lstat().st_blocks * 512
    return total


def _control_fails(context: JobContext, solution: Path, name: str, imports: Sequence[str] = ()) -> Exception | None:
    around = replace(surroundings_of(context.job, solution, context.options, fresh=True), imports=imports)
    control = RunnerClient(context.server, CONTROLS / name, None, context.options, surroundings=around)
    with contextlib.closing(control):
        control.reset_limits(context.options.build_timeout)
        try:
            control.await_load()
        except (Failure, MachineFault) as failure:
            return failure
    return None


def _is_at_fault(context: JobContext, solution: Path, claim: Failure) -> bool:
    """Says whether the machine fails a control solution too, in a new process with the same surroundings."""
    sandbox = surroundings_of(context.job, solution, context.options).sandbox
    if sandbox and _bytes_under(sandbox.scratch) > MOST_SCRATCH_BYTES:
        return False
    return bool(_control_fails(context, solution, "heavy.py" if claim.reason == COMPILER_STOPPED else "bare.py"))


def require_sound_languages(context: JobContext, solution: Path) -> None:
    """Raises Failure if a language that the solution imports is installed, but cannot be imported by itself."""
    for language in languages_of(solution):
        if cause := _control_fails(context, solution, "idle.py", [language.module]):
            message = f"it uses {language.title}, which cannot be imported on this machine: {cause}"
            raise Failure("not_judged", "no_toolchain", message)


def attributed(work: Callable[[], T], context: JobContext, solution: Path) -> T:
    """Does `work`, in which the solution runs. What its runner blames on a sound machine becomes its own failure."""
    for _ in range(TRIES):
        try:
            return work()
        except MachineFault as fault:
            claim = Failure("not_judged", MACHINE_FAULT, str(fault))
        except Failure as failure:
            if failure.reason == "needs_gpu" and context.device.type == "cuda":
                raise Failure("runtime_error", "exception", f"it did not use the GPU, and {failure.message}") from None
            if failure.reason == "import_error" and context.device.type == "cuda":
                require_sound_languages(context, solution)
            if failure.reason not in MACHINE_CLAIMS:
                raise
            claim = failure
        if _is_at_fault(context, solution, claim):
            raise claim if claim.reason == "no_toolchain" else MachineFault(claim.message)
    message = f"the machine's disks and compilers serve other solutions, but for this one {claim.message}"
    if claim.reason == MACHINE_FAULT:
        raise Failure("runtime_error", "exception", message)
    raise Failure("build_error", "compile_error", message)


def _free_and_total(device: torch.device) -> tuple[int, int]:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)
    memory = psutil.virtual_memory()
    return memory.available, memory.total


@contextlib.contextmanager
def within_memory() -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        detail = str(error).split(". ")[0][:100]
        raise Failure(
            "not_judged", "too_large", f"the case is too large for this machine's memory ({detail})"
        ) from None


@contextlib.contextmanager
def unless_hoarded(end_runners: Callable[[], object], device: torch.device, needed_bytes: int = 0) -> Iterator[None]:
    """When the judge runs out of memory, ends the solution's processes and sees how much that sets free."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError):
        before, total = _free_and_total(device)
        end_runners()
        if (held := _free_and_total(device)[0] - before) > max(HOARD_SHARE * total, HOARD_RATIO * needed_bytes):
            message = f"it held {held / 2**30:.1f} GiB of memory, and left too little to check it"
            raise Failure("runtime_error", "out_of_memory", message) from None
        raise
