"""Runs the passes that convolution and transposed convolution share. Tensors have five dimensions."""

import functools
from dataclasses import replace
from typing import Any

import torch

from solutions import tensors
from solutions.dense import plans
from solutions.dense.geometry import Dense, Side
from solutions.depthwise.plans import STENCILS
from solutions.kernel import Kernel, Layout
from solutions.machine import machine_of
from solutions.windows import Window


def _side(tensor: torch.Tensor) -> Side:
    return Side(tensors.layout_of(tensor), tensors.alignment_of(tensor))


@functools.lru_cache(maxsize=4096)
def _layer(windows: tuple[Window, ...], *fields: Any) -> Dense:
    # Along an axis with one output, any stride does, and more than 1 would only add empty phases.
    return Dense(tuple(replace(w, stride=1) if w.out_extent == 1 else w for w in windows), *fields)


@functools.lru_cache(maxsize=4096)
def _kernel(layer: Dense, role: plans.Role, source: Side, target: Side) -> tuple[Kernel, bool]:
    plan, reads_copy = plans.choose(layer, role, source, target)
    copy = plans.packed(layer, source, role == "gather") if reads_copy else None
    return Kernel(plan, copy or source.layout, target.layout, layer.machine), reads_copy


@functools.lru_cache(maxsize=4096)
def _repacker(layer: Dense, side: Side, big: bool) -> tuple[Kernel, Layout] | None:
    layout = plans.packed(layer, side, big) if layer.tensor_cores else None
    return (
        (Kernel(plans.repack(layer, side.layout, big), side.layout, layout, layer.machine), layout) if layout else None
    )


class Passes:
    """Of one layer on one batch that is not empty. The tensors' device must be the current one."""

    def __init__(
        self, windows: tuple[Window, ...], batch: int, groups: int, weight: torch.Tensor, transposed: bool
    ) -> None:
        # The weights' gradient gets the same strides, so they must be dense.
        last = weight.is_contiguous(memory_format=torch.channels_last_3d)
        self._weight, self._windows = weight if last else weight.contiguous(), windows
        self._depthwise = groups > 1 and weight.shape[1] == 1
        # A layer with one input channel a group stays in true float32, whichever way it runs.
        tf32 = tensors.tf32_allowed() and not (transposed and 1 < groups == len(weight))
        context = weight.dtype, machine_of(weight.device), tf32
        self._layer = _layer(windows, batch, groups, tensors.layout_of(self._weight), *context)

    def packed(self, tensor: torch.Tensor, big: bool, channels_last: bool) -> torch.Tensor:
        """`tensor`, or a copy of it, in the form that `weight_gradient` needs for a layer in that layout."""
        if self._depthwise:
            return tensors.in_layout(tensor, channels_last)
        if not (found := _repacker(self._layer, _side(tensor), big)):
            return tensor
        copy = tensors.empty(found[1], tensor)
        found[0](tensor, copy, device=tensor.device)
        return copy

    def convolve(self, source: torch.Tensor, bias: torch.Tensor | None, target: torch.Tensor, to_big: bool) -> None:
        bias = None if bias is None else bias.contiguous()
        if self._depthwise:
            source = tensors.in_layout(source, tensors.is_channels_last(tensors.layout_of(target)))
            operands = source, self._weight.contiguous(), bias, target
            STENCILS.run("input" if to_big else "forward", self._windows, (source, target), operands)
        else:
            kernel, reads_copy = _kernel(self._layer, "scatter" if to_big else "gather", _side(source), _side(target))
            kernel(
                self.packed(source, not to_big, True) if reads_copy else source,
                self._weight,
                bias,
                target,
                device=source.device,
            )

    def weight_gradient(self, big: torch.Tensor, small: torch.Tensor) -> torch.Tensor:
        gradient = torch.empty_like(self._weight)
        if self._depthwise:
            STENCILS.run("weight", self._windows, (big, small), (big, small, gradient, None), True, False)
        else:
            _kernel(self._layer, "weight", _side(big), _side(small))[0](big, small, gradient, device=big.device)
        return gradient


def bias_gradient(dy: torch.Tensor) -> torch.Tensor:
    gradient = dy.new_empty(dy.shape[1])
    windows = tuple(Window(extent=extent, out_extent=extent) for extent in dy.shape[2:])
    STENCILS.run("weight", windows, (dy, dy), (dy, dy, None, gradient), False, True)
    return gradient


def gradients(
    x: torch.Tensor, weight: torch.Tensor, dy: torch.Tensor, layer: tuple[tuple[Window, ...], int, bool], wanted: Any
) -> list[torch.Tensor | None]:
    """Of the input, the weights and the bias. `layer` is the windows, the groups, and whether it is transposed."""
    windows, groups, transposed = layer
    if not len(x):
        shapes = x.shape, weight.shape, dy.shape[1:2]
        return [x.new_zeros(shape) if want else None for shape, want in zip(shapes, wanted, strict=False)]
    dx = dweight = None
    channels_last = tensors.is_channels_last(tensors.layout_of(x))
    with tensors.on_device(x):
        dbias = bias_gradient(dy) if wanted[2] else None
        passes = Passes(windows, len(x), groups, weight, transposed)
        # The weights come first, so that the copy of x is gone before dx is made.
        if wanted[1]:
            dy = passes.packed(dy, transposed, channels_last)
            sides = [passes.packed(x, not transposed, channels_last), dy]
            dweight = passes.weight_gradient(*(sides[::-1] if transposed else sides))
            del sides
        if wanted[0]:
            dx = tensors.empty(tensors.dense(x.shape, channels_last), x)
            passes.convolve(dy, None, dx, to_big=not transposed)
    return [dx, dweight, dbias]
