"""What every operator asks of its tensors."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch

from solutions.kernel import C_TYPES, Layout

_HERE = contextlib.nullcontext()


def check_alike(input: torch.Tensor, **others: torch.Tensor | None) -> None:
    if input.dtype not in C_TYPES:
        raise ValueError(f"input must be float32, bfloat16, float16 or float64, but is {input.dtype}")
    for name, tensor in others.items():
        if tensor is not None and (tensor.dtype != input.dtype or tensor.device != input.device):
            raise ValueError(
                f"{name} is {tensor.dtype} on {tensor.device}, but input is {input.dtype} on {input.device}"
            )


def check_input(input: torch.Tensor, axes: int) -> None:
    if input.dim() == axes + 2 and 0 not in input.shape:
        return
    if input.dim() not in (axes + 1, axes + 2):
        raise ValueError(f"input must have {axes + 1} or {axes + 2} dimensions, but has shape {tuple(input.shape)}")
    if 0 in input.shape[-axes - 1 :]:
        raise ValueError(f"input of shape {tuple(input.shape)} may be empty only along the batch")


def is_autocast(argument: object) -> bool:
    """Whether autocast converts it."""
    return isinstance(argument, torch.Tensor) and argument.is_floating_point() and argument.dtype != torch.float64


def tf32_allowed() -> bool:
    # `allow_tf32` cannot be read once the newer per-operator setting has been used; this one always can.
    return torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride())


def is_channels_last(layout: Layout) -> bool:
    """Whether the channels lie closer together than any two positions. It holds for slices of such a tensor too."""
    spatial = [stride for size, stride in zip(layout.size[2:], layout.stride[2:], strict=True) if size > 1]
    return bool(spatial) and 0 < layout.stride[1] <= min(spatial) and (layout.size[1] > 1 or layout.stride[1] == 1)


def dense(size: Sequence[int], channels_last: bool) -> Layout:
    spatial = [math.prod(size[axis + 1 :]) * (size[1] if channels_last else 1) for axis in range(2, len(size))]
    return Layout(tuple(size), (math.prod(size[1:]), 1 if channels_last else math.prod(size[2:]), *spatial))


def dense_as(size: Sequence[int], tensor: torch.Tensor) -> Layout:
    """With the channels where `tensor` has them."""
    return dense(size, is_channels_last(layout_of(tensor)))


def volumes(tensor: torch.Tensor) -> torch.Tensor:
    """Kernels see an image as a volume of one plane."""
    return tensor if tensor.dim() == 5 else tensor.unsqueeze(2)


def empty(layout: Layout, like: torch.Tensor) -> torch.Tensor:
    return like.new_empty_strided(layout.size, layout.stride)


def contiguous(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.contiguous()


def in_layout(gradient: torch.Tensor, channels_last: bool) -> torch.Tensor:
    """A gradient in the other layout is copied: a warp's reads of it would each touch another line."""
    if 0 in gradient.stride() or is_channels_last(layout_of(gradient)) == channels_last:
        return gradient
    return gradient.contiguous(memory_format=last_format(gradient) if channels_last else torch.contiguous_format)


def last_format(tensor: torch.Tensor) -> torch.memory_format:
    return torch.channels_last_3d if tensor.dim() == 5 else torch.channels_last


def weight_format(weight: torch.Tensor) -> torch.memory_format:
    """In which the kernels read a weight, and write its gradient."""
    last = not weight.is_contiguous() and weight.is_contiguous(memory_format=last_format(weight))
    return last_format(weight) if last else torch.contiguous_format


def alignment_of(tensor: torch.Tensor) -> int:
    """In bytes, up to 16."""
    address = tensor.data_ptr() | 16
    return address & -address


def on_device(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    elsewhere = (index := tensor.get_device()) >= 0 and index != torch._C._cuda_getDevice()
    return torch.cuda.device(tensor.device) if elsewhere else _HERE
