"""Estimates the time of a tiling of gemm.cu. ring.py has that of one stage, and trays.py that of a tray."""

import math
from typing import TYPE_CHECKING

from solutions.geometry import Machine, ceil_div
from solutions.kernels.dense.packing import split_sectors
from solutions.kernels.dense.staged import pools
from solutions.kernels.dense.staged.tile import row_overhead
from solutions.runtime import Rates, norm

if TYPE_CHECKING:
    from solutions.kernels.dense.staged.gemm import Tiling

OPERAND_VALUES = 24  # That a consumer must have room for, to hide the latency of a chain's loads.


def clusters(machine: Machine, blocks: int) -> int:
    """Counts those that run at once. Each lies within one GPC, where larger ones leave multiprocessors over."""
    return max((machine.multiprocessors if blocks == 2 else machine.multiprocessors * 10 // 11) // blocks, 1)


def _turns(t: "Tiling") -> float:
    """Counts the items of the busiest multiprocessor."""
    if t.splits > 1:
        return ceil_div(t.items, clusters(t.layer.machine, t.splits))
    sms = t.blocks if t.persists else t.layer.machine.multiprocessors
    return t.items / sms + 0.5 if t.reaching_share < 1 and t.items > sms else ceil_div(t.items, sms)


def rough_clocks(t: "Tiling") -> float:
    """It needs no tile. The target counts only where an item is short."""
    sides = [t.layer.source, *[t.layer.target] * (t.stages <= 16)]
    loaded = t.points * t.chunks * row_overhead(t.cuts, *sides)
    return _turns(t) * t.stages * t.reaching_share * t.products.rough_stage_clocks(t.consumers, loaded, t.rates)


def _store_clocks(t: "Tiling", r: Rates) -> float:
    itemsize, w = t.layer.itemsize, t.cuts[2]
    stores = t.consumers * 4 * t.run * t.columns / 2 / t.store / math.prod(t.pool)
    sectors: float
    if t.pool_vectors:
        stores *= pools.turns(t.cuts, t.consumers) / (2 * t.run)
    if t.target_last and not t.relay_words:
        sectors, ragged = 8 * ceil_div(4 * t.store * itemsize, 32), t.store * itemsize < 8
    elif t.target_last:
        return stores * (r.relayed + itemsize * r.sector_written + 2 * r.ragged_written)
    elif t.pool_vectors:
        sectors, ragged = 4 * (itemsize / 4 + 1), True
    elif t.relay_words:
        cells = min(16 * t.run, 32)
        pieces = 32 / cells * (1 + cells / w.cells)
        return stores * (r.relayed + itemsize * w.taps.lattice * r.sector_written + 2 * pieces * r.ragged_written)
    else:
        runs, gap = (
            min(w.cells // t.tile.run[1], 8),
            t.tile.run[1] // t.pool[1] * w.taps.lattice * itemsize,
        )
        aligned = w.cells // t.pool[1] * itemsize % 32 == 0 and t.layer.stored.size[4] * itemsize % 32 == 0
        sectors = 32 / runs * min(runs * gap / 32 + 0.75 * (not aligned), runs)
        ragged = not aligned or t.store * itemsize < gap or runs * gap < 32
    return stores * (r.output + sectors * (r.sector_written + r.ragged_written * ragged))


def _finishing_clocks(t: "Tiling", r: Rates) -> float:
    """Without a tray. A consumer with no registers to spare has few of a chain's loads under way at a time."""
    fusion, itemsize = t.layer.fusion, t.layer.itemsize
    others = fusion.other_bytes / (t.layer.stored.elements * itemsize)
    cramped = t.ring.consumer_registers - t.ring.needed_registers < OPERAND_VALUES * itemsize / 4
    storing = _store_clocks(t, r) * (fusion.stores + others + fusion.sample_operands * t.spans_samples)
    waiting = cramped * others * t.run * t.columns * itemsize / 8 * r.cramped_word
    if not t.is_last:
        return storing + waiting
    chain = fusion.instructions * t.run * t.columns * t.consumers * r.chain_value
    operands = t.columns * r.chain_column * bool(fusion.instructions) + others * t.run * t.columns * r.chain_stream
    return storing * r.last_store + waiting * r.last_cramped + chain + operands


def _with_trays(t: "Tiling", item: float, r: Rates) -> tuple[float, float]:
    """Adds the trays to an item's clocks. Also returns those that a crew goes on for after the last products."""
    fusion, sums = t.layer.fusion, t.run * t.columns * t.consumers * t.layer.itemsize
    tray = t.tray.clocks(r) + r.tray_totals * bool(fusion.partial_words and not t.persists)
    if t.apart:
        tray = tray if fusion.partial_words else tray * r.plain_tray + r.plain_tray_start
        crowding = 2 * tray * (r.tray_crowding if fusion.partial_words else r.plain_crowding) * bool(fusion.streams)
        return norm(item + sums * r.tray_filling + crowding, 2 * tray), 2 * tray
    moving = 64 * sums * (fusion.stores + fusion.streams) / r.tray_bytes
    return item + sums * r.tray_filling + norm(tray * (1 + r.tray_sharing * (t.consumers - 1)), moving), 0


def _memory_clocks(t: "Tiling", r: Rates) -> float:
    """In channels last, a tile of a few cells from each of many rows moves its bytes more slowly."""
    w = t.cuts[2]
    adjacent = w.cells * (t.cuts[1].cells if w.tiles == 1 else 1)
    return t.ring.dram_clocks(t.layer.nbytes, r) * (1 + t.is_last * (r.scattered / adjacent + r.slab / t.chunks))


def clocks(t: "Tiling", r: Rates) -> float:
    w, layer = t.cuts[2], t.layer
    stage = t.ring.stage_clocks(t.products, r, min(t.chunks, 8) * t.maps_filters)
    stage += t.is_last * t.products.narrow * t.products.total / t.run * r.narrow_wait
    item, tail = t.stages * t.reaching_share * ceil_div(t.tile.slabs, t.splits) / t.tile.slabs * stage + r.item, 0.0
    if t.splits > 1:
        item += r.cluster + t.consumers * t.run * t.columns * r.cluster_sum
    if t.crew:
        item, tail = _with_trays(t, item, r)
    else:
        item += _finishing_clocks(t, r)
    if t.pool_vectors:
        item += pools.block_clocks(t.cuts, t.consumers, t.run, t.columns, r)
    splitting = split_sectors(layer, layer.stored.size[4]) * (w.tiles > 1)
    splitting *= r.split_sector + r.split_row * 32 / (w.outputs // t.pool[1] * layer.itemsize)
    packing = t.is_last * layer.weight.elements * layer.itemsize * r.packed_byte if t.packs else -r.packing
    work = norm(_turns(t) * item + stage, _memory_clocks(t, r))
    return max(work, splitting) + r.block + packing + tail
