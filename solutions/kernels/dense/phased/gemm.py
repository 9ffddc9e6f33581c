"""Plans gemm.cu: lists the tilings that fit, and estimates their times."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from solutions.geometry import INT32_LIMIT, C, D, Layer, Phases, W, ceil_div, widest_vector
from solutions.kernels.dense.merging import channel_constants, column_blocks, holds_enough
from solutions.kernels.dense.packing import gemm_family, is_near, split_sectors
from solutions.runtime import RATES, Constants, Extent, Offer, Plan, Rates, Recipe, constants_of

MOST_SUMS = 128  # Registers a thread.
OTHER_REGISTERS = 40  # Addresses and counters.
MOST_STRIDE = 8
MOST_PRODUCTS = 512  # In the unrolled body of a stage, which bounds the build's time.


class Tiles(NamedTuple):
    d: int
    h: int
    w: int
    blocks: int
    weight_stride: Extent


@dataclass(frozen=True)
class Sweep:
    """How the taps of axis d or h are walked: `count[phase]` offsets from `first[phase]`, `step` apart."""

    fold: int
    step: int
    first: tuple[int, ...]
    count: tuple[int, ...]

    @classmethod
    def of(cls, axis: Phases, folded: bool) -> "Sweep":
        if folded:
            return cls(axis.window.stride, 1, (min(axis.offsets),), (axis.span + 1,))
        taps = list(zip(axis.phases, axis.offsets, strict=True))
        offsets = [[offset for phase, offset in taps if phase == wanted] for wanted in range(axis.window.stride)]
        step = axis.window.dilation // math.gcd(axis.window.stride, axis.window.dilation) // axis.lattice
        return cls(1, step, tuple(min(some, default=0) for some in offsets), tuple(map(len, offsets)))

    @property
    def halo(self) -> int:
        return (max(self.count) - 1) * self.step

    def constants(self) -> Constants:
        sizes = {"kFold": self.fold, "kPhases": len(self.count), "kTaps": max(self.count), "kStep": self.step}
        return {**sizes, "first": self.first, "count": self.count}


@dataclass(frozen=True)
class Tiling(Offer):
    """The free choices, and what follows from them. The names are those of the kernel's constants."""

    rates = RATES["phased"]
    axes: tuple[Phases, ...]
    channel_vector: int  # It is 0 if the source is channels first.
    d: Sweep
    h: Sweep
    run: int
    columns: int
    chunks: int
    groups_d: int
    groups_h: int

    @property
    def recipe(self) -> Recipe:
        return self.run, self.columns, self.chunks, self.groups_d, self.groups_h, self.d.fold, self.h.fold

    @cached_property
    def flat(self) -> bool:
        """Where no tap leaves its cell, a tile is any stretch of the volume, whatever its shape."""
        inside = all(set(axis.offsets) == {0} and axis.cells == axis.window.out_extent for axis in self.axes)
        return inside and not self.channel_vector and self.groups_d == 1 and self.layer.source.size[W] % self.run == 0

    @cached_property
    def tiles(self) -> tuple[int, int, int]:
        d, h, w = self.axes
        if self.flat:
            return 1, ceil_div(d.cells * h.cells * w.cells, 64 * self.run * self.groups_h), 1
        return d.tiles(self.groups_d), h.tiles(8 * self.groups_h), w.tiles(8 * self.run)

    @cached_property
    def whole_rows(self) -> bool:
        narrow = self.tiles[2] == 1 and self.layer.source.size[W] <= 8 * self.run
        return self.flat or (narrow and not self.channel_vector)

    @cached_property
    def load(self) -> int:
        itemsize, size = self.layer.itemsize, self.layer.source.size
        along = math.prod(size[D:]) if self.flat else size[W]
        return self.channel_vector or widest_vector(itemsize, self.layer.source.alignment // itemsize, along)

    @cached_property
    def store(self) -> int:
        w, channels = self.axes[2].window, self.layer.target_channels
        multiples = (channels, self.columns // 4) if self.target_last else (self.run * w.stride, w.extent)
        return widest_vector(self.layer.itemsize, *multiples)

    @property
    def target_last(self) -> bool:
        return self.layer.target.stride[W] > 1

    @property
    def threads(self) -> int:
        return 128 * self.groups_d * self.groups_h

    @property
    def rows(self) -> int:
        """Counts the rows in a chunk of the staged tile."""
        return (self.groups_d + self.d.halo) * (8 * self.groups_h + self.h.halo)

    @cached_property
    def row_loads(self) -> int:
        if self.channel_vector:
            return 8 * self.run + self.axes[2].span
        offsets = (0,) if self.whole_rows else self.axes[2].offsets
        return ceil_div(8 * self.run + max(offsets), self.load) - min(offsets) // self.load

    @cached_property
    def row_pitch(self) -> int:
        """Finds the pitch at which the 8 threads that store together meet in the fewest banks."""
        sub_pitch = ceil_div(8 * self.run + self.axes[2].span, self.run)

        def conflicts(pitch: int) -> int:
            cells = [(task // self.row_loads, task % self.row_loads * self.load) for task in range(8)]
            banks = Counter((row * pitch + cell % self.run * sub_pitch + cell // self.run) % 8 for row, cell in cells)
            return max(banks.values())

        return min(range(self.run * sub_pitch, self.run * sub_pitch + (1 if self.channel_vector else 4)), key=conflicts)

    @property
    def weight_vectors(self) -> int:
        return max(self.d.count) * max(self.h.count) * self.axes[2].window.size * self.chunks * self.columns

    @property
    def slabs(self) -> int:
        return ceil_div(self.layer.source_channels * self.layer.itemsize, 16 * self.chunks)

    @property
    def passes(self) -> int:
        column_blocks = ceil_div(self.d.fold * self.h.fold * self.layer.target_channels, self.columns)
        return len(self.d.count) * len(self.h.count) * column_blocks

    @property
    def items(self) -> int:
        return self.layer.source.size[0] * self.layer.merged_groups * math.prod(self.tiles) * self.passes

    @property
    def packed_bytes(self) -> int:
        return 16 * self.layer.merged_groups * self.passes * self.slabs * self.weight_vectors

    @property
    def sums(self) -> int:
        return self.run * self.axes[2].window.stride * self.columns // 2

    @cached_property
    def blocks_per_sm(self) -> int:
        rounds = ceil_div(self.chunks * self.rows * self.row_loads, self.threads)
        in_flight = rounds * (6 if self.channel_vector else max(4 * self.load, 16 // self.layer.itemsize))
        entry = self.layer.fusion.prologue
        entering = 4 + entry.registers * 16 // self.layer.itemsize if entry else 0
        registers = self.sums + in_flight + entering + OTHER_REGISTERS
        if self.sums > MOST_SUMS or registers > 255:
            return 0
        shared_bytes = 32 * (self.chunks * (self.rows * self.row_pitch + 1) + self.weight_vectors)
        return min(
            65536 // (self.threads * ceil_div(registers, 8) * 8), self.layer.machine.blocks_fitting(shared_bytes), 4
        )

    @property
    def blocks(self) -> int:
        blocks = self.layer.machine.multiprocessors * self.blocks_per_sm
        if self.items <= blocks:
            return self.items
        # A block steps through the items by the size of the grid. Where phases differ in work, it must meet them all.
        while (len(set(self.d.count)) > 1 or len(set(self.h.count)) > 1) and math.gcd(blocks, self.passes) > 1:
            blocks -= 1
        return blocks

    @property
    def channel_partials(self) -> int:
        return column_blocks(self.layer, self.columns)

    @property
    def fuses(self) -> bool:
        fusion, folds = self.layer.fusion, self.d.fold * self.h.fold > 1
        return holds_enough(self.layer, self.columns) and not (fusion.pool or (fusion.source and folds))

    @property
    def order(self) -> tuple[Any, ...]:
        return *super().order, self.layer.merge, self.chunks, self.d.fold, self.h.fold

    @property
    def has_zeros(self) -> bool:
        """Says whether values meet zeros in the packed weights: between groups, or where a folded phase lacks a tap."""
        sweeps = zip((self.d, self.h), self.layer.windows, strict=False)
        return self.layer.merge > 1 or any(s.fold > 1 and s.fold * s.count[0] > w.size for s, w in sweeps)

    @property
    def partials(self) -> int:
        return math.prod(self.tiles) * len(self.d.count) * len(self.h.count) * self.threads // 32

    @property
    def _entering_clocks(self) -> float:
        """Estimates an item's prologue, with the conversions, the test for padding and the loads of its operands."""
        if not (entry := self.layer.fusion.prologue):
            return 0
        cells = self.rows * self.row_loads * (1 if self.channel_vector else self.load)
        values = self.slabs * self.chunks * 16 // self.layer.itemsize * cells
        return values * (entry.instructions + 2 + entry.operands) / 128

    def clocks(self, r: Rates) -> float:
        w, itemsize = self.axes[2], self.layer.itemsize
        taps = sum(self.d.count) / len(self.d.count) * sum(self.h.count) / len(self.h.count) * w.window.size
        # A product takes half a clock a column, unless reading its operands at 128 bytes a clock takes longer.
        product = max(self.columns / 2, 16 + self.columns / self.layer.machine.warps_sharing_columns)
        multiply = self.slabs * taps * self.chunks // 2 * self.run * self.threads // 128 * product
        # L2 moves about a sector of 32 bytes a clock, and a narrow access still takes a clock a line.
        row_sectors = ceil_div(8 * self.run * itemsize, 32) + (0 if self.whole_rows else min(w.span, 2))
        read = self.slabs * self.chunks * (16 // itemsize) * self.rows * row_sectors
        if self.channel_vector:
            read = self.slabs * self.rows * self.row_loads * (self.chunks // 2 + 1)
        elif self.load * itemsize < 16:
            read = max(read, self.slabs * self.chunks * (16 // itemsize) * self.rows * self.row_loads // 8)
        resident = self.slabs <= 2 and self.blocks % (self.passes * self.layer.merged_groups) == 0
        read += 0 if resident else self.slabs * self.weight_vectors // 2
        stores = self.threads * self.sums / self.store * self.layer.fusion.stores
        write = stores * (16 if self.target_last else max(self.run * w.window.stride * itemsize, 16)) / 32
        # What one block cannot hide behind its own products, another block on the multiprocessor does.
        exposed = self.slabs * (r.stage + max(r.load - multiply / self.slabs, 0)) + write / 2 + r.item
        together = min(self.blocks_per_sm, ceil_div(self.items, self.layer.machine.multiprocessors))
        busy = math.hypot(multiply, read + write, self._entering_clocks)
        multiplying = ceil_div(self.items, self.layer.machine.multiprocessors) * (busy + exposed / together)
        lone = (self.target_last and self.store == 1) * self.layer.target.elements / self.layer.machine.multiprocessors
        return max(multiplying, split_sectors(self.layer, w.window.extent) * r.split_sector, lone * r.lone_store)

    def plan(self) -> Plan:
        d, h, w = self.axes
        constants: Constants = {
            "D": {**d.constants(), **self.d.constants()},
            "H": {**h.constants(), **self.h.constants()},
            "W": w.constants(),
            "kSourceLast": self.channel_vector > 0,
            **channel_constants(self.layer),
            **constants_of(self, "target_last run columns chunks groups_d groups_h"),
            **constants_of(self, "flat whole_rows load store row_pitch blocks_per_sm"),
        }
        settings = Tiles(*self.tiles, self.blocks, Extent(*self.layer.weight.stride))
        return Plan.of(
            self.layer, "kernels/dense/phased/gemm.cu", constants, settings, self.packed_bytes, self.has_zeros
        )


def _channel_vector(layer: Layer) -> int | None:
    """Returns the channels in one load from channels last, 0 for dense channels first, and None for anything else."""
    source, pitch = layer.source, layer.pitch(layer.source)
    if source.is_dense(False) and pitch == layer.source_channels:
        return 0
    vector = source.vector(layer.itemsize, pitch)
    return vector if source.stride[C] == 1 and is_near(layer, source) and vector * layer.itemsize >= 4 else None


def tilings(layer: Layer, recipe: Recipe = ()) -> Iterator[Tiling]:
    """Takes scatters, and gathers of stride 1, which are scatters through the reversed windows."""
    if (vector := _channel_vector(layer)) is None:
        return
    windows = tuple(w if layer.scatters else w.reversed() for w in layer.windows)
    # At stride 1 there are no phases, and on Hopper the staged kernel has the better pipeline.
    strides = range(1 + layer.machine.has_wgmma, 1 + (MOST_STRIDE if layer.scatters else 1))
    if max(w.stride for w in windows) not in strides or not Phases.fit_int32(windows):
        return
    # Vectors along w need adjacent cells.
    splits = True, True, vector > 0 and layer.target.stride[W] > 1
    axes = tuple(Phases(w).split() if split else Phases(w) for w, split in zip(windows, splits, strict=True))
    ds, hs = (dict.fromkeys(Sweep.of(a, fold) for fold in (False, a.window.dilation == 1)) for a in axes[:2])
    groups = [(1, 1), (1, 2), (2, 1), (2, 2), (4, 1)] if axes[0].cells > 1 else [(1, 1), (1, 2), (1, 4)]
    shapes = itertools.product((1, 2, 4), (8, 16, 32, 64, 128), (2, 4, 8, 16), groups)
    wanted = [shape for shape in shapes if not recipe or (*shape[:3], *shape[3]) == recipe[:5]]
    for d, h, (run, columns, chunks, (groups_d, groups_h)) in itertools.product(ds, hs, wanted):
        spare_columns = columns > 8 and columns >= 2 * d.fold * h.fold * layer.target_channels
        spare_depth = chunks > 2 and chunks * 8 >= layer.source_channels * layer.itemsize
        tiling = Tiling(layer, axes, vector, d, h, run, columns, chunks, groups_d, groups_h)
        if spare_columns or spare_depth or tiling.weight_vectors // columns * run > 2 * MOST_PRODUCTS:
            continue
        if tiling.blocks_per_sm and max(tiling.items, tiling.packed_bytes) < INT32_LIMIT:
            yield tiling


PHASED = gemm_family("phased", tilings, remake=tilings)
