"""Keeps the oracle's gradients of dense convolutions from cuDNN, which is slow at them in float64.

On an H200, a step of two 3-D layers took 0.99 s with it and 0.06 s without, and a check takes many such steps. With
groups, PyTorch's own kernels would loop over them.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class WithoutCudnn(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.convolution_backward.default and args[0].dtype == torch.float64 and args[9] == 1:
            before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
            try:
                return func(*args)
            except RuntimeError:
                pass  # PyTorch's own kernels unfold a whole sample, which may not fit.
            finally:
                torch.backends.cudnn.enabled = before
        return func(*args, **(kwargs or {}))
