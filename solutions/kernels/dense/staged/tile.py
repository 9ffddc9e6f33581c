"""A Tile of tile.cuh: its layout in shared memory, the accesses that fill it, and what they cost."""

import functools
import itertools
import math
import statistics
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from solutions.geometry import INT32_LIMIT, Layer, Layout, PrologueCost, View, Window, ceil_div, even_share, round_up
from solutions.kernels.dense.staged.cuts import Cuts
from solutions.runtime import constants_of

MOST_HELD = 16  # Tasks, which are unrolled.
MOST_IN_PLACE = 32  # The same, for a prologue that runs in place.
MOST_SPAN, MOST_STEP = 256, 8  # Of a tensor map's box, along each axis.
OPERAND_INSTRUCTIONS = 2  # For each channel of a prologue's operand: its share of a load, and making it ready.


class Traffic(NamedTuple):
    """What it takes to fill one tile."""

    tasks: float  # Of whole warps, as are the accesses.
    loads: float
    stores: float
    lines: float
    sectors: float


def _fits_int32(windows: tuple[Window, ...], layout: Layout, itemsize: int) -> bool:
    """Offsets within a volume, the overhang of its tiles included, and the bytes between channels take 32 bits."""
    axes = zip(layout.size[2:], layout.stride[2:], windows, strict=True)
    reach = sum((n + abs(w.before) + w.size * w.dilation + w.stride) * step * (n > 1) for n, step, w in axes)
    return max(2 * reach, layout.stride[1] * itemsize * (layout.size[1] > 1)) < INT32_LIMIT


def _as_planes(side: Layout) -> Layout:
    (n, c, _, *extents), (stride_n, stride_c, _, *strides) = side.size, side.stride
    return side._replace(size=(1, c, n, *extents), stride=(0, stride_c, stride_n, *strides))


def staged_view(layer: Layer) -> Layer | None:
    """Returns the layer as the kernels see it, if they can. Images become one volume, so a tile can span several."""
    views, batch = [layer], layer.source.size[0]
    by_sample = layer.fusion.partial_words and not layer.fusion.joins_samples
    if layer.windows[0].is_identity and layer.windows[0].extent == 1 and not by_sample:
        windows = Window(extent=batch, out_extent=batch), *layer.windows[1:]
        source, target = _as_planes(layer.source), _as_planes(layer.target)
        fusion = layer.fusion._replace(pooled=layer.fusion.pooled and _as_planes(layer.fusion.pooled))
        view = View(batch_as_depth=True)
        views.insert(0, replace(layer, windows=windows, source=source, target=target, view=view, fusion=fusion))
    near = (v for v in views if all(_fits_int32(v.windows, side, v.itemsize) for side in (v.source, v.stored)))
    return next(near, None)


def row_overhead(cuts: Cuts, *sides: Layout) -> float:
    """In channels first, short rows and rows with gaps waste most of each line."""
    w = cuts[2]
    share = [side.stride[4] for side in sides].count(1) / len(sides)
    return ((1 + 32 / w.points) * w.step**0.5 / 1.5) ** share


