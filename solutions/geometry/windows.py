"""Turns a layer's arguments into one window for each axis, and checks that they fit the input."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from solutions.geometry.arguments import POOLS, Arguments
from solutions.geometry.integers import ceil_div

MOST_POSITIONS = 2**48  # No memory holds more, and offsets stay far from overflowing 64 bits.
GROWING = ("kernel_size", "stride", "padding", "dilation", "output_padding", "output_size")


class Window(NamedTuple):
    """Position o of the small side meets position `o * stride - before + k * dilation` of the big one through tap k."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    extent: int = 1  # The big side's.
    out_extent: int = 1  # The small side's.

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation

    @property
    def is_identity(self) -> bool:
        return (self.size, self.stride, self.before, self.extent) == (1, 1, 0, self.out_extent)

    @property
    def overhangs(self) -> bool:
        """Says whether the first or the last window reaches outside the big side."""
        return self.before > 0 or (self.out_extent - 1) * self.stride + self.span - self.before >= self.extent

    def reaching(self, low: int, high: int) -> tuple[int, int]:
        """Returns the small side's positions [first, end) from which an offset from `low` to `high` falls inside."""
        first, last = -((high - self.before) // self.stride), (self.extent - 1 - low + self.before) // self.stride
        return max(first, 0), min(last + 1, self.out_extent)

    def reversed(self) -> "Window":
        """At stride 1, a scatter is a gather through the taps in reverse. This returns that gather's window."""
        return self._replace(before=self.span - self.before, extent=self.out_extent, out_extent=self.extent)


def _window(size: int, stride: int, dilation: int, before: int, extent: int, out_extent: int) -> Window:
    """Drops a stride or a dilation that has no effect, since either would only cost registers."""
    dilation = dilation if size > 1 else 1
    return Window(size, stride if out_extent > 1 else (size - 1) * dilation + 1, dilation, before, extent, out_extent)


def paddings_of(
    extents: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[tuple[int, int]]:
    """Takes what `per_axis` and `checked_padding` return. With "same", the odd element goes at the end."""
    if padding:
        return list(zip(padding, padding[len(extents) :], strict=False))
    axes = zip(extents, kernel, stride, dilation, strict=True)
    totals = [max((ceil_div(n, step) - 1) * step + (size - 1) * gap + 1 - n, 0) for n, size, step, gap in axes]
    return [(total // 2, total - total // 2) for total in totals]


def convolution_windows(
    extents: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> tuple[Window, ...]:
    windows, pairs = [], paddings_of(extents, kernel, stride, padding, dilation)
    for extent, size, step, gap, (before, after) in zip(extents, kernel, stride, dilation, pairs, strict=True):
        if (room := before + extent + after - (size - 1) * gap - 1) < 0:
            raise ValueError(
                f"kernel_size {tuple(kernel)} with dilation {tuple(dilation)} does not fit into an input of size "
                f"{tuple(extents)} with padding {tuple(pairs)}"
            )
        windows.append(_window(size, step, gap, before, extent, room // step + 1))
    return tuple(windows)


def _transposed_windows(extents: Sequence[int], kernel: Sequence[int], a: Arguments) -> tuple[Window, ...]:
    if any(extra >= max(pair) for extra, *pair in zip(a.output_padding, a.stride, a.dilation, strict=True)):
        raise ValueError(
            f"output_padding {tuple(a.output_padding)} must be smaller than either stride "
            f"{tuple(a.stride)} or dilation {tuple(a.dilation)} on each axis"
        )
    pads = a.padding[: len(extents)], a.padding[-len(extents) :]  # Those of a cropped layer differ at the two ends.
    axes = zip(extents, kernel, a.stride, a.dilation, *pads, a.output_padding, strict=True)
    windows = tuple(
        _window(size, step, gap, before, (small - 1) * step - before - after + gap * (size - 1) + extra + 1, small)
        for small, size, step, gap, before, after, extra in axes
    )
    if any(window.extent < 1 for window in windows):
        raise ValueError(
            f"padding {tuple(a.padding)} leaves no output: an input of size {tuple(extents)} gives "
            f"{tuple(window.extent for window in windows)}"
        )
    return windows


def _pooling_windows(extents: Sequence[int], a: Arguments) -> tuple[Window, ...]:
    windows, gaps = [], a.dilation or [1] * len(extents)
    for extent, size, step, pad, gap in zip(extents, a.kernel_size, a.stride, a.padding, gaps, strict=True):
        if 2 * pad > size:
            raise ValueError(f"padding {tuple(a.padding)} must be at most half of kernel_size {tuple(a.kernel_size)}")
        count = (extent + 2 * pad - (size - 1) * gap - 1 + (step - 1) * a.ceil_mode) // step + 1
        # As in PyTorch, only the average of a volume refuses a window that fits thanks to the padding.
        if count < 1 or (extent < size and a.kind == "pool" and len(extents) == 3):
            dilated = f" with dilation {tuple(gaps)}" * (gap > 1)
            raise ValueError(
                f"kernel_size {tuple(a.kernel_size)}{dilated} is larger than the input's size {tuple(extents)}"
            )
        # No window starts beyond the input.
        windows.append(_window(size, step, gap, pad, extent, min(count, ceil_div(extent + pad, step))))
    return tuple(windows)


def _adaptive_window(extent: int, count: int) -> Window:
    """If the remainder is over 1, the windows vary. This is then the widest of them, at about their distance."""
    share, rest = extent // count, extent % count  # A traced size has no `divmod`.
    return _window(min(share + min(rest, 2), extent), max(share, 1), 1, 0, extent, count)


def are_uneven(a: Arguments, windows: Sequence[Window]) -> bool:
    """Says whether the windows only approximate those of an adaptive pool."""
    return a.kind == "adaptive_pool" and any(w.extent % w.out_extent > 1 or w.extent < w.out_extent for w in windows)


def _windows(a: Arguments, extents: Sequence[int], kernel: Sequence[int]) -> tuple[Window, ...]:
    if a.kind == "adaptive_pool":
        return tuple(_adaptive_window(n, count or n) for n, count in zip(extents, a.output_size, strict=True))
    if a.kind in POOLS:
        return _pooling_windows(extents, a)
    if a.kind == "transposed":
        return _transposed_windows(extents, kernel, a)
    padding = [*a.padding, *a.padding] if len(a.padding) == len(extents) else a.padding
    return convolution_windows(extents, kernel, a.stride, padding, a.dilation)


def windows_of(a: Arguments, extents: Sequence[int], kernel: Sequence[int] = ()) -> tuple[Window, ...]:
    """`extents` are the input's, and `kernel` those of a convolution's weights."""
    windows = _windows(a, extents, kernel)
    sizes = [math.prod(w.extent for w in windows), math.prod(w.out_extent for w in windows)]
    sizes += [math.prod(w.size for w in windows), *(w.span + w.before + w.out_extent * w.stride for w in windows)]
    # A symbolic size is checked when the call runs, and needs no guard.
    if any(type(size) is int and size >= MOST_POSITIONS for size in sizes):
        given = {name: getattr(a, name) for name in GROWING}
        named = ", ".join(f"{name} {tuple(value)}" for name, value in given.items() if value)
        raise ValueError(f"with {named}, the windows or the output would have more than 2^48 positions")
    return windows
