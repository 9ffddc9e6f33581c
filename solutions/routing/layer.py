"""A torch.nn layer's numbers, and each of its passes by either route."""

import operator
from collections.abc import Callable, Sequence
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
from solutions.pointwise_conv import POINTWISE
from solutions.replay import recording

PASSES = ("forward", "input", "weight")  # The bias's gradient goes with the weights'.
Route = tuple[bool, ...]  # For each pass, whether it is ours.


class Layer(NamedTuple):
    kind: str  # "depthwise", "dense", "pointwise", "transposed" or "pool".
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...] = ()
    output_padding: tuple[int, ...] = ()
    groups: int = 1
    counting: tuple[Any, ...] = ()  # ceil_mode, count_include_pad and divisor_override.


def bits(wanted: Sequence[bool]) -> int:
    return sum(want << index for index, want in enumerate(wanted))


def flags(wanted: int) -> tuple[bool, ...]:
    return tuple(bool(wanted >> index & 1) for index in range(3))


def is_channels_last(tensor: torch.Tensor) -> bool:
    return tensors.is_channels_last(tensors.layout_of(tensor))


def _integers(value: Any, count: int) -> tuple[int, ...]:
    """PyTorch takes anything with `__index__`, and one number for all axes. A traced size is fixed by this."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if torch.compiler.is_compiling() and not all(isinstance(each, int) for each in values):
        raise TypeError  # The compiler takes NumPy's integers for tensors, whose values it does not know.
    if len(values) not in (1, count) or any(isinstance(each, bool) for each in values):
        raise TypeError
    return tuple([operator.index(each) for each in values]) * (count // len(values))


def settings_of(kind: type) -> tuple[str, ...]:
    """The attributes that `layer_of` reads, and that a user may change between calls."""
    if issubclass(kind, nn.AvgPool3d):
        return "kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"
    return "kernel_size", "stride", "padding", "dilation", "output_padding", "groups", "padding_mode"


def _pool_of(module: Any) -> Layer:
    kernel, stride, padding = (
        _integers(value, 3) for value in (module.kernel_size, module.stride or module.kernel_size, module.padding)
    )
    divisor = None if module.divisor_override is None else _integers(module.divisor_override, 1)[0]
    return Layer("pool", kernel, stride, padding, counting=(module.ceil_mode, module.count_include_pad, divisor))


def _convolution_of(module: Any, output_padding: Any) -> Layer | str:
    if module.padding_mode != "zeros":
        return f"its padding_mode is {module.padding_mode!r}"
    # A list could change in place, and a router's shortcuts would not notice.
    if any(isinstance(value, list) for value in (module.stride, module.padding, module.dilation)):
        return "its stride, padding or dilation is no longer a tuple"
    axes = 2 if isinstance(module, nn.Conv2d) else 3
    kernel, stride, dilation, output_padding = (
        _integers(value, axes) for value in (module.kernel_size, module.stride, module.dilation, output_padding)
    )
    groups, channels = _integers((module.groups, module.in_channels), 2)
    if isinstance(module.padding, str):
        reaches = [(size - 1) * dilation[axis] * (module.padding == "same") for axis, size in enumerate(kernel)]
        if any(reach % 2 for reach in reaches):
            return "its padding differs from side to side"
        padding = tuple([reach // 2 for reach in reaches])
    else:
        padding = _integers(module.padding, axes)
    kind = "transposed" if module.transposed else "depthwise" if 1 < groups == channels else "dense"
    if kind == "dense" and max(*kernel, *stride, groups) == 1 and not any(padding):
        kind = "pointwise"
    return Layer(kind, kernel, stride, padding, dilation, output_padding, groups)


def layer_of(module: Any, output_padding: Any = None) -> Layer | str:
    """Or why our operators cannot take the module as it is now. A call may bring its own `output_padding`."""
    try:
        if isinstance(module, nn.AvgPool3d):
            return _pool_of(module)
        return _convolution_of(module, module.output_padding if output_padding is None else output_padding)
    except TypeError:
        return "its settings are not one integer for each axis"


def _ours(layer: Layer) -> tuple[Convolution, tuple[Any, ...]]:
    if layer.kind == "transposed":
        return TRANSPOSED, (layer.groups, layer.stride, layer.padding, layer.output_padding, layer.dilation)
    geometry = layer.stride, layer.padding * 2, layer.dilation
    if layer.kind == "dense":
        return DENSE, (layer.groups, *geometry)
    return DEPTHWISE if layer.kind == "depthwise" else POINTWISE, geometry


def _theirs(layer: Layer) -> tuple[Any, ...]:
    if layer.kind == "pool":
        return layer.kernel, layer.stride, layer.padding, *layer.counting
    return layer.stride, layer.padding, layer.dilation, layer.kind == "transposed", layer.output_padding, layer.groups


def _is_direct(tensor: torch.Tensor) -> bool:
    """Whether nothing would see an operator's call. The dispatcher costs the host several times what a launch does."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return False
    if torch._C._len_torch_dispatch_stack():
        return recording.is_recording()
    return type(tensor) is torch.Tensor and not tensor.is_neg()


def forward(layer: Layer, ours: bool, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
    if layer.kind == "pool":
        return (POOL.operator if ours else functional.avg_pool3d)(x, *_theirs(layer))
    if not ours:
        return torch.convolution(x, weight, bias, *_theirs(layer))
    convolution, numbers = _ours(layer)
    return (convolution.run if _is_direct(x) else convolution.operator)(x, weight, bias, *numbers)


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
        return (convolution.run_gradients if _is_direct(dy) else convolution.gradients)(dy, x, weight, wanted, *numbers)
    found = torch.ops.aten.convolution_backward(dy, x, weight, [dy.shape[1]], *_theirs(layer), wanted)
    return [gradient if wanted[index] else None for index, gradient in enumerate(found)]


def _is_batched(dy: torch.Tensor) -> bool:
    """By `vmap` or `is_grads_batched`, for which our operators have no rules."""
    if torch.compiler.is_compiling():
        return False
    return torch._C._functorch.is_legacy_batchedtensor(dy) or torch._C._are_functorch_transforms_active()


def routed_gradients(
    layer: Layer,
    route: Route,
    dy: torch.Tensor,
    x: torch.Tensor,
    weight: Any,
    wanted: Sequence[bool],
    one_way: Callable[..., list[torch.Tensor | None]] = gradients,
) -> list[torch.Tensor | None]:
    for_input, for_weight = (False, False) if _is_batched(dy) else route[1:]
    if for_input == for_weight:
        return one_way(layer, for_input, dy, x, weight, wanted)
    _, dweight, dbias = one_way(layer, for_weight, dy, x, weight, (False, *wanted[1:]))
    return [one_way(layer, for_input, dy, x, weight, (wanted[0], False, False))[0], dweight, dbias]


class _Routed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: Any, bias: Any, layer: Layer, route: Route) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.layer, ctx.route = layer, route
        return forward(layer, route[0], x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return *routed_gradients(ctx.layer, ctx.route, dy, x, weight, ctx.needs_input_grad[:3]), None, None


def run(layer: Layer, route: Route, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
    if not torch.is_grad_enabled() or (all(route) and layer.kind == "pool"):
        return forward(layer, route[0], x, weight, bias)
    return _Routed.apply(x, weight, bias, layer, route)
