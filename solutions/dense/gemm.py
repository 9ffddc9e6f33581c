"""Plans gemm.cu: lists the tilings that fit, and takes the one with the least estimated time."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from solutions.dense.geometry import Dense, Side
from solutions.kernel import INT32_LIMIT, Plan, ceil_div
from solutions.windows import Window

THREADS = 256
MOST_SUMS = 128  # Registers a thread.
L2_BYTES_PER_CLOCK = 40
STAGE_CLOCKS, LOAD_CLOCKS, BLOCK_CLOCKS = 450, 900, 7000  # A barrier and refill; a trip to L2; a block's two ends.
LEAST_PADDED_SHARE = 0.1  # Of the products. Skipping less does not pay for looking.


def _inside_share(window: Window) -> float:
    firsts = (k * window.dilation - window.before for k in range(window.size))
    ranges = (
        (max(ceil_div(-at, window.stride), 0), min(ceil_div(window.extent - at, window.stride), window.out_extent))
        for at in firsts
    )
    return sum(max(end - begin, 0) for begin, end in ranges) / (window.size * window.out_extent)


@dataclass(frozen=True)
class Tiling:
    """`words` is the depth of a stage, in 32-bit words for each lane."""

    layer: Dense
    transposed: bool
    source: Side
    target: Side
    columns: int
    tiles: int
    words: int

    @cached_property
    def pitch(self) -> int:
        return self.source.layout.size[1] // self.layer.merged_groups

    @cached_property
    def vector(self) -> int:
        return self.source.vector(self.layer.dtype.itemsize, self.pitch)

    @property
    def loads(self) -> int:
        return self.words * 4 // (self.vector * self.layer.dtype.itemsize)

    @cached_property
    def store(self) -> int:
        return self.target.vector(
            self.layer.dtype.itemsize, math.gcd(self.layer.channels(self.transposed), self.columns // 4)
        )

    @cached_property
    def cells(self) -> list[int]:
        return [ceil_div(w.extent, w.stride) if self.transposed else w.out_extent for w in self.layer.windows]

    @cached_property
    def phases(self) -> int:
        return math.prod(w.stride for w in self.layer.windows) if self.transposed else 1

    @cached_property
    def most_taps(self) -> int:
        """Of one phase."""
        periods = (w.stride // math.gcd(w.stride, w.dilation) if self.transposed else 1 for w in self.layer.windows)
        return math.prod(ceil_div(w.size, period) for w, period in zip(self.layer.windows, periods, strict=True))

    @property
    def stages(self) -> int:
        return ceil_div(self.most_taps * self.pitch // self.vector, 4 * self.loads)

    @cached_property
    def skips(self) -> bool:
        """It scatters a block's rows over the images, so it suits only layers that have little to gain from L1."""
        possible = self.pitch // self.vector % (4 * self.loads) == 0 and self.most_taps <= 32
        return possible and self.columns >= 128 and self.inside_share < 1 - LEAST_PADDED_SHARE

    @cached_property
    def inside_share(self) -> float:
        return math.prod(map(_inside_share, self.layer.windows))

    @property
    def row_blocks(self) -> int:
        volume = math.prod(self.cells)
        return ceil_div(
            self.layer.batch * (ceil_div(volume, 16) * 16 if self.skips else volume), THREADS // 2 * self.tiles
        )

    @property
    def passes(self) -> int:
        return self.layer.merged_groups * self.phases * ceil_div(self.layer.channels(self.transposed), self.columns)

    @property
    def packed_bytes(self) -> int:
        return self.passes * self.stages * self.words * self.columns * 16

    @cached_property
    def blocks_per_sm(self) -> int:
        sums = self.tiles * self.columns // 2
        registers = sums + self.tiles * (4 * self.words + 12) + 36
        shared_bytes = 16 * (2 * self.words * self.columns + self.most_taps + 1)
        return min(256 // registers, self.layer.machine.blocks_fitting(shared_bytes)) if sums <= MOST_SUMS else 0

    def clocks(self) -> float:
        """A rough time, in clocks of the busiest multiprocessor. Only its order among tilings matters."""
        products = self.words // 2 * self.tiles * THREADS // 128
        tensor = products * self.columns / 2
        # A warp's load meets 8 lines whatever its width.
        l1 = products * self.columns / 4 + self.loads * self.tiles * THREADS / 2
        shared_by_taps = 1 if self.skips else min(self.layer.windows[2].size, 2)
        l2 = (self.words * self.columns * 16 + products * 2048 / shared_by_taps) / L2_BYTES_PER_CLOCK
        busy = sum(limit**4 for limit in (tensor, l1, l2)) ** 0.25
        stages = self.stages * (self.inside_share if self.skips else 1)
        exposed = stages * (STAGE_CLOCKS + max(LOAD_CLOCKS - busy, 0)) + BLOCK_CLOCKS
        blocks = ceil_div(self.passes * self.row_blocks, self.layer.machine.multiprocessors)
        return blocks * (stages * busy + exposed / min(blocks, self.blocks_per_sm))

    def plan(self) -> Plan:
        layer = self.layer
        constants = {
            "kHopper": layer.machine.has_wgmma,
            "kTransposed": self.transposed,
            "kMerge": layer.merge,
            "kSourceChannels": layer.channels(not self.transposed),
            "kSourcePitch": self.pitch,
            "kTargetChannels": layer.channels(self.transposed),
            "kVector": self.vector,
            "kLoads": self.loads,
            "kColumns": self.columns,
            "kTiles": self.tiles,
            "kStore": self.store,
            "kSkips": self.skips,
            "kBlocksPerSm": self.blocks_per_sm,
        }
        settings = layer.settings(layer.merged_groups) | {"phases": self.phases, "stages": self.stages}
        settings |= {"most_taps": self.most_taps, **dict(zip("dhw", self.cells, strict=True)), "rows": self.row_blocks}
        return Plan("dense/gemm.cu", layer.dtype, constants, settings, self.packed_bytes)


def tilings(layer: Dense, transposed: bool, source: Side, target: Side) -> Iterator[Tiling]:
    channels = layer.channels(transposed)
    widths = {ceil_div(channels, ceil_div(channels, most)) for most in (64, 128, 256)}
    columns = {ceil_div(width, unit) * unit for width in widths for unit in [8 if width <= 16 else 32]}
    for choices in itertools.product(sorted(columns), (1, 2), (4, 8, 12, 16)):
        tiling = Tiling(layer, transposed, source, target, *choices)
        if tiling.blocks_per_sm and max(tiling.passes * tiling.row_blocks, tiling.packed_bytes // 16) < INT32_LIMIT:
            yield tiling
