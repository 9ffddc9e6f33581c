"""Reads a torch.nn layer's settings as they are now."""

import operator
from typing import Any

import torch
from torch import nn

from solutions.geometry import Arguments

CONVOLUTIONS = {n: (getattr(nn, f"Conv{n}d"), getattr(nn, f"ConvTranspose{n}d")) for n in (1, 2, 3)}


def _integers(value: Any, count: int) -> tuple[int, ...]:
    """PyTorch takes anything with `__index__`, and one number for all axes. A traced size is fixed by this."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if torch.compiler.is_compiling() and not all(isinstance(each, int) for each in values):
        raise TypeError  # The compiler takes NumPy's integers for tensors, whose values it does not know.
    if len(values) not in (1, count) or any(isinstance(each, bool) for each in values):
        raise TypeError
    return tuple([operator.index(each) for each in values]) * (count // len(values))


def settings_of(kind: type) -> tuple[str, ...]:
    """Names the attributes that `arguments_of` reads, and that a user may change between calls."""
    if issubclass(kind, nn.AvgPool3d):
        return "kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"
    return "kernel_size", "stride", "padding", "dilation", "output_padding", "groups", "padding_mode"


def _pool_of(module: Any) -> Arguments:
    kernel, stride, padding = (
        _integers(value, 3) for value in (module.kernel_size, module.stride or module.kernel_size, module.padding)
    )
    divisor = None if module.divisor_override is None else _integers(module.divisor_override, 1)[0]
    return Arguments("pool", kernel, stride, padding, (), (), 1, module.ceil_mode, module.count_include_pad, divisor)


def _convolution_of(module: Any, output_padding: Any) -> Arguments | str:
    if module.padding_mode != "zeros":
        return f"its padding_mode is {module.padding_mode!r}"
    # A list could change in place, and a router's shortcuts would not notice.
    if any(isinstance(value, list) for value in (module.stride, module.padding, module.dilation)):
        return "its stride, padding or dilation is no longer a tuple"
    axes = next(n for n, kinds in CONVOLUTIONS.items() if isinstance(module, kinds))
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
    return Arguments(kind, kernel, stride, padding, dilation, output_padding, groups)


def arguments_of(module: Any, output_padding: Any = None) -> Arguments | str:
    """Returns a reason instead if our operators cannot take the module. A call may bring its own `output_padding`."""
    try:
        if isinstance(module, nn.AvgPool3d):
            return _pool_of(module)
        return _convolution_of(module, module.output_padding if output_padding is None else output_padding)
    except TypeError:
        return "its settings are not one integer for each axis"
