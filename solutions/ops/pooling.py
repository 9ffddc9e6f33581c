"""The operators of average pooling. It is linear, so each pass is the other's derivative."""

from collections.abc import Sequence
from typing import Any

import torch

from solutions.geometry import Arguments, Layer, Layout, dense, is_channels_last, machine_of, windows_of
from solutions.ops import binding, library
from solutions.ops.checks import check_alike, check_shape
from solutions.ops.operator import Launch, Operator, Tensors, Values, layer_of
from solutions.ops.replaying import Passes
from solutions.runtime.cache import bound
from solutions.runtime.kernel import is_observed


def pooled_size(arguments: Arguments, size: Sequence[int]) -> tuple[int, ...]:
    return *size[:2], *(window.out_extent for window in windows_of(arguments, size[2:]))


class Pool(Operator):
    def describe(self, arguments: Arguments, tensors: Tensors) -> Layout:
        check_alike(x := tensors[0])
        return dense(pooled_size(arguments, x.shape), is_channels_last(x))

    def bind(self, arguments: Arguments, tensors: Tensors, y: Layout) -> Launch:
        (x,) = tensors
        return binding.bind(layer_of(arguments, Layout.of(x), y, None, x.dtype, machine_of(x.device))).convolve

    def passes(self, arguments: Arguments, x: torch.Tensor) -> Passes:
        raise NotImplementedError


class AveragePool(Pool):
    def __init__(self, name: str, kind: str, values: Values) -> None:
        super().__init__(name, kind, values)
        self.backward = library.define(
            f"{name}_backward",
            f"(Tensor grad, SymInt[] size, bool channels_last, {self.schema_fields}) -> Tensor",
            self._run_backward,
            lambda dy, size, channels_last, *values: dense(size, channels_last).empty(dy),
            library.Derivative(self._save_backward, lambda ctx, dx: [self.forward(dx, *ctx.values)]),
        )

    def gradient_layer(self, a: Arguments, dx: Layout, dy: Layout, like: torch.Tensor) -> Layer:
        forward = layer_of(a, dx, dy, None, like.dtype, machine_of(like.device))
        return binding.gradient_layers(forward, forward.target, forward.source, (True, False, False))[0]

    def _bind_backward(self, tensors: Tensors, values: Sequence[Any]) -> binding.Backward:
        dy, dx, arguments = tensors[0], dense(*values[:2]), self.arguments(values[2:])
        check_alike(dy)
        check_shape("grad", dy, pooled_size(arguments, dx.size))
        if not dx.size[0]:
            return lambda dy, x, weight: [dx.empty(dy)]
        layer = layer_of(arguments, dx, Layout.of(dy), None, dy.dtype, machine_of(dy.device))
        return binding.bind_backward(layer, [dx, None, None])

    def _run_backward(self, dy: torch.Tensor, *values: Any) -> Any:
        return bound(self._bind_backward, (dy,), values)(dy, None, None)[0]

    def passes(self, arguments: Arguments, x: torch.Tensor) -> Passes:
        values, of_x = self.values(arguments), (x.shape, is_channels_last(x))

        def gradients(tensors: Tensors, _: int) -> Tensors:
            return [(self._run_backward if is_observed() else self.backward)(tensors[0], *of_x, *values)]

        return Passes(self.forward.name(), lambda t, _: [self.run(t[0], *values)], gradients, keeps_input=False)

    def save(self, ctx: Any, values: Sequence[Any], result: Any) -> None:
        ctx.values = values[0].shape, is_channels_last(values[0]), *values[1:]

    def derivative(self, ctx: Any, dy: torch.Tensor) -> list[torch.Tensor]:
        return [self.backward(dy, *ctx.values)]

    def _save_backward(self, ctx: Any, values: Sequence[Any], result: Any) -> None:
        ctx.values = values[3:]


# The first serves one and two axes too.
POOL = AveragePool(
    "avg_pool3d", "pool", lambda a: (a.kernel_size, a.stride, a.padding, a.ceil_mode, a.count_include_pad, a.divisor)
)
ADAPTIVE_POOL = AveragePool("adaptive_avg_pool", "adaptive_pool", lambda a: (a.output_size,))
