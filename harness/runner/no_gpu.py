"""Lets a solution that was written for a GPU run on a machine without one, or say that it cannot."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from harness.build import NotEmulated


def _refuse(what: str) -> Callable[..., Any]:
    def refuse(*arguments: Any, **keywords: Any) -> None:
        raise NotEmulated(f"it uses {what}, which needs a GPU")

    return refuse


def refuse_gpu_calls() -> None:
    """Gives the calls that need a GPU one error, which is never held against the solution."""
    torch.cuda._lazy_init = _refuse("a CUDA device from Python")  # type: ignore[assignment]
    for name in ("Stream", "Event", "CUDAGraph"):
        getattr(torch.cuda, name).__new__ = _refuse(f"torch.cuda.{name}")


def build_for(capability: tuple[int, ...]) -> None:
    """Makes this process build for a GPU that it cannot see."""
    torch.cuda.is_available = lambda: True
    torch.cuda.get_device_capability = lambda device=None: tuple(capability)  # type: ignore[assignment, return-value]


def _on_cpu(value: Any) -> Any:
    is_device = isinstance(value, torch.device) or (isinstance(value, str) and value.partition(":")[0] == "cuda")
    return torch.device("cpu") if is_device and torch.device(value).type == "cuda" else value


class CudaIsTheCpu(TorchFunctionMode):
    """Sends `device="cuda"`, `.to("cuda")` and `.cuda()` to the CPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.device:
            return func(*args, **(kwargs or {}))
        return func(*map(_on_cpu, args), **{name: _on_cpu(value) for name, value in (kwargs or {}).items()})


def pose_as_gpu() -> None:
    """Makes a solution take the path that launches its emulated CUDA, and not a fallback for CPU tensors."""
    if isinstance(torch.Tensor.__dict__.get("is_cuda"), property):
        return

    def is_cuda(tensor: torch.Tensor) -> bool:
        return sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] != "torch"

    torch.Tensor.is_cuda = property(is_cuda)  # type: ignore[assignment, misc]
    torch.cuda.synchronize = lambda device=None: None
    torch._C._push_on_torch_function_stack(CudaIsTheCpu())
