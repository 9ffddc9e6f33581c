"""Turns a layer's arguments into one window for each axis, and checks that they fit the input."""

from collections.abc import Sequence
from typing import NamedTuple

from solutions.geometry.arguments import Arguments
from solutions.geometry.integers import ceil_div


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


def convolution_windows(
    extents: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> tuple[Window, ...]:
    """Takes what `per_axis` and `checked_padding` return. With "same", the odd element goes at the end."""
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
        windows.append(_window(size, step, gap, before, extent, (extent + total - span) // step + 1))
    return tuple(windows)


def _transposed_windows(extents: Sequence[int], kernel: Sequence[int], a: Arguments) -> tuple[Window, ...]:
    if any(extra >= max(pair) for extra, *pair in zip(a.output_padding, a.stride, a.dilation, strict=True)):
        raise ValueError(
            f"output_padding {tuple(a.output_padding)} must be smaller than either stride "
            f"{tuple(a.stride)} or dilation {tuple(a.dilation)} on each axis"
        )
    axes = zip(extents, kernel, a.stride, a.dilation, a.padding, a.output_padding, strict=True)
    windows = tuple(
        _window(size, step, gap, pad, (small - 1) * step - 2 * pad + gap * (size - 1) + extra + 1, small)
        for small, size, step, gap, pad, extra in axes
    )
    if any(window.extent < 1 for window in windows):
        raise ValueError(
            f"padding {tuple(a.padding)} leaves no output: an input of size {tuple(extents)} gives "
            f"{tuple(window.extent for window in windows)}"
        )
    return windows


def _pooling_windows(extents: Sequence[int], a: Arguments) -> tuple[Window, ...]:
    windows = []
    for extent, size, step, pad in zip(extents, a.kernel_size, a.stride, a.padding, strict=True):
        if 2 * pad > size:
            raise ValueError(f"padding {tuple(a.padding)} must be at most half of kernel_size {tuple(a.kernel_size)}")
        if extent < size:
            raise ValueError(f"kernel_size {tuple(a.kernel_size)} is larger than the input's size {tuple(extents)}")
        count = (extent + 2 * pad - size + (step - 1) * a.ceil_mode) // step + 1
        # No window starts beyond the input.
        windows.append(_window(size, step, 1, pad, extent, min(count, ceil_div(extent + pad, step))))
    return tuple(windows)


def windows_of(a: Arguments, extents: Sequence[int], kernel: Sequence[int] = ()) -> tuple[Window, ...]:
    """`extents` are the input's, and `kernel` those of a convolution's weights."""
    if a.kind == "pool":
        return _pooling_windows(extents, a)
    if a.kind == "transposed":
        return _transposed_windows(extents, kernel, a)
    padding = [*a.padding, *a.padding] if len(a.padding) == len(extents) else a.padding
    return convolution_windows(extents, kernel, a.stride, padding, a.dilation)
