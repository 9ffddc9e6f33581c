"""Lets a solution that was written for a GPU run on a machine without one, or say that it cannot."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from harness.build import NotEmulated
from harness.problem.ownership import LIBRARY_NAMESPACE
from harness.problem.source import LIBRARY

_CPU, _GPU = torch.device("cpu"), torch.device("cuda", 0)
# These agree with what the emulator's runtime tells C++.
PROPERTIES = SimpleNamespace(
    name="emulated GPU",
    major=8,
    minor=0,
    multi_processor_count=4,
    warp_size=32,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    total_memory=16 << 30,
)
_STREAM = SimpleNamespace(cuda_stream=0, device=_GPU, synchronize=lambda: None)
_ANSWERS = {
    "is_available": True,
    "is_initialized": True,
    "is_bf16_supported": True,
    "device_count": 1,
    "current_device": 0,
    "set_device": None,
    "get_device_name": PROPERTIES.name,
    "get_device_capability": (PROPERTIES.major, PROPERTIES.minor),
    "get_device_properties": PROPERTIES,
    "current_stream": _STREAM,
    "default_stream": _STREAM,
    "is_current_stream_capturing": False,
    "device": contextlib.nullcontext(),
}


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


def _caller() -> str:
    """Returns the package of the code that called this function's caller."""
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]


def _is_deceived(package: str) -> bool:
    """PyTorch, the harness and the library know how to work on a CPU, and must see that they do."""
    return package not in ("torch", "harness", LIBRARY.name)


class CudaIsElsewhere(TorchFunctionMode):
    """Sends `device="cuda"`, `.to("cuda")` and `.cuda()` to another device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def _moved(self, value: Any) -> Any:
        is_device = isinstance(value, torch.device) or (isinstance(value, str) and value.partition(":")[0] == "cuda")
        return self._device if is_device and torch.device(value).type == "cuda" else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if func in (torch.device, torch.amp._enter_autocast):  # A compiled graph enters autocast through the second.
            return func(*args, **(kwargs or {}))
        keywords = {name: self._moved(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
        return func(*map(self._moved, args), **keywords)


@functools.cache
def pose_as_gpu(device: torch.device = _CPU) -> None:
    """Makes tensors say that they are on a GPU, and sends to `device` what is then meant for one."""
    torch.Tensor.is_cuda = property(lambda tensor: _caller() != "torch")  # type: ignore[assignment, misc]
    torch.cuda.synchronize = lambda device=None: None
    torch._C._push_on_torch_function_stack(CudaIsElsewhere(device))


@functools.cache
def answer_as_gpu() -> None:
    """Gives a solution's own code the answers of a machine with a GPU, so that it takes the path of its kernels."""

    def answering(real: Any, answer: Any) -> Callable[..., Any]:
        return lambda *arguments, **keywords: answer if _is_deceived(_caller()) else real(*arguments, **keywords)

    def device(tensor: torch.Tensor) -> torch.device:
        real = torch._C.TensorBase.device.__get__(tensor)  # type: ignore[attr-defined]
        return _GPU if real.type == "cpu" and _is_deceived(_caller()) else real

    @functools.wraps(usual_autocast := torch.autocast.__init__)  # Dynamo reads its signature, and TorchScript its text.
    def autocast(self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *rest: Any, **more: Any) -> None:
        if device_type == "cuda" and enabled:  # Its casts would be left out, and they decide the answer.
            raise NotEmulated("it uses CUDA's autocast, which needs a GPU")
        usual_autocast(self, device_type, dtype, enabled, *rest, **more)

    @functools.wraps(usual_compile := torch.compile)
    def compile_(*model: Any, backend: Any = "inductor", **options: Any) -> Any:
        """Dynamo would see the CPU behind these answers, so code runs as it is written where a GPU may run it so."""
        if isinstance(backend, str) and backend != LIBRARY_NAMESPACE and not options.get("fullgraph"):
            options["disable"] = True
        return usual_compile(*model, backend=backend, **options)

    pose_as_gpu()
    torch.compile = compile_
    for name, answer in _ANSWERS.items():
        setattr(torch.cuda, name, answering(getattr(torch.cuda, name), answer))
    torch.Tensor.device = property(device)  # type: ignore[assignment, misc]
    torch.Tensor.is_cpu = property(lambda t: not t.is_meta and not _is_deceived(_caller()))  # type: ignore[assignment, misc]
    torch.Tensor.get_device = answering(torch.Tensor.get_device, 0)  # type: ignore[method-assign]
    torch.backends.cudnn.is_available = answering(torch.backends.cudnn.is_available, True)
    torch.accelerator.is_available = answering(torch.accelerator.is_available, True)
    torch.autocast.__init__ = autocast  # type: ignore[method-assign]
