"""Chooses passes from shapes alone. Each function returns a reason to stay with PyTorch, or "" for none."""

import math
from typing import Any

import torch

from solutions.geometry import INT32_LIMIT, POOLS, Arguments, is_channels_last
from solutions.routing.forms import dtype_of
from solutions.runtime.plan import C_TYPES

DEVICES = ("cuda",)
# On less input PyTorch takes tens of microseconds, and to save some of those is not worth a build.
LEAST_ELEMENTS = 1 << 21
# Past these, a stencil does not fit in registers.
MOST_TAPS, MOST_MULTIPLIER, MOST_STRIDE = 31 * 31, 8, 4
# Of a group at stride 1, of a strided layer's input, and of a transposed layer's output. Wider ones need a race.
MOST_NARROW_CHANNELS, MOST_IMAGE_CHANNELS, MOST_UPSAMPLED_CHANNELS = 32, 4, 128
MOST_POINTWISE_CHANNELS = 64  # On the narrower side.
MOST_SEQUENCE_CHANNELS = 512  # PyTorch has no channels-last sequences, so cuDNN copies each one both ways.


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


def _stencil(arguments: Arguments, x: torch.Tensor, weight: Any) -> str:
    if arguments.kind == "adaptive_pool":
        return "PyTorch may be as fast on an adaptive pool (example inputs would time it)"
    if arguments.kind == "pool" and arguments.kernel_size == tuple(x.shape[2:]) and not any(arguments.padding):
        return ""
    taps, multiplier = math.prod(arguments.kernel_size), 1
    if weight is not None:
        multiplier = weight.shape[1] if arguments.kind == "transposed" else weight.shape[0] // arguments.groups
    if taps > MOST_TAPS or multiplier > MOST_MULTIPLIER or max(arguments.stride) > MOST_STRIDE:
        return "its window, stride or multiplier may be too large for the tuned kernels"
    return ""


def _dense(arguments: Arguments, x: torch.Tensor, weight: Any, bias: Any) -> str:
    """A dense layer moves only where cuDNN's tiles stay part empty, and in a type that surely has tensor cores."""
    if arguments.kind == "pointwise":
        # A wider layer still gains where we spare PyTorch's passes for the bias, or cuDNN's transposes of a volume.
        spares = bias is not None or (x.dim() == 5 and not is_channels_last(x))
        gains = min(weight.shape[:2]) <= MOST_POINTWISE_CHANNELS * (2 if spares else 1)
    elif x.dim() == 3 and arguments.groups == 1:
        gains = max(weight.shape[:2]) <= MOST_SEQUENCE_CHANNELS
    elif arguments.kind == "transposed":
        # On images in channels last, cuDNN catches up sooner.
        most = MOST_UPSAMPLED_CHANNELS // (2 if x.dim() == 4 and is_channels_last(x) else 1)
        gains = max(arguments.stride) == 2 and arguments.groups == 1 and weight.shape[1] <= most
    elif max(arguments.stride) == 1:
        gains = max(weight.shape[0] // arguments.groups, weight.shape[1]) <= MOST_NARROW_CHANNELS
    else:
        gains = x.shape[1] <= MOST_IMAGE_CHANNELS and max(arguments.stride) <= MOST_STRIDE
    if gains and dtype_of(arguments, x).itemsize == 2:
        return ""
    return "cuDNN is often as fast on such dense layers (example inputs would time it)"


def left_to_compiler(arguments: Arguments, x: torch.Tensor, weight: Any) -> str:
    """A compiler fuses the bias, so a pointwise layer must win without it. A small one still spares the host."""
    if arguments.kind in POOLS and (arguments.kind != "pool" or x.dim() != 5):
        return "the compiler fuses such a pool with its neighbours"
    stays = arguments.kind == "pointwise" and x.numel() >= LEAST_ELEMENTS and _dense(arguments, x, weight, bias=None)
    return "it is pointwise, and the compiler fuses its bias" if stays else ""


def slower(arguments: Arguments, x: torch.Tensor, weight: Any, bias: Any = None) -> tuple[str, ...]:
    """Returns a reason for each pass."""
    if x.numel() * (math.prod(arguments.stride) if arguments.kind == "transposed" else 1) < LEAST_ELEMENTS:
        return ("it is too small to gain much (example inputs would time it)",) * 3
    transposed_stencil = arguments.kind == "transposed" and arguments.groups == x.shape[1] > 1
    stencil = transposed_stencil or arguments.kind in ("depthwise", *POOLS)
    return (_stencil(arguments, x, weight) if stencil else _dense(arguments, x, weight, bias),) * 3
