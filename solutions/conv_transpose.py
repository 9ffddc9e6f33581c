"""Transposed 3-D convolution: checks the arguments, chooses a kernel and runs it."""

import functools
from typing import Any

import torch
from torch import nn

from solutions import convolution, library, tensors
from solutions.dense import passes, transpose_gemm, transpose_narrow
from solutions.depthwise import transpose_stencil
from solutions.kernel import Kernel, Layout, Plan
from solutions.machine import machine_of
from solutions.transpose_geometry import Axis, Transpose, make_axes
from solutions.windows import Sizes, checked_groups, per_axis

_GEOMETRY = ("stride", "padding", "output_padding", "dilation")


def choose(layer: Transpose) -> Plan | None:
    """A forward kernel for a dense input. Where there is none, the shared passes take the layer."""
    if layer.channels_last:
        return transpose_narrow.plan(layer)  # Even after a copy, it beats a GEMM whose columns are nearly empty.
    # Depthwise sums stay in true float32, so they never fall through to the tensor cores.
    depthwise = layer.in_channels == 1 and layer.groups > 1
    tuned = [transpose_stencil] if depthwise else [transpose_narrow, transpose_gemm, transpose_stencil]
    return next(filter(None, (family.plan(layer) for family in tuned)), None)


def _axes(x: torch.Tensor, weight: torch.Tensor, geometry: Any) -> tuple[Axis, ...]:
    return make_axes(x.shape[2:], kernel_size=weight.shape[2:], **dict(zip(_GEOMETRY, geometry, strict=True)))


def _is_channels_last(x: torch.Tensor, weight: torch.Tensor) -> bool:
    return any(not t.is_contiguous() and tensors.is_channels_last(tensors.layout_of(t)) for t in (x, weight))


def _describe(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, groups: int, *geometry: Any) -> Layout:
    tensors.check_alike(x, weight=weight, bias=bias)
    if weight.dim() != 5:
        raise ValueError(f"weight must have 5 dimensions, but has shape {tuple(weight.shape)}")
    if groups < 1 or weight.shape[0] % groups or 0 in weight.shape:
        raise ValueError(f"weight of shape {tuple(weight.shape)} cannot be split into groups={groups}")
    if x.shape[1] != weight.shape[0]:
        raise ValueError(f"input of shape {tuple(x.shape)} must have {len(weight)} channels, but has {x.shape[1]}")
    channels = weight.shape[1] * groups
    if bias is not None and bias.shape != (channels,):
        raise ValueError(f"bias must have shape ({channels},), but has {tuple(bias.shape)}")
    extents = [axis.out_extent for axis in _axes(x, weight, geometry)]
    return tensors.dense((x.shape[0], channels, *extents), _is_channels_last(x, weight))


def _channel_vector(x: torch.Tensor) -> int:
    """Of an input that is dense in channels last, with channels in whole vectors. Any other is read channels first."""
    vector, last = 16 // x.itemsize, x.is_contiguous(memory_format=torch.channels_last_3d) and not x.is_contiguous()
    return vector if last and x.shape[1] % vector == 0 and tensors.alignment_of(x) == 16 else 0


def _layer(x: torch.Tensor, weight: torch.Tensor, groups: int, *geometry: Any) -> Transpose:
    sizes = len(x), len(weight) // groups, weight.shape[1], groups, _axes(x, weight, geometry)
    context = x.dtype, machine_of(x.device), tensors.tf32_allowed(), _is_channels_last(x, weight)
    alignment = tensors.alignment_of(x) if x.is_contiguous() else 16
    return Transpose(*sizes, *context, alignment, _channel_vector(x))


@functools.lru_cache(maxsize=1024)
def _kernel(layer: Transpose) -> Kernel | None:
    plan = choose(layer)
    source = tensors.dense(layer.in_size, layer.channel_vector > 0)
    return Kernel(plan, source, layer.output, layer.machine) if plan else None


def _passes(layer: Transpose, weight: torch.Tensor) -> passes.Passes:
    return passes.Passes(layer.windows, layer.batch, layer.groups, weight, transposed=True)


def _bind(y: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: Any, *numbers: Any) -> library.Launch:
    layer = _layer(x, weight, *numbers)
    if kernel := _kernel(layer):
        form = torch.channels_last_3d if layer.channel_vector else torch.contiguous_format
        return lambda x, weight, bias, y: kernel(
            x.contiguous(memory_format=form), weight.contiguous(), tensors.contiguous(bias), y
        )
    return _passes(layer, weight).convolver(x, y, to_big=True)


def _bind_backward(dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, wanted: Any, *numbers: Any) -> Any:
    return _passes(_layer(x, weight, *numbers), weight).backward(dy, x, weight, wanted)


_NUMBERS = ", ".join(["int groups", *(f"int[] {name}" for name in _GEOMETRY)])
TRANSPOSED = convolution.Convolution("conv_transpose3d", _NUMBERS, _describe, _bind, _bind_backward)


def conv_transpose3d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`torch.nn.functional.conv_transpose3d`. The output is channels last if the input or the weights are."""
    tensors.check_input(input, 3)
    paddings = per_axis("padding", padding, 3, least=0), per_axis("output_padding", output_padding, 3, least=0)
    geometry = per_axis("stride", stride, 3), *paddings, per_axis("dilation", dilation, 3)
    return TRANSPOSED(out, input.dim() == 5, input, weight, bias, checked_groups(groups), *geometry)


class ConvTranspose3d(nn.ConvTranspose3d):
    """`nn.ConvTranspose3d`, through `conv_transpose3d`."""

    def forward(self, input: torch.Tensor, output_size: list[int] | None = None) -> torch.Tensor:
        tensors.check_input(input, 3)
        geometry: list[Any] = [self.stride, self.padding, self.kernel_size, 3, self.dilation]
        extra = self._output_padding(input, output_size, *geometry)
        return conv_transpose3d(
            input, self.weight, self.bias, self.stride, geometry[1], extra, self.groups, self.dilation
        )
