"""Plans transpose_gemm.cu: lists the tilings that fit, and takes the one with the least estimated time."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from solutions.kernel import INT32_LIMIT, Constants, Plan, ceil_div, widest_vector
from solutions.tensors import dense
from solutions.transpose_geometry import Axis, Transpose

MOST_SUMS = 128  # Registers a thread.
OTHER_REGISTERS = 40  # Addresses and counters.
MOST_STRIDE = 8
STAGE_CLOCKS, ITEM_CLOCKS, LOAD_CLOCKS = 300, 400, 1200  # A barrier and refill; an item's set-up; a trip to memory.
MOST_PRODUCTS = 512  # In the unrolled body of a stage, which bounds the build's time.


@dataclass(frozen=True)
class Sweep:
    """How the taps of axis d or h are walked: `count[phase]` offsets from `first[phase]`, `step` apart."""

    fold: int
    step: int
    first: tuple[int, ...]
    count: tuple[int, ...]

    @classmethod
    def of(cls, axis: Axis, folded: bool) -> "Sweep":
        if folded:
            return cls(axis.stride, 1, (min(axis.offsets),), (axis.span + 1,))
        taps = list(zip(axis.phases, axis.offsets, strict=True))
        offsets = [[offset for phase, offset in taps if phase == wanted] for wanted in range(axis.stride)]
        step = axis.dilation // math.gcd(axis.stride, axis.dilation) // axis.lattice
        return cls(1, step, tuple(min(some, default=0) for some in offsets), tuple(map(len, offsets)))

    @property
    def halo(self) -> int:
        return (max(self.count) - 1) * self.step

    def constants(self) -> Constants:
        sizes = {"kFold": self.fold, "kPhases": len(self.count), "kTaps": max(self.count), "kStep": self.step}
        return {**sizes, "first": self.first, "count": self.count}


@dataclass(frozen=True)
class Tiling:
    """The free choices, and what follows from them. The names are those of the kernel's constants."""

    layer: Transpose
    d: Sweep
    h: Sweep
    run: int
    columns: int
    chunks: int
    groups_d: int
    groups_h: int

    @cached_property
    def flat(self) -> bool:
        """Where no tap leaves its cell, a tile is any stretch of the volume, whatever its shape."""
        inside = all(set(axis.offsets) == {0} and axis.cells == axis.extent for axis in self.layer.axes)
        return (
            inside
            and not self.layer.channel_vector
            and self.groups_d == 1
            and self.layer.axes[2].extent % self.run == 0
        )

    @cached_property
    def tiles(self) -> tuple[int, int, int]:
        d, h, w = self.layer.axes
        if self.flat:
            return 1, ceil_div(d.cells * h.cells * w.cells, 64 * self.run * self.groups_h), 1
        return d.tiles(self.groups_d), h.tiles(8 * self.groups_h), w.tiles(8 * self.run)

    @cached_property
    def whole_rows(self) -> bool:
        narrow = self.tiles[2] == 1 and self.layer.axes[2].extent <= 8 * self.run
        return self.flat or (narrow and not self.layer.channel_vector)

    @cached_property
    def load(self) -> int:
        itemsize, size = self.layer.dtype.itemsize, self.layer.in_size
        along = math.prod(size[2:]) if self.flat else size[4]
        return self.layer.channel_vector or widest_vector(itemsize, self.layer.alignment // itemsize, along)

    @cached_property
    def store(self) -> int:
        w = self.layer.axes[2]
        multiples = (
            (self.layer.out_channels, self.columns // 4) if self.target_last else (self.run * w.stride, w.out_extent)
        )
        return widest_vector(self.layer.dtype.itemsize, *multiples)

    @property
    def target_last(self) -> bool:
        return self.layer.output.stride[-1] > 1

    @property
    def threads(self) -> int:
        return 128 * self.groups_d * self.groups_h

    @property
    def rows(self) -> int:
        """In a chunk of the staged tile."""
        return (self.groups_d + self.d.halo) * (8 * self.groups_h + self.h.halo)

    @cached_property
    def row_loads(self) -> int:
        if self.layer.channel_vector:
            return 8 * self.run + self.layer.axes[2].span
        offsets = (0,) if self.whole_rows else self.layer.axes[2].offsets
        return ceil_div(8 * self.run + max(offsets), self.load) - min(offsets) // self.load

    @cached_property
    def row_pitch(self) -> int:
        """The pitch at which the 8 threads that store together meet in the fewest banks."""
        sub_pitch = ceil_div(8 * self.run + self.layer.axes[2].span, self.run)

        def conflicts(pitch: int) -> int:
            cells = [(task // self.row_loads, task % self.row_loads * self.load) for task in range(8)]
            banks = Counter((row * pitch + cell % self.run * sub_pitch + cell // self.run) % 8 for row, cell in cells)
            return max(banks.values())

        return min(
            range(self.run * sub_pitch, self.run * sub_pitch + (1 if self.layer.channel_vector else 4)), key=conflicts
        )

    @property
    def weight_vectors(self) -> int:
        return max(self.d.count) * max(self.h.count) * self.layer.axes[2].size * self.chunks * self.columns

    @property
    def slabs(self) -> int:
        return ceil_div(self.layer.in_channels * self.layer.dtype.itemsize, 16 * self.chunks)

    @property
    def passes(self) -> int:
        column_blocks = ceil_div(self.d.fold * self.h.fold * self.layer.out_channels, self.columns)
        return len(self.d.count) * len(self.h.count) * column_blocks

    @property
    def items(self) -> int:
        return self.layer.batch * self.layer.groups * math.prod(self.tiles) * self.passes

    @property
    def packed_bytes(self) -> int:
        return 16 * self.layer.groups * self.passes * self.slabs * self.weight_vectors

    @property
    def sums(self) -> int:
        return self.run * self.layer.axes[2].stride * self.columns // 2

    @cached_property
    def blocks_per_sm(self) -> int:
        rounds = ceil_div(self.chunks * self.rows * self.row_loads, self.threads)
        in_flight = rounds * (6 if self.layer.channel_vector else max(4 * self.load, 16 // self.layer.dtype.itemsize))
        registers = self.sums + in_flight + OTHER_REGISTERS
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

    def clocks(self) -> float:
        """A rough time, in clocks of the busiest multiprocessor. Only its order among tilings matters."""
        w, itemsize = self.layer.axes[2], self.layer.dtype.itemsize
        taps = sum(self.d.count) / len(self.d.count) * sum(self.h.count) / len(self.h.count) * w.size
        # A product takes half a clock a column, unless reading its operands at 128 bytes a clock takes longer.
        product = max(self.columns / 2, 16 + self.columns / 4)
        multiply = self.slabs * taps * self.chunks // 2 * self.run * self.threads // 128 * product
        # L2 moves about a sector of 32 bytes a clock, and a narrow access still takes a clock a line.
        row_sectors = ceil_div(8 * self.run * itemsize, 32) + (0 if self.whole_rows else min(w.span, 2))
        read = self.slabs * self.chunks * (16 // itemsize) * self.rows * row_sectors
        if self.layer.channel_vector:
            read = self.slabs * self.rows * self.row_loads * (self.chunks // 2 + 1)
        elif self.load * itemsize < 16:
            read = max(read, self.slabs * self.chunks * (16 // itemsize) * self.rows * self.row_loads // 8)
        resident = self.slabs <= 2 and self.blocks % (self.passes * self.layer.groups) == 0
        read += 0 if resident else self.slabs * self.weight_vectors // 2
        stores = self.threads * self.sums / self.store
        write = stores * (16 if self.target_last else max(self.run * w.stride * itemsize, 16)) / 32
        # What one block cannot hide behind its own products, another block on the multiprocessor does.
        exposed = self.slabs * (STAGE_CLOCKS + max(LOAD_CLOCKS - multiply / self.slabs, 0)) + write / 2 + ITEM_CLOCKS
        together = min(self.blocks_per_sm, ceil_div(self.items, self.layer.machine.multiprocessors))
        busy = math.hypot(multiply, read + write)
        return ceil_div(self.items, self.layer.machine.multiprocessors) * (busy + exposed / together)

    def plan(self) -> Plan:
        d, h, w = self.layer.axes
        constants: Constants = {
            "D": {**d.constants(), **self.d.constants()},
            "H": {**h.constants(), **self.h.constants()},
            "W": w.constants(),
            "kHopper": self.layer.machine.has_wgmma,
            "kInChannels": self.layer.in_channels,
            "kInPitch": self.layer.in_channels + self.layer.in_padding,
            "kMerge": self.layer.merge,
            "kFlipped": self.layer.flipped,
            "kSourceLast": self.layer.channel_vector > 0,
            "kTargetLast": self.target_last,
            "kOutChannels": self.layer.out_channels,
            "kRun": self.run,
            "kColumns": self.columns,
            "kChunks": self.chunks,
            "kGroupsD": self.groups_d,
            "kGroupsH": self.groups_h,
            "kFlat": self.flat,
            "kWholeRows": self.whole_rows,
            "kLoad": self.load,
            "kStore": self.store,
            "kRowPitch": self.row_pitch,
            "kBlocksPerSm": self.blocks_per_sm,
        }
        settings = {**dict(zip("dhw", self.tiles, strict=True)), "blocks": self.blocks}
        weight = dense((1, self.layer.out_channels, d.size, h.size, w.size), channels_last=False)
        settings |= {f"weight.{i}": stride for i, stride in enumerate(self.layer.weight_stride or weight.stride)}
        return Plan("dense/transpose_gemm.cu", self.layer.dtype, constants, settings, self.packed_bytes)


def tilings(layer: Transpose) -> Iterator[Tiling]:
    if not (layer.tensor_cores and layer.volumes_fit_int32) or any(axis.stride > MOST_STRIDE for axis in layer.axes):
        return
    # Vectors along w need adjacent cells.
    splits = True, True, layer.channel_vector > 0 and layer.channels_last
    layer = replace(
        layer, axes=tuple(axis.split() if split else axis for axis, split in zip(layer.axes, splits, strict=True))
    )
    ds, hs = (dict.fromkeys(Sweep.of(axis, fold) for fold in (False, axis.dilation == 1)) for axis in layer.axes[:2])
    groups = [(1, 1), (1, 2), (2, 1), (2, 2), (4, 1)] if layer.axes[0].cells > 1 else [(1, 1), (1, 2), (1, 4)]
    for d, h, run, columns, chunks, (groups_d, groups_h) in itertools.product(
        ds, hs, (1, 2, 4), (8, 16, 32, 64, 128), (2, 4, 8, 16), groups
    ):
        spare_columns = columns > 8 and columns >= 2 * d.fold * h.fold * layer.out_channels
        spare_depth = chunks > 2 and chunks * 8 >= layer.in_channels * layer.dtype.itemsize
        tiling = Tiling(layer, d, h, run, columns, chunks, groups_d, groups_h)
        if spare_columns or spare_depth or tiling.weight_vectors // columns * run > 2 * MOST_PRODUCTS:
            continue
        if tiling.blocks_per_sm and max(tiling.items, tiling.packed_bytes) < INT32_LIMIT:
            yield tiling


def plan(layer: Transpose) -> Plan | None:
    best = min(tilings(layer), key=Tiling.clocks, default=None)
    return best.plan() if best else None
