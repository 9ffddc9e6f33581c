"""Turns an exception in a runner into a verdict."""

import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

from harness.build import BuildError, NotEmulated, ToolchainError
from harness.device import driver
from harness.errors import Failure

GPU_PACKAGES = ("triton", "cupy", "numba", "pycuda", "cuda", "cutlass", "tilelang")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(20):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _gpu_package(error: BaseException) -> str | None:
    """Returns the package for GPUs that is missing, or inside which the error arose."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules += [error.name or ""] if isinstance(error, ImportError) else []
    return next((top for module in modules if (top := module.partition(".")[0]) in GPU_PACKAGES), None)


def _describe(error: BaseException, source: Path) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(source)]
    place = f" at {source.name} line {lines[-1]}" if lines else ""
    return f"{type(error).__name__}{place}: {str(error).strip()[:1500]}"


def classify(error: BaseException, source: Path, device: torch.device) -> Failure:
    for cause in _chain(error):
        if isinstance(cause, Failure):
            return cause
        if isinstance(cause, BuildError):
            return Failure("build_error", "compile_error", str(cause))
        if isinstance(cause, NotEmulated):
            return Failure("not_judged", "needs_gpu", str(cause))
        if isinstance(cause, ToolchainError):
            return Failure("not_judged", "no_toolchain", str(cause))
    if device.type == "cpu" and (package := _gpu_package(error)):
        return Failure("not_judged", "needs_gpu", f"it uses {package}, which needs a GPU")
    message = _describe(error, source)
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
