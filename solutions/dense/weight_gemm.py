"""Plans weight_gemm.cu: lists the tilings that fit, and takes the one with the least estimated time."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from solutions.dense.geometry import Dense, Side
from solutions.kernel import Constants, Plan, ceil_div

POSITIONS, STAGES = 32, 3
PRODUCT_CLOCKS = 2.0  # Of a multiprocessor, for one `mma.sync`.
L2_BYTES_PER_CLOCK, DRAM_BYTES_PER_CLOCK = 40, 16
STAGE_CLOCKS, BLOCK_CLOCKS = 500, 6000
LONGEST_SUM = 8192  # Positions. Tensor cores truncate as they accumulate, so a longer sum drifts towards zero.
SCRATCH_SHARE = 0.5  # Of the big side's bytes.


def most_parts(layer: Dense, part_bytes: int) -> int:
    elements = layer.batch * layer.groups * layer.weight.size[1] * math.prod(w.extent for w in layer.windows)
    return int(SCRATCH_SHARE * elements * layer.dtype.itemsize) // part_bytes


@dataclass(frozen=True)
class Extent:
    """The rows or the columns of a block: `warps` side by side, each with `lane` for every one of 8 lanes."""

    channels: int
    pitch: int
    vector: int
    warps: int
    lane: int

    @property
    def block(self) -> int:
        return self.warps * 8 * self.lane

    def constants(self) -> Constants:
        return {f"k{name.title()}": value for name, value in vars(self).items()}


@dataclass(frozen=True)
class Tiling:
    layer: Dense
    rows: Extent
    columns: Extent

    @property
    def warps(self) -> int:
        return self.rows.warps * self.columns.warps

    @property
    def tiles(self) -> int:
        across = ceil_div(self.layer.taps * self.rows.pitch, self.rows.block)
        return self.layer.merged_groups * across * ceil_div(self.columns.channels, self.columns.block)

    @property
    def part_bytes(self) -> int:
        return 4 * self.layer.merged_groups * self.columns.channels * self.layer.taps * self.rows.pitch

    @property
    def stage_bytes(self) -> int:
        return POSITIONS * (self.rows.block + self.columns.block) * self.layer.dtype.itemsize

    @cached_property
    def blocks_per_sm(self) -> int:
        registers = 2 * self.rows.lane * self.columns.lane + 4 * (self.rows.lane + self.columns.lane) + 48
        shared_bytes = STAGES * (self.stage_bytes + POSITIONS * 128) + 16 * self.rows.block // self.rows.vector
        return min(
            512 // registers * 4 // self.warps, 32 // self.warps, self.layer.machine.blocks_fitting(shared_bytes)
        )

    def _clocks(self, parts: int) -> float:
        layer, itemsize, rows, columns = self.layer, self.layer.dtype.itemsize, self.rows, self.columns
        tensor = self.warps * itemsize * rows.lane * columns.lane / 2 * PRODUCT_CLOCKS
        copies = rows.block / rows.vector + columns.block / columns.vector
        shared = 8 * copies + self.warps * (rows.lane + columns.lane) * 2 * itemsize
        busy = sum(limit**4 for limit in (tensor, shared, self.stage_bytes / L2_BYTES_PER_CLOCK)) ** 0.25
        stages = ceil_div(layer.batch * math.prod(w.out_extent for w in layer.windows), POSITIONS * parts)
        blocks = ceil_div(self.tiles * parts, layer.machine.multiprocessors)
        exposed = (stages * STAGE_CLOCKS + BLOCK_CLOCKS) / min(blocks, self.blocks_per_sm)
        adding = 2 * parts * self.part_bytes / DRAM_BYTES_PER_CLOCK / layer.machine.multiprocessors
        return blocks * (stages * busy + exposed) + adding

    @cached_property
    def parts(self) -> int:
        layer = self.layer
        most = most_parts(layer, self.part_bytes)
        least = ceil_div(layer.batch * math.prod(w.out_extent for w in layer.windows), LONGEST_SUM)
        first = ceil_div(least * self.tiles, layer.machine.multiprocessors)
        filling = (waves * layer.machine.multiprocessors // self.tiles for waves in range(first, first + 12))
        return min(sorted({max(min(parts, most), 1) for parts in filling}), key=self._clocks)

    def clocks(self) -> float:
        """A rough time, in clocks of the busiest multiprocessor. Only its order among tilings matters."""
        return self._clocks(self.parts)

    def plan(self) -> Plan:
        layer = self.layer
        constants: Constants = {
            "Rows": self.rows.constants(),
            "Columns": self.columns.constants(),
            "kMerge": layer.merge,
            "kStages": STAGES,
            "kHopper": layer.machine.capability >= (9, 0),
            "kBlocksPerSm": self.blocks_per_sm,
        }
        settings = layer.settings(layer.merged_groups) | {"parts": self.parts}
        return Plan("dense/weight_gemm.cu", layer.dtype, constants, settings, self.parts * self.part_bytes)


def _extents(layer: Dense, side: Side, big: bool) -> list[Extent]:
    pitch = side.layout.size[1] // layer.merged_groups
    vector = side.vector(layer.dtype.itemsize, pitch)
    lanes = (2, 4, 8) if big else (1, 2, 4, 8)
    return [Extent(layer.channels(big), pitch, vector, *choice) for choice in itertools.product((1, 2, 4, 8), lanes)]


def tilings(layer: Dense, big: Side, small: Side) -> Iterator[Tiling]:
    for rows, columns in itertools.product(_extents(layer, big, True), _extents(layer, small, False)):
        tiling = Tiling(layer, rows, columns)
        if tiling.warps in (4, 8) and rows.block // rows.vector % tiling.warps == 0 and tiling.blocks_per_sm:
            yield tiling
