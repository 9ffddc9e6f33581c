"""Plans the kernels of box.cuh: lists the tilings that fit, and estimates their times."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from solutions.kernel import INT32_LIMIT, Constants, Layout, Plan, ceil_div, widest_vector
from solutions.stencil.geometry import C, H, N, Stencil, W
from solutions.stencil.search import SCRATCH_SHARE, part_bytes
from solutions.windows import Window, window_settings

GRADIENTS = "depthwise/box_gradients.cu"
MOST_REGISTERS, MOST_WARPS = 200, 16
MOST_UNROLLED = 1800  # Products in one phase. More would overflow the instruction cache.
MOST_BAND_SUMS = 100  # Registers for the weight gradient.
MOST_WIDTH = 128
MOST_BOX_BYTES = 26 << 10  # Several blocks must share a multiprocessor.
LONGEST_SUM = 4096  # Products into one sum. Tensor cores truncate as they accumulate.


class Rates(NamedTuple):
    """In clocks of one multiprocessor. benchmarks/tune_tiles.py measures and fits them."""

    issue: float = 1.0
    piece: float = 14  # Instructions, as are the next two.
    slot: float = 28
    once: float = 157
    product: float = 2.37
    wavefront: float = 1.18
    copied: float = 3.13
    sector_read: float = 0.83
    dram: float = 1.7
    drift: float = 0.04  # For each doubling of the rounds, which scatter the blocks over memory.
    latency: float = 990
    unaligned: float = 100
    alone: float = 2.14
    block: float = 2500


RATES = Rates()


def span(window: Window) -> int:
    return (window.size - 1) * window.dilation


class Shape(NamedTuple):
    """A Tile of box_tile.cuh."""

    planes: int
    rows: int
    vectors: int
    strip_pitch: int
    plane_pitch: int
    copy: int
    size: int

    def constants(self) -> Constants:
        return {"k" + name.title().replace("_", ""): value for name, value in self._asdict().items()}


@dataclass(frozen=True)
class Layer:
    """A pass as the kernel sees it: the `source` goes into the halo, and with `gradients` x has the target's layout."""

    stencil: Stencil
    windows: tuple[Window, ...]
    source: Layout
    target: Layout
    alignments: tuple[int, ...]
    gradients: bool

    @cached_property
    def vector(self) -> int:
        return 16 // self.stencil.dtype.itemsize

    @property
    def banded(self) -> bool:
        return self.vector == 8

    @cached_property
    def extents(self) -> list[int]:
        """That the boxes cover. For the bias's gradient they must cover dy too."""
        return [max(w.out_extent, w.extent * self.gradients) for w in self.windows]

    def _copy(self, layout: Layout, alignment: int) -> int:
        strides = [stride for size, stride in zip(layout.size[:W], layout.stride, strict=False) if size > 1]
        return widest_vector(16 // self.vector, alignment * self.vector // 16, layout.size[W], *strides)

    @cached_property
    def own_copy(self) -> int:
        return self._copy(self.target, self.alignments[1])

    @cached_property
    def halo_copy(self) -> int:
        """A narrower copy can shift the halo so that a vector of targets reaches fewer vectors of it."""
        widest = self._copy(self.source, self.alignments[0])
        return min((widest, max(widest // 2, min(widest, self.vector // 2))), key=self._bands)

    def _bands(self, copy: int) -> int:
        return ceil_div(-self.windows[2].before % copy + span(self.windows[2]), self.vector) + 1

    @cached_property
    def bands(self) -> int:
        return self._bands(self.halo_copy)


class Work(NamedTuple):
    """Of a warp's task."""

    instructions: float
    products: float
    wavefronts: float


@dataclass(frozen=True)
class Tiling:
    layer: Layer
    planes: int
    rows: int
    vectors: int
    run: int
    wide: int
    own_rows: int
    warps: int
    rounds: int = 1  # Boxes for each block.

    @property
    def strips(self) -> int:
        return self.planes * self.rows // self.run

    @cached_property
    def shares(self) -> int:
        d, h, _ = self.layer.windows
        return d.size * ceil_div(h.size, self.own_rows)

    @cached_property
    def own(self) -> Shape:
        pitch = self.run * self.vectors | 1
        size = pitch * (ceil_div(self.strips, 16) * 16 if self.layer.banded and self.layer.gradients else self.strips)
        return Shape(
            self.planes, self.rows, self.vectors, pitch, self.rows // self.run * pitch, self.layer.own_copy, size
        )

    @cached_property
    def halo(self) -> Shape:
        d, h, _ = self.layer.windows
        planes, rows, vectors = self.planes + span(d), self.rows + span(h), self.vectors + self.layer.bands - 1
        pitch = self.run * vectors | 1
        plane = rows // self.run * pitch + rows % self.run * vectors
        plane += (self.rows // self.run * pitch - plane) % 8  # A plane's first strip follows the last one's banks.
        spare = -h.size % self.own_rows * h.dilation * (vectors + 1)  # For the last share's missing taps.
        return Shape(planes, rows, vectors, pitch, plane, self.layer.halo_copy, planes * plane + spare)

    @cached_property
    def table_words(self) -> int:
        d, h, w = self.layer.windows
        return d.size * h.size * (8 * (self.layer.bands + 1) if self.layer.banded else ceil_div(w.size, 4) * 4)

    @cached_property
    def shared_vectors(self) -> int:
        finishing = self.own_rows * self.layer.windows[2].size + 1 + 144 * ceil_div(self.layer.bands, 2)
        return max(self.halo.size + self.own.size + self.table_words // 4, ceil_div(self.warps * finishing, 4))

    @cached_property
    def registers(self) -> int:
        layer, (_, h, w) = self.layer, self.layer.windows
        taps = min(self.run + 1, h.size) * (layer.bands if layer.banded else w.size)
        sums = self.own_rows * (4 * ceil_div(layer.bands, 2) if layer.banded else w.size) * layer.gradients
        window = (self.wide + layer.bands) * (4 if layer.banded else 6)
        return ceil_div(4 * self.run * self.wide + taps + sums + window + 28, 8) * 8

    @cached_property
    def blocks_per_sm(self) -> int:
        warps = 4 * min(512 // self.registers, 8)
        return min(warps // self.warps, self.layer.stencil.machine.blocks_fitting(16 * self.shared_vectors))

    @cached_property
    def boxes(self) -> list[int]:
        sizes = self.planes, self.rows, self.vectors * self.layer.vector
        return list(map(ceil_div, self.layer.extents, sizes))

    @property
    def box_count(self) -> int:
        return self.layer.source.size[N] * math.prod(self.boxes)

    @property
    def parts(self) -> int:
        return ceil_div(self.box_count, self.rounds)

    @cached_property
    def tasks(self) -> int:
        """Of whole warps."""
        across = self.vectors // self.wide
        return ceil_div(self.strips, 16) * across if self.layer.banded else ceil_div(self.strips * across, 32)

    def work(self, tap_rows: int) -> Work:
        """For one plane of taps."""
        layer, h, tile = self.layer, self.layer.windows[1], self.run * self.wide
        loads = (self.run + (tap_rows - 1) * min(h.dilation, self.run)) * (self.wide + layer.bands - 1)
        if layer.banded:
            products = tap_rows * tile * ceil_div(layer.bands, 2)
            return Work(
                products + 2.5 * loads + tap_rows * layer.bands + 20, products, 2 * loads + tap_rows * layer.bands
            )
        return Work(
            tap_rows * tile * 4 * layer.windows[2].size + loads + 2 * tap_rows + 20, 0, 4 * loads + 2 * tap_rows
        )

    def _phases(self) -> Iterator[tuple[int, Work]]:
        """How many warps share each phase of a box, and the work of each task."""
        d, h, _ = self.layer.windows
        tile, each = self.run * self.wide, self.work(h.size)
        yield self.warps, Work(d.size * each[0] + 6 * tile, d.size * each[1], d.size * each[2] + tile * 3)
        if self.layer.gradients:
            each = self.work(self.own_rows)
            yield from [(self.warps // self.shares, Work(each[0] + tile, each[1], each[2] + tile * 3))] * self.shares

    def clocks(self, r: Rates = RATES) -> float:
        """A rough time, in clocks of the busiest multiprocessor."""
        layer, sms = self.layer, self.layer.stencil.machine.multiprocessors
        shapes = [self.halo, *[self.own] * (1 + layer.gradients)]
        slots = [(s, ceil_div(s.rows * s.vectors * layer.vector // s.copy, 32)) for s in shapes]
        pieces = sum(s.planes * count for s, count in slots)
        moving = sum(count * (r.slot + r.piece * s.planes) for s, count in slots)
        phases = list(self._phases())
        instructions, products, wavefronts = (self.tasks * sum(work[i] for _, work in phases) for i in range(3))
        serial = moving / self.warps + sum(
            ceil_div(self.tasks, warps) * (work.instructions + 2 * work.products) for warps, work in phases[:2]
        )
        serial += (
            r.unaligned * sum(s.planes * count for s, count in slots[:-1] if s.copy * 4 < layer.vector) / self.warps / 4
        )
        once = r.once * self.warps + self.table_words * layer.banded
        once += 5 * self.warps * self.own_rows * layer.windows[2].size * layer.gradients
        stored = sum(s.planes * s.rows * s.vectors for s in shapes)
        nbytes = (
            (math.prod(layer.source.size) + math.prod(layer.target.size) * (1 + layer.gradients)) * 16 / layer.vector
        )
        blocks = ceil_div(self.parts * layer.source.size[C], sms)
        boxes = blocks * self.box_count / self.parts
        alone = r.block + r.alone * once / self.warps + self.rounds * (r.latency + r.alone * serial)
        limits = (
            (boxes * (instructions + moving) + blocks * once) / 4 * r.issue,
            boxes * products * r.product,
            boxes * (wavefronts * r.wavefront + r.copied * (pieces + stored / 8) / 2),
            boxes * stored / 2 * r.sector_read,
            r.dram * nbytes / 32 / sms * (1 + r.drift * math.log2(self.rounds)),
            alone * (blocks / self.blocks_per_sm + 0.5),
        )
        return sum(limit**3 for limit in limits) ** (1 / 3)

    def with_rounds(self) -> Iterator["Tiling"]:
        stencil, least, most = self.layer.stencil, 1, self.box_count
        if self.layer.gradients:
            room = int(SCRATCH_SHARE * math.prod(stencil.source.size) * stencil.dtype.itemsize) // part_bytes(stencil)
            least = ceil_div(self.box_count, max(room, 1))
            most = LONGEST_SUM * self.warps // (self.shares * self.tasks * self.run * self.wide)
        for parts in dict.fromkeys(ceil_div(self.box_count, max(min(n, most), least)) for n in (1, 2, 4, 8, 16)):
            if 2 * parts * stencil.filters < INT32_LIMIT:
                yield replace(self, rounds=ceil_div(self.box_count, parts))

    def plan(self, bias: bool = False) -> Plan:
        """`bias` says whether its gradient is wanted."""
        layer, stencil = self.layer, self.layer.stencil
        constants: dict[str, int | Constants] = {
            axis: {"kSize": w.size, "kWhole": w.size, "kDilation": w.dilation, "kBefore": w.before, "kSpan": span(w)}
            for axis, w in zip("DHW", layer.windows, strict=True)
        }
        constants |= {
            "Own": self.own.constants(),
            "Halo": self.halo.constants(),
            "kMargin": ceil_div(layer.windows[2].before, layer.halo_copy) * layer.halo_copy,
            "kRun": self.run,
            "kWide": self.wide,
            "kOwnRows": self.own_rows,
            "kFlipped": stencil.role != "forward",
            "kThreads": 32 * self.warps,
            "kBlocksPerSm": self.blocks_per_sm,
            "kSharedVectors": self.shared_vectors,
        }
        settings = {**dict(zip("dhw", self.boxes, strict=True)), "parts": self.parts}
        layouts = stencil.source, stencil.target
        if not layer.gradients:
            return Plan("depthwise/box.cu", stencil.dtype, constants, settings, layouts=layouts)
        constants |= {"kWeights": True, "kBias": bias, "kHopper": stencil.machine.capability >= (9, 0)}
        settings |= window_settings(stencil.windows)
        return Plan(GRADIENTS, stencil.dtype, constants, settings, self.parts * part_bytes(stencil), layouts)


def _layer(stencil: Stencil) -> Layer | None:
    """The role "weight" stands for all the gradients at once."""
    if stencil.dtype == torch.float64 or not stencil.machine.has_mma or stencil.multiplier > 1:
        return None
    view = next(stencil.views())
    sides, alignments, windows = [view.source, view.target], view.alignments, view.windows
    plain = all(w.stride == 1 and w.before <= span(w) and w.extent + w.out_extent < INT32_LIMIT // 4 for w in windows)
    near = all(side.stride[W] == 1 and (side.size[H] + 4096) * side.stride[H] < INT32_LIMIT for side in sides)
    if not (plain and near and windows[2].size > 1) or max(map(span, windows)) > MOST_WIDTH:
        return None
    if view.role != "forward":
        windows = tuple(
            replace(w, before=span(w) - w.before, extent=w.out_extent, out_extent=w.extent) for w in windows
        )
    order = -1 if view.role == "weight" else 1
    source, target = sides[::order]
    return Layer(view, windows, source, target, alignments[::order], view.role == "weight")


def _even_cuts(extent: int, unit: int, limits: tuple[int, ...]) -> list[int]:
    """Multiples of `unit` that split the extent evenly into pieces of about each limit."""
    return sorted({ceil_div(ceil_div(extent, ceil_div(extent, limit)), unit) * unit for limit in limits})


def _own_rows(layer: Layer, run: int) -> int:
    size = layer.windows[1].size
    most = MOST_BAND_SUMS // (4 * ceil_div(layer.bands, 2) if layer.banded else layer.windows[2].size)
    return size if size <= most or not layer.gradients else max(most // run, 1) * run


def tilings(stencil: Stencil) -> Iterator[Tiling]:
    if not (layer := _layer(stencil)):
        return
    depth, height, width = layer.extents
    for run, wide in itertools.product((1, 2, 4, 7, 8), (1, 2, 3, 4, 7) if layer.banded else (1, 2)):
        first = Tiling(layer, 1, run, wide, run, wide, _own_rows(layer, run), 1)
        work = first.work(layer.windows[1].size)
        if first.registers > MOST_REGISTERS or max(work.instructions, work.products) > MOST_UNROLLED:
            continue
        unit = first.shares if layer.gradients else 1
        counts = sorted({ceil_div(warps, unit) * unit for warps in (2, 4, 7, 8)})
        for vectors, rows, planes in itertools.product(
            _even_cuts(ceil_div(width, layer.vector), wide, (MOST_WIDTH // layer.vector,)),
            _even_cuts(height, run, (16, 32, 64, 128)),
            _even_cuts(depth, 1, (1, 2, 3, 4, 8, 16, 32, 64)),
        ):
            size = 16 * planes * rows * vectors
            if size > MOST_BOX_BYTES or (size < MOST_BOX_BYTES // 8 and planes < min(depth, 33)):
                continue
            for warps in counts:
                tiling = Tiling(layer, planes, rows, vectors, run, wide, first.own_rows, warps)
                useful = warps <= MOST_WARPS and (warps == counts[0] or warps <= tiling.tasks * unit)
                if useful and tiling.blocks_per_sm and 2 * tiling.box_count < INT32_LIMIT:
                    yield tiling


def best_rounds(tiling: Tiling) -> Tiling | None:
    return min(tiling.with_rounds(), key=Tiling.clocks, default=None)


def best(stencil: Stencil) -> Tiling | None:
    return min(filter(None, map(best_rounds, tilings(stencil))), key=Tiling.clocks, default=None)
