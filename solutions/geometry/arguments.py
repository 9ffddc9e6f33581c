"""A layer's arguments as a user gives them, checked and brought into one form."""

import operator
from collections.abc import Sequence, Sized
from typing import Any, NamedTuple

LIMIT = 2**63  # Of an integer in an operator's schema.

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
POOLS = ("pool", "adaptive_pool", "max_pool")  # The first two take averages.


class Arguments(NamedTuple):
    """They hold for any input. The operators' schemas use these names, and accelerated models are pickled with them."""

    kind: str  # "dense", "depthwise", "pointwise", "transposed", or one of POOLS.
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
    output_size: Sequence[int] = ()  # An adaptive pool's. A 0 stands for the input's extent.
    indices: bool = False  # Whether a max pool returns them too.
    border: tuple[Any, ...] = ()  # The mode and the amounts of a padded copy that a routed layer makes first.


def _is_plain(value: Any, axes: int, least: int) -> bool:
    """Says whether the value is valid and in the form that modules keep. That common call must be quick."""
    if type(value) is not tuple or len(value) != axes:
        return False
    a, b, c = value[0], value[axes // 2], value[-1]
    return type(a) is type(b) is type(c) is int and least <= a < LIMIT and least <= b < LIMIT and least <= c < LIMIT


def _listed(value: Any, count: int) -> list[Any]:
    items = list(value) if isinstance(value, Sequence) else [value]
    return items * count if len(items) == 1 else items


def per_axis(name: str, value: Any, axes: int, least: int = 1) -> tuple[int, ...]:
    if type(value) is int and least <= value < LIMIT:
        return (value,) * axes
    if _is_plain(value, axes, least):
        return value
    try:
        values = tuple(map(operator.index, _listed(value, axes)))
    except TypeError:
        values = ()
    if len(values) != axes or min(values) < least or max(values) >= LIMIT:
        count = "one integer" + f" or {axes}" * (axes > 1)
        raise ValueError(f"{name} must be {count}, of at least {least} and under 2^63, but is {value!r}")
    return values


def checked_groups(groups: int) -> int:
    if not (isinstance(groups, int) and abs(groups) < LIMIT):
        raise ValueError(f"groups must be an integer under 2^63, but is {groups!r}")
    return groups


def checked_flag(name: str, value: object) -> bool:
    if type(value) is not bool and isinstance(value, Sized):
        raise ValueError(f"{name} must be True or False, but is {value!r}")
    return bool(value)


def checked_divisor(divisor: int | None) -> int | None:
    if divisor is not None and not (isinstance(divisor, int) and 0 < abs(divisor) < LIMIT):
        raise ValueError(f"divisor_override must be an integer other than 0, or None, but is {divisor!r}")
    return divisor


def checked_output_size(value: Any, axes: int) -> tuple[int, ...]:
    items = _listed(value, axes)
    try:
        sizes = per_axis("", [1 if item is None else item for item in items], axes)
    except ValueError:
        wanted = f"one positive integer, or such an integer or None for each of {axes} axes"
        raise ValueError(f"output_size must be {wanted}, but is {value!r}") from None
    return tuple(0 if item is None else size for item, size in zip(items, sizes, strict=True))


def checked_padding(padding: Padding, axes: int) -> tuple[int, ...]:
    """Returns the padding before each axis and then that after each, or nothing for "same"."""
    if type(padding) is int and 0 <= padding < LIMIT:
        return (padding,) * (2 * axes)
    if _is_plain(padding, axes, 0):
        return padding * 2  # type: ignore[operator, return-value]
    if isinstance(padding, str) and padding in ("same", "valid"):
        return () if padding == "same" else (0,) * (2 * axes)
    try:
        pairs = tuple(per_axis("", item, 2, least=0) for item in _listed(padding, axes))
    except ValueError:
        pairs = ()
    if len(pairs) != axes:
        raise ValueError(
            f"padding must be 'valid', 'same', one integer, or an integer or a pair for each of {axes} axes, "
            f"each from 0 to under 2^63, but is {padding!r}"
        )
    return tuple(pair[side] for side in (0, 1) for pair in pairs)
