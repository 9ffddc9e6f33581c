"""Transposed 3-D convolution: checks the arguments, chooses a kernel and runs it."""

import functools
from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable

from solutions import tensors
from solutions.dense import passes, transpose_gemm, transpose_narrow
from solutions.depthwise import transpose_stencil
from solutions.kernel import Kernel, Plan
from solutions.machine import machine_of
from solutions.transpose_geometry import Transpose, make_axes
from solutions.windows import Sizes, per_axis

Triple = tuple[int, ...]


def choose(layer: Transpose) -> Plan | None:
    """A forward kernel that reads channels first. Where there is none, the shared passes take the layer."""
    if layer.channels_last:
        return transpose_narrow.plan(layer)  # Even after a copy, it beats a GEMM whose columns are nearly empty.
    # Depthwise sums stay in true float32, so they never fall through to the tensor cores.
    depthwise = layer.in_channels == 1 and layer.groups > 1
    tuned = [transpose_stencil] if depthwise else [transpose_narrow, transpose_gemm, transpose_stencil]
    return next(filter(None, (family.plan(layer) for family in tuned)), None)


@functools.lru_cache(maxsize=1024)
def _layer(size: Triple, weight: Triple, bias: Triple | None, arguments: tuple[Any, ...], *context: Any) -> Transpose:
    stride, padding, output_padding, groups, dilation = arguments
    if len(weight) != 5:
        raise ValueError(f"weight must have 5 dimensions, but has shape {tuple(weight)}")
    if groups < 1 or weight[0] % groups or 0 in weight:
        raise ValueError(f"weight of shape {tuple(weight)} cannot be split into groups={groups}")
    if size[1] != weight[0]:
        raise ValueError(f"input of shape {tuple(size)} must have {weight[0]} channels, but has {size[1]}")
    if bias is not None and bias != (weight[1] * groups,):
        raise ValueError(f"bias must have shape ({weight[1] * groups},), but has {tuple(bias)}")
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
def _kernel(layer: Transpose) -> Kernel | None:
    plan = choose(layer)
    return Kernel(plan, tensors.dense(layer.in_size, False), layer.output, layer.machine) if plan else None


def _forward(layer: Transpose, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    y = tensors.empty(layer.output, x)
    if layer.batch == 0:
        return y
    with tensors.on_device(x):
        if kernel := _kernel(layer):
            kernel(x.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous(), y, device=x.device)
        else:
            shared = passes.Passes(layer.windows, layer.batch, layer.groups, weight, transposed=True)
            shared.convolve(x, bias, y, to_big=True)
    return y


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Transpose, x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.layer = layer.windows, layer.groups, True
        return _forward(layer, x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return None, *passes.gradients(x, weight, dy, ctx.layer, ctx.needs_input_grad[1:])


def conv_transpose3d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> torch.Tensor:
    """`torch.nn.functional.conv_transpose3d`. The output is channels last if the input or the weights are."""
    tensors.check_input(input, 3)
    x, weight, bias = tensors.autocast(input if input.dim() == 5 else input[None], weight, bias)
    tensors.check_alike(x, weight=weight, bias=bias)
    paddings = per_axis("padding", padding, 3, least=0), per_axis("output_padding", output_padding, 3, least=0)
    arguments = per_axis("stride", stride, 3), *paddings, groups, per_axis("dilation", dilation, 3)
    channels_last = any(not t.is_contiguous() and tensors.is_channels_last(tensors.layout_of(t)) for t in (x, weight))
    alignment = tensors.alignment_of(x) if x.is_contiguous() else 16
    context = x.dtype, machine_of(x.device), tensors.tf32_allowed(), channels_last, alignment
    layer = _layer(x.shape, weight.shape, None if bias is None else bias.shape, arguments, *context)
    run: Any = _Convolution.apply if torch.is_grad_enabled() else _forward
    y = run(layer, x, weight, bias)
    return y if input.dim() == 5 else y[0]


class ConvTranspose3d(nn.ConvTranspose3d):
    """`nn.ConvTranspose3d`, through `conv_transpose3d`."""

    def forward(self, input: torch.Tensor, output_size: list[int] | None = None) -> torch.Tensor:
        tensors.check_input(input, 3)
        geometry: list[Any] = [self.stride, self.padding, self.kernel_size, 3, self.dilation]
        extra = self._output_padding(input, output_size, *geometry)
        return conv_transpose3d(
            input, self.weight, self.bias, self.stride, geometry[1], extra, self.groups, self.dilation
        )
