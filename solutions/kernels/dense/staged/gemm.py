"""Plans gemm.cu: lists the tilings that fit, and estimates their times."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from solutions.geometry import INT32_LIMIT, Layer, Window, ceil_div, widest_vector
from solutions.kernels.dense.merging import channel_constants, column_blocks, holds_enough, mergings
from solutions.kernels.dense.packing import split_sectors
from solutions.kernels.dense.staged import pools, trays
from solutions.kernels.dense.staged.cuts import NO_POOL, Cut, Cuts, Taps, cuts_of, groupings
from solutions.kernels.dense.staged.ring import (
    LOADER_REGISTERS,
    RESERVED_REGISTERS,
    WARP_REGISTERS,
    Products,
    Ring,
    chunk_choices,
    column_choices,
    promising,
)
from solutions.kernels.dense.staged.tile import Tile, row_overhead, shared_tile, staged_view
from solutions.kernels.dense.staged.trays import Crew
from solutions.runtime import RATES, Constants, Extent, Offer, Plan, Rates, Recipe, constants_of, norm

MOST_PRODUCTS = 240  # In the unrolled body of a stage, which bounds the build's time.
MOST_SUMS = {2: 128, 3: 96}  # Registers a thread, for each number of consumers.
RUNS = (1, False), *itertools.product((2, 4, 8), (False, True)), (3, True)  # Lengths, and whether they lie along h.
MOST_TAP_GROUPS = 32
OPERAND_VALUES = 24  # That a consumer must have room for, to hide the latency of a chain's loads.
BRIEF = 30_000  # Clocks. In a quicker layer, the launch that packs the weights is a tenth of the time or more.
MOST_UNPACKED_COLUMNS = 64  # With more, the loaders take longer over the weights than that launch does.
MOST_PERSISTENT = 16  # Passes. The blocks are a multiple of them, so more would leave multiprocessors idle.
LONG_ITEM = 40_000  # Clocks. Items this long and of unequal lengths get a block each, and the GPU balances them.


class Settings(NamedTuple):
    weight_stride: Extent
    groups: int
    tiles_d: int
    tiles_h: int
    tiles_w: int
    blocks: int


@dataclass(frozen=True)
class Tiling(Offer):
    rates, counts_operands, leaves_gaps = RATES["staged"], True, True
    cuts: Cuts
    run: int
    columns: int
    chunks: int
    consumers: int
    runs_down: bool
    direct: bool
    packs: bool = True  # Whether a first kernel lays the weights out.
    crew: Crew = Crew.NO_TRAY

    @property
    def recipe(self) -> Recipe:
        own = self.layer.merge, self.run, self.columns, self.chunks, self.consumers, self.runs_down, self.direct
        cuts = (number for cut in self.cuts for number in (*cut.taps, cut.cells))
        spans = (cut.pool.span for cut in self.cuts)
        return *own, *cuts, self.packs, int(self.crew), *self.pool, self.layer.view.batch_as_depth, *spans

    @property
    def aligned_weights(self) -> bool:
        return not self.packs

    @property
    def may_skip_packing(self) -> bool:
        layer = self.layer
        plain = layer.itemsize == 2 and layer.merge == 1 and not layer.scatters and layer.weight.is_dense(True)
        near = self.columns * layer.taps * layer.source_channels < INT32_LIMIT
        return plain and near and layer.source_channels % 8 == 0 and self.direct and self.chunks > 1

    @property
    def pool(self) -> tuple[int, int]:
        return pools.in_thread(self.layer)

    @property
    def pool_vectors(self) -> int:
        return pools.buffer_vectors(self.cuts) if pools.in_block(self.layer) else 0

    @property
    def tray(self) -> trays.Tray:
        return trays.Tray(self.layer, self.run, self.columns, self.apart)

    @property
    def tray_vectors(self) -> int:
        return self.tray.vectors if self.crew else 0

    @property
    def apart(self) -> bool:
        return self.crew == Crew.APART

    @property
    def spare_bytes(self) -> int:
        """Counts the shared memory behind the ring: the warps' relays, the trays and queues, or a pool's buffer."""
        own = self.consumers * (self.relay_words + self.tray_vectors) + self.pool_vectors + bool(self.pool_vectors)
        return 16 * (own + self.tray.queue_vectors)

    @cached_property
    def tile(self) -> Tile:
        layer, run = self.layer, (self.run, 1) if self.runs_down else (self.pool[0], self.run)
        channels = layer.source_channels, layer.pitch(layer.source)
        entering = layer.fusion.prologue, self._spans_samples
        return shared_tile(layer.source, layer.itemsize, *channels, self.cuts, self.chunks, self.direct, run, *entering)

    @property
    def _spans_samples(self) -> bool:
        return self.layer.view.batch_as_depth and self.cuts[0].cells > 1

    @cached_property
    def used_points(self) -> tuple[int, ...]:
        cut = self.cuts[2 - self.runs_down]
        pairs = itertools.product(range(self.run), range(cut.taps.size))
        return tuple(sorted({i * cut.cell_pitch + j * cut.tap_pitch for i, j in pairs}))

    @cached_property
    def products(self) -> Products:
        along = self.cuts[2 - self.runs_down].taps.size
        steps = ceil_div(math.prod(cut.taps.size for cut in self.cuts) // along * self.chunks, 2)
        batch = 2 if self.run * self.columns > 128 else 4
        fragments = steps * len(self.used_points)
        found = Products(fragments, steps * along * self.run, self.columns, batch, self.columns <= 16)
        return found if self.layer.machine.has_wgmma else found._replace(batch=len(self.used_points), sharing=self.run)

    @cached_property
    def ring(self) -> Ring[Tile]:
        held, along = 8 * self.products.batch + RESERVED_REGISTERS, self.cuts[2 - self.runs_down]
        if self.products.narrow:
            held = 4 * len(self.used_points) + along.taps.size * self.columns // 4 + RESERVED_REGISTERS
        elif self.products.sharing:  # A point is held from the first tap that meets it to the last.
            held = 4 * (self.run if along.cell_pitch == along.tap_pitch else len(self.used_points)) + WARP_REGISTERS
        registers = self.run * self.columns // 2 + held
        own = self.consumers, registers, self.spare_bytes, self.apart, trays.CREW_REGISTERS
        return Ring(self.layer.machine, (self.tile,), self.weight_vectors, *own)

    @property
    def target_last(self) -> bool:
        target = self.layer.stored
        return target.stride[4] > 1 or target.size[4] == 1 == target.stride[1]

    @cached_property
    def store(self) -> int:
        target, itemsize = self.layer.stored, self.layer.itemsize
        if self.target_last:
            return target.vector(itemsize, math.gcd(self.layer.target_channels, self.columns // 4))
        apart = self.cuts[2].taps.lattice > 1 or self.runs_down or self.pool_vectors
        in_a_row = 1 if apart else self.run // self.pool[1]
        return widest_vector(itemsize, in_a_row, target.size[4], target.alignment // itemsize)

    @cached_property
    def relay_words(self) -> int:
        """Counts the words of a warp's buffer, if its sums pass through one."""
        if self.layer.fusion.pool:
            return 0
        if self.target_last:
            channels, adjacent = self.layer.target_channels, self.layer.target.stride[1] == 1
            relays = adjacent and self.store == 1 and 1 < channels <= self.columns and channels % 2 == 1
            return 2 * self.run * (4 + channels * self.layer.itemsize) if relays else 0
        relays = not self.runs_down and self.store == 1 and self.layer.target.size[4] % 2 == 1
        return 8 * (16 * self.run + 4) if relays else 0

    @property
    def passes(self) -> int:
        return self.layer.merged_groups * ceil_div(self.layer.target_channels, self.columns)

    @cached_property
    def items(self) -> int:
        return self.layer.source.size[0] * math.prod(cut.tiles for cut in self.cuts) * self.passes

    @cached_property
    def stages(self) -> int:
        """Counts the stages of an item that skips none."""
        depth = self.layer.source_channels * self.layer.itemsize
        return math.prod(cut.groups for cut in self.cuts) * ceil_div(depth, 16 * self.chunks)

    @cached_property
    def reaching_share(self) -> float:
        return math.prod(cut.reaching_share for cut in self.cuts)

    @property
    def points(self) -> int:
        return math.prod(cut.points for cut in self.cuts)

    @property
    def weight_vectors(self) -> int:
        return self.products.total // self.run * 2 * self.columns

    @property
    def _streams(self) -> float:
        """Counts the tensors that a consumer reads or writes a value of, for each of its sums."""
        return self.layer.fusion.stores + self._other_streams + self.layer.fusion.sample_operands * self._spans_samples

    @property
    def _other_streams(self) -> float:
        return self.layer.fusion.other_bytes / (self.layer.stored.elements * self.layer.itemsize)

    def _cramped_clocks(self, r: Rates) -> float:
        """A consumer with no registers to spare has few of a chain's loads under way at a time."""
        cramped = self.ring.consumer_registers - self.ring.needed_registers < OPERAND_VALUES * self.layer.itemsize / 4
        return cramped * self._other_streams * self.run * self.columns * self.layer.itemsize / 8 * r.cramped_word

    @property
    def channel_partials(self) -> int:
        return column_blocks(self.layer, self.columns)

    @property
    def fuses(self) -> bool:
        """A prologue runs on what passes through the loaders' registers."""
        spread = any(size > 1 and cut.taps.lattice > 1 for size, cut in zip(self.pool, self.cuts[1:], strict=True))
        return holds_enough(self.layer, self.columns) and not (spread or (self.layer.fusion.prologue and self.direct))

    @property
    def order(self) -> tuple[Any, ...]:
        taps, rounds = tuple(cut.taps[:2] for cut in self.cuts), bool(self.crew) and self.layer.itemsize == 2
        return *super().order, self.layer.merge, taps, self.chunks, self.runs_down, self.products.narrow, rounds

    @property
    def has_zeros(self) -> bool:
        """Says whether values meet zeros in the packed weights: between groups, or past the filter."""
        return self.layer.merge > 1 or any(cut.groups * cut.taps.size > cut.window.size for cut in self.cuts)

    @property
    def partials(self) -> int:
        if self.persists:
            return self.blocks // self.passes
        return math.prod(cut.tiles for cut in self.cuts) * self.consumers * (1 if self.crew else 4)

    @property
    def partial_samples(self) -> int:
        """Where tiles span samples, all count as one."""
        return self.layer.target.size[0]

    @cached_property
    def persists(self) -> bool:
        """Says whether a crew's totals run on through all its items, which then have the same channels."""
        layer, rows = self.layer, 2 * self.tray.own_rows
        if not (
            self.apart
            and layer.source.size[0] == 1
            and self.passes <= min(layer.machine.multiprocessors, MOST_PERSISTENT)
        ):
            return False
        return rows * self.items <= trays.LONGEST_TOTAL * layer.machine.multiprocessors

    @property
    def blocks(self) -> int:
        sms = self.layer.machine.multiprocessors
        if self.persists:
            return min(self.items, sms - sms % self.passes)
        uneven = self.reaching_share < 1 and self.stages * self.ring.stage_clocks(self.products, self.rates) > LONG_ITEM
        return self.items if uneven else min(self.items, sms)

    def _fits_trays(self) -> bool:
        fusion = self.layer.fusion
        whole_vectors = self.target_last and self.store * self.layer.itemsize == 16
        roomy = (
            self.consumers == 2
            and self.direct
            and self.layer.machine.has_wgmma
            and 2 * self.ring.loader_registers >= LOADER_REGISTERS + trays.CREW_REGISTERS
        )
        return whole_vectors and bool(fusion.source) and (roomy or not self.apart)

    def fits(self) -> bool:
        products = self.products
        unrolled = products.total * products.pieces * (not (products.narrow or products.sharing))
        if unrolled > MOST_PRODUCTS or math.prod(cut.groups for cut in self.cuts) > MOST_TAP_GROUPS:
            return False
        if (
            not self.is_usable
            or 32 * (self.points * self.chunks + self.weight_vectors) > self.layer.machine.shared_bytes
        ):
            return False
        if not (self.packs or self.may_skip_packing) or (self.crew and not self._fits_trays()):
            return False
        counts = 2 * self.items, self.passes * self.stages * self.weight_vectors
        roomy = self.ring.loader_registers - self.tile.operand_registers >= LOADER_REGISTERS
        return self.tile.asynchronous == self.direct and self.ring.fits and roomy and max(counts) < INT32_LIMIT

    def rough_clocks(self) -> float:
        # The target counts only where an item is short.
        sides = [self.layer.source, *[self.layer.target] * (self.stages <= 16)]
        loaded = self.points * self.chunks * row_overhead(self.cuts, *sides)
        stage = self.products.rough_stage_clocks(self.consumers, loaded, self.rates)
        return self._turns() * self.stages * self.reaching_share * stage

    def _turns(self) -> float:
        """Counts the items of the busiest multiprocessor."""
        sms = self.blocks if self.persists else self.layer.machine.multiprocessors
        return self.items / sms + 0.5 if self.reaching_share < 1 and self.items > sms else ceil_div(self.items, sms)

    def _store_clocks(self, r: Rates) -> float:
        itemsize, w = self.layer.itemsize, self.cuts[2]
        stores = self.consumers * 4 * self.run * self.columns / 2 / self.store / math.prod(self.pool)
        sectors: float
        if self.pool_vectors:
            stores *= pools.turns(self.cuts, self.consumers) / (2 * self.run)
        if self.target_last and not self.relay_words:
            sectors, ragged = 8 * ceil_div(4 * self.store * itemsize, 32), self.store * itemsize < 8
        elif self.target_last:
            return stores * (r.relayed + itemsize * r.sector_written + 2 * r.ragged_written)
        elif self.pool_vectors:
            sectors, ragged = 4 * (itemsize / 4 + 1), True
        elif self.relay_words:
            cells = min(16 * self.run, 32)
            pieces = 32 / cells * (1 + cells / w.cells)
            return stores * (r.relayed + itemsize * w.taps.lattice * r.sector_written + 2 * pieces * r.ragged_written)
        else:
            runs, gap = (
                min(w.cells // self.tile.run[1], 8),
                self.tile.run[1] // self.pool[1] * w.taps.lattice * itemsize,
            )
            aligned = w.cells // self.pool[1] * itemsize % 32 == 0 and self.layer.stored.size[4] * itemsize % 32 == 0
            sectors = 32 / runs * min(runs * gap / 32 + 0.75 * (not aligned), runs)
            ragged = not aligned or self.store * itemsize < gap or runs * gap < 32
        return stores * (r.output + sectors * (r.sector_written + r.ragged_written * ragged))

    def _with_trays(self, item: float, r: Rates) -> tuple[float, float]:
        """Adds the trays to an item's clocks. Also returns those that a crew goes on for after the last products."""
        sums = self.run * self.columns * self.consumers * self.layer.itemsize
        tray = self.tray.clocks(r) + r.tray_totals * (not self.persists)
        if self.apart:
            crowding = 2 * tray * r.tray_crowding if self.layer.fusion.streams else 0
            return norm(item + sums * r.tray_filling + crowding, 2 * tray), 2 * tray
        moving = 64 * sums * (self.layer.fusion.stores + self.layer.fusion.streams) / r.tray_bytes
        return item + sums * r.tray_filling + norm(tray * (1 + r.tray_sharing * (self.consumers - 1)), moving), 0

    def clocks(self, r: Rates) -> float:
        stage = self.ring.stage_clocks(self.products, r)
        item = self.stages * self.reaching_share * stage + r.item
        tail = 0.0
        if self.crew:
            item, tail = self._with_trays(item, r)
        else:
            item += self._store_clocks(r) * self._streams + self._cramped_clocks(r)
        if self.pool_vectors:
            item += pools.block_clocks(self.cuts, self.consumers, self.run, self.columns, r)
        w, layer = self.cuts[2], self.layer
        splitting = split_sectors(layer, layer.stored.size[4]) * (w.tiles > 1)
        splitting *= r.split_sector + r.split_row * 32 / (w.outputs // self.pool[1] * layer.itemsize)
        fixed = r.block - r.packing * (not self.packs) + tail
        return max(norm(self._turns() * item + stage, self.ring.dram_clocks(layer.nbytes, r)), splitting) + fixed

    def plan(self) -> Plan:
        layer = self.layer
        constants: Constants = {
            **{axis: cut.constants() for axis, cut in zip("DHW", self.cuts, strict=True)},
            **self.ring.constants(self.products),
            "Rows": self.tile.constants(self.ring.held(self.tile)),
            **channel_constants(layer),
            **constants_of(self, "packs target_last store relay_words run runs_down pool_vectors spare_bytes"),
            **constants_of(self, "tray_vectors apart persists"),
            **constants_of(self.tray, "queued queue_depth"),
            "kTrayBatch": self.tray.batch,
            **pools.constants(self.cuts, self.consumers),
            **dict(zip(("kPoolH", "kPoolW"), self.pool, strict=True)),
            "kNarrow": self.products.narrow,
            "kUsedPoints": len(self.used_points),
            "used_point": self.used_points,
        }
        d, h, w = (cut.tiles for cut in self.cuts)
        settings = Settings(Extent(*layer.weight.stride), layer.merged_groups, d, h, w, self.blocks)
        packed_bytes = 16 * self.passes * self.stages * self.weight_vectors if self.packs else 0
        layer = replace(layer, windows=_as_gather(layer))  # Reversing twice gives the layer's own windows back.
        plan = Plan.of(layer, "kernels/dense/staged/gemm.cu", constants, settings, packed_bytes, self.has_zeros)
        return replace(plan, fused=f"#define KG_TRAYS\n{plan.fused}") if self.crew else plan


def _as_gather(layer: Layer) -> tuple[Window, ...]:
    return tuple(w.reversed() if layer.scatters else w for w in layer.windows)


def _view(layer: Layer) -> Layer | None:
    """Takes a merged layer: a gather, or a scatter of stride 1, which is a gather through the reversed windows."""
    strided = layer.scatters and any(w.stride > 1 for w in layer.windows)
    return None if strided else staged_view(replace(layer, windows=_as_gather(layer)))


def remade(layer: Layer, recipe: Recipe) -> Iterator[Tiling]:
    if not (view := _view(layer)):
        return
    merge, run, columns, chunks, consumers, down, direct, *rest = recipe
    grouping, pooled = tuple(Taps(*rest[first : first + 3]) for first in (0, 4, 8)), pools.in_block(layer) or NO_POOL
    if grouping in groupings(view.windows, pooled) and (view.source.stride[1] == 1 or not direct):
        cuts = tuple(map(Cut, view.windows, grouping, rest[3:12:4], pooled))
        own = run, columns, chunks, consumers, bool(down), bool(direct), bool(rest[12]), Crew(rest[13])
        found = (Tiling(each, cuts, *own) for each in mergings(view) if each.merge == merge)
        yield from (tiling for tiling in found if tiling.recipe == recipe and tiling.fits())


def _spreading_widths(layer: Layer) -> list[int]:
    """Lists the narrow tiles that spread a small layer over multiprocessors which wider ones would leave idle."""
    tiles = ceil_div(layer.target.elements // layer.target.size[1], 128) * layer.merged_groups
    widths = (n for n in (16, 32) if n < layer.target_channels)
    return [n for n in widths if tiles * ceil_div(layer.target_channels, n) <= layer.machine.multiprocessors]


def _is_brief(tiling: Tiling) -> bool:
    once = tiling.items <= tiling.layer.machine.multiprocessors
    return once and tiling.columns <= MOST_UNPACKED_COLUMNS and tiling.clocks(tiling.rates) < BRIEF


def tilings(layer: Layer) -> Iterator[Tiling]:
    if not (view := _view(layer)):
        return
    windows = _as_gather(layer)
    may_copy = (False, True) if view.source.stride[1] == 1 and not layer.fusion.prologue else (False,)
    (rows, cells), pooled = pools.in_thread(layer), pools.in_block(layer) or NO_POOL
    runs = [(run, down) for run, down in RUNS if run % cells == 0 and not (down and rows * cells > 1)]
    for each in mergings(view):
        slabs = chunk_choices(each.source_channels, layer.itemsize, 4)
        widths, spreading = column_choices(each.target_channels), _spreading_widths(each)
        kinds = itertools.product(MOST_SUMS, runs, sorted({*widths, *spreading}), may_copy, trays.crews_for(each))
        for consumers, (run, down), columns, direct, crew in kinds:
            if crew == Crew.APART and not (direct and consumers == 2 and layer.machine.has_wgmma):
                continue
            too_short = run * columns < 64 and run < min(4, windows[2 - down].out_extent // 8)
            if run * columns // 2 > MOST_SUMS[consumers] or (too_short and columns not in spreading):
                continue
            shapes = cuts_of(view.windows, (run, 1) if down else (rows, run), 64 * consumers // rows, pooled)
            choices = itertools.product(shapes, slabs[len(slabs) > 1 :])
            alike = (Tiling(each, cuts, run, columns, n, consumers, down, direct, crew=crew) for cuts, n in choices)
            for tiling in promising(alike, Tiling.rough_clocks, Tiling.fits):
                yield replace(tiling, packs=False) if tiling.may_skip_packing and _is_brief(tiling) else tiling
