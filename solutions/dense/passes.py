"""Runs the passes that convolution and transposed convolution share."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from solutions import tensors
from solutions.dense import plans
from solutions.dense.geometry import Dense, Side
from solutions.dense.staged_weights import Bias
from solutions.depthwise.plans import STENCILS
from solutions.kernel import Kernel
from solutions.library import Launch
from solutions.machine import machine_of
from solutions.windows import Window


def _is_last(tensor: torch.Tensor) -> bool:
    return tensors.is_channels_last(tensors.layout_of(tensor))


def _side(tensor: torch.Tensor) -> Side:
    return Side(tensors.layout_of(tensors.volumes(tensor)), tensors.alignment_of(tensor))


@functools.lru_cache(maxsize=4096)
def _layer(windows: tuple[Window, ...], *fields: Any) -> Dense:
    # Along an axis with one output, any stride does, and more than 1 would only add empty phases.
    return Dense(tuple(replace(w, stride=1) if w.out_extent == 1 else w for w in windows), *fields)


class Pass:
    """A kernel, and the copies that it reads."""

    def __init__(self, layer: Dense, role: plans.Role, given: tuple[Side, Side], choice: plans.Choice) -> None:
        plan = choice.tiling.plan() if choice.tiling else plans.general(layer, role)
        self.choice = choice
        self.kernel = Kernel(plan, choice.source.layout, choice.target.layout, layer.machine)
        self.pack_source = _packer(layer, given[0], choice.source, role != "scatter")
        self.pack_target = _packer(layer, given[1], choice.target, False)


@functools.lru_cache(maxsize=4096)
def _pass(layer: Dense, role: plans.Role, source: Side, target: Side, bias: Bias = "") -> Pass:
    return Pass(layer, role, (source, target), plans.choose(layer, role, source, target, bias))


@functools.lru_cache(maxsize=4096)
def _packer(layer: Dense, given: Side, wanted: Side, big: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    if given == wanted:
        return lambda tensor: tensor
    kernel = Kernel(plans.repack(layer, given.layout, big), given.layout, wanted.layout, layer.machine)

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        copy = tensors.empty(wanted.layout, tensor)
        kernel(tensor, copy)
        return copy

    return pack


@functools.lru_cache(maxsize=4096)
def _shared_form(layer: Dense, transposed: bool, dy: Side, x: Side, dx: Side, bias: Bias) -> Side:
    """Of dy, for both gradients. A copy that would pay for neither alone may pay for the two."""

    def clocks(form: tuple[Side, float]) -> float:
        sides = (form[0], x) if transposed else (x, form[0])
        for_input = plans.choose(layer, "gather" if transposed else "scatter", form[0], dx)
        return form[1] + plans.choose(layer, "weight", *sides, bias).clocks + for_input.clocks

    return min(plans.forms(layer, dy, transposed), key=clocks)[0]


class Passes:
    """Of one layer on one batch that is not empty. The tensors' device must be the current one."""

    def __init__(
        self, windows: tuple[Window, ...], batch: int, groups: int, weight: torch.Tensor, transposed: bool
    ) -> None:
        self._windows, self._transposed = windows, transposed
        self._depthwise = groups > 1 and weight.shape[1] == 1
        self._bias_size = groups * weight.shape[1] if transposed else len(weight)
        self._format = tensors.weight_format(weight)
        layout = tensors.dense(tensors.volumes(weight).shape, self._format != torch.contiguous_format)
        # A layer with one input channel a group stays in true float32, whichever way it runs.
        tf32 = tensors.tf32_allowed() and not (transposed and 1 < groups == len(weight))
        self._layer = _layer(windows, batch, groups, layout, weight.dtype, machine_of(weight.device), tf32)

    def convolver(self, source: torch.Tensor, target: torch.Tensor, to_big: bool) -> Launch:
        """For tensors like these. It takes the source, the weights, the bias and the target."""
        pack: Callable[[torch.Tensor], torch.Tensor]
        if self._depthwise:
            pack = functools.partial(tensors.in_layout, channels_last=_is_last(target))
            kernel = STENCILS.kernel("input" if to_big else "forward", self._windows, pack(source), target)
        else:
            found = _pass(self._layer, "scatter" if to_big else "gather", _side(source), _side(target))
            kernel, pack = found.kernel, found.pack_source

        def launch(source: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, target: torch.Tensor) -> None:
            kernel(pack(source), weight.contiguous(memory_format=self._format), tensors.contiguous(bias), target)

        return launch

    def _parameter_gradients(
        self, dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: Bias
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Of the weights, and of the bias where the same kernel can make it."""
        big, small = (dy, x) if self._transposed else (x, dy)
        dweight = torch.empty_like(weight, memory_format=self._format)
        if self._depthwise:
            STENCILS.kernel("weight", self._windows, big, small, True, False)(big, small, dweight, None)
            return dweight, None
        found = _pass(self._layer, "weight", _side(big), _side(small), bias)
        dbias = dy.new_empty(self._bias_size) if found.choice.sums_bias else None
        found.kernel(found.pack_source(big), found.pack_target(small), dweight, dbias)
        return dweight, dbias

    def gradients(
        self, dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, wanted: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        """Of the input, the weights and the bias."""
        dx = dweight = dbias = None
        bias: Bias = "" if not wanted[2] else "big" if self._transposed else "small"
        source, channels_last = dy, _is_last(x)
        if self._depthwise and any(wanted[:2]):
            source = tensors.in_layout(dy, channels_last)
        elif all(wanted[:2]):
            dx_side = Side(tensors.dense(tensors.volumes(x).shape, channels_last))
            form = _shared_form(self._layer, self._transposed, _side(dy), _side(x), dx_side, bias)
            source = _packer(self._layer, _side(dy), form, self._transposed)(dy)
        # The weights come first, so that the copy of x is gone before dx is made.
        if wanted[1]:
            dweight, dbias = self._parameter_gradients(source, x, weight, bias)
        if wanted[2] and dbias is None:
            dbias = bias_gradient(dy)
        if wanted[0]:
            dx = tensors.empty(tensors.dense(x.shape, channels_last), x)
            self.convolver(source, dx, to_big=not self._transposed)(source, weight, None, dx)
        return [dx, dweight, dbias]


def bias_gradient(dy: torch.Tensor) -> torch.Tensor:
    gradient = dy.new_empty(dy.shape[1])
    windows = tuple(Window(extent=extent, out_extent=extent) for extent in tensors.volumes(dy).shape[2:])
    STENCILS.kernel("weight", windows, dy, dy, False, True)(dy, dy, None, gradient)
    return gradient
