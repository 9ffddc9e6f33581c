"""Turns an exception in a runner into a verdict."""

import dis
import errno
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

from harness.build import BuildError, NotEmulated, ToolchainError, guarded_memory
from harness.build.errors import CompilerStopped, MachineError
from harness.build.journal import JOURNAL
from harness.device import driver
from harness.errors import COMPILER_STOPPED, MACHINE_FAULT, Failure, one_line
from harness.problem.kernels import GPU_PACKAGES
from harness.runner import compilations, triton_builds

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_ONLY_ON_GPU = re.compile(r"from the '(CPU|CUDA)' backend|not compiled with CUDA|ATen_cuda|NVIDIA driver|torch\.cuda\.")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(20):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _is_made_up(error: BaseException) -> bool:
    """Says whether the solution has raised the error by itself, so that its type and its words prove nothing."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if not last or dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS":
        return False
    return Path(last.tb_frame.f_code.co_filename).resolve() in JOURNAL.own_files()


def _gpu_package(error: BaseException) -> str | None:
    """Returns the package for GPUs that is missing, or inside which the error arose."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules += [error.name or ""] if isinstance(error, ImportError) else []
    packages = (*(name.partition(".")[0] for name in GPU_PACKAGES), "torch.cuda")
    return next((name for module in modules for name in packages if f"{module}.".startswith(f"{name}.")), None)


def emulated_fault() -> Failure | None:
    """Returns the verdict on an emulated kernel's illegal access, if there has been one."""
    text = JOURNAL.first_text("fault") or guarded_memory.damage()
    return Failure("runtime_error", "illegal_access", f"a kernel {text}") if text else None


def _describe(error: BaseException, source: Path) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(source)]
    place = f" at {source.name} line {lines[-1]}" if lines else ""
    return f"{type(error).__name__}{place}: {str(error).strip()[:1500]}"


def classify(error: BaseException, source: Path, device: torch.device) -> Failure:
    if illegal_access := emulated_fault():
        return illegal_access
    causes = [each for each in _chain(error) if not _is_made_up(each)]
    for cause in causes:
        if isinstance(cause, MachineError):
            return Failure(
                "not_judged", COMPILER_STOPPED if type(cause) is CompilerStopped else MACHINE_FAULT, str(cause)
            )
        if isinstance(cause, OSError) and cause.errno in _NO_ROOM:
            return Failure("not_judged", MACHINE_FAULT, f"a disk of this machine is full: {one_line(cause)}")
        if isinstance(cause, Failure) and cause.status != "not_judged":
            return cause
        if isinstance(cause, BuildError):
            return Failure("build_error", "compile_error", str(cause))
        if cause in compilations.failures:
            return Failure("build_error", "compile_error", triton_builds.describe(list(_chain(cause))))
        if isinstance(cause, NotEmulated):
            return Failure("not_judged", "needs_gpu", str(cause))
        if isinstance(cause, ToolchainError):
            return Failure("not_judged", "no_toolchain", str(cause))
    is_certain = any(cause in compilations.on_any_machine for cause in causes)
    if device.type == "cpu" and not is_certain and (package := next(filter(None, map(_gpu_package, causes)), None)):
        remedy = ", or else `pip install triton` for its interpreter" * (package == "triton" not in sys.modules)
        return Failure("not_judged", "needs_gpu", f"it uses {package}, which needs a GPU{remedy}")
    message = _describe(error, source)
    # PyTorch raises these where an operator or an object exists only on a GPU.
    if error in causes and guarded_memory.is_installed() and _ONLY_ON_GPU.search(str(error)):
        return Failure("not_judged", "needs_gpu", f"it uses a part of PyTorch that needs a GPU: {message[:300]}")
    if refusal := JOURNAL.first_text("refusal"):
        return Failure("runtime_error", "cuda_error", f"a launch was refused, since {refusal}; {message}")
    if isinstance(error, SyntaxError):
        return Failure("build_error", "syntax_error", message)
    # PyTorch's CPU allocator raises a bare RuntimeError.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in message:
        return Failure("runtime_error", "out_of_memory", message)
    if device.type == "cuda":
        try:
            driver.function("cuCtxSynchronize")()
        except driver.DriverError as fault:
            reason = "illegal_access" if fault.code in driver.ILLEGAL_ACCESS else "cuda_error"
            return Failure("runtime_error", reason, f"a kernel faulted: {str(fault).partition(': ')[2]}")
    return Failure("runtime_error", "exception", message)
