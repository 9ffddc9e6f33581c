"""A torch.nn layer's numbers, and each of its passes by either route."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from solutions import tensors
from solutions.avg_pool import POOL, POOL_BACKWARD
from solutions.conv_transpose import TRANSPOSED
from solutions.convolution import Convolution
from solutions.dense_conv import DENSE
from solutions.depthwise_conv import DEPTHWISE

PASSES = ("forward", "input", "weight")  # The bias's gradient goes with the weights'.
Route = tuple[bool, ...]  # For each pass, whether it is ours.


class Layer(NamedTuple):
    kind: str  # "depthwise", "dense", "transposed" or "pool".
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...] = ()
    output_padding: tuple[int, ...] = ()
    groups: int = 1
    counting: tuple[Any, ...] = ()  # ceil_mode, count_include_pad and divisor_override.


def is_channels_last(tensor: torch.Tensor) -> bool:
    return tensors.is_channels_last(tensors.layout_of(tensor))


def _triple(value: Any) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * 3 if len(values) == 1 else values


def layer_of(module: Any) -> Layer | str:
    """Or why our operators cannot take the module as it is now."""
    if isinstance(module, nn.AvgPool3d):
        sizes = map(_triple, (module.kernel_size, module.stride or module.kernel_size, module.padding))
        counting = module.ceil_mode, module.count_include_pad, module.divisor_override
        return Layer("pool", next(sizes), next(sizes), next(sizes), counting=counting)
    if module.padding_mode != "zeros":
        return f"its padding_mode is {module.padding_mode!r}"
    kernel, stride, padding, dilation = module.kernel_size, module.stride, module.padding, module.dilation
    if isinstance(padding, str):
        reaches = [(size - 1) * dilation[axis] * (padding == "same") for axis, size in enumerate(kernel)]
        if any(reach % 2 for reach in reaches):
            return "its padding differs from side to side"
        padding = tuple([reach // 2 for reach in reaches])
    if not type(stride) is type(padding) is type(dilation) is tuple:
        return "its stride, padding or dilation is no longer a tuple"
    kind = "transposed" if module.transposed else "depthwise" if 1 < module.groups == module.in_channels else "dense"
    return Layer(kind, kernel, stride, padding, dilation, module.output_padding, module.groups)


def _ours(layer: Layer) -> tuple[Convolution, tuple[Any, ...]]:
    if layer.kind == "transposed":
        return TRANSPOSED, (layer.groups, layer.stride, layer.padding, layer.output_padding, layer.dilation)
    geometry = layer.stride, layer.padding * 2, layer.dilation
    return (DEPTHWISE, geometry) if layer.kind == "depthwise" else (DENSE, (layer.groups, *geometry))


def _theirs(layer: Layer) -> tuple[Any, ...]:
    if layer.kind == "pool":
        return layer.kernel, layer.stride, layer.padding, *layer.counting
    return layer.stride, layer.padding, layer.dilation, layer.kind == "transposed", layer.output_padding, layer.groups


def forward(layer: Layer, ours: bool, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
    if layer.kind == "pool":
        return (POOL.operator if ours else functional.avg_pool3d)(x, *_theirs(layer))
    if not ours:
        return torch.convolution(x, weight, bias, *_theirs(layer))
    convolution, numbers = _ours(layer)
    return convolution.operator(x, weight, bias, *numbers)


def gradients(
    layer: Layer, ours: bool, dy: torch.Tensor, x: torch.Tensor, weight: Any, wanted: Sequence[bool]
) -> list[torch.Tensor | None]:
    """Of the input, the weights and the bias."""
    if not any(wanted):
        return [None] * 3
    if layer.kind == "pool" and ours:
        return [POOL_BACKWARD(dy, x.shape, is_channels_last(x), *_theirs(layer)), None, None]
    if layer.kind == "pool":
        return [torch.ops.aten.avg_pool3d_backward(dy, x, *_theirs(layer)), None, None]
    if ours:
        convolution, numbers = _ours(layer)
        return convolution.gradients(dy, x, weight, wanted, *numbers)
    found = torch.ops.aten.convolution_backward(dy, x, weight, [dy.shape[1]], *_theirs(layer), wanted)
    return [gradient if wanted[index] else None for index, gradient in enumerate(found)]


class _Mixed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: Any, bias: Any, layer: Layer, route: Route) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.layer, ctx.route = layer, route
        return forward(layer, route[0], x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weight), wanted, (_, for_input, for_weight) = ctx.saved_tensors, ctx.needs_input_grad[:3], ctx.route
        if for_input == for_weight:
            return *gradients(ctx.layer, for_input, dy, x, weight, wanted), None, None
        _, dweight, dbias = gradients(ctx.layer, for_weight, dy, x, weight, (False, *wanted[1:]))
        return gradients(ctx.layer, for_input, dy, x, weight, (wanted[0], False, False))[0], dweight, dbias, None, None


def dtype_of(layer: Layer, tensor: torch.Tensor) -> torch.dtype:
    """In which the layer takes this operand."""
    kind = tensor.device.type
    cast = layer.kind != "pool" and torch.is_autocast_enabled(kind) and tensors.is_autocast(tensor)
    return torch.get_autocast_dtype(kind) if cast else tensor.dtype


def operands(layer: Layer, given: Sequence[Any]) -> list[Any]:
    """The input, weights and bias in autocast's type. As in PyTorch, weights can make the input channels last."""
    x, weight, bias = given
    if weight is None:
        return [x, None, None]
    if is_channels_last(weight) and not is_channels_last(x):
        x = x.contiguous(memory_format=tensors.last_format(x))
    dtype = dtype_of(layer, x)
    return [tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype) for tensor in (x, weight, bias)]


def run(layer: Layer, route: Route, *given: Any) -> torch.Tensor:
    """Takes the input, the weights and the bias."""
    if all(route) or not torch.is_grad_enabled():
        return forward(layer, route[0], *operands(layer, given))
    return _Mixed.apply(*operands(layer, given), layer, route)
