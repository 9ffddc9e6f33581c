"""The operators of every convolution, with derivatives of any order."""

from collections.abc import Sequence
from typing import Any

import torch

from solutions.geometry import Arguments, Layer, Layout, dense, is_channels_last, is_flat, machine_of, windows_of
from solutions.ops import binding, library
from solutions.ops.checks import check_alike, check_shape
from solutions.ops.families import FAMILIES, FEW_BUILDS
from solutions.ops.operator import Launch, Operator, Tensors, Values, layer_of
from solutions.ops.replaying import Passes
from solutions.replay.recording import flags
from solutions.runtime.cache import bound
from solutions.runtime.kernel import is_observed

MaybeTensors = list[torch.Tensor | None]


def _check_weight(arguments: Arguments, x: torch.Tensor, weight: torch.Tensor) -> None:
    kind, groups, channels, shape = arguments.kind, arguments.groups, x.shape[1], tuple(weight.shape)
    if len(shape) != x.dim() or 0 in shape:
        raise ValueError(f"weight must have {x.dim()} dimensions and not be empty, but has shape {shape}")
    if kind == "depthwise":
        if shape[1] != 1 or shape[0] % channels:
            raise ValueError(
                f"weight must have a multiple of the input's {channels} channels by 1, but has shape {shape}"
            )
        return
    if groups < 1 or shape[0] % groups:
        noun = "input channels" if kind == "transposed" else "filters"
        raise ValueError(f"groups must be a divisor of the weight's {shape[0]} {noun}, but is {groups!r}")
    if channels != (wanted := shape[0] if kind == "transposed" else groups * shape[1]):
        raise ValueError(
            f"input of shape {tuple(x.shape)} must have {wanted} channels, but has {channels}, "
            f"for weight of shape {shape} and groups={groups}"
        )
    if kind == "pointwise" and (x.itemsize != 2 or max(*shape[2:], *arguments.stride) > 1 or any(arguments.padding)):
        raise ValueError(f"{x.dtype} weight of shape {shape} is not that of a 16-bit pointwise layer")


