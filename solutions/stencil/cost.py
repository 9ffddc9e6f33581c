"""Estimates the time of a stencil. Only the order of the estimates matters."""

import functools
import math
from typing import NamedTuple

from solutions.kernel import ceil_div
from solutions.stencil.patch import Row
from solutions.stencil.tiling import Tiling, Walk


class Rates(NamedTuple):
    load: float = 2.5
    row: float = 3
    store: float = 3
    step: float = 20
    setup: float = 150
    reduce: float = 6
    issue: float = 1.2
    line: float = 1.0
    l2_read: float = 1.0
    l2_write: float = 1.2
    dram: float = 2.0
    stretch: float = 30
    latency: float = 1100
    alone: float = 1.6
    block: float = 2000
    tail: float = 0.3


RATES = Rates()


class Step(NamedTuple):
    """What one warp does in one step of the march."""

    arithmetic: float
    loads: float
    rows: float
    stores: float
    lines: float
    sectors_read: float
    sectors_written: float
    stretch_bytes: float


def _touched(tiling: Tiling, row: Row, rows_between: int) -> tuple[float, float, float]:
    """The lines and the sectors that one access of a warp touches, and the bytes of one stretch of a row."""
    if tiling.stencil.channels_last:
        threads, pitch = tiling.lanes, max(row.channels * tiling.filters // max(tiling.filters, 1), 1) * row.itemsize
        if tiling.lanes == tiling.groups and row.corners.step == 1:
            threads *= tiling.w.tiles
    else:
        threads, pitch = tiling.w.tiles, row.corners.step * row.itemsize
        if rows_between == 1:
            threads *= tiling.h.tiles
    stretch = threads * pitch
    threads = min(threads, 32)
    misaligned = 0.0 if stretch % 32 == 0 and row.layout.stride[3] * row.itemsize % 32 == 0 else 0.7
    lines = 32 / threads * min(threads * pitch / 128 + (0.2 if stretch % 128 == 0 else 0.8), threads)
    return lines, 32 / threads * min(threads * pitch / 32 + misaligned, threads * max(pitch / 32, 1)), stretch


@functools.lru_cache(maxsize=4)
def step_of(t: Tiling) -> Step:
    stencil, d = t.stencil, t.d
    source_rows, target_rows = d.planes * len(t.h.sources), d.divide * t.h.tile
    if stencil.pooling:
        across = min(len(t.w.reads), len(t.w.sources) + 2 * t.w.tile) * len(t.h.sources)
        down = min(len(t.h.reads), len(t.h.sources) + 2 * t.h.tile) * t.w.tile
        arithmetic = d.planes * (across + down) * t.filters / 2 + d.size * t.tile_values
    else:
        arithmetic = d.size * t.plane_products + (d.slots - 1) * t.tile_values * (t.skips or stencil.role == "weight")
    if stencil.dtype.itemsize == 2:
        arithmetic += d.planes * t.window_values + d.divide * t.tile_values / 2
    arithmetic += t.loaded_words / 2
    weights = d.size * t.h.size * ceil_div(t.w.size * t.filters, 4) * t.shared_weights
    source_lines, source_sectors, stretch = _touched(t, t.source, t.h.tile * t.h.step // t.h.divide)
    target_lines, target_sectors, _ = _touched(t, t.target, t.h.tile)
    loads, stores = source_rows * t.source.count, target_rows * t.target.count
    lines = loads * source_lines + stores * target_lines + weights * ceil_div(min(t.lanes, 32), 8)
    # A block's threads share their halos through L1, as far as it reaches along w and then along h.
    across = min(t.spots, t.w.tiles) if t.w.lattice == 1 else 1
    down = max(min(t.spots // t.w.tiles, t.h.tiles) / t.h.lattice, 1)
    columns = t.w.tile * t.w.step / t.w.divide
    columns += max(len(t.w.sources) - columns, 0) / across * (across < t.w.tiles)
    rows = t.h.tile * t.h.step / t.h.divide
    rows += max(len(t.h.sources) - rows, 0) / down
    read = d.planes * rows * columns * t.source.channels * stencil.dtype.itemsize
    read *= (
        max(source_sectors * 32 / (32 * t.source.channels * stencil.dtype.itemsize), 1) if stencil.channels_last else 1
    )
    if stencil.role == "weight":
        read += target_rows * target_sectors * (t.w.tile if stencil.channels_last else 1)
        return Step(arithmetic, loads + stores, source_rows + target_rows, 0, lines, read, 0, stretch)
    written = stores * min(target_sectors, 32)
    return Step(arithmetic + weights, loads, source_rows + target_rows, stores, lines, read, written, stretch)


def clocks(walk: Walk, r: Rates = RATES) -> float:
    t = walk.tiling
    stencil, step, sms = t.stencil, step_of(t), t.stencil.machine.multiprocessors
    rounds = ceil_div(t.columns(walk.steps), t.spots * walk.parts)
    steps = rounds * (walk.steps + t.d.warm_up)
    full_steps = rounds * walk.steps if t.skips else steps
    each = r.load * step.loads + r.row * step.rows + r.store * step.stores + r.step
    once = rounds * r.setup + t.own_taps * (r.reduce if stencil.role == "weight" else 1.5) * (not stencil.pooling)
    instructions = full_steps * step.arithmetic + steps * each + once
    blocks = ceil_div(walk.blocks, sms)
    warps = blocks * ceil_div(t.threads, 32)
    nbytes = (math.prod(stencil.source.size) + math.prod(stencil.target.size)) * stencil.dtype.itemsize
    alone = r.block + r.alone * instructions + r.latency * (rounds + steps / (t.ahead + 1))
    limits = (
        r.issue * warps * instructions / 4,
        r.line * warps * steps * step.lines,
        warps * (r.l2_read * steps * step.sectors_read + r.l2_write * rounds * walk.steps * step.sectors_written),
        r.dram * nbytes / 32 / sms * (1 + r.stretch / step.stretch_bytes),
        alone * ceil_div(blocks, t.blocks_per_sm),
    )
    return sum(limit**3 for limit in limits) ** (1 / 3) + r.tail * alone
