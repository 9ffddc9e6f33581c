"""The operators of max pooling. Once its choices are fixed it is linear, and each pass is the other's derivative."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from solutions.geometry import Arguments, Layer, Layout, Pooling, dense, is_channels_last, machine_of
from solutions.kernels.pool.maximum import choice_bytes
from solutions.ops import binding, library
from solutions.ops.checks import check_alike, check_shape
from solutions.ops.operator import Tensors, Values, layer_of
from solutions.ops.pooling import ADAPTIVE_POOL, POOL, Pool, pooled_size
from solutions.ops.replaying import Passes
from solutions.runtime import Operands
from solutions.runtime.cache import bound
from solutions.runtime.kernel import is_observed

INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _choice_type(arguments: Arguments, like: torch.Tensor) -> torch.dtype:
    return INTEGERS[choice_bytes(like.itemsize, math.prod(arguments.kernel_size))]


def _keeps_choices(arguments: Arguments, x: torch.Tensor) -> bool:
    """Says whether the indices or a gradient will need them."""
    return arguments.indices or (torch.is_grad_enabled() and x.requires_grad)


def _launcher(layer: Layer) -> Callable[[Operands], None]:
    return binding.bind(layer).kernel.launch if layer.source.size[0] else lambda operands: None


def _layer(arguments: Arguments, big: Layout, small: Layout, like: torch.Tensor, pooling: Pooling) -> Layer:
    return replace(layer_of(arguments, big, small, None, like.dtype, machine_of(like.device)), pooling=pooling)


def _layout_of_choices(arguments: Arguments, choices: torch.Tensor, size: Sequence[int], like: torch.Tensor) -> Layout:
    """`size` is the big side's, and `like` has the type of the values."""
    check_alike(like)
    check_shape("choices", choices, pooled_size(arguments, size))
    layout, wanted = Layout.of(choices), (_choice_type(arguments, like), like.device)
    if (choices.dtype, choices.device) != wanted or not (layout.is_dense(False) or layout.is_dense(True)):
        raise ValueError(f"choices must be dense, and {wanted[0]} on {wanted[1]}, as max_pool_choosing makes them")
    return dense(layout.size, not layout.is_dense(False))._replace(alignment=layout.alignment)


