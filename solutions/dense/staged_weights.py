"""Plans staged_weights.cu: lists the tilings that fit, and estimates their times."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from solutions.dense import staged_cuts
from solutions.dense.geometry import Dense, Side
from solutions.dense.staged_cuts import Cuts
from solutions.dense.staged_ring import (
    RATES,
    RESERVED_REGISTERS,
    Products,
    Rates,
    Ring,
    chunk_choices,
    column_choices,
    norm,
    promising,
)
from solutions.dense.staged_tile import Tile, row_overhead, views
from solutions.dense.weight_gemm import most_parts
from solutions.kernel import INT32_LIMIT, Constants, Plan, ceil_div

# The side whose sum is the bias's gradient, if that is wanted.
Bias = Literal["", "big", "small"]
MOST_SUMS = {2: 160, 3: 112}  # Registers a thread, for each number of consumers.
TILE_BYTES = 128, 256, 512, 1024, 2048  # Of one channel's cells.
MOST_UNROLLED = 40  # Fragments.
LONGEST_SUM = 32768  # Positions. Tensor cores truncate as they accumulate, so a longer sum drifts towards zero.
LEAST_SKIPPED_SHARE = 0.05


@dataclass(frozen=True)
class Tiling:
    """`sides` are the big and the small tensor, as the kernel sees them."""

    layer: Dense
    sides: tuple[Side, ...]
    wanted_bias: Bias
    cuts: Cuts
    columns: int
    chunks: int
    consumers: int
    direct: bool

    def _tile(self, big: bool, chunks: int) -> Tile:
        layer, side = self.layer, self.sides[not big]
        channels = layer.channels(big), side.layout.size[1] // layer.merged_groups
        return Tile(side, layer.dtype.itemsize, *channels, self.cuts, chunks, self.direct, (1, 1) * big)

    @cached_property
    def rows(self) -> int:
        return math.prod(cut.taps.size for cut in self.cuts) * self.chunks * 16 // self.layer.dtype.itemsize

    @cached_property
    def tiles(self) -> int:
        """Of 64 rows, for each consumer."""
        return ceil_div(self.rows, 64 * self.consumers)

    @cached_property
    def cells(self) -> int:
        return math.prod(cut.cells for cut in self.cuts)

    @cached_property
    def steps(self) -> int:
        return ceil_div(self.cells * self.layer.dtype.itemsize, 32)

    @cached_property
    def products(self) -> Products:
        count = self.steps * self.tiles
        return Products(count, count, self.columns, 2 if self.columns >= 64 or self.tiles * self.columns > 256 else 4)

    @cached_property
    def ring(self) -> Ring:
        tiles = self._tile(True, self.chunks), self._tile(False, self.columns * self.layer.dtype.itemsize // 16)
        others = max(RESERVED_REGISTERS, 18 + self.tiles * (3 if self.wanted_bias == "big" else 1))
        registers = self.tiles * self.columns // 2 + 8 * self.products.batch + others
        return Ring(self.layer.machine, tiles, 0, self.consumers, registers)

    @cached_property
    def _alignments(self) -> tuple[int, ...]:
        return 1, 1, 1 + any(tile.pairs for tile in self.ring.tiles)

    @cached_property
    def _needed(self) -> list[list[int]]:
        return [cut.needed_tiles(alignment) for cut, alignment in zip(self.cuts, self._alignments, strict=True)]

    @cached_property
    def skips(self) -> bool:
        share = math.prod(
            sum(needed) / cut.groups / cut.tiles for cut, needed in zip(self.cuts, self._needed, strict=True)
        )
        return 0 < share < 1 - LEAST_SKIPPED_SHARE

    @cached_property
    def bias(self) -> Bias:
        """The gradient that rides along."""
        if self.skips or not self.wanted_bias:
            return ""
        if self.wanted_bias == "small":
            return "small" if self.rows % (64 * self.consumers) else ""
        windows = [cut.window for cut in self.cuts]
        covered = all(
            w.dilation == 1 and w.before + w.stride <= w.size and w.extent <= w.stride * w.out_extent for w in windows
        )
        return "big" if covered and self.cells * self.layer.dtype.itemsize % 32 == 0 else ""

    @cached_property
    def tile_counts(self) -> Counter[int]:
        """How many groups of taps need each number of tiles."""
        needed = self._needed if self.skips else [[cut.tiles] * cut.groups for cut in self.cuts]
        return Counter(self.sides[0].layout.size[0] * d * h * w for d, h, w in itertools.product(*needed))

    @cached_property
    def splits(self) -> int:
        """Blocks for one part of one group of taps."""
        return self.layer.merged_groups * math.prod(tile.slabs for tile in self.ring.tiles)

    @cached_property
    def part_bytes(self) -> int:
        return 4 * self.sides[0].layout.size[1] * self.layer.taps * self.layer.channels(False)

    @property
    def _vectors(self) -> int:
        """In a stage, without padding."""
        return self.chunks * math.prod(cut.points for cut in self.cuts) + 2 * self.steps * self.columns

    def fits(self) -> bool:
        if 32 * self._vectors > self.layer.machine.shared_bytes:
            return False
        distinct = self.direct == any(tile.asynchronous for tile in self.ring.tiles)
        return distinct and self.ring.fits and 2 * max(self.tile_counts) < INT32_LIMIT

    def rough_clocks(self) -> float:
        layer = self.layer
        slabs = ceil_div(layer.channels(True) * layer.dtype.itemsize, 16 * self.chunks)
        splits = layer.merged_groups * slabs * ceil_div(layer.channels(False), self.columns)
        splits *= math.prod(cut.groups for cut in self.cuts)
        tiles = self.sides[0].layout.size[0] * math.prod(cut.tiles * cut.reaching_share for cut in self.cuts)
        blocks = min(layer.machine.multiprocessors, splits * max(most_parts(layer, self.part_bytes), 1))
        stage = self.products.rough_stage_clocks(self.consumers, self._vectors * row_overhead(self.cuts, self.sides))
        return (tiles * splits / blocks + 1) * stage + self.rows * self.columns / 2

    def _clocks(self, share: int, stage: float, r: Rates) -> float:
        sms, counts = self.layer.machine.multiprocessors, self.tile_counts.items()
        parts = sum(ceil_div(tiles, share) * groups for tiles, groups in counts)
        blocks, work = parts * self.splits, sum(tiles * groups for tiles, groups in counts) * self.splits
        length = (share + work / blocks) / 2 if blocks > sms else share
        busy = ceil_div(blocks, sms) * (
            (length + 1) * stage + r.block + self.rows * self.columns / 8 * r.sector_written
        )
        elements = sum(math.prod(side.layout.size) for side in self.sides)
        adding = (parts / self.tile_counts.total() + 2) * self.part_bytes / 32 / sms * r.part
        return norm(busy, self.ring.dram_clocks(elements, r)) + adding

    def _best_share(self, r: Rates) -> tuple[float, int]:
        sms, most = self.layer.machine.multiprocessors, max(self.tile_counts)
        # Unless its cells lie in one row, each step divides to find them.
        in_one_row = self.cuts[2].cells * self.layer.dtype.itemsize % 32 == 0
        stage = self.ring.stage_clocks(self.products, r) + self.steps * r.scattered_step * (not in_one_row)
        blocks = self.splits * self.tile_counts.total()
        first = ceil_div(ceil_div(most * self.cells, LONGEST_SUM) * blocks, sms)
        filling = {waves * sms // blocks for waves in range(first, first + 4)} | set(range(1, 9 * self.skips))
        shares = {ceil_div(most, max(min(parts, most_parts(self.layer, self.part_bytes)), 1)) for parts in filling}
        return min((self._clocks(share, stage, r), share) for share in shares)

    def clocks(self, r: Rates = RATES) -> float:
        """A rough time, in clocks of the busiest multiprocessor."""
        return self._best_share(r)[0]

    def plan(self) -> Plan:
        layer, ring, share = self.layer, self.ring, self._best_share(RATES)[1]
        axes = zip("DHW", self.cuts, self._alignments, strict=True)
        constants: Constants = {
            **{axis: cut.constants() | {"kAlignment": alignment} for axis, cut, alignment in axes},
            **ring.constants(self.products),
            **{
                name: tile.constants(ring.held(tile))
                for name, tile in zip(("Rows", "Columns"), ring.tiles, strict=True)
            },
            "kMerge": layer.merge,
            "kTiles": self.tiles,
            "kUnroll": next(n for n in range(max(MOST_UNROLLED // self.tiles, 1), 0, -1) if self.steps % n == 0),
            "kSkips": self.skips,
            "kBigBias": self.bias == "big",
            "kSmallBias": self.bias == "small",
        }
        parts = ceil_div(max(self.tile_counts), share)
        covering = math.prod(w.stride for w in layer.windows) if self.bias == "big" else bool(self.bias)
        bias_bytes = 4 * covering * layer.merged_groups * layer.channels(self.bias == "big")
        settings = layer.settings(layer.merged_groups) | {"share": share, "parts": parts}
        layouts = self.sides[0].layout, self.sides[1].layout
        return Plan(
            "dense/staged_weights.cu", layer.dtype, constants, settings, parts * (self.part_bytes + bias_bytes), layouts
        )


def tilings(layer: Dense, big: Side, small: Side, bias: Bias) -> Iterator[Tiling]:
    if not (view := views(layer, layer.windows, big, small)):
        return
    windows, sides = view
    itemsize = layer.dtype.itemsize
    unit = 2 if itemsize == 2 and any(side.layout.stride[4] == 1 for side in sides) else 1
    shapes = dict.fromkeys(
        cuts for size in TILE_BYTES for cuts in staged_cuts.cuts(windows, (1, unit), size // itemsize // unit)
    )
    may_copy = (False, True) if any(side.layout.stride[1] == 1 for side in sides) else (False,)
    slabs = chunk_choices(layer.channels(True), itemsize, 6)
    for columns, consumers, direct in itertools.product(column_choices(layer.channels(False)), MOST_SUMS, may_copy):
        by_taps = defaultdict(list)
        for cuts in shapes:
            taps = math.prod(cut.taps.size for cut in cuts)
            most = MOST_SUMS[consumers] * 2 // columns * consumers * 4 * itemsize // taps
            for chunks in [chunks for chunks in slabs if chunks <= most][-2:]:
                by_taps[taps > 1].append(Tiling(layer, sides, bias, cuts, columns, chunks, consumers, direct))
        for alike in by_taps.values():
            yield from promising(alike, Tiling.rough_clocks, Tiling.fits)
