"""A dense convolution, as all its passes see it.

Its big side is the one that the windows lie over: a convolution's input, or a transposed convolution's output.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from solutions.kernel import INT32_LIMIT, Layout, ceil_div, widest_vector
from solutions.machine import Machine
from solutions.windows import Window, window_settings

MOST_TAPS = 2048  # A block keeps a table of them in shared memory.
MOST_MERGED_CHANNELS = 64


@dataclass(frozen=True)
class Side:
    """A tensor that a kernel reads or writes."""

    layout: Layout
    alignment: int = 16  # In bytes.

    def vector(self, itemsize: int, channels: int) -> int:
        """The widest access along the channels, within groups of `channels`."""
        size, stride = self.layout.size, self.layout.stride
        others = [stride[axis] for axis in (0, 2, 3, 4) if size[axis] > 1]
        adjacent = stride[1] == 1 or size[1] == 1
        return widest_vector(itemsize, self.alignment // itemsize, channels, *others) if adjacent else 1


@dataclass(frozen=True)
class Dense:
    windows: tuple[Window, ...]
    batch: int
    groups: int
    weight: Layout  # [small side's channels][one group's on the big side][taps]
    dtype: torch.dtype
    machine: Machine
    allow_tf32: bool = True
    merged_bytes: int = 64  # What four lanes load together. Groups narrower than this are merged.

    @property
    def taps(self) -> int:
        return math.prod(window.size for window in self.windows)

    @cached_property
    def merge(self) -> int:
        """How many groups the tensor cores treat as one."""
        own = self.weight.size[0] // self.groups, self.weight.size[1]
        fitting = [n for n in range(2, MOST_MERGED_CHANNELS // max(own) + 1) if self.groups % n == 0]
        wide = (n for n in (1, *fitting) if n * min(own) * self.dtype.itemsize >= self.merged_bytes)
        return next(wide, max(fitting, default=1))

    def mergings(self, source: Side, big: bool) -> list["Dense"]:
        """Itself, and with groups merged only up to a sector, unless the source has padding between them."""
        finer, padded = replace(self, merged_bytes=32), source.layout.size[1] != self.merged_groups * self.channels(big)
        return [self] if padded or finer.merge == self.merge else [self, finer]

    @property
    def merged_groups(self) -> int:
        return self.groups // self.merge

    def channels(self, big: bool) -> int:
        """Of a merged group."""
        return self.merge * (self.weight.size[1] if big else self.weight.size[0] // self.groups)

    def pitch(self, big: bool) -> int:
        """With padding to whole vectors, or for a few channels to whole words."""
        unit = (16 if self.channels(big) >= 16 else 4) // self.dtype.itemsize
        return ceil_div(self.channels(big), unit) * unit

    @cached_property
    def tensor_cores(self) -> bool:
        """The GEMMs count positions, and offsets within one image, in 32 bits."""
        if not self.machine.multiplies(self.dtype, self.allow_tf32) or self.taps > MOST_TAPS:
            return False
        padded = [
            w.extent + 2 * (w.before + w.size * w.dilation + w.stride) * (not w.is_identity) for w in self.windows
        ]
        small = [
            w.out_extent + 2 * ceil_div(w.before + w.size * w.dilation, w.stride) * (not w.is_identity)
            for w in self.windows
        ]
        images = math.prod(padded) * self.pitch(True), math.prod(small) * self.pitch(False)
        weights = self.taps * self.merged_groups * self.pitch(True) * self.pitch(False)
        counts = self.merged_groups * max(images), self.batch * (math.prod(padded) + 16), 2 * max(padded), weights
        return max(counts) < INT32_LIMIT

    def settings(self, groups: int) -> dict[str, int]:
        """The fields of Filters in taps.cuh."""
        strides = {f"stride.{axis}": stride for axis, stride in zip("ncdhw", self.weight.stride, strict=True)}
        return window_settings(self.windows) | strides | {"groups": groups}
