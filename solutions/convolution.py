"""What convolutions share: their arguments, and their operators and derivatives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from solutions import library, tensors
from solutions.kernel import Layout
from solutions.windows import Padding, Sizes, Window, checked_padding, convolution_windows, per_axis

GEOMETRY = "int[] stride, int[] padding, int[] dilation"
Gradients = list[torch.Tensor | None]  # Of the input, the weights and the bias.
_windows = functools.lru_cache(maxsize=4096)(convolution_windows)


def geometry(axes: int, stride: Sizes, padding: Padding, dilation: Sizes) -> tuple[tuple[int, ...], ...]:
    return per_axis("stride", stride, axes), checked_padding(padding, axes), per_axis("dilation", dilation, axes)


def describe(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *geometry: Sequence[int]) -> Layout:
    """The output of a convolution that is not transposed."""
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have {len(weight)} elements, one a filter, but has shape {tuple(bias.shape)}")
    found = convolution_windows(x.shape[2:], weight.shape[2:], *geometry)
    return tensors.dense_as((x.shape[0], weight.shape[0], *(window.out_extent for window in found)), x)


def windows(x: torch.Tensor, weight: torch.Tensor, *geometry: Sequence[int]) -> tuple[Window, ...]:
    """Three, even for an image."""
    found = _windows(x.shape[2:], weight.shape[2:], *map(tuple, geometry))
    return found if len(found) == 3 else (Window(), *found)


def empty_gradients(dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, wanted: Sequence[bool]) -> Gradients:
    return [
        tensors.empty(tensors.dense_as(x.shape, x), x) if wanted[0] else None,
        torch.empty_like(weight, memory_format=tensors.weight_format(weight)) if wanted[1] else None,
        dy.new_empty(dy.shape[1]) if wanted[2] else None,
    ]


class Convolution(library.Forward):
    """With the operator `name_backward`, derivatives of any order, and autocast.

    `gradients` takes dy, x, the weights, which gradients are wanted, and the `numbers`. Its batch is not empty.
    """

    def __init__(
        self,
        name: str,
        numbers: str,
        describe: Callable[..., Layout],
        bind: Callable[..., library.Launch],
        gradients: Callable[..., Gradients],
    ) -> None:
        super().__init__(name, f"Tensor input, Tensor weight, Tensor? bias, {numbers}", describe, bind)
        self._gradients = gradients
        signature = f"(Tensor grad, Tensor input, Tensor weight, bool[] wanted, {numbers}) -> Tensor[]"
        self._backward = library.define(f"{name}_backward", signature, self._run_backward, _fake_backward)
        library.differentiate(self.operator, _save, self._derivative)
        library.differentiate(self._backward, _save_backward, self._second_derivative)
        library.autocast(self.operator)

    def gradients(self, dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, wanted: Any, *rest: Any) -> Gradients:
        return _spread(self._backward(dy, x, weight, wanted, *rest) if any(wanted) else [], wanted)

    def _run_backward(self, dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
        tensors.check_alike(x, grad=dy, weight=weight)
        if not x.shape[0]:
            return [gradient.zero_() for gradient in _fake_backward(dy, x, weight, *rest)]
        with tensors.on_device(x):
            return [gradient for gradient in self._gradients(dy, x, weight, *rest) if gradient is not None]

    def _derivative(self, ctx: Any, dy: torch.Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        return self.gradients(dy, x, weight, ctx.needs_input_grad[:3], *ctx.numbers)

    def _second_derivative(self, ctx: Any, *cotangents: torch.Tensor) -> Gradients:
        """A convolution is linear in its input and in its weights, so the same two operators give this too."""
        dy, x, weight = ctx.saved_tensors
        of_x, of_weight, of_bias = _spread(cotangents, ctx.wanted)
        for_dy, for_x, for_weight = ctx.needs_input_grad[:3]
        terms = []
        if for_dy:
            pairs = [(a, b) for a, b in ((of_x, weight), (x, of_weight)) if a is not None and b is not None]
            terms = [self.operator(a, b, None, *ctx.numbers) for a, b in pairs]
            terms += [] if of_bias is None else [of_bias.view(-1, *[1] * (dy.dim() - 2)).expand_as(dy)]
        wanted = for_x and of_weight is not None, for_weight and of_x is not None, False
        operands = x if of_x is None else of_x, weight if of_weight is None else of_weight
        dx, dweight, _ = self.gradients(dy, *operands, wanted, *ctx.numbers)
        return [sum(terms[1:], terms[0]) if terms else None, dx, dweight]


def _spread(found: Sequence[torch.Tensor], wanted: Sequence[bool]) -> Gradients:
    return [found[sum(wanted[:index])] if want else None for index, want in enumerate(wanted)]


def _fake_backward(dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    return [gradient for gradient in empty_gradients(dy, x, weight, rest[0]) if gradient is not None]


def _save(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *numbers: Any) -> None:
    ctx.save_for_backward(x, weight)
    ctx.numbers = numbers


def _save_backward(ctx: Any, dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> None:
    ctx.save_for_backward(dy, x, weight)
    ctx.wanted, *ctx.numbers = rest


class AnyPadding(nn.modules.conv._ConvNd):
    """Takes the arguments of the torch.nn layer that follows it among a class's bases, and every form of padding."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        *arguments: Any,
        **keywords: Any,
    ) -> None:
        layer: Any = super()
        layer.__init__(in_channels, out_channels, kernel_size, stride, 0, *arguments, **keywords)
        if self.padding_mode != "zeros":
            raise ValueError(f"padding_mode must be 'zeros', but is {self.padding_mode!r}")
        checked_padding(padding, len(self.kernel_size))
        self.padding = (padding,) * len(self.kernel_size) if isinstance(padding, int) else padding  # type: ignore[assignment]
