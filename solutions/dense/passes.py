"""Runs the passes that convolution and transposed convolution share."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from solutions import tensors
from solutions.dense import plans
from solutions.dense.geometry import Dense, Side
from solutions.depthwise.plans import STENCILS
from solutions.kernel import Kernel, Layout
from solutions.library import Launch
from solutions.machine import machine_of
from solutions.windows import Window


def _side(tensor: torch.Tensor) -> Side:
    return Side(tensors.layout_of(tensors.volumes(tensor)), tensors.alignment_of(tensor))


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
        self._windows, self._transposed = windows, transposed
        self._depthwise = groups > 1 and weight.shape[1] == 1
        self._format = tensors.weight_format(weight)
        layout = tensors.dense(tensors.volumes(weight).shape, self._format != torch.contiguous_format)
        # A layer with one input channel a group stays in true float32, whichever way it runs.
        tf32 = tensors.tf32_allowed() and not (transposed and 1 < groups == len(weight))
        self._layer = _layer(windows, batch, groups, layout, weight.dtype, machine_of(weight.device), tf32)

    def _packer(self, tensor: torch.Tensor, big: bool, channels_last: bool) -> Callable[[torch.Tensor], torch.Tensor]:
        """Gives such a tensor, or a copy of it, in the form that the kernels need for a layer in that layout."""
        if self._depthwise:
            return lambda tensor: tensors.in_layout(tensor, channels_last)
        found = _repacker(self._layer, _side(tensor), big)

        def pack(tensor: torch.Tensor) -> torch.Tensor:
            if not found:
                return tensor
            copy = tensors.empty(found[1], tensor)
            found[0](tensor, copy)
            return copy

        return pack

    def convolver(self, source: torch.Tensor, target: torch.Tensor, to_big: bool) -> Launch:
        """For tensors like these. It takes the source, the weights, the bias and the target."""
        if self._depthwise:
            pack = self._packer(source, not to_big, tensors.is_channels_last(tensors.layout_of(target)))
            kernel = STENCILS.kernel("input" if to_big else "forward", self._windows, pack(source), target)
        else:
            kernel, reads_copy = _kernel(self._layer, "scatter" if to_big else "gather", _side(source), _side(target))
            pack = self._packer(source, not to_big, True) if reads_copy else lambda tensor: tensor

        def launch(source: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, target: torch.Tensor) -> None:
            kernel(pack(source), weight.contiguous(memory_format=self._format), tensors.contiguous(bias), target)

        return launch

    def _weight_gradient(self, dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        big, small = (dy, x) if self._transposed else (x, dy)
        gradient = torch.empty_like(weight, memory_format=self._format)
        if self._depthwise:
            STENCILS.kernel("weight", self._windows, big, small, True, False)(big, small, gradient, None)
        else:
            _kernel(self._layer, "weight", _side(big), _side(small))[0](big, small, gradient)
        return gradient

    def gradients(
        self, dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, wanted: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        """Of the input, the weights and the bias."""
        dx = dweight = None
        dbias = bias_gradient(dy) if wanted[2] else None
        channels_last = tensors.is_channels_last(tensors.layout_of(x))
        # The weights come first, so that the copy of x is gone before dx is made.
        if wanted[1]:
            dy = self._packer(dy, self._transposed, channels_last)(dy)
            dweight = self._weight_gradient(dy, self._packer(x, not self._transposed, channels_last)(x), weight)
        if wanted[0]:
            dx = tensors.empty(tensors.dense(x.shape, channels_last), x)
            self.convolver(dy, dx, to_big=not self._transposed)(dy, weight, None, dx)
        return [dx, dweight, dbias]


def bias_gradient(dy: torch.Tensor) -> torch.Tensor:
    gradient = dy.new_empty(dy.shape[1])
    windows = tuple(Window(extent=extent, out_extent=extent) for extent in tensors.volumes(dy).shape[2:])
    STENCILS.kernel("weight", windows, dy, dy, False, True)(dy, dy, None, gradient)
    return gradient
