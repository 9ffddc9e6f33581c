"""The operators of average pooling. It is linear, so each pass is the other's derivative."""

from collections.abc import Sequence
from typing import Any

import torch

from solutions.geometry import Arguments, Layout, dense, is_channels_last, machine_of, windows_of
from solutions.ops import binding, library
from solutions.ops.operator import Launch, Operator, Tensors, Values, check_alike, layer_of
from solutions.runtime.cache import bound


def _pooled_size(arguments: Arguments, size: Sequence[int]) -> tuple[int, ...]:
    return *size[:2], *(window.out_extent for window in windows_of(arguments, size[2:]))


class Pooling(Operator):
    def __init__(self, name: str, values: Values) -> None:
        super().__init__(name, "pool", values)
        self.backward = library.define(
            f"{name}_backward",
            f"(Tensor grad, SymInt[] size, bool channels_last, {self.schema_fields}) -> Tensor",
            self._run_backward,
            lambda dy, size, channels_last, *values: dense(size, channels_last).empty(dy),
            library.Derivative(self._save_backward, lambda ctx, dx: [self.forward(dx, *ctx.values)]),
        )

    def describe(self, arguments: Arguments, tensors: Tensors) -> Layout:
        check_alike(x := tensors[0])
        return dense(_pooled_size(arguments, x.shape), is_channels_last(x))

    def bind(self, arguments: Arguments, tensors: Tensors, y: Layout) -> Launch:
        (x,) = tensors
        return binding.bind(layer_of(arguments, Layout.of(x), y, None, x.dtype, machine_of(x.device))).convolve

    def _bind_backward(self, tensors: Tensors, values: Sequence[Any]) -> binding.Backward:
        dy, dx, arguments = tensors[0], dense(*values[:2]), self.arguments(values[2:])
        check_alike(dy)
        if tuple(dy.shape) != (size := _pooled_size(arguments, dx.size)):
            raise ValueError(f"grad must have the output's shape {size}, but has {tuple(dy.shape)}")
        if not dx.size[0]:
            return lambda dy, x, weight: [dx.empty(dy)]
        layer = layer_of(arguments, dx, Layout.of(dy), None, dy.dtype, machine_of(dy.device))
        return binding.bind_backward(layer, [dx, None, None])

    def _run_backward(self, dy: torch.Tensor, *values: Any) -> Any:
        return bound(self._bind_backward, (dy,), values)(dy, None, None)[0]

    def save(self, ctx: Any, values: Sequence[Any]) -> None:
        ctx.values = values[0].shape, is_channels_last(values[0]), *values[1:]

    def derivative(self, ctx: Any, dy: torch.Tensor) -> list[torch.Tensor]:
        return [self.backward(dy, *ctx.values)]

    def _save_backward(self, ctx: Any, values: Sequence[Any]) -> None:
        ctx.values = values[3:]


POOL = Pooling(
    "avg_pool3d", lambda a: (a.kernel_size, a.stride, a.padding, a.ceil_mode, a.count_include_pad, a.divisor)
)
