"""Applies the settings that set the baselines apart from a solution, and from each other."""

import gc
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def configure(baseline: str | None, device: torch.device) -> None:
    torch.backends.cudnn.benchmark = baseline in ("cudnn", "compile")
    if baseline == "compile":
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        from torch._inductor import config

        # A choice of kernel that was tuned beside other work, and kept, would weaken this baseline.
        config.autotune_local_cache = False
        # Starts the compiler while others have the device.
        torch.compile(lambda x: x + 1)(torch.zeros(8, device=device))
        gc.freeze()  # A collection that walks the compiler's modules takes a quarter of a second.


def callable_of(model: nn.Module, baseline: str | None) -> Callable[..., Any]:
    if baseline != "compile":
        return model
    torch.compiler.reset()
    return torch.compile(model, dynamic=False)
