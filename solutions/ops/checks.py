"""Checks of a call's tensors. Each failure is a ValueError that names the argument."""

import torch

from solutions.runtime.plan import C_TYPES


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise ValueError(f"{name} must be a tensor, but is of type {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise ValueError(f"{name} must be a dense tensor, but is {'nested' if value.is_nested else value.layout}")


def check_input(input: torch.Tensor, axes: int) -> None:
    if isinstance(input, torch.Tensor) and input.dim() == axes + 2 and input.numel():
        return
    check_tensor("input", input)
    if input.dim() not in (axes + 1, axes + 2):
        raise ValueError(f"input must have {axes + 1} or {axes + 2} dimensions, but has shape {tuple(input.shape)}")
    if 0 in input.shape[-axes - 1 :]:
        raise ValueError(f"input of shape {tuple(input.shape)} may be empty only along the batch")


def check_alike(input: torch.Tensor, **others: torch.Tensor | None) -> None:
    if input.dtype not in C_TYPES:
        raise ValueError(f"input must be float32, bfloat16, float16 or float64, but is {input.dtype}")
    for name, tensor in others.items():
        if tensor is not None and (tensor.dtype != input.dtype or tensor.device != input.device):
            raise ValueError(
                f"{name} is {tensor.dtype} on {tensor.device}, but input is {input.dtype} on {input.device}"
            )


def check_shape(name: str, tensor: torch.Tensor, size: tuple[int, ...]) -> None:
    if tuple(tensor.shape) != size:
        raise ValueError(f"{name} must have the output's shape {size}, but has {tuple(tensor.shape)}")
