"""One pass of a convolution or a pooling layer over tensors of given layouts. Every planner takes one of these.

The big side is the one that the windows lie over: a convolution's input, or a transposed convolution's output.

role     source  target  serves
gather   big     small   a convolution, and a transposed convolution's input gradient
scatter  small   big     a convolution's input gradient, and a transposed convolution
weight   big     small   the gradients of the weights and the bias; both tensors are read
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from solutions.geometry.fusion import Fusion
from solutions.geometry.layout import C, Layout
from solutions.geometry.machine import Machine
from solutions.geometry.windows import Window

Role = Literal["gather", "scatter", "weight"]


class Gradients(NamedTuple):
    """What a pass of the role "weight" is asked for, or makes."""

    weight: bool = True
    bias: Literal["", "big", "small"] = ""  # The side whose sum is the bias's gradient.
    source: bool = False  # The source's gradient, with the source's strides.


class Pooling(NamedTuple):
    """What a pooling layer makes of a window. An "uneven" one averages windows that `Layer.windows` only approximate.

    A maximum's *choices* are the numbers of the taps that won. They are integers, in the layout of the small side.
    """

    kind: str  # "average", "uneven", "maximum", or the mode of an interpolation.
    count_include_pad: bool = True
    divisor: int | None = None
    choices: Literal["", "written", "read"] = ""
    indices: bool = False  # Whether it also writes where each maximum lies in its volume.


class View(NamedTuple):
    """How a family has rearranged the axes. epilogue/visitor.cuh undoes it."""

    batch_as_depth: bool = False
    rows_as_depth: bool = False
    folded_channels: int = 1  # This many channels count as part of the batch.


@dataclass(frozen=True)
class Layer:
    role: Role
    windows: tuple[Window, ...]  # Along d, h and w. Every layout has these axes too.
    source: Layout
    target: Layout
    weight: Layout  # It is dense, as [small side's channels][one group's on the big side][taps].
    groups: int
    dtype: torch.dtype
    machine: Machine
    tensor_cores: bool  # Whether they may sum across channels. In float32 that means TF32.
    splits: bool = False  # Whether they may sum float32 without TF32's error, by splitting each value in two.
    pooling: Pooling | None = None
    wanted: Gradients = Gradients()  # noqa: RUF009
    fusion: Fusion = Fusion()  # noqa: RUF009
    # A family may plan a copy of the layer with other windows and layouts, and with these set.
    view: View = View()  # noqa: RUF009
    merge: int = 1  # This many groups count as one.

    @property
    def scatters(self) -> bool:
        return self.role == "scatter"

    @property
    def depthwise(self) -> bool:
        """Says whether each filter reads one channel. A single such group is better off on the tensor cores."""
        multiplied = self.groups == 1 and (self.tensor_cores or self.splits)
        return not self.pooling and self.weight.size[C] == 1 and not multiplied

    @property
    def pools(self) -> str:
        """Returns the kind of pooling, or "" for a convolution."""
        return self.pooling.kind if self.pooling else ""

    @cached_property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @cached_property
    def taps(self) -> int:
        return math.prod(window.size for window in self.windows)

    @cached_property
    def filters(self) -> int:
        """Counts the filters of a depthwise or pooling layer."""
        return max(self.source.size[C], self.target.size[C])

    @cached_property
    def channels_last(self) -> bool:
        """Says whether adjacent threads of a stencil should take adjacent channels."""
        return self.filters > 1 and (self.source.channels_last or self.target.channels_last)

    @property
    def stored(self) -> Layout:
        """Returns the layout that the kernel writes, which is the target's unless a pool is fused."""
        return self.fusion.pooled or self.target

    @cached_property
    def nbytes(self) -> int:
        stored = self.fusion.stores * self.stored.elements
        return (self.source.elements + stored) * self.itemsize + self.fusion.other_bytes

    @property
    def merged_groups(self) -> int:
        return self.groups // self.merge

    def channels(self, big: bool) -> int:
        """Counts the channels of one merged group on that side."""
        return self.merge * (self.weight.size[1] if big else self.weight.size[0] // self.groups)

    @property
    def source_channels(self) -> int:
        return self.channels(not self.scatters)

    @property
    def target_channels(self) -> int:
        return self.channels(self.scatters)

    def pitch(self, side: Layout) -> int:
        """Counts the channels from one merged group to the next, with the padding of a packed copy."""
        return side.size[C] // self.merged_groups
