"""Plans gemm.cu: lists the tilings that fit, and estimates their times."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from solutions.geometry import INT32_LIMIT, D, H, Layer, W, Window, ceil_div, round_up, widest_vector
from solutions.kernels.dense.flat.axes import Axis, SweptAxis, axes_of
from solutions.kernels.dense.merging import column_blocks, holds_enough
from solutions.kernels.dense.staged.gemm import MOST_PRODUCTS
from solutions.kernels.dense.staged.ring import RESERVED_REGISTERS, Products, Ring, column_choices
from solutions.kernels.dense.staged.search import MOST_SUMS
from solutions.runtime import RATES, Constants, Copy, Extent, Offer, Plan, Rates, Recipe, constants_of, norm

MOST_TAPS = 64  # Along one axis, as is the next. Their tables are compiled in.
MOST_PHASES = 32
MOST_TURNS = 9  # Points of a line that a loader keeps the addresses of.
# The next size of shared memory leaves L1 too little room for the loads of two warpgroups. A sender leaves only one.
MOST_SHARED_BYTES = 195 << 10
# Short stretches with few products leave the consumers waiting for one warpgroup, where all of them could start copies.
MOST_SENDER_LAG = 1.5


class Settings(NamedTuple):
    weight_stride: Extent
    groups: int
    row_cells: int
    tile_cells: int
    tiles: int
    blocks: int


class Lines(NamedTuple):
    """The lines of one stage. A thread's cells lie `gap` points from its neighbour's."""

    number: int
    points: int
    gap: int
    asynchronous: bool  # Those of float32 are, and the consumers then round them.

    @property
    def skew(self) -> tuple[int, ...]:
        shared = math.gcd(self.gap, 4)
        return tuple((line % shared + line // shared * 8 * self.gap) % 32 for line in range(4))

    @property
    def pitch(self) -> int:
        return round_up(self.points + max(self.skew), 32)

    @property
    def size(self) -> int:
        return self.number * self.pitch // 4


@dataclass(frozen=True)
class Tiling(Offer):
    rates = RATES["flat"]
    axes: tuple[Axis, ...]
    consumers: int
    advance: int  # From one thread's run of cells to the next.
    columns: int
    steps: int  # Products along the depth of a stage.
    held_channels: int
    rows_apart: bool  # Whether each phase along h is an item of its own.
    senders: int  # One warpgroup may start the stores, in place of the consumers.

    @property
    def recipe(self) -> Recipe:
        return self.consumers, self.senders, self.advance, self.columns, self.steps, self.held_channels, self.rows_apart

    @property
    def style(self) -> Recipe:
        return self.consumers, self.senders, self.advance, self.columns

    @property
    def slices(self) -> int:
        """A sender drains one slice while the other is filled, but a round of 8 channels is not worth its barriers."""
        halves = self.held_channels >= 32 and self.held_channels % 16 == 0 and not self.target_last
        return 2 if self.senders and halves else 1

    @property
    def pool(self) -> Window:
        return self.layer.fusion.pool[2] if self.layer.fusion.pool else Window()

    @property
    def outputs(self) -> int:
        """Counts the targets along w that a run leads to."""
        return self.advance * self.axes[2].phases // self.pool.stride

    @property
    def run(self) -> int:
        return ceil_div((self.outputs - 1) * self.pool.stride + self.pool.size, self.axes[2].phases)

    @property
    def sweeps(self) -> int:
        return math.prod(axis.phases for axis in self.axes if isinstance(axis, SweptAxis))

    @property
    def items_h(self) -> int:
        """Counts the items that share a tile, and differ in their phase along h."""
        return self.axes[1].phases if self.rows_apart and not isinstance(self.axes[1], SweptAxis) else 1

    @property
    def room(self) -> int:
        """Counts the cells that a tile has rows for."""
        return 64 * self.consumers * self.advance

    @cached_property
    def _cut(self) -> tuple[int, int]:
        """Returns the cells of a padded row and of a tile. One that has several phases along h is whole rows."""
        w = self.axes[2]
        row = round_up(w.cells + w.span // w.step, self.advance)
        return row, self.room if self.phases_h == 1 else self.room // row * row

    @property
    def phases_h(self) -> int:
        """Counts an item's phases along h."""
        return 1 if self.rows_apart else self.axes[1].phases

    @property
    def stretches(self) -> int:
        return ceil_div(self.room - 1, self._cut[0]) + 1 if self.items_h > 1 else 1

    @property
    def target_last(self) -> bool:
        return not self.layer.stored.is_dense(False)

    @cached_property
    def tiles(self) -> int:
        (_, h, w), (row, tile) = self.axes, self._cut
        return ceil_div((h.cells - 1) * row + w.cells, tile)

    @cached_property
    def items(self) -> int:
        n, _, planes, *_ = self.layer.stored.size
        return n * planes * self.tiles * self.passes * self.items_h

    @property
    def passes(self) -> int:
        return self.layer.groups * ceil_div(self.layer.target_channels, self.columns)

    @cached_property
    def used_points(self) -> tuple[int, ...]:
        w = self.axes[2]
        return tuple(sorted({i * w.step + offset - min(w.offset) for i in range(self.run) for offset in w.offset}))

    @cached_property
    def lines(self) -> Lines:
        w = self.axes[2]
        points = (self.room - self.advance + self.run - 1) * w.step + w.span + 1
        return Lines(8 * self.steps, points, self.advance * w.step, self.layer.itemsize == 4)

    def _stages(self, taps: float) -> int:
        return math.ceil(taps * self.layer.source_channels * self.layer.itemsize / (32 * self.steps))

    @cached_property
    def most_stages(self) -> int:
        return self._stages(max(self.axes[0].count) * max(self.axes[1].count))

    @property
    def slots_h(self) -> int:
        return 1 if self.rows_apart else len(self.axes[1].slots)

    @property
    def sums(self) -> int:
        pooled = self.outputs * bool(self.layer.fusion.pool)
        return (self.run * self.slots_h * len(self.axes[2].slots) + pooled) * self.columns // 2

    @cached_property
    def products(self) -> Products:
        total = self.steps * self.run * self.axes[2].window.size
        return Products(self.steps * len(self.used_points), total, self.columns, 2 if self.sums > 64 else 4)

    @property
    def weight_vectors(self) -> int:
        return self.steps * self.axes[2].window.size * 2 * self.columns

    @property
    def packed_vectors(self) -> int:
        return self.passes * self.axes[0].phases * self.axes[1].phases * self.most_stages * self.weight_vectors

    @cached_property
    def store(self) -> int:
        target, itemsize = self.layer.stored, self.layer.itemsize
        multiples = self.outputs, target.size[W], target.alignment // itemsize
        return 1 if self.target_last else widest_vector(itemsize, *multiples)

    def _held_bytes(self, channels: int) -> int:
        """Counts the bytes that an item's stretches take in the buffer, if they have that many channels."""
        values = 64 * self.consumers * self.outputs * self.phases_h * channels
        return round_up(values * self.layer.itemsize, 16) + 32 * self.stretches - 16

    @cached_property
    def channel_pitch(self) -> int:
        """Channels lie 16 bytes past a multiple of 64 apart, so that a warp's lanes store into different banks."""
        return 0 if self.target_last else (round_up(self._held_bytes(1) - 16, 64) + 16) // self.layer.itemsize

    @cached_property
    def buffer_bytes(self) -> int:
        apart = self.held_channels * self.channel_pitch * self.layer.itemsize
        return (apart or self._held_bytes(self.layer.target_channels)) * self.layer.fusion.stores

    @cached_property
    def ring(self) -> Ring[Lines]:
        machine = self.layer.machine
        if not self.senders:
            machine = machine._replace(shared_bytes=min(machine.shared_bytes, MOST_SHARED_BYTES))
        registers = self.sums + 8 * self.products.batch + RESERVED_REGISTERS
        other_bytes = self.buffer_bytes + (32 * self.slices if self.senders else 16)
        return Ring(machine, (self.lines,), self.weight_vectors, self.consumers, registers, other_bytes, self.senders)

    @cached_property
    def line_threads(self) -> int:
        """Counts the loaders that share a line. It is 0 if a whole team is too few."""
        counts = (n for n in (32, 64, 128, 256) if n <= self.ring.team_threads)
        return next((n for n in counts if n * MOST_TURNS >= self.lines.points), 0)

    @cached_property
    def held_lines(self) -> int:
        """Counts the lines of words whose loads a thread has under way together."""
        own, turns = self.lines.number * self.line_threads // self.ring.team_threads, self._turns
        most = 2 if self.lines.asynchronous else max((self.ring.loader_registers - 36) // (2 * turns) - 1, 1)
        return next(n for n in range(most, 0, -1) if own % n == 0)

    @property
    def _turns(self) -> int:
        return ceil_div(self.lines.points, self.line_threads)

    @property
    def channel_partials(self) -> int:
        return column_blocks(self.layer, self.columns)

    @property
    def fuses(self) -> bool:
        """The kernel looks for cells outside the output only if the pool has padding."""
        fusion = self.layer.fusion
        checked = any(window.before for window in fusion.pool) or not any(window.overhangs for window in fusion.pool)
        return holds_enough(self.layer, self.columns) and checked and not fusion.prologue

    @property
    def partials(self) -> int:
        return self.layer.stored.size[D] * self.tiles * self.items_h * 4 * self.consumers

    def fits(self) -> bool:
        unrolled = self.products.total * self.products.pieces * self.slots_h
        if unrolled > MOST_PRODUCTS or not self.ring.fits:
            return False
        return min(self.line_threads, *self._cut) > 0 and max(2 * self.items, self.packed_vectors) < INT32_LIMIT

    def _summing(self, r: Rates) -> float:
        """Estimates an item's products."""
        (d, h, _), layer, products, lines = self.axes, self.layer, self.products, self.lines
        stages = sum(self._stages(taps * count) for taps in d.count for count in h.count) / d.phases
        stages *= d.reaching_share * self.phases_h / h.phases
        loads = lines.number * ceil_div(lines.points, 32) * 4 / layer.itemsize  # By whole warps.
        spread = min(layer.source.stride[W], 128 // layer.itemsize) if layer.source.size[W] > 1 else 1
        reads = products.fragments * 16 * max(math.gcd(lines.gap, 32) / 4, 1) + products.total * self.columns / 4
        tensor = products.tensor_clocks(r)
        alone = max(tensor, ceil_div(products.fragments, products.batch) * r.batch)
        alone += r.sender_stage if self.senders else r.stage
        shared = self.consumers * reads * r.wavefront + loads * spread * r.copied + self.weight_vectors / 8
        issue = (loads * r.load + lines.number * r.line) / self.ring.loaders
        trips = lines.number * self.line_threads / self.ring.team_threads / self.held_lines * (not lines.asynchronous)
        sectors = self.weight_vectors / 2 * r.weight_sector + loads * spread * layer.itemsize * r.sector_read
        multiplying = norm(self.consumers * tensor, shared, alone)
        loading = norm(sectors, issue + trips * r.latency / self.ring.teams)
        lap = (r.sender_ring if self.senders else r.ring) * (multiplying + loading + r.latency)
        stage = norm(multiplying, loading, lap / self.ring.stages)
        return self.sweeps * (stages * stage + (r.sender_item if self.senders else r.item))

    @property
    def _values(self) -> int:
        return 64 * self.consumers * self.outputs * self.phases_h * self.columns

    @property
    def _copies(self) -> float:
        """Counts the bulk copies of an average item."""
        return (1 + (self.items_h > 1) * self.room / self._cut[0]) * (1 if self.target_last else self.columns)

    def _depositing(self, r: Rates) -> float:
        conflicts = min(max(self.outputs / self.store * self.layer.itemsize / 4, 1), 8)
        return self._values / 32 / self.store * (r.deposit + r.conflict * conflicts)

    def sender_keeps_up(self, r: Rates) -> bool:
        """Compares the time that a sender takes to start an item's copies with the consumers' time for the item."""
        return self._copies * r.sender_stretch <= MOST_SENDER_LAG * (self._summing(r) + self._depositing(r))

    def clocks(self, r: Rates) -> float:
        layer, item = self.layer, self._summing(r)
        if layer.fusion.stores:
            with_stores = self._with_sender if self.senders else self._without_sender
            item = with_stores(item, self._depositing(r), self._values * layer.itemsize / 32, self._copies, r)
        busy = ceil_div(self.items, layer.machine.multiprocessors) * item
        return norm(busy, self.ring.dram_clocks(layer.nbytes, r)) + r.block

    def _without_sender(self, summing: float, depositing: float, sectors: float, stretches: float, r: Rates) -> float:
        """Estimates a whole item. Only its last round leaves while the next item is summed."""
        rounds = self.columns // self.held_channels
        sending = sectors / rounds * r.sector_written
        return norm(summing + stretches * r.stretch, sending) + depositing + rounds * r.round + (rounds - 1) * sending

    def _with_sender(self, summing: float, depositing: float, sectors: float, stretches: float, r: Rates) -> float:
        """Estimates a whole item. The consumers wait for the sender until the rest of it fits into the buffer."""
        fillings = self.columns // self.held_channels
        sending = norm(sectors * r.sender_sector, stretches * r.sender_stretch)
        sending += fillings * self.slices * r.sender_round
        waiting = sending * (1 - 1 / fillings)
        filling = norm(depositing, waiting) if self.slices > 1 else depositing + waiting
        return norm(summing + filling, sending + depositing * (self.slices == 1))

    def plan(self) -> Plan:
        layer, lines = self.layer, self.lines
        rows: Constants = {"kThreads": self.line_threads, "kHeld": self.held_lines, "skew": lines.skew}
        constants: Constants = {
            **{name: axis.constants() for name, axis in zip("DHW", self.axes, strict=True)},
            **self.ring.constants(self.products),
            "Rows": {**constants_of(lines, "points pitch asynchronous"), "kIsUnrounded": lines.asynchronous, **rows},
            **constants_of(layer, "source_channels target_channels"),
            **constants_of(self, "run advance outputs steps most_stages rows_apart target_last"),
            "kPools": bool(layer.fusion.pool),
            **constants_of(self, "senders slices store stretches held_channels channel_pitch buffer_bytes"),
            "kUsedPoints": len(self.used_points),
            "used_point": self.used_points,
        }
        blocks = min(self.items, layer.machine.multiprocessors)
        # A block steps through the items by the size of the grid, and must meet the phases of every length.
        while len(set(self.axes[1].count)) > 1 and math.gcd(blocks, self.items_h) > 1:
            blocks -= 1
        settings = Settings(Extent(*layer.weight.stride), layer.groups, *self._cut, self.tiles, blocks)
        return Plan.of(layer, "kernels/dense/flat/gemm.cu", constants, settings, 16 * self.packed_vectors)


def _fits_int32(layer: Layer) -> bool:
    """Positions and offsets within a plane, its margins and the overhang of its last tile included, take 32 bits."""
    depth, rows, points = (w.extent + 2 * (w.before + w.span + 2 * w.stride) for w in layer.windows)
    overhang = 1024 * layer.windows[2].stride
    rows += overhang // layer.windows[2].out_extent * layer.windows[1].stride
    rows += sum(pool.stride * (rows + 1024) for pool in layer.fusion.pool[1:2])
    offsets = rows * layer.source.stride[H] + 2 * points * layer.source.stride[W]
    return max(4 * depth, 4 * rows, 2 * rows * points, 2 * offsets, layer.weight.elements) < INT32_LIMIT


def _takes(layer: Layer) -> bool:
    dense = layer.role != "weight" and layer.tensor_cores and not layer.depthwise
    # Other families store channels last as quickly, where its channels fill whole vectors, but none of them pools.
    stored, wanted = (
        layer.stored,
        layer.fusion.pool or layer.target_channels * layer.itemsize % 16,
    )
    last = stored.is_dense(True) and layer.groups == 1 and bool(wanted)
    return dense and layer.machine.has_wgmma and (last or stored.is_dense(False))


def copy(layer: Layer, of_source: bool) -> Copy | None:
    """Adjacent loaders take adjacent points, which is slow in channels last."""
    return Copy.dense(layer, layer.source, False) if _takes(layer) and layer.source.stride[W] > 1 else None


def _advances(w: Axis, pool: Window) -> list[int]:
    """A run starts where a window of the pool does, and at the first phase."""
    least = math.lcm(pool.stride, w.phases) // w.phases
    return [least * n for n in (1, 2, 4) if n == 1 or least * n <= 4]


def _tilings(layer: Layer, axes: tuple[Axis, ...], crews: Iterable[int], senders: int) -> Iterator[Tiling]:
    widths = sorted({n for widest in column_choices(layer.target_channels) for n in (8, 16, 32, widest) if n <= widest})
    pool, h = layer.fusion.pool, axes[1]
    aparts = [True] if isinstance(h, SweptAxis) or (pool and h.phases > 1) else [False, True][: h.phases]
    advances = _advances(axes[2], pool[2] if pool else Window())
    for consumers, advance, apart in itertools.product(crews, advances, aparts):
        kinds = (Tiling(layer, axes, consumers, advance, columns, 1, columns, apart, senders) for columns in widths)
        usable = (kind for kind in kinds if kind.columns >= layer.target_channels or not kind.target_last)
        for kind in [kind for kind in usable if kind.sums <= MOST_SUMS[consumers]][-2:]:
            parts = (1,) if kind.target_last or not layer.fusion.stores else (1, 2, 4, kind.columns // 8)
            held = [n for n in dict.fromkeys(kind.columns // part for part in parts) if n and n % 8 == 0]
            yield from (replace(kind, steps=steps, held_channels=n) for steps in (1, 2, 3, 4, 6) for n in held)


def tilings(layer: Layer, recipe: Recipe = ()) -> list[Tiling]:
    """A sender is quicker wherever it keeps up. It leaves one loader, which suffices only for asynchronous copies.

    A chain gives it time that the estimates leave out, so with one it is always offered.
    """
    if not (_takes(layer) and _fits_int32(layer) and (axes := axes_of(layer))):
        return []
    if any(window.dilation > 1 for window in layer.fusion.pool):
        return []
    if any(axis.window.size > MOST_TAPS or axis.phases > MOST_PHASES for axis in axes):
        return []
    if recipe:
        return [each for each in _tilings(layer, axes, recipe[:1], recipe[1]) if each.recipe == recipe and each.fits()]
    may_send = layer.itemsize == 4 and layer.fusion.stores
    sending = list(filter(Tiling.fits, _tilings(layer, axes, [2], 1))) if may_send else []
    best = min((each for each in sending if each.fuses), key=lambda each: each.clocks(each.rates), default=None)
    if best and best.sender_keeps_up(best.rates):
        return sending
    return [*filter(Tiling.fits, _tilings(layer, axes, MOST_SUMS, 0)), *sending * bool(layer.fusion.source)]