def describe(arguments: Arguments, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Layout:
    check_alike(x, weight=weight, bias=bias)
    _check_weight(arguments, x, weight)
    transposed, windows = arguments.kind == "transposed", windows_of(arguments, x.shape[2:], weight.shape[2:])
    channels = weight.shape[1] * arguments.groups if transposed else weight.shape[0]
    if bias is not None and bias.shape != (channels,):
        raise ValueError(f"bias must have shape ({channels},), but has {tuple(bias.shape)}")
    last = any(is_channels_last(t) and not (transposed and t.is_contiguous()) for t in (x, weight)[: 1 + transposed])
    return dense((x.shape[0], channels, *(w.extent if transposed else w.out_extent for w in windows)), last)


def _layer(arguments: Arguments, x: torch.Tensor, y: Layout, weight: torch.Tensor) -> Layer:
    return layer_of(arguments, Layout.of(x), y, Layout.of(weight), x.dtype, machine_of(x.device))


def _gradient_layouts(dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, wanted: Sequence[bool]) -> list[Any]:
    # DDP compares a gradient's strides with the weights', even along axes of one element.
    of_weight = Layout(tuple(weight.shape), weight.stride()) if is_flat(weight) else dense(weight.shape, False)
    layouts = dense(x.shape, is_channels_last(x)), of_weight, Layout((dy.shape[1],), (1,))
    return [layout if want else None for layout, want in zip(layouts, wanted, strict=True)]


def present(found: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
    """Drops each None, which an operator's list of results cannot hold."""
    return [each for each in found if each is not None]


def spread(found: Sequence[torch.Tensor], wanted: Sequence[bool]) -> MaybeTensors:
    """Undoes `present`."""
    rest = iter(found)
    return [next(rest) if want else None for want in wanted]


class Convolution(Operator):
    """Also defines the operator `name_backward`."""

    tensors = "Tensor input, Tensor weight, Tensor? bias"
    autocast = True

    def __init__(self, name: str, kind: str, values: Values) -> None:
        super().__init__(name, kind, values)
        self.families = FEW_BUILDS if kind == "pointwise" else FAMILIES
        self._backward = library.define(
            f"{name}_backward",
            f"(Tensor grad, Tensor input, Tensor weight, bool[] wanted, {self.schema_fields}) -> Tensor[]",
            lambda *values: present(bound(self._bind_backward, values[:3], values[3:])(*values[:3])),
            lambda *values: [layout.empty(values[1]) for layout in _gradient_layouts(*values[:4]) if layout],
            library.Derivative(self._save_backward, self._second_derivative),
        )

    def describe(self, arguments: Arguments, tensors: Tensors) -> Layout:
        return describe(arguments, *tensors)

    def bind(self, arguments: Arguments, tensors: Tensors, y: Layout) -> Launch:
        x, weight, _ = tensors
        return binding.bind(_layer(arguments, x, y, weight), self.families).convolve

    def _bind_backward(self, tensors: Tensors, values: Sequence[Any]) -> binding.Backward:
        (dy, x, weight), wanted, arguments = tensors, values[0], self.arguments(values[1:])
        check_alike(x, grad=dy)
        check_shape("grad", dy, describe(arguments, x, weight, None).size)
        outputs = _gradient_layouts(dy, x, weight, wanted)
        if not x.shape[0]:
            return lambda dy, x, weight: [layout.empty(dy).zero_() if layout else None for layout in outputs]
        return binding.bind_backward(_layer(arguments, x, Layout.of(dy), weight), outputs, self.families)

    def gradients(
        self, values: Sequence[Any], tensors: Tensors, wanted: Sequence[bool], direct: bool = False
    ) -> MaybeTensors:
        """`tensors` are dy, x and the weights. With `direct`, neither autograd nor the dispatcher sees the call."""
        if direct:
            return bound(self._bind_backward, tensors, (wanted, *values))(*tensors)
        return spread(self._backward(*tensors, wanted, *values) if any(wanted) else [], wanted)

    def passes(self, arguments: Arguments, x: torch.Tensor) -> Passes:
        values = self.values(arguments)
        return Passes(
            self.forward.name(),
            lambda tensors, _: [self.run(*tensors, *values)],
            lambda tensors, wanted: self.gradients(values, tensors, flags(wanted), direct=is_observed()),
            keeps_input=True,
            autocast=self.autocast,
        )

    def save(self, ctx: Any, values: Sequence[Any], result: Any) -> None:
        ctx.save_for_backward(*values[:2])
        ctx.values = values[3:]

    def derivative(self, ctx: Any, dy: torch.Tensor) -> MaybeTensors:
        return self.gradients(ctx.values, (dy, *ctx.saved_tensors), ctx.needs_input_grad[:3])

    def _save_backward(self, ctx: Any, values: Sequence[Any], result: Any) -> None:
        ctx.save_for_backward(*values[:3])
        ctx.wanted, ctx.values = values[3], values[4:]

    def _second_derivative(self, ctx: Any, *cotangents: torch.Tensor) -> MaybeTensors:
        """A convolution is linear in its input and in its weights, so the same two operators give this too."""
        dy, x, weight = ctx.saved_tensors
        of_x, of_weight, of_bias = spread(cotangents, ctx.wanted)
        for_dy, for_x, for_weight = ctx.needs_input_grad[:3]
        terms = []
        if for_dy:
            pairs = [(a, b) for a, b in ((of_x, weight), (x, of_weight)) if a is not None and b is not None]
            terms = [self.forward(a, b, None, *ctx.values) for a, b in pairs]
            terms += [] if of_bias is None else [of_bias.view(-1, *[1] * (dy.dim() - 2)).expand_as(dy)]
        wanted = for_x and of_weight is not None, for_weight and of_x is not None, False
        tensors = dy, x if of_x is None else of_x, weight if of_weight is None else of_weight
        dx, dweight, _ = self.gradients(ctx.values, tensors, wanted)
        return [sum(terms[1:], terms[0]) if terms else None, dx, dweight]


DENSE = Convolution("conv", "dense", lambda a: (a.groups, a.stride, a.padding, a.dilation))
DEPTHWISE = Convolution("depthwise_conv", "depthwise", lambda a: (a.stride, a.padding, a.dilation))
POINTWISE = Convolution("pointwise_conv", "pointwise", lambda a: (a.stride, a.padding, a.dilation))
# It serves one and two axes too.
TRANSPOSED = Convolution(
    "conv_transpose3d", "transposed", lambda a: (a.groups, a.stride, a.padding, a.output_padding, a.dilation)
)
