"""Says which calls cannot go to our operators. Each function returns a reason, or "" for none."""

import math
from typing import Any

import torch

from solutions.geometry import INT32_LIMIT, Arguments
from solutions.routing.forms import dtype_of
from solutions.runtime.plan import C_TYPES

DEVICES = ("cuda",)


def unsupported(arguments: Arguments, x: torch.Tensor, weight: Any, bias: Any) -> str:
    """Input that is wrong stays too, so that its error is PyTorch's."""
    if x.device.type not in DEVICES:
        return f"its input is on the {x.device.type}"
    if x.dim() != len(arguments.stride) + 2:
        return "its input has no batch axis"
    if weight is not None:
        if x.shape[1] != (weight.shape[0] if arguments.kind == "transposed" else weight.shape[1] * arguments.groups):
            return "its input has the wrong number of channels"
        if tuple(weight.shape[2:]) != arguments.kernel_size or (arguments.kind == "depthwise" and weight.shape[1] != 1):
            return "its weights no longer fit its kernel_size or in_channels"
    dtype = dtype_of(arguments, x)
    if dtype not in C_TYPES or any(t is not None and dtype_of(arguments, t) != dtype for t in (weight, bias)):
        return "its operands are not all of one floating type, from 16 bits up"
    if arguments.kind == "dense" and math.prod(arguments.kernel_size) == 1:
        return "it is pointwise, but has groups, a stride or padding"
    if arguments.kind == "pointwise":
        if dtype.itemsize != 2 or (x.is_cuda and torch.cuda.get_device_properties(x.device).major < 8):
            return "it is pointwise, for which our kernel needs 16 bits and sm_80"
        if x.numel() // x.shape[1] >= INT32_LIMIT:
            return "it is pointwise, with more positions than our kernel counts"
    return ""
