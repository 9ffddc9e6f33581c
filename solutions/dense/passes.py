"""Runs the passes that convolution and transposed convolution share."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from solutions import tensors
from solutions.convolution import Backward, Gradients, empty_gradients
from solutions.dense import plans
from solutions.dense.geometry import Dense, Side
from solutions.dense.staged_weights import Bias
from solutions.depthwise.plans import STENCILS
from solutions.kernel import Kernel
from solutions.library import Launch
from solutions.machine import machine_of
from solutions.windows import Window

Copier = Callable[[torch.Tensor], torch.Tensor]  # It may give the tensor itself.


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
def _packer(layer: Dense, given: Side, wanted: Side, big: bool) -> Copier:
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
        self._format = tensors.weight_format(weight)
        layout = tensors.dense(tensors.volumes(weight).shape, self._format != torch.contiguous_format)
        # A layer with one input channel a group stays in true float32, whichever way it runs.
        tf32 = tensors.tf32_allowed() and not (transposed and 1 < groups == len(weight))
        self._layer = _layer(windows, batch, groups, layout, weight.dtype, machine_of(weight.device), tf32)

    def convolver(self, source: torch.Tensor, target: torch.Tensor, to_big: bool) -> Launch:
        """For tensors like these. It takes the source, the weights, the bias and the target."""
        pack: Copier
        if self._depthwise:
            pack = functools.partial(tensors.in_layout, channels_last=_is_last(target))
            kernel = STENCILS.kernel("input" if to_big else "forward", self._windows, pack(source), target)
        else:
            found = _pass(self._layer, "scatter" if to_big else "gather", _side(source), _side(target))
            kernel, pack = found.kernel, found.pack_source

        def launch(source: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, target: torch.Tensor) -> None:
            kernel(pack(source), weight.contiguous(memory_format=self._format), tensors.contiguous(bias), target)

        return launch

    def _for_weight(self, dy: torch.Tensor, x: torch.Tensor, bias: Bias) -> tuple[Launch, bool]:
        """It takes dy, x and the two gradients. And whether it makes that of the bias."""
        order = slice(None, None, 1 if self._transposed else -1)
        big, small = (dy, x)[order]
        if self._depthwise:
            kernel = STENCILS.kernel("weight", self._windows, big, small, True, False)
            return lambda dy, x, dweight, dbias: kernel(*(dy, x)[order], dweight, None), False
        found = _pass(self._layer, "weight", _side(big), _side(small), bias)

        def launch(dy: torch.Tensor, x: torch.Tensor, dweight: torch.Tensor, dbias: torch.Tensor | None) -> None:
            big, small = (dy, x)[order]
            found.kernel(found.pack_source(big), found.pack_target(small), dweight, dbias)

        return launch, found.choice.sums_bias

    def _preparer(self, dy: torch.Tensor, x: torch.Tensor, wanted: Sequence[bool], bias: Bias) -> Copier:
        """Brings dy into the form that both passes read."""
        if self._depthwise and any(wanted[:2]):
            return functools.partial(tensors.in_layout, channels_last=_is_last(x))
        form = _side(dy)
        if all(wanted[:2]):
            dx_side = Side(tensors.dense_as(tensors.volumes(x).shape, x))
            form = _shared_form(self._layer, self._transposed, form, _side(x), dx_side, bias)
        return _packer(self._layer, _side(dy), form, self._transposed)

    def backward(self, dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, wanted: Sequence[bool]) -> Backward:
        """For tensors like these."""
        bias: Bias = "" if not wanted[2] else "big" if self._transposed else "small"
        prepare, dx_layout = self._preparer(dy, x, wanted, bias), tensors.dense_as(x.shape, x)
        source, dx = prepare(dy), tensors.empty(dx_layout, x.new_empty(0, device="meta"))
        for_weight, sums_bias = self._for_weight(source, x, bias) if wanted[1] else (None, False)
        for_bias = _bias_kernel(dy) if wanted[2] and not sums_bias else None
        for_input = self.convolver(source, dx, to_big=not self._transposed) if wanted[0] else None
        allocate = empty_gradients(x, weight, dy.shape[1], (False, *wanted[1:]))

        def backward(dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> Gradients:
            source, (dx, dweight, dbias) = prepare(dy), allocate(x)
            # The weights come first, so that the copy of x is gone before dx is made.
            if for_weight:
                for_weight(source, x, dweight, dbias if sums_bias else None)
            if for_bias:
                for_bias(dy, dy, None, dbias)
            if for_input:
                for_input(source, weight, None, dx := tensors.empty(dx_layout, x))
            return [dx, dweight, dbias]

        return backward


def _bias_kernel(dy: torch.Tensor) -> Kernel:
    windows = tuple(Window(extent=extent, out_extent=extent) for extent in tensors.volumes(dy).shape[2:])
    return STENCILS.kernel("weight", windows, dy, dy, False, True)
