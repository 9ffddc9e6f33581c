"""Builds kernel.cu for the input's type, and launches it."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import torch
from reference import Model  # type: ignore[import-not-found]
from torch.utils.cpp_extension import load_inline

C_TYPES = {torch.float32: "float", torch.float64: "double", torch.float16: "__half", torch.bfloat16: "__nv_bfloat16"}
ALLOW_CASTS = ["-U__CUDA_NO_HALF_CONVERSIONS__", "-U__CUDA_NO_BFLOAT16_CONVERSIONS__"]  # torch defines both.


@functools.cache
def launcher(dtype: torch.dtype) -> Callable[..., int]:
    """Builds the kernel for `dtype`, and returns its launcher. With no torch header, a build takes seconds."""
    source = (Path(__file__).parent / "kernel.cu").read_text(encoding="utf-8")
    path = load_inline(
        "kernel",
        cpp_sources="",
        cuda_sources=source,
        extra_cuda_cflags=["-O3", f"-DELEMENT={C_TYPES[dtype]}", *ALLOW_CASTS],
        no_implicit_headers=True,
        is_python_module=False,
    )
    return ctypes.CDLL(path).launch


def launch(*arguments: torch.Tensor | int | float) -> None:
    """Passes tensors as pointers, ints as int64_t and floats as double, and then the stream. The first is a tensor."""
    first = arguments[0]
    assert isinstance(first, torch.Tensor)
    stream = torch.cuda.current_stream().cuda_stream if first.device.type == "cuda" else 0
    words = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in (*arguments, stream)]
    if error := launcher(first.dtype)(
        *(ctypes.c_double(w) if isinstance(w, float) else ctypes.c_int64(w) for w in words)
    ):
        raise RuntimeError(f"the launch failed with CUDA error {error}")


class ModelNew(Model):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.contiguous()
        y = torch.empty_like(x)
        launch(x, self.conv.weight.contiguous(), y, x.numel(), *x.shape[1:])
        return y
