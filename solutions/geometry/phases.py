"""One axis of a scatter, split into the phases of its stride so that no zeros need be inserted."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from solutions.geometry.integers import INT32_LIMIT, ceil_div
from solutions.geometry.windows import Window


@dataclass(frozen=True)
class Phases:
    """Target `cell * stride + phases[k]` gets source `cell + offsets[k]` times tap k."""

    window: Window
    lattice: int = 1  # It is the dilation where the axis is split into that many undilated ones.

    def split(self) -> "Phases":
        return replace(self, lattice=self.window.dilation if self.window.stride == 1 else 1)

    def tiles(self, cells: int) -> int:
        return self.lattice * ceil_div(ceil_div(self.cells, self.lattice), cells)

    @cached_property
    def _reaches(self) -> list[int]:
        w = self.window
        return [k if self.lattice > 1 else k * w.dilation - w.before for k in range(w.size)]

    @cached_property
    def cells(self) -> int:
        return ceil_div(self.window.extent, self.window.stride)

    @cached_property
    def phases(self) -> tuple[int, ...]:
        return tuple(reach % self.window.stride for reach in self._reaches)

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        return tuple(-(reach // self.window.stride) for reach in self._reaches)

    @cached_property
    def span(self) -> int:
        return max(self.offsets) - min(self.offsets)

    @staticmethod
    def fit_int32(windows: tuple[Window, ...]) -> bool:
        """The kernels index within one channel's volume, halo included, in 32 bits."""
        padded = math.prod(w.out_extent + 2 * abs(w.before) + w.size * w.dilation for w in windows)
        return max(padded, math.prod(w.extent for w in windows)) < INT32_LIMIT // 8

    def constants(self) -> dict[str, int | tuple[int, ...]]:
        return {
            "kSize": self.window.size,
            "kStride": self.window.stride,
            "kPadding": -self._reaches[0],
            "kDilation": self.window.dilation // self.lattice,
            "kLattice": self.lattice,
            "kOrigin": self.window.before if self.lattice > 1 else 0,
            "kLow": min(self.offsets),
            "kHigh": max(self.offsets),
            "phase": self.phases,
            "offset": self.offsets,
        }
