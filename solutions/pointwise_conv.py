"""Convolution with one tap, one group, stride 1 and no padding, in 16 bits. `accelerate` checks that a layer is one."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from solutions import convolution, library, tensors
from solutions.kernel import Kernel, Layout
from solutions.machine import machine_of
from solutions.pointwise import plans
from solutions.stencil.geometry import Role


def _describe(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *geometry: Any) -> Layout:
    tensors.check_alike(x, weight=weight, bias=bias)
    stride, padding, _ = geometry
    if x.itemsize != 2 or weight.shape[1:] != (x.shape[1], *stride) or max(stride) > 1 or any(padding):
        raise ValueError(f"{x.dtype} weight of shape {tuple(weight.shape)} is not that of a 16-bit pointwise layer")
    return convolution.describe(x, weight, bias, *geometry)


def _layer(x: torch.Tensor, weight: torch.Tensor) -> plans.Pointwise:
    sizes = x.shape[0], x.shape[1], weight.shape[0], math.prod(x.shape[2:])
    return plans.Pointwise(*sizes, tensors.is_channels_last(tensors.layout_of(x)), x.dtype, machine_of(x.device))


@functools.lru_cache(maxsize=4096)
def _kernel(layer: plans.Pointwise, role: Role) -> Kernel:
    unused = Layout((0,) * 5, (0,) * 5)
    return Kernel(plans.plan(layer, role), unused, unused, layer.machine)


def _dense(tensor: torch.Tensor, channels_last: bool = False) -> torch.Tensor:
    """And aligned."""
    form = tensors.last_format(tensor) if channels_last else torch.contiguous_format
    fits = tensor.is_contiguous(memory_format=form) and tensors.alignment_of(tensor) == 16
    return tensor if fits else tensor.clone(memory_format=form)


def _multiplier(layer: plans.Pointwise, role: Role) -> Callable[..., None]:
    """It takes the dense source, the weights, the target and the bias."""
    kernel, order = _kernel(layer, role), -1 if plans.product_of(layer, role).left.weights else 1
    return lambda source, weight, *rest: kernel(*(source, _dense(weight))[::order], *rest)


def _bind(y: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: Any, *geometry: Any) -> library.Launch:
    layer = _layer(x, weight)
    multiply = _multiplier(layer, "forward")
    return lambda x, weight, bias, y: multiply(_dense(x, layer.channels_last), weight, y, tensors.contiguous(bias))


def _bind_backward(
    dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, wanted: Sequence[bool], *geometry: Any
) -> convolution.Backward:
    layer, dx_layout = _layer(x, weight), tensors.dense_as(x.shape, x)
    for_input = _multiplier(layer, "input") if wanted[0] else None
    for_weight = _kernel(layer, "weight") if any(wanted[1:]) else None

    def backward(dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> convolution.Gradients:
        dy, dx, dweight, dbias = _dense(dy, layer.channels_last), None, None, None
        # The weights come first, so that their partial sums are gone before dx is made.
        if for_weight:
            # DDP compares the strides of axes of one element too.
            dweight = (
                tensors.empty(tensors.layout_of(weight), x) if weight.is_contiguous() else x.new_empty(weight.shape)
            )
            dbias = x.new_empty(layer.out_channels) if wanted[2] else None
            for_weight(dy, _dense(x, layer.channels_last), dweight, dbias)
        if for_input:
            for_input(dy, weight, dx := tensors.empty(dx_layout, x), None)
        return [dx, dweight if wanted[1] else None, dbias]

    return backward


POINTWISE = convolution.Convolution("pointwise_conv", convolution.GEOMETRY, _describe, _bind, _bind_backward)
