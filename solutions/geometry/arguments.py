"""A layer's arguments as a user gives them, checked and brought into one form."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]


class Arguments(NamedTuple):
    """They hold for any input. The operators' schemas use these names, and accelerated models are pickled with them."""

    kind: str  # "dense", "depthwise", "pointwise", "transposed" or "pool".
    kernel_size: Sequence[int] = ()  # A convolution goes by its weights.
    stride: Sequence[int] = ()
    padding: Sequence[int] = ()  # One number for each axis, or what `checked_padding` returns.
    dilation: Sequence[int] = ()
    output_padding: Sequence[int] = ()
    groups: int = 1
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor: int | None = None
    eps: Any = None  # A fused norm's. A float here would become a symbol under `torch.compile(dynamic=True)`.


def _is_plain(value: Any, axes: int, least: int) -> bool:
    """Says whether the value is valid and in the form that modules keep. That common call must be quick."""
    if type(value) is not tuple or len(value) != axes:
        return False
    return type(value[0]) is type(value[axes // 2]) is type(value[-1]) is int and min(value) >= least


def _listed(value: Any, count: int) -> list[Any]:
    items = list(value) if isinstance(value, Sequence) else [value]
    return items * count if len(items) == 1 else items


def per_axis(name: str, value: Sizes, axes: int, least: int = 1) -> tuple[int, ...]:
    if type(value) is int and value >= least:
        return (value,) * axes
    if _is_plain(value, axes, least):
        return value  # type: ignore[return-value]
    try:
        values = tuple(map(operator.index, _listed(value, axes)))
    except TypeError:
        values = ()
    if len(values) != axes or min(values) < least:
        raise ValueError(f"{name} must be one integer or {axes}, of at least {least}, but is {value!r}")
    return values


def checked_groups(groups: int) -> int:
    if not isinstance(groups, int):
        raise ValueError(f"groups must be an integer, but is {groups!r}")
    return groups


def checked_padding(padding: Padding, axes: int) -> tuple[int, ...]:
    """Returns the padding before each axis and then that after each, or nothing for "same"."""
    if type(padding) is int and padding >= 0:
        return (padding,) * (2 * axes)
    if _is_plain(padding, axes, 0):
        return padding * 2  # type: ignore[operator, return-value]
    if padding == "same":
        return ()
    try:
        pairs = tuple(per_axis("", item, 2, least=0) for item in _listed(0 if padding == "valid" else padding, axes))
    except ValueError:
        pairs = ()
    if len(pairs) != axes:
        raise ValueError(
            f"padding must be 'valid', 'same', one integer, or an integer or a pair for each of {axes} axes, "
            f"none of them negative, but is {padding!r}"
        )
    return tuple(pair[side] for side in (0, 1) for pair in pairs)
