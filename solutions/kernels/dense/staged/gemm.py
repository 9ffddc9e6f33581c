"""A tiling of gemm.cu: what follows from its choices, whether it fits, and its plan."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from solutions.geometry import INT32_LIMIT, Layer, Window, ceil_div, round_up, widest_vector
from solutions.kernels.dense.merging import channel_constants, column_blocks, holds_enough
from solutions.kernels.dense.staged import estimate, pools, trays
from solutions.kernels.dense.staged.cuts import Cuts
from solutions.kernels.dense.staged.ring import (
    LOADER_REGISTERS,
    MOST_STAGES,
    RESERVED_REGISTERS,
    WARP_REGISTERS,
    Products,
    Ring,
)
from solutions.kernels.dense.staged.tile import MOST_IN_PLACE, Tile, shared_tile
from solutions.kernels.dense.staged.trays import Crew
from solutions.runtime import RATES, Constants, Extent, Offer, Plan, Rates, Recipe, constants_of

MOST_PRODUCTS = 240  # In the unrolled body of a stage, which bounds the build's time.
MOST_TAP_GROUPS = 32
MAPPING_REGISTERS, ENTERING_REGISTERS = 40, 72  # For a loader that starts copies, and for one with a prologue too.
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
    maps: bool = False  # Whether a tensor map brings a direct tile.
    splits: int = 1  # The blocks that share an item.

    @property
    def recipe(self) -> Recipe:
        own = self.layer.merge, self.run, self.columns, self.chunks, self.consumers, self.runs_down
        cuts = (number for cut in self.cuts for number in (*cut.taps, cut.cells))
        spans = (cut.pool.span for cut in self.cuts)
        rest = self.packs, int(self.crew), *self.pool, self.layer.view.batch_as_depth, *spans
        return *own, self.direct, *cuts, *rest, self.maps, self.splits

    @property
    def style(self) -> Recipe:
        taps = math.prod(cut.taps.size for cut in self.cuts)
        return self.columns, self.consumers, *((self.crew, taps) if self.is_last else (self.run, self.runs_down))

    @property
    def aligned_weights(self) -> bool:
        return not self.packs

    @property
    def has_plain_weights(self) -> bool:
        """Says whether they lie in the vectors that a stage holds."""
        layer = self.layer
        plain = layer.merge == 1 and not layer.scatters and layer.weight.is_dense(True)
        near = self.columns * layer.taps * layer.source_channels < INT32_LIMIT
        return plain and near and layer.source_channels * layer.itemsize % 16 == 0 and self.chunks > 1

    @property
    def may_skip_packing(self) -> bool:
        return self.has_plain_weights and (self.has_filter_boxes or (self.may_copy_weights and not self.maps))

    @property
    def may_copy_weights(self) -> bool:
        """The loaders would copy them with the tile. They could not round float32 on the way, as a map does."""
        return self.has_plain_weights and self.direct and self.layer.itemsize == 2

    @property
    def has_filter_boxes(self) -> bool:
        """A box may reach past the end of all weights, but never into another tap or group."""
        layer, adjacent = self.layer, max(self.store * self.target_last, 2)
        slabs = layer.taps == 1 or layer.source_channels * layer.itemsize % (16 * self.chunks) == 0
        columns = layer.target_channels % (self.columns if layer.merged_groups > 1 else 4 * adjacent) == 0
        return layer.machine.has_wgmma and slabs and columns and not self.has_zeros

    @property
    def maps_filters(self) -> bool:
        return not self.packs and self.has_filter_boxes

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
        """Counts the shared memory behind the ring: the warps' relays, the trays, a pool's buffer and barriers."""
        own = self.consumers * (self.relay_words + self.tray_vectors) + self.pool_vectors + bool(self.pool_vectors)
        return 16 * (own + self.tray.queue_vectors + MOST_STAGES * self.maps)

    @cached_property
    def tile(self) -> Tile:
        layer, run = self.layer, (self.run, 1) if self.runs_down else (self.pool[0], self.run)
        channels = layer.source_channels, layer.pitch(layer.source)
        entering = layer.fusion.prologue, self.spans_samples, self.maps
        return shared_tile(layer.source, layer.itemsize, *channels, self.cuts, self.chunks, self.direct, run, *entering)

    @property
    def spans_samples(self) -> bool:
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
        own = (
            self.consumers,
            registers,
            self.spare_bytes,
            self.apart,
            self._crew_registers,
            self.tile.stash_size,
            self._mapping_registers,
        )
        return Ring(self.layer.machine, (self.tile,), self.weight_vectors, *own)

    @property
    def _mapping_registers(self) -> int:
        return self.maps * (ENTERING_REGISTERS if self.layer.fusion.prologue else MAPPING_REGISTERS)

    @property
    def _least_copier_registers(self) -> int:
        return self._mapping_registers or LOADER_REGISTERS

    @property
    def _crew_registers(self) -> int:
        return trays.LEAST_CREW_REGISTERS if self.layer.fusion.prologue else trays.CREW_REGISTERS

    @property
    def copier_registers(self) -> int:
        """Those of a loader, beside a crew that works apart."""
        return min(self._least_copier_registers, 2 * self.ring.loader_registers - self._crew_registers)

    @property
    def target_last(self) -> bool:
        target = self.layer.stored
        return target.stride[4] > 1 or target.size[4] == 1 == target.stride[1]

    @property
    def is_last(self) -> bool:
        """Says whether both sides are in channels last, on Hopper. Such tilings have rates of their own."""
        return self.target_last and self.layer.source.stride[1] == 1 and self.layer.machine.has_wgmma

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
    def channel_partials(self) -> int:
        return column_blocks(self.layer, self.columns)

    @property
    def fuses(self) -> bool:
        """A prologue runs on what passes through the loaders' registers, or on what a tensor map has brought."""
        copies = self.direct and not self.maps
        spread = any(size > 1 and cut.taps.lattice > 1 for size, cut in zip(self.pool, self.cuts[1:], strict=True))
        return holds_enough(self.layer, self.columns) and not (spread or (self.layer.fusion.prologue and copies))

    @property
    def order(self) -> tuple[Any, ...]:
        taps, rounds = tuple(cut.taps[:2] for cut in self.cuts), bool(self.crew) and self.layer.itemsize == 2
        own = self.layer.merge, taps, self.chunks, self.runs_down, self.products.narrow, rounds
        return *super().order, *own, self.splits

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
            and layer.fusion.partial_words
            and layer.source.size[0] == 1
            and self.passes <= min(layer.machine.multiprocessors, MOST_PERSISTENT)
        ):
            return False
        return rows * self.items <= trays.LONGEST_TOTAL * layer.machine.multiprocessors

    @property
    def blocks(self) -> int:
        sms = self.layer.machine.multiprocessors
        if self.splits > 1:
            return self.items * self.splits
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
            and self.copier_registers >= self._least_copier_registers
        )
        return whole_vectors and bool(fusion.source) and (roomy or not self.apart)

    def _fits_map(self) -> bool:
        brief = not self.layer.fusion.prologue or self.ring.held(self.tile) <= MOST_IN_PLACE
        return self.layer.machine.has_wgmma and self.tile.fits_map and brief

    def _fits_cluster(self) -> bool:
        """The sums meet in the ring, and each warp must be able to finish its own."""
        room = round_up(4 * self.consumers, self.splits) * 4 * self.run * self.columns
        alone = not (self.crew or self.pool_vectors) and self.layer.machine.has_wgmma
        return alone and self.splits <= self.tile.slabs and room <= self.ring.stages * self.ring.stage_vectors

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
        if self.maps and not self._fits_map():
            return False
        if self.splits > 1 and not self._fits_cluster():
            return False
        counts = 2 * self.items * self.splits, self.passes * self.stages * self.weight_vectors
        least = MAPPING_REGISTERS if self.maps else LOADER_REGISTERS
        roomy = self.ring.loader_registers - self.tile.operand_registers >= least
        return self.tile.asynchronous == self.direct and self.ring.fits and roomy and max(counts) < INT32_LIMIT

    def clocks(self, r: Rates) -> float:
        return estimate.clocks(self, r)

    def plan(self) -> Plan:
        layer = self.layer
        constants: Constants = {
            **{axis: cut.constants() for axis, cut in zip("DHW", self.cuts, strict=True)},
            **self.ring.constants(self.products),
            "Rows": self.tile.constants(self.ring.held(self.tile)),
            **channel_constants(layer),
            **constants_of(self, "packs target_last store relay_words run runs_down pool_vectors spare_bytes"),
            **constants_of(self, "tray_vectors apart persists copier_registers maps_filters splits"),
            "kMapsSource": self.maps,
            **constants_of(self.tile, "stash_planes stash_vectors"),
            "kPads": any(w.overhangs for w in layer.windows),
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
        layer = replace(layer, windows=as_gather(layer))  # Reversing twice gives the layer's own windows back.
        plan = Plan.of(layer, "kernels/dense/staged/gemm.cu", constants, settings, packed_bytes, self.has_zeros)
        parts = "#define KG_TRAYS\n" * bool(self.crew) + "#define KG_MAPS\n" * (self.maps or self.maps_filters)
        return replace(plan, fused=parts + plan.fused)


def as_gather(layer: Layer) -> tuple[Window, ...]:
    return tuple(w.reversed() if layer.scatters else w for w in layer.windows)
