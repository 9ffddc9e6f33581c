"""Plans weights.cu: lists the tilings that fit, and estimates their times."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from solutions.geometry import INT32_LIMIT, Gradients, Layer, ceil_div
from solutions.kernels.dense.gather.weights import most_parts
from solutions.kernels.dense.merging import Filters
from solutions.kernels.dense.staged.cuts import Cut, Cuts, cuts_of
from solutions.kernels.dense.staged.ring import (
    RESERVED_REGISTERS,
    Products,
    Ring,
    chunk_choices,
    column_choices,
    promising,
)
from solutions.kernels.dense.staged.tile import Tile, row_overhead, staged_view
from solutions.runtime import RATES, Constants, Offer, Plan, Rates, constants_of, norm

MOST_SUMS = {2: 160, 3: 112}  # Registers a thread, for each number of consumers.
TILE_BYTES = 128, 256, 512, 1024, 2048  # Of one channel's cells.
MOST_UNROLLED = 40  # Fragments.
LONGEST_SUM = 32768  # Positions. Tensor cores truncate as they accumulate, so a longer sum drifts towards zero.
LEAST_SKIPPED_SHARE = 0.05


class Settings(NamedTuple):
    filters: Filters
    share: int
    parts: int


@dataclass(frozen=True)
class Tiling(Offer):
    rates = RATES["staged"]
    cuts: Cuts
    columns: int
    chunks: int
    consumers: int
    direct: bool

    def _tile(self, big: bool, chunks: int) -> Tile:
        layer, side = self.layer, self.layer.source if big else self.layer.target
        channels = layer.channels(big), layer.pitch(side)
        prologue = layer.fusion.prologue if big else None
        direct, spans_samples = self.direct and not prologue, layer.view.batch_as_depth and self.cuts[0].cells > 1
        return Tile(side, layer.itemsize, *channels, self.cuts, chunks, direct, (1, 1) * big, prologue, spans_samples)

    @property
    def fuses(self) -> bool:
        """A gradient of weights has a prologue at most."""
        return True

    @cached_property
    def rows(self) -> int:
        return math.prod(cut.taps.size for cut in self.cuts) * self.chunks * 16 // self.layer.itemsize

    @cached_property
    def tiles(self) -> int:
        """Counts each consumer's tiles of 64 rows."""
        return ceil_div(self.rows, 64 * self.consumers)

    @cached_property
    def cells(self) -> int:
        return math.prod(cut.cells for cut in self.cuts)

    @cached_property
    def steps(self) -> int:
        return ceil_div(self.cells * self.layer.itemsize, 32)

    @cached_property
    def products(self) -> Products:
        count = self.steps * self.tiles
        if not self.layer.machine.has_wgmma:
            return Products(count, count, self.columns, self.tiles, sharing=self.tiles)
        return Products(count, count, self.columns, 2 if self.columns >= 64 or self.tiles * self.columns > 256 else 4)

    @cached_property
    def ring(self) -> Ring[Tile]:
        tiles = self._tile(True, self.chunks), self._tile(False, self.columns * self.layer.itemsize // 16)
        others = max(RESERVED_REGISTERS, 18 + self.tiles * (3 if self.layer.wanted.bias == "big" else 1))
        held = 4 * self.tiles + 4 if self.products.sharing else 8 * self.products.batch
        registers = self.tiles * self.columns // 2 + held + others
        return Ring(self.layer.machine, tiles, 0, self.consumers, registers)

    @cached_property
    def _alignments(self) -> tuple[int, ...]:
        return 1, 1, 1 + any(tile.pairs for tile in self.ring.tiles)

    @cached_property
    def _needed(self) -> list[list[int]]:
        return [cut.needed_tiles(alignment) for cut, alignment in zip(self.cuts, self._alignments, strict=True)]

    @cached_property
    def skips(self) -> bool:
        share = math.prod(sum(n) / cut.groups / cut.tiles for cut, n in zip(self.cuts, self._needed, strict=True))
        return 0 < share < 1 - LEAST_SKIPPED_SHARE

    @property
    def overhangs(self) -> bool:
        """Says whether a cell past the end of a tile or of the small side meets points of the big side."""

        def reaches(cut: Cut) -> bool:
            w, ragged = cut.window, self.skips or cut.tiles * cut.cells > cut.window.out_extent
            return ragged and w.out_extent * w.stride - w.before < w.extent

        return self.cells * self.layer.itemsize % 32 > 0 or any(map(reaches, self.cuts))

    @cached_property
    def made(self) -> Gradients:
        """The small side's sum rides along in a spare row, and the big side's if some taps meet each point once."""
        layer, side = self.layer, self.layer.wanted.bias
        rides = self.rows % (64 * self.consumers) > 0
        if side == "big":
            rides = self.cells * layer.itemsize % 32 == 0 and all(
                w.dilation == 1 and w.before + w.stride <= w.size and w.extent <= w.stride * w.out_extent
                for w in layer.windows
            )
        return Gradients(bias=side if side and rides and not self.skips else "")

    @cached_property
    def tile_counts(self) -> Counter[int]:
        """Counts the groups of taps that need each number of tiles."""
        needed = self._needed if self.skips else [[cut.tiles] * cut.groups for cut in self.cuts]
        return Counter(self.layer.source.size[0] * d * h * w for d, h, w in itertools.product(*needed))

    @cached_property
    def splits(self) -> int:
        """Counts the blocks for one part of one group of taps."""
        return self.layer.merged_groups * math.prod(tile.slabs for tile in self.ring.tiles)

    @cached_property
    def part_bytes(self) -> int:
        return 4 * self.layer.source.size[1] * self.layer.taps * self.layer.channels(False)

    @property
    def _vectors(self) -> int:
        """Counts the vectors in a stage, without padding."""
        return self.chunks * math.prod(cut.points for cut in self.cuts) + 2 * self.steps * self.columns

    def fits(self) -> bool:
        if 32 * self._vectors > self.layer.machine.shared_bytes:
            return False
        distinct = self.direct == any(tile.asynchronous for tile in self.ring.tiles)
        return distinct and self.ring.fits and 2 * max(self.tile_counts) < INT32_LIMIT

    def rough_clocks(self) -> float:
        layer = self.layer
        slabs = ceil_div(layer.channels(True) * layer.itemsize, 16 * self.chunks)
        splits = layer.merged_groups * slabs * ceil_div(layer.channels(False), self.columns)
        splits *= math.prod(cut.groups for cut in self.cuts)
        tiles = self.layer.source.size[0] * math.prod(cut.tiles * cut.reaching_share for cut in self.cuts)
        blocks = min(layer.machine.multiprocessors, splits * max(most_parts(layer, self.part_bytes), 1))
        loaded = self._vectors * row_overhead(self.cuts, layer.source, layer.target)
        stage = self.products.rough_stage_clocks(self.consumers, loaded, self.rates)
        return (tiles * splits / blocks + 1) * stage + self.rows * self.columns / 2

    def _clocks(self, share: int, stage: float, r: Rates) -> float:
        sms, counts = self.layer.machine.multiprocessors, self.tile_counts.items()
        parts = sum(ceil_div(tiles, share) * groups for tiles, groups in counts)
        blocks, work = parts * self.splits, sum(tiles * groups for tiles, groups in counts) * self.splits
        length = (share + work / blocks) / 2 if blocks > sms else share
        block = (length + 1) * stage + r.block + self.rows * self.columns / 8 * r.sector_written
        adding = (parts / self.tile_counts.total() + 2) * self.part_bytes / 32 / sms * r.part
        return norm(ceil_div(blocks, sms) * block, self.ring.dram_clocks(self.layer.nbytes, r)) + adding

    def _best_share(self, r: Rates) -> tuple[float, int]:
        sms, most = self.layer.machine.multiprocessors, max(self.tile_counts)
        # Unless its cells lie in one row, each step divides to find them.
        in_one_row = self.cuts[2].cells * self.layer.itemsize % 32 == 0
        stage = self.ring.stage_clocks(self.products, r) + self.steps * r.scattered_step * (not in_one_row)
        blocks = self.splits * self.tile_counts.total()
        first = ceil_div(ceil_div(most * self.cells, LONGEST_SUM) * blocks, sms)
        filling = {waves * sms // blocks for waves in range(first, first + 4)} | set(range(1, 9 * self.skips))
        shares = {ceil_div(most, max(min(parts, most_parts(self.layer, self.part_bytes)), 1)) for parts in filling}
        return min((self._clocks(share, stage, r), share) for share in shares)

    def clocks(self, r: Rates) -> float:
        return self._best_share(r)[0]

    def plan(self) -> Plan:
        layer, ring, share = self.layer, self.ring, self._best_share(self.rates)[1]
        (rows, columns), axes = ring.tiles, zip("DHW", self.cuts, self._alignments, strict=True)
        constants: Constants = {
            **{axis: cut.constants() | {"kAlignment": alignment} for axis, cut, alignment in axes},
            **ring.constants(self.products),
            "Rows": rows.constants(ring.held(rows)),
            "Columns": columns.constants(ring.held(columns)),
            **constants_of(self, "tiles skips overhangs"),
            "kMerge": layer.merge,
            "kUnroll": next(n for n in range(max(MOST_UNROLLED // self.tiles, 1), 0, -1) if self.steps % n == 0),
            "kBigBias": self.made.bias == "big",
            "kSmallBias": self.made.bias == "small",
        }
        parts = ceil_div(max(self.tile_counts), share)
        covering = math.prod(w.stride for w in layer.windows) if self.made.bias == "big" else bool(self.made.bias)
        bias_bytes = 4 * covering * layer.merged_groups * layer.channels(self.made.bias == "big")
        settings, scratch = Settings(Filters.of(layer), share, parts), parts * (self.part_bytes + bias_bytes)
        return Plan.of(layer, "kernels/dense/staged/weights.cu", constants, settings, scratch)


def tilings(merged: Layer) -> Iterator[Tiling]:
    if not (layer := staged_view(merged)):
        return
    sides, itemsize = (layer.source, layer.target), layer.itemsize
    unit = 2 if itemsize == 2 and any(side.stride[4] == 1 for side in sides) else 1
    shapes = dict.fromkeys(
        cuts for size in TILE_BYTES for cuts in cuts_of(layer.windows, (1, unit), size // itemsize // unit)
    )
    may_copy = (False, True) if any(side.stride[1] == 1 for side in sides) else (False,)
    slabs = chunk_choices(layer.channels(True), itemsize, 6)
    for columns, consumers, direct in itertools.product(column_choices(layer.channels(False)), MOST_SUMS, may_copy):
        by_taps = defaultdict(list)
        for cuts in shapes:
            taps = math.prod(cut.taps.size for cut in cuts)
            most = MOST_SUMS[consumers] * 2 // columns * consumers * 4 * itemsize // taps
            for chunks in [chunks for chunks in slabs if chunks <= most][-2:]:
                by_taps[taps > 1].append(Tiling(layer, cuts, columns, chunks, consumers, direct))
        for alike in by_taps.values():
            yield from promising(alike, Tiling.rough_clocks, Tiling.fits)
