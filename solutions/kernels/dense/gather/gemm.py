"""Plans gemm.cu: lists the tilings that fit, and estimates their times."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from solutions.geometry import INT32_LIMIT, Layer, Window, ceil_div, even_share, round_up
from solutions.kernels.dense.merging import Filters, channel_constants, column_blocks, holds_enough
from solutions.kernels.dense.packing import is_packed, split_sectors
from solutions.runtime import RATES, Offer, Plan, Rates, Recipe, constants_of, norm

THREADS = 256
MOST_SUMS = 128  # Registers a thread.
LEAST_PADDED_SHARE = 0.1  # Of the products. Skipping less does not pay for looking.


class Settings(NamedTuple):
    filters: Filters
    phases: int
    stages: int
    most_taps: int
    cells_d: int
    cells_h: int
    cells_w: int
    row_blocks: int


def _inside_share(window: Window) -> float:
    ranges = (window.reaching(at, at) for at in range(0, window.span + 1, window.dilation))
    return sum(max(end - begin, 0) for begin, end in ranges) / (window.size * window.out_extent)


@dataclass(frozen=True)
class Tiling(Offer):
    rates = RATES["gather"]
    columns: int
    tiles: int
    words: int  # The depth of a stage, in 32-bit words for each lane.

    @property
    def recipe(self) -> Recipe:
        return self.columns, self.tiles, self.words

    @cached_property
    def pitch(self) -> int:
        return self.layer.pitch(self.layer.source)

    @cached_property
    def vector(self) -> int:
        return self.layer.source.vector(self.layer.itemsize, self.pitch)

    @property
    def loads(self) -> int:
        return self.words * 4 // (self.vector * self.layer.itemsize)

    @cached_property
    def store(self) -> int:
        return self.layer.target.vector(self.layer.itemsize, self.layer.target_channels, self.columns // 4)

    @cached_property
    def cells(self) -> list[int]:
        return [ceil_div(w.extent, w.stride) if self.layer.scatters else w.out_extent for w in self.layer.windows]

    @cached_property
    def phases(self) -> int:
        return math.prod(w.stride for w in self.layer.windows) if self.layer.scatters else 1

    @cached_property
    def most_taps(self) -> int:
        """Counts the taps of the phase that has the most."""
        periods = (w.stride // math.gcd(w.stride, w.dilation) if self.layer.scatters else 1 for w in self.layer.windows)
        return math.prod(ceil_div(w.size, period) for w, period in zip(self.layer.windows, periods, strict=True))

    @property
    def stages(self) -> int:
        return ceil_div(self.most_taps * self.pitch // self.vector, 4 * self.loads)

    @cached_property
    def skips(self) -> bool:
        """Skipping taps scatters a block's rows over the images, which suits only layers with little use for L1."""
        possible = self.pitch // self.vector % (4 * self.loads) == 0 and self.most_taps <= 32
        return possible and self.columns >= 128 and self.inside_share < 1 - LEAST_PADDED_SHARE

    @cached_property
    def inside_share(self) -> float:
        return math.prod(map(_inside_share, self.layer.windows))

    @property
    def row_blocks(self) -> int:
        volume = math.prod(self.cells)
        rows = self.layer.source.size[0] * (round_up(volume, 16) if self.skips else volume)
        return ceil_div(rows, THREADS // 2 * self.tiles)

    @property
    def passes(self) -> int:
        return self.layer.merged_groups * self.phases * ceil_div(self.layer.target_channels, self.columns)

    @property
    def packed_bytes(self) -> int:
        return self.passes * self.stages * self.stage_bytes

    @property
    def stage_bytes(self) -> int:
        return 16 * self.words * self.columns * (1 + self.layer.splits)

    @cached_property
    def blocks_per_sm(self) -> int:
        splits = self.layer.splits
        sums = self.tiles * self.columns // 2 * (1 + splits)
        registers = sums + self.tiles * ((4 + 2 * splits) * self.words + 12) + 36
        shared_bytes = 2 * self.stage_bytes + 16 * (self.most_taps + 1)
        return min(256 // registers, self.layer.machine.blocks_fitting(shared_bytes)) if sums <= MOST_SUMS else 0

    @property
    def channel_partials(self) -> int:
        return column_blocks(self.layer, self.columns)

    @property
    def fuses(self) -> bool:
        fusion = self.layer.fusion
        return holds_enough(self.layer, self.columns) and not (fusion.pool or fusion.prologue or fusion.partial_words)

    @property
    def order(self) -> tuple[Any, ...]:
        return *super().order, self.layer.merge, self.pitch, self.vector, self.words

    def clocks(self, r: Rates) -> float:
        products = self.words // 2 * self.tiles * THREADS // 128
        columns = self.columns * (3 if self.layer.splits else 1)
        tensor = products * columns / 2
        # A warp's load meets 8 lines whatever its width.
        l1 = products * columns / self.layer.machine.warps_sharing_columns + self.loads * self.tiles * THREADS / 2
        shared_by_taps = 1 if self.skips else min(self.layer.windows[2].size, 2)
        l2 = (self.stage_bytes + products * 2048 / shared_by_taps) / r.l2_bytes_per_clock
        busy = norm(tensor, l1, l2)
        stages = self.stages * (self.inside_share if self.skips else 1)
        exposed = stages * (r.stage + max(r.load - busy, 0)) + r.block
        blocks = ceil_div(self.passes * self.row_blocks, self.layer.machine.multiprocessors)
        # The phases of a stride along channels-first rows each write a part of every sector.
        target, sms = self.layer.target, self.layer.machine.multiprocessors
        interleaved = self.layer.scatters and self.layer.windows[2].stride > 1 and target.stride[4] == 1
        writing = interleaved * target.elements * r.interleaved_store / sms
        multiplying = blocks * (stages * busy + exposed / min(blocks, self.blocks_per_sm)) + writing
        # A chain's loads wait for memory with nothing to hide behind.
        multiplying += self.layer.fusion.other_bytes / r.chain_bytes_per_clock / sms
        return max(multiplying, split_sectors(self.layer, math.prod(target.size[2:])) * r.split_sector)

    def plan(self) -> Plan:
        layer = self.layer
        constants = constants_of(self, "vector loads columns tiles store skips blocks_per_sm")
        constants |= (
            channel_constants(layer) | constants_of(layer, "splits") | constants_of(layer.fusion.summing, "folded")
        )
        d, h, w = self.cells
        settings = Settings(Filters.of(layer), self.phases, self.stages, self.most_taps, d, h, w, self.row_blocks)
        mends = layer.merge > 1 or layer.splits
        return Plan.of(layer, "kernels/dense/gather/gemm.cu", constants, settings, self.packed_bytes, mends)


def tilings(layer: Layer) -> Iterator[Tiling]:
    if not is_packed(layer, layer.source, not layer.scatters):
        return
    channels = layer.target_channels
    widths = {even_share(channels, most) for most in (64, 128, 256)}
    columns = {round_up(width, unit) for width in widths for unit in [8 if width <= 16 else 32]}
    for choices in itertools.product(sorted(columns), (1, 2), (4, 8, 12, 16)):
        tiling = Tiling(layer, *choices)
        if tiling.blocks_per_sm and max(tiling.passes * tiling.row_blocks, tiling.packed_bytes // 16) < INT32_LIMIT:
            yield tiling
