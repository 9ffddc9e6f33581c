"""One pass of a depthwise convolution or a pooling layer over tensors of given strides."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch

from solutions.kernel import Layout
from solutions.machine import Machine
from solutions.tensors import is_channels_last
from solutions.windows import Window

N, C, D, H, W = range(5)
Role = Literal["forward", "input", "weight"]


@dataclass(frozen=True)
class Stencil:
    """The source is x, or dy for the input's gradient. The target is y, dx, or dy for the weights' gradient."""

    role: Role
    pooling: bool
    windows: tuple[Window, ...]
    source: Layout
    target: Layout
    dtype: torch.dtype
    machine: Machine
    alignments: tuple[int, int] = (16, 16)  # Of the source and the target, in bytes.

    @property
    def transposed(self) -> bool:
        return self.role == "input"

    @cached_property
    def filters(self) -> int:
        return max(self.source.size[C], self.target.size[C])

    @cached_property
    def multiplier(self) -> int:
        return self.filters // min(self.source.size[C], self.target.size[C])

    @cached_property
    def taps(self) -> int:
        return math.prod(window.size for window in self.windows)

    @cached_property
    def channels_last(self) -> bool:
        """Whether adjacent threads should take adjacent channels."""
        return self.filters > 1 and (is_channels_last(self.source) or is_channels_last(self.target))

    def views(self) -> Iterator["Stencil"]:
        """The same work with axes merged or exchanged, so that the march and the rows are long."""
        view = self._merged(N, C) if self.pooling and not self.channels_last else self
        if view.windows[1].is_identity and view.windows[2].is_identity:
            view = view._merged(H, W)
        if not view.windows[0].is_identity:
            yield view
            return
        yield view._exchanged(N, D) if view.source.size[D] == 1 else view
        if view.windows[1].size > 1:
            yield view._exchanged(D, H)

    def _with(self, source: Layout, target: Layout, windows: list[Window]) -> "Stencil":
        extents = zip(
            windows, *(side.size[D:] for side in (source, target)[:: -1 if self.transposed else 1]), strict=True
        )
        sized = tuple(replace(window, extent=extent, out_extent=out) for window, extent, out in extents)
        return replace(self, source=source, target=target, windows=sized)

    def _exchanged(self, a: int, b: int) -> "Stencil":
        order = [{a: b, b: a}.get(axis, axis) for axis in range(5)]
        source, target = (
            Layout(tuple(side.size[i] for i in order), tuple(side.stride[i] for i in order))
            for side in (self.source, self.target)
        )
        return self._with(source, target, [self.windows[i - D] if i >= D else Window() for i in order[D:]])

    def _merged(self, outer: int, inner: int) -> "Stencil":
        """Channels merge into the batch, and rows into one row."""
        sides = []
        for side in (self.source, self.target):
            size, stride = list(side.size), list(side.stride)
            if size[inner] > 1 and size[outer] > 1 and stride[outer] != size[inner] * stride[inner]:
                return self
            kept, dropped = (outer, inner) if outer == N else (inner, outer)
            stride[kept] = stride[inner if size[inner] > 1 else outer]
            size[kept], size[dropped] = size[outer] * size[inner], 1
            sides.append(Layout(tuple(size), tuple(stride)))
        return self._with(sides[0], sides[1], list(self.windows))