@functools.cache
def _paddings(across: int, interleave: int, sub_pitch: int, pairs: bool) -> tuple[int, int]:
    """Finds the pitches of a row's interleaved parts and of the chunks, modulo 8, with the fewest bank conflicts."""

    def conflicts(pitches: tuple[int, int]) -> int:
        places = [(lane % across, lane // across * (1 + pairs)) for lane in range(8)]
        banks = Counter((c * pitches[1] + w % interleave * pitches[0] + w // interleave) % 8 for c, w in places)
        return max(banks.values())

    residues = (8 // across % 8, *range(8))
    return min(itertools.product(range(sub_pitch, sub_pitch + (4 if interleave > 1 else 1)), residues), key=conflicts)


@dataclass(frozen=True)
class Tile:
    """It holds the big side's points, or without `run` the small side's cells."""

    side: Layout
    itemsize: int
    channels: int  # In a group.
    pitch: int
    cuts: Cuts
    chunks: int
    direct: bool  # Whether whole vectors of channels skip the registers.
    run: tuple[int, ...] = ()  # Its cells along h and w.
    prologue: PrologueCost | None = None
    spans_samples: bool = False
    mapped: bool = False  # Whether a tensor map brings those vectors. A prologue then runs where they have landed.

    @property
    def chunk(self) -> int:
        return 16 // self.itemsize

    @property
    def slabs(self) -> int:
        return ceil_div(self.channels, self.chunks * self.chunk)

    @cached_property
    def extents(self) -> list[int]:
        return [cut.points if self.run else cut.cells for cut in self.cuts]

    @cached_property
    def steps(self) -> list[int]:
        return [cut.step if self.run else cut.taps.lattice for cut in self.cuts]

    @cached_property
    def vector(self) -> int:
        """Counts the channels in one load."""
        vector = self.side.vector(self.itemsize, self.pitch)
        return vector if vector * self.itemsize >= 4 else 1

    @cached_property
    def adjacent(self) -> bool:
        """Says whether adjacent threads take adjacent channels."""
        return (
            self.side.stride[1] == 1 and self.side.size[1] > 1 and (self.vector * self.itemsize >= 4 or self.chunks > 1)
        )

    @property
    def by_position(self) -> bool:
        """`wgmma` takes float32 only with the depth along its vectors."""
        return not self.run and self.itemsize == 4

    @cached_property
    def asynchronous(self) -> bool:
        return self.direct and self.adjacent and self.vector == self.chunk and not self.by_position

    @property
    def is_unrounded(self) -> bool:
        """Says whether the consumers must round its values to TF32."""
        return self.itemsize == 4 and self.asynchronous and not self.mapped

    @property
    def box(self) -> list[tuple[int, int]]:
        """Lists the count and the step along each axis of what one copy by a tensor map takes."""
        (planes, rows, _), (d, h, w) = self.extents, self.steps
        return [(planes, d if planes > 1 else 1), (rows, h if rows > 1 else 1), (self.pitches[1], self.interleave * w)]

    @cached_property
    def fits_map(self) -> bool:
        """A last slab that is not whole must end the tensor's channels, so that the map fills it with zeros."""
        ends = self.channels % (self.chunks * self.chunk) == 0 or self.side.size[1] == self.channels
        moves = all(stride > 0 for size, stride in zip(self.side.size, self.side.stride, strict=True) if size > 1)
        small = all(count * step <= MOST_SPAN and step <= MOST_STEP for count, step in self.box)
        return self.width > 1 and ends and moves and small

    @cached_property
    def pairs(self) -> bool:
        """Two 16-bit points make one load where every tile starts as far from a word's border."""
        size, stride, w = self.side.size, self.side.stride, self.cuts[2]
        moves = [w.advance * (w.window.stride if self.run else 1) * (w.tiles > 1), size[4], self.side.alignment // 2]
        moves += [w.group_step * w.window.dilation * (w.groups > 1)] * bool(self.run)
        moves += [step for n, step in zip(size[:4], stride, strict=False) if n > 1]
        in_a_row = stride[4] == self.steps[2] == w.taps.lattice == 1
        return self.itemsize == 2 and not self.adjacent and in_a_row and not any(move % 2 for move in moves)

    @property
    def skew(self) -> int:
        window, pool = self.cuts[2].window, self.cuts[2].pool
        return (window.before + pool.before * window.stride) % 2 if self.pairs and self.run else 0

    @property
    def across(self) -> int:
        return math.gcd(self.chunks, 8) if self.adjacent else 1

    @property
    def width(self) -> int:
        """Counts the chunks that lie side by side."""
        return self.across if self.asynchronous else 1

    @cached_property
    def own_chunks(self) -> int:
        most = 8 if self.asynchronous else 2 if self.itemsize == 2 and (self.vector == 1 or not self.adjacent) else 4
        return next(n for n in range(most, 0, -1) if self.chunks // self.across % n == 0)

    @cached_property
    def tasks(self) -> int:
        planes, rows, points = self.extents
        return self.chunks // self.own_chunks * planes * rows * ceil_div(points + self.skew, 1 + self.pairs)

    @cached_property
    def task_loads(self) -> int:
        loaded = self.own_chunks * self.chunk
        return ceil_div(min(loaded, self.channels), self.vector if self.adjacent else 1)

    @property
    def shares_operands(self) -> bool:
        """Says whether all of a thread's tasks lie in the same channels of the same sample."""
        return self.chunks == self.across * self.own_chunks and not self.spans_samples

    @property
    def operand_registers(self) -> int:
        """Counts what a loader keeps of the prologue's operands."""
        chunks = self.own_chunks if self.shares_operands and not self.mapped else 1
        return self.prologue.registers * chunks * self.chunk if self.prologue else 0

    @property
    def stash_planes(self) -> int:
        return self.extents[0] if self.spans_samples and self.prologue and self.prologue.by_sample else 1

    @property
    def stash_vectors(self) -> int:
        """Counts those that one chunk takes of the operands of a prologue in place, each of which may be float32."""
        return self.prologue.operands * 4 // self.itemsize if self.prologue and self.mapped else 0

    @property
    def stash_size(self) -> int:
        return round_up(self.stash_vectors * self.stash_planes * self.chunks, 8 * self.width)

    def entering_instructions(self, held: int) -> float:
        """Counts a prologue's instructions, of whole warps. One without operands is taken to be free."""
        if not self.prologue or not self.prologue.operands:
            return 0
        sharing = (1 + self.pairs) * (held if self.shares_operands else 1)
        reading = OPERAND_INSTRUCTIONS * self.prologue.operands / sharing
        converting = 1.5 * (self.itemsize == 2)
        return self.traffic.stores * self.chunk * (self.prologue.instructions + converting + reading)

    def held(self, threads: int, registers: int) -> int:
        """Counts the tasks whose loads a thread has under way together."""
        if self.mapped:  # The first warp starts the copies.
            return ceil_div(self.pitches[3], threads - 32)
        words = self.task_loads * ceil_div(self.vector * self.itemsize, 4)
        turns = ceil_div(self.tasks, threads)
        return even_share(turns, max(min((registers - self.operand_registers) // words, MOST_HELD), 1))

    @property
    def interleave(self) -> int:
        return self.run[1] * self.cuts[2].cell_pitch if self.run else 1

    @cached_property
    def pitches(self) -> tuple[int, ...]:
        """Returns the pitches, in vectors, of a row's parts, the rows, the planes and the chunks."""
        planes, rows, points = self.extents
        if self.by_position:
            return 0, points, rows * points, self.chunks * 4 + 1
        parts = ceil_div(points, self.interleave)
        if self.mapped:
            (_, h, w), (down, along) = self.cuts, self.run
            padded = _continuing(parts, h.cell_pitch * down, w.cells // along * (h.cells > down))
            row = padded if 4 * padded <= 5 * parts else parts  # The map copies the padding too.
            sub = round_up(planes * rows * row, 8)
            return sub, row, rows * row, self.interleave * sub * self.width
        sub, residue = _paddings(self.across, self.interleave, parts, self.pairs)
        sub = parts | (self.interleave > 1 and self.width < 8) if self.width > 1 else sub
        row, plane, chunk = points, rows * points, round_up(planes * rows * points, 16)
        if self.run:
            d, h, w = self.cuts
            across = w.cells // self.run[1]
            row = _continuing(self.interleave * sub, h.cell_pitch * self.run[0], across * (h.cells > self.run[0]))
            plane = _continuing(rows * row, d.cell_pitch, across * h.cells // self.run[0] * (d.cells > 1))
            chunk = planes * plane
        if self.width > 1:
            return sub, row, plane, round_up(chunk, 8) * self.width
        return sub, row, plane, chunk + ((residue if self.adjacent else 8 // min(self.chunks, 8)) - chunk) % 8

    @cached_property
    def size(self) -> int:
        count = ceil_div(math.prod(self.extents), 8) * 2 if self.by_position else self.chunks // self.width
        return round_up(count * self.pitches[3], 1 if self.mapped else 64)

    @cached_property
    def conflicts(self) -> float:
        """Counts the turns that the banks take for eight adjacent runs, which may lie in several rows of the tile."""
        (d, h, w), (_, row, plane, _) = self.cuts, self.pitches
        across, down = w.cells // self.run[1], h.cells // self.run[0]
        return _conflicts((d.cells, down, across), (plane * d.cell_pitch % 8, row * h.cell_pitch * self.run[0] % 8))

    @cached_property
    def traffic(self) -> Traffic:
        (planes, rows, points), tasks = self.extents, self.tasks / 32
        channels, loads = min(self.chunks * self.chunk, self.channels), tasks * self.task_loads
        gap = self.steps[2] * self.side.stride[4] * self.itemsize
        width, streams = (channels * self.itemsize, 1) if self.adjacent else (self.itemsize, channels)

        def touched(unit: int) -> float:
            ragged = 0.75 * (not self.adjacent or gap % unit != 0)
            return planes * rows * streams * min(points * gap / unit + ragged, points * ceil_div(width, unit))

        stores = tasks * self.own_chunks * (1 + self.pairs) * (not self.asynchronous or bool(self.prologue))
        return Traffic(tasks, loads, stores, max(touched(128), loads), touched(32))

    def constants(self, held: int) -> dict[str, int]:
        names = "kPlanes kRows kPoints kStepD kStepH kStepW kSubPitch kRowPitch kPlanePitch kChunkPitch"
        shape = dict(zip(names.split(), (*self.extents, *self.steps, *self.pitches), strict=True))
        shape |= constants_of(self, "channels pitch chunks interleave by_position size")
        loads = constants_of(self, "adjacent asynchronous is_unrounded pairs skew across own_chunks")
        return shape | loads | {"kLoad": self.vector if self.adjacent else 1, "kHeld": held}


# Tilings that differ in their columns or their chains have equal tiles, which take long to work out.
shared_tile = functools.lru_cache(maxsize=1 << 13)(Tile)


def _continuing(least: int, step: int, runs: int) -> int:
    """Pads a pitch so that `step` of them go on through the banks where `runs` adjacent runs left off."""
    fitting = (pitch for pitch in range(least, least + 8) if (pitch * step - runs) % 8 == 0)
    return next(fitting, least) if runs % 8 else least


@functools.lru_cache(maxsize=4096)
def _conflicts(counts: tuple[int, ...], pitches: tuple[int, ...]) -> float:
    banks = [(d * pitches[0] + h * pitches[1] + w) % 8 for d, h, w in itertools.product(*map(range, counts))]
    return statistics.fmean(max(Counter(banks[first : first + 8]).values()) for first in range(0, len(banks), 8))
