"""The arguments of a convolution or a pooling layer, checked once and turned into one window for each axis."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from solutions.kernel import ceil_div

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]


@dataclass(frozen=True)
class Window:
    """Output o reads input `o * stride - before + k * dilation` through tap k."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    extent: int = 1
    out_extent: int = 1

    @property
    def is_identity(self) -> bool:
        return (self.size, self.stride, self.before, self.extent) == (1, 1, 0, self.out_extent)


def make_window(size: int, stride: int, dilation: int, before: int, extent: int, out_extent: int) -> Window:
    """Drops a stride or a dilation that has no effect, since either would only cost registers."""
    dilation = dilation if size > 1 else 1
    return Window(size, stride if out_extent > 1 else (size - 1) * dilation + 1, dilation, before, extent, out_extent)


def window_settings(windows: Sequence[Window]) -> dict[str, int]:
    """The fields of Windows in primitives/window.cuh."""
    fields = ("size", "stride", "dilation", "before")
    return {f"{axis}.{field}": getattr(w, field) for axis, w in zip("dhw", windows, strict=True) for field in fields}


def _is_plain(value: Any, axes: int, least: int) -> bool:
    """Whether it is valid and in the form that modules keep. Such a call is the common one, and must be quick."""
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
    """Gives the padding before each axis and then that after each, or nothing for "same"."""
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


def convolution_windows(
    extents: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> tuple[Window, ...]:
    """Takes what `per_axis` and `checked_padding` give. With "same", the odd element goes at the end."""
    windows = []
    for axis, (extent, size, step, gap) in enumerate(zip(extents, kernel, stride, dilation, strict=True)):
        span = (size - 1) * gap + 1
        pair = padding[axis :: len(extents)]
        total = sum(pair) if pair else max((ceil_div(extent, step) - 1) * step + span - extent, 0)
        if extent + total < span:
            raise ValueError(
                f"kernel_size {tuple(kernel)} with dilation {tuple(dilation)} does not fit into an input of size "
                f"{tuple(extents)} with padding {tuple(zip(padding, padding[len(extents) :], strict=False))}"
            )
        before = pair[0] if pair else total // 2
        windows.append(make_window(size, step, gap, before, extent, (extent + total - span) // step + 1))
    return tuple(windows)


def pooling_windows(
    extents: Sequence[int], kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], ceil_mode: bool
) -> tuple[Window, ...]:
    windows = []
    for extent, size, step, pad in zip(extents, kernel, stride, padding, strict=True):
        if 2 * pad > size:
            raise ValueError(f"padding {tuple(padding)} must be at most half of kernel_size {tuple(kernel)}")
        if extent < size:
            raise ValueError(f"kernel_size {tuple(kernel)} is larger than the input's size {tuple(extents)}")
        count = (extent + 2 * pad - size + (step - 1) * ceil_mode) // step + 1
        # No window starts beyond the input.
        windows.append(make_window(size, step, 1, pad, extent, min(count, ceil_div(extent + pad, step))))
    return tuple(windows)
