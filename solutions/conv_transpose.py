"""Transposed 3-D convolution: checks the arguments, chooses a kernel and runs it."""

import functools
from typing import Any

import torch
from torch import nn

from solutions import tensors
from solutions.dense import transpose_gemm, transpose_general, transpose_narrow
from solutions.depthwise import transpose_stencil
from solutions.kernel import Kernel, Layout, Plan
from solutions.machine import machine_of
from solutions.transpose_geometry import Transpose, make_axes

Triple = tuple[int, ...]


def choose(layer: Transpose) -> Plan:
    # Depthwise sums stay in true float32, so they never fall through to the tensor cores.
    depthwise = layer.in_channels == 1 and layer.groups > 1
    tuned = [transpose_stencil] if depthwise else [transpose_narrow, transpose_gemm, transpose_stencil]
    return next(filter(None, (family.plan(layer) for family in tuned)), None) or transpose_general.plan(layer)


def _tf32_allowed() -> bool:
    # `allow_tf32` cannot be read once the newer per-operator setting has been used; this one always can.
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=1024)
def _layer(size: Triple, weight: Triple, bias: Triple | None, arguments: tuple[Any, ...], *context: Any) -> Transpose:
    stride, padding, output_padding, groups, dilation = arguments
    if groups < 1 or weight[0] % groups or 0 in weight:
        raise ValueError(f"weight of shape {tuple(weight)} cannot be split into groups={groups}")
    if size[1] != weight[0]:
        raise ValueError(f"input of shape {tuple(size)} must have {weight[0]} channels, but has {size[1]}")
    if bias is not None and bias != (weight[1] * groups,):
        raise ValueError(f"bias must have shape ({weight[1] * groups},), but has {tuple(bias)}")
    if 0 in size[2:] and size[0]:
        raise ValueError(f"input of shape {tuple(size)} may be empty only along the batch")
    axes = make_axes(
        size[2:],
        kernel_size=weight[2:],
        stride=stride,
        padding=padding,
        dilation=dilation,
        output_padding=output_padding,
    )
    return Transpose(size[0], weight[0] // groups, weight[1], groups, axes, *context)


@functools.lru_cache(maxsize=1024)
def _kernel(layer: Transpose, in_stride: Triple) -> tuple[Kernel, Layout]:
    return Kernel(choose(layer), Layout(layer.in_size, in_stride), layer.output, layer.machine), layer.output


def _forward(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *arguments: Any) -> torch.Tensor:
    tensors.check_alike(x, weight=weight, bias=bias)
    if weight.dim() != 5:
        raise ValueError(f"weight must have 5 dimensions, but has shape {tuple(weight.shape)}")
    device = x.device
    channels_last = any(not t.is_contiguous() and tensors.is_channels_last(tensors.layout_of(t)) for t in (x, weight))
    alignment = tensors.alignment_of(x) if x.is_contiguous() else 16
    context = (x.dtype, machine_of(device), _tf32_allowed(), channels_last, alignment)
    layer = _layer(x.shape, weight.shape, None if bias is None else bias.shape, arguments, *context)
    if layer.batch == 0:
        return x.new_empty(layer.output.size)
    with tensors.on_device(x):
        kernel, output = _kernel(layer, x.stride())
        if kernel.plan.file != transpose_general.FILE:
            x = x.contiguous()
        y = tensors.empty(output, x)
        kernel(x, weight.contiguous(), None if bias is None else bias.contiguous(), y, device=device)
    return y


class _ForwardOnly(torch.autograd.Function):
    """Makes a backward pass fail, where a bare kernel would silently cut the graph."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        return _forward(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise NotImplementedError("solutions.ConvTranspose3d has no backward pass")


class ConvTranspose3d(nn.ConvTranspose3d):
    """`nn.ConvTranspose3d` with this library's forward pass. TF32 is used where `torch.backends.cudnn` allows it."""

    def forward(self, input: torch.Tensor, output_size: list[int] | None = None) -> torch.Tensor:
        if input.dim() not in (4, 5):
            raise ValueError(f"input must have 4 or 5 dimensions, but has shape {tuple(input.shape)}")
        geometry: list[Any] = [self.stride, self.padding, self.kernel_size, 3, self.dilation]
        output_padding = self._output_padding(input, output_size, *geometry)
        arguments = tuple(self.stride), tuple(self.padding), tuple(output_padding), self.groups, tuple(self.dilation)
        operands = tensors.autocast(input if input.dim() == 5 else input[None], self.weight, self.bias)
        run: Any = _ForwardOnly.apply if torch.is_grad_enabled() else _forward
        y = run(*operands, *arguments)
        return y if input.dim() == 5 else y[0]
