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
Backward = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Gradients]  # Takes dy, x and the weights.
BOUND: dict[tuple[Any, ...], Backward] = {}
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


def empty_gradients(
    x: torch.Tensor, weight: torch.Tensor, channels: int, wanted: Sequence[bool]
) -> Callable[..., Gradients]:
    """Gives a function that makes them, with the type and device of the tensor that it is given."""
    strides = torch.empty_like(weight, memory_format=tensors.weight_format(weight), device="meta").stride()
    layouts = tensors.dense_as(x.shape, x), Layout(tuple(weight.shape), strides), Layout((channels,), (1,))
    return lambda like: [tensors.empty(each, like) if wanted[i] else None for i, each in enumerate(layouts)]


class Convolution(library.Forward):
    """With the operator `name_backward`, derivatives of any order, and autocast.

    `bind_backward` takes dy, x, the weights, which gradients are wanted, and the `numbers`. Its batch is not empty. It
    builds the kernels, and gives a Backward for any tensors of those shapes, strides and alignments.
    """

    def __init__(
        self,
        name: str,
        numbers: str,
        describe: Callable[..., Layout],
        bind: Callable[..., library.Launch],
        bind_backward: Callable[..., Backward],
    ) -> None:
        super().__init__(name, f"Tensor input, Tensor weight, Tensor? bias, {numbers}", describe, bind)
        self._bind_backward = bind_backward
        signature = f"(Tensor grad, Tensor input, Tensor weight, bool[] wanted, {numbers}) -> Tensor[]"
        self._backward = library.define(f"{name}_backward", signature, self._run_backward, _fake_backward)
        library.differentiate(self.operator, _save, self._derivative)
        library.differentiate(self._backward, _save_backward, self._second_derivative)
        library.autocast(self.operator)

    def gradients(self, dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, wanted: Any, *rest: Any) -> Gradients:
        return _spread(self._backward(dy, x, weight, wanted, *rest) if any(wanted) else [], wanted)

    def run(self, *arguments: Any) -> torch.Tensor:
        """The operator on plain tensors, unseen by autograd and by the dispatcher."""
        return self._run(*arguments)

    def run_gradients(self, dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Gradients:
        """As `run`, for `gradients`."""
        key = (
            self,
            tensors.tf32_allowed(),
            *[(t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15) for t in (dy, x, weight)],
            *[tuple(each) if type(each) is list else each for each in rest],
        )
        with tensors.on_device(x):
            if (backward := BOUND.get(key)) is None:
                tensors.check_alike(x, grad=dy, weight=weight)
                if not x.shape[0]:
                    return [t if t is None else t.zero_() for t in empty_gradients(x, weight, dy.shape[1], rest[0])(x)]
                if len(BOUND) >= library.MOST_BOUND:
                    BOUND.clear()
                backward = BOUND[key] = self._bind_backward(dy, x, weight, *rest)
            return backward(dy, x, weight)

    def _run_backward(self, *arguments: Any) -> list[torch.Tensor]:
        return [gradient for gradient in self.run_gradients(*arguments) if gradient is not None]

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
    return [gradient for gradient in empty_gradients(x, weight, dy.shape[1], rest[0])(x) if gradient is not None]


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
