"""The geometry of a transposed convolution, checked once for all its kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from solutions.kernel import INT32_LIMIT, Constants, Layout, ceil_div
from solutions.machine import Machine
from solutions.tensors import dense
from solutions.windows import Window, make_window


@dataclass(frozen=True)
class Axis:
    """Output `cell * stride + phase(k)` gets input `cell + offset(k)` times tap k."""

    size: int
    stride: int
    padding: int
    dilation: int
    output_padding: int
    extent: int
    lattice: int = 1  # Or the dilation, where the axis is split into that many undilated ones.

    def split(self) -> "Axis":
        return replace(self, lattice=self.dilation if self.stride == 1 and self.size > 1 else 1)

    def tiles(self, cells: int) -> int:
        return self.lattice * ceil_div(ceil_div(self.cells, self.lattice), cells)

    @property
    def _reaches(self) -> list[int]:
        return [k if self.lattice > 1 else k * self.dilation - self.padding for k in range(self.size)]

    @property
    def out_extent(self) -> int:
        reach = self.dilation * (self.size - 1)
        return (self.extent - 1) * self.stride - 2 * self.padding + reach + self.output_padding + 1

    @property
    def cells(self) -> int:
        return ceil_div(self.out_extent, self.stride)

    @property
    def phases(self) -> tuple[int, ...]:
        return tuple(reach % self.stride for reach in self._reaches)

    @property
    def offsets(self) -> tuple[int, ...]:
        return tuple(-(reach // self.stride) for reach in self._reaches)

    @property
    def span(self) -> int:
        return max(self.offsets) - min(self.offsets)

    def constants(self) -> Constants:
        return {
            "kSize": self.size,
            "kStride": self.stride,
            "kPadding": -self._reaches[0],
            "kDilation": self.dilation // self.lattice,
            "kLattice": self.lattice,
            "kOrigin": self.padding if self.lattice > 1 else 0,
            "kLow": min(self.offsets),
            "kHigh": max(self.offsets),
            "phase": self.phases,
            "offset": self.offsets,
        }


@dataclass(frozen=True)
class Transpose:
    """One layer on one shape of input, as the kernels' planners see it."""

    batch: int
    in_channels: int  # Per group.
    out_channels: int  # Per group.
    groups: int
    axes: tuple[Axis, ...]
    dtype: torch.dtype
    machine: Machine
    allow_tf32: bool = True
    channels_last: bool = False  # Of the output.
    alignment: int = 16  # Of the input, in bytes, once it is contiguous.
    channel_vector: int = 0  # The widest load from a channels-last input, or 0 for channels first.
    # Only the GEMM takes other values than these.
    in_padding: int = 0  # Channels of zeros after each group's.
    merge: int = 1  # Groups that count as one.
    flipped: bool = False
    weight_stride: tuple[int, ...] | None = None

    @property
    def in_size(self) -> tuple[int, ...]:
        return (self.batch, self.groups * self.in_channels, *(axis.extent for axis in self.axes))

    @cached_property
    def windows(self) -> tuple[Window, ...]:
        """Of the convolution whose input gradient this is."""
        return tuple(make_window(a.size, a.stride, a.dilation, a.padding, a.out_extent, a.extent) for a in self.axes)

    @cached_property
    def output(self) -> Layout:
        size = (self.batch, self.groups * self.out_channels, *(axis.out_extent for axis in self.axes))
        return dense(size, self.channels_last)

    @property
    def taps(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def volumes_fit_int32(self) -> bool:
        """Tuned kernels index within one channel's volume, halo included, in 32 bits."""
        padded = math.prod(axis.extent + 2 * abs(axis.padding) + axis.size * axis.dilation for axis in self.axes)
        return max(padded, math.prod(self.output.size[2:])) < INT32_LIMIT // 8

    @property
    def tensor_cores(self) -> bool:
        return self.machine.multiplies(self.dtype, self.allow_tf32)


def make_axes(extents: Sequence[int], **arguments: Sequence[int]) -> tuple[Axis, ...]:
    """Takes kernel_size, stride, padding, dilation and output_padding, each as three numbers."""
    order = ("kernel_size", "stride", "padding", "dilation", "output_padding")
    axes = tuple(Axis(*fields) for fields in zip(*(arguments[name] for name in order), extents, strict=True))
    if any(axis.output_padding >= max(axis.stride, axis.dilation) for axis in axes):
        raise ValueError(
            f"output_padding {tuple(arguments['output_padding'])} must be smaller than either stride "
            f"{tuple(arguments['stride'])} or dilation {tuple(arguments['dilation'])} on each axis"
        )
    if any(axis.out_extent < 1 for axis in axes):
        raise ValueError(
            f"padding {tuple(arguments['padding'])} leaves no output: an input of size {tuple(extents)} gives "
            f"{tuple(axis.out_extent for axis in axes)}"
        )
    return axes