class MaxPool(Pool):
    """Also defines three operators.

    `name_choosing` returns the maxima, their choices and, if asked, their indices. `name_backward` sends each element
    of a gradient to the input that was chosen, and `name_chosen` takes the chosen elements of any input.
    """

    def __init__(self, name: str, values: Values) -> None:
        super().__init__(name, "max_pool", values)
        self.choosing = library.define(
            f"{name}_choosing",
            f"(Tensor input, bool indices, {self.schema_fields}) -> Tensor[]",
            self._run_choosing,
            self._fake_choosing,
            library.Derivative(
                lambda ctx, values, result: self._save(ctx, values[0], result[1], values[2:]), self._spread
            ),
        )
        self.backward = library.define(
            f"{name}_backward",
            f"(Tensor grad, Tensor choices, SymInt[] size, bool channels_last, {self.schema_fields}) -> Tensor",
            self._run_backward,
            lambda dy, choices, size, channels_last, *values: dense(size, channels_last).empty(dy),
            library.Derivative(
                self._save_backward, lambda ctx, dx: [self._chosen(dx, *ctx.saved_tensors, *ctx.values)]
            ),
        )
        self._chosen = library.define(
            f"{name}_chosen",
            f"(Tensor input, Tensor choices, {self.schema_fields}) -> Tensor",
            lambda *values: bound(self._bind_chosen, values[:2], values[2:])(*values[:2]),
            lambda x, choices, *values: torch.empty_like(choices, dtype=x.dtype),
            library.Derivative(
                lambda ctx, values, result: self._save(ctx, values[0], values[1], values[2:]), self._spread
            ),
        )

    def call_checked(self, arguments: Arguments, out: torch.Tensor | None, x: torch.Tensor, *parameters: Any) -> Any:
        if arguments.indices and out is not None:
            raise ValueError("out cannot be used with return_indices")
        return super().call_checked(arguments, out, x)

    def dispatch(self, arguments: Arguments, tensors: Tensors) -> Any:
        if not _keeps_choices(arguments, x := tensors[0]):
            return super().dispatch(arguments, tensors)
        found = self.choosing(x, arguments.indices, *self.values(arguments))
        return (found[0], found[2]) if arguments.indices else found[0]

    def passes(self, arguments: Arguments, x: torch.Tensor) -> Passes:
        values, of_x, keeps = self.values(arguments), (x.shape, is_channels_last(x)), _keeps_choices(arguments, x)

        def forward(tensors: Tensors, _: int) -> Tensors:
            x = tensors[0]
            return self._run_choosing(x, arguments.indices, *values) if keeps else [self.run(x, *values)]

        def gradients(tensors: Tensors, _: int) -> Tensors:
            dy, _, choices = tensors
            return [(self._run_backward if is_observed() else self.backward)(dy, choices, *of_x, *values)]

        return Passes(self.forward.name(), forward, gradients, keeps_input=False)

    def choosing_layer(self, a: Arguments, x: Layout, y: Layout, like: torch.Tensor, indices: bool = False) -> Layer:
        return _layer(a, x, y, like, Pooling("maximum", choices="written", indices=indices))

    def gradient_layer(self, a: Arguments, dx: Layout, dy: Layout, like: torch.Tensor) -> Layer:
        forward = _layer(a, dx, dy, like, Pooling("maximum", choices="read"))
        return replace(forward, role="scatter", source=forward.target, target=forward.source)

    def _run_choosing(self, x: torch.Tensor, *values: Any) -> list[torch.Tensor]:
        return bound(self._bind_choosing, (x,), values)(x)

    def _run_backward(self, *values: Any) -> torch.Tensor:
        return bound(self._bind_backward, values[:2], values[2:])(*values[:2])

    def _fake_choosing(self, x: torch.Tensor, indices: bool, *values: Any) -> list[torch.Tensor]:
        y, choice = self._fake(x, *values), _choice_type(self.arguments(values), x)
        return [y, *(y.new_empty_strided(y.shape, y.stride(), dtype=t) for t in (choice, *[torch.int64] * indices))]

    def _bind_choosing(self, tensors: Tensors, values: Sequence[Any]) -> Callable[..., list[torch.Tensor]]:
        (x,), indices, arguments = tensors, values[0], self.arguments(values[1:])
        y, types = self.describe(arguments, tensors), (x.dtype, _choice_type(arguments, x), *[torch.int64] * indices)
        launch = _launcher(self.choosing_layer(arguments, Layout.of(x), y, x, indices))

        def choose(x: torch.Tensor) -> list[torch.Tensor]:
            made = [x.new_empty_strided(y.size, y.stride, dtype=dtype) for dtype in types]
            launch(Operands(x, made[0], choices=made[1], indices=made[2] if indices else None))
            return made

        return choose

    def _bind_backward(self, tensors: Tensors, values: Sequence[Any]) -> Callable[..., torch.Tensor]:
        (dy, choices), dx, arguments = tensors, dense(*values[:2]), self.arguments(values[2:])
        small = _layout_of_choices(arguments, choices, dx.size, dy)
        check_shape("grad", dy, small.size)
        # The kernels reach both tensors by the same offsets.
        fits = Layout.of(dy).is_dense(not small.is_dense(False)) and Layout.of(dy).alignment >= small.alignment
        launch = _launcher(self.gradient_layer(arguments, dx, small, dy))

        def spread(dy: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
            launch(Operands(dy if fits else small.empty(dy).copy_(dy), made := dx.empty(dy), choices=choices))
            return made

        return spread

    def _bind_chosen(self, tensors: Tensors, values: Sequence[Any]) -> Callable[..., torch.Tensor]:
        (x, choices), arguments = tensors, self.arguments(values)
        small = _layout_of_choices(arguments, choices, x.shape, x)
        launch = _launcher(_layer(arguments, Layout.of(x), small, x, Pooling("maximum", choices="read")))

        def take(x: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
            launch(Operands(x, made := torch.empty_like(choices, dtype=x.dtype), choices=choices))
            return made

        return take

    def _save(self, ctx: Any, x: torch.Tensor, choices: torch.Tensor, values: Sequence[Any]) -> None:
        ctx.save_for_backward(choices)
        ctx.set_materialize_grads(False)  # Autograd would fill a tensor with zeros for each output of integers.
        ctx.values = x.shape, is_channels_last(x), *values

    def _spread(self, ctx: Any, dy: torch.Tensor | None, *_: None) -> list[torch.Tensor | None]:
        return [None if dy is None else self.backward(dy, *ctx.saved_tensors, *ctx.values)]

    def _save_backward(self, ctx: Any, values: Sequence[Any], result: Any) -> None:
        ctx.save_for_backward(values[1])
        ctx.values = values[4:]

    def save(self, ctx: Any, values: Sequence[Any], result: Any) -> None:
        ctx.save_for_backward(values[0])
        ctx.values = values[1:]

    def derivative(self, ctx: Any, dy: torch.Tensor) -> list[torch.Tensor]:
        """This operator keeps no choices, so it makes them now."""
        (x,) = ctx.saved_tensors
        choices = self.choosing(x.detach(), False, *ctx.values)[1]
        return [self.backward(dy, choices, x.shape, is_channels_last(x), *ctx.values)]


MAX_POOL = MaxPool("max_pool", lambda a: (a.kernel_size, a.stride, a.padding, a.dilation, a.ceil_mode))
POOLING = {each.kind: each for each in (POOL, ADAPTIVE_POOL, MAX_POOL)}
