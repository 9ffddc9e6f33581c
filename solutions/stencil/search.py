"""Lists the ways in which a stencil can run, and takes the one with the least estimated time."""

import itertools
import math
from collections.abc import Iterator

from solutions.kernel import INT32_LIMIT, ceil_div
from solutions.stencil import cost
from solutions.stencil.geometry import C, D, H, Stencil, W
from solutions.stencil.patch import Row
from solutions.stencil.sweep import Sweep
from solutions.stencil.tiling import Tiling, Walk

MOST_REGISTERS = 256
MOST_HELD_WEIGHTS = 128
MOST_UNROLLED = 5000  # Products, or places in a window. More would overflow the instruction cache and slow the build.
MOST_STRIDE = 16
MOST_UNBROKEN_TAPS = 400  # With no branch between more, ptxas reads weights far ahead and spills them.
LEAST_SKIPPED = 48  # Products under one branch.
SCRATCH_SHARE = 0.05  # Of the input, for the parts of the weights' gradient.
DEPTHS = ((0, 0), (1, 0), (2, 0), (0, 2), (1, 2))  # Steps by which loads, and prefetches into L2, run ahead.
THREADS = 128


def _fits_int32(stencil: Stencil) -> bool:
    """Positions, and the offsets within a row of a patch, are held in 32 bits."""
    margins = [w.before + 64 * (w.stride + w.dilation) + w.size * w.dilation for w in stencil.windows]
    positions = [margin + window.extent for margin, window in zip(margins, stencil.windows, strict=True)]
    offsets = [margins[2] * side.stride[W] for side in (stencil.source, stencil.target) if side.size[W] > 1]
    return max(*positions, *offsets, *stencil.target.size, stencil.filters * (stencil.taps + 1)) < INT32_LIMIT


def _sweeps(stencil: Stencil, axis: int, tiles: tuple[int, ...]) -> Iterator[Sweep]:
    window = stencil.windows[axis - D]
    sizes = {window.size}
    if stencil.role == "weight" and axis != W and stencil.taps > 32:
        sizes |= {ceil_div(window.size, ceil_div(window.size, most)) for most in (1, 2, 4)}
    for size in sorted(sizes):
        for tile in tiles:
            cell = window.stride if stencil.transposed and axis != D else 1
            sweep = Sweep(window, stencil.transposed, tile * cell, size, axis != W or stencil.channels_last)
            yield sweep
            if sweep.tiles <= sweep.lattice:
                break


def _filters(stencil: Stencil) -> list[int]:
    """How many a thread may own. The input's gradient sums all of a channel's."""
    multiplier = stencil.multiplier
    whole = [
        multiplier * n for n in (1, 2, 4, 8) if n == 1 or (stencil.channels_last and n * stencil.dtype.itemsize <= 16)
    ]
    shares = [] if stencil.transposed else [n for n in (1, 2, 4) if n < multiplier and multiplier % n == 0]
    return [n for n in shares + whole if stencil.filters % n == 0 and n <= 32]


def _blocks(stencil: Stencil, filters: int) -> list[tuple[int, int]]:
    """Lanes and spots."""
    if not stencil.channels_last:
        return [(1, THREADS)]
    groups = stencil.filters // filters
    blocks = []
    for most in (8, 16, 32):
        lanes = ceil_div(groups, ceil_div(groups, most))
        blocks += [(n, THREADS // n) for n in (lanes, min(most, groups))]
    return list(dict.fromkeys(blocks))


def _row(stencil: Stencil, w: Sweep, filters: int, is_target: bool) -> Row:
    layout = stencil.target if is_target else stencil.source
    return Row(
        layout=layout,
        itemsize=stencil.dtype.itemsize,
        alignment=stencil.alignments[is_target],
        channels_last=stencil.channels_last,
        channels=max(filters * layout.size[C] // stencil.filters, 1),
        columns=tuple(range(w.tile)) if is_target else w.sources,
        corners=w.corners[is_target],
        lattice=w.lattice,
        stored=is_target and stencil.role != "weight",
    )


def _modes(stencil: Stencil, d: Sweep, h: Sweep, w: Sweep, filters: int) -> Iterator[tuple[bool, bool, int]]:
    """Whether the weights are in shared memory, whether taps are skipped, and how many planes are gathered."""
    taps, products = d.size * h.size * w.size * filters, len(h.reads) * len(w.reads) * filters
    skipping = [False] * (taps <= MOST_UNBROKEN_TAPS or stencil.pooling)
    skipping += [True] * (not stencil.pooling and (not skipping or (d.size >= 4 and products >= LEAST_SKIPPED)))
    may_share = stencil.role != "weight" and not stencil.pooling and taps > MOST_HELD_WEIGHTS // 2
    for shared, skips in itertools.product((False, True)[: 1 + may_share], skipping):
        yield shared, skips, 0
    if may_share and d.size >= 5 and d.window.stride == 1 and products >= LEAST_SKIPPED:
        yield from ((True, True, planes) for planes in (2, 4))


def _view_tilings(stencil: Stencil) -> Iterator[Tiling]:
    widths = (1, 2, 4, 7, 8) if stencil.channels_last else (1, 2, 4, 8)
    ds, hs = list(_sweeps(stencil, D, (1,))), list(_sweeps(stencil, H, (1, 2, 4, 7)))
    for w, filters in itertools.product(_sweeps(stencil, W, widths), _filters(stencil)):
        source, target = _row(stencil, w, filters, False), _row(stencil, w, filters, True)
        blocks = _blocks(stencil, filters)
        for d, h in itertools.product(ds, hs):
            places = d.step * math.prod(axis.sources[-1] - axis.sources[0] + 1 for axis in (h, w)) * filters
            for (shared, skips, gather), (ahead, prefetch) in itertools.product(
                _modes(stencil, d, h, w, filters), DEPTHS
            ):
                if ahead and shared and not gather:
                    continue  # ptxas would spill the weights of one step to make room for those of the next.
                for lanes, spots in blocks:
                    tiling = Tiling(
                        stencil, d, h, w, source, target, lanes, spots, ahead, prefetch, gather, shared, skips
                    )
                    work = (
                        d.slots * tiling.tile_values if stencil.pooling else (gather or d.size) * tiling.plane_products
                    )
                    if tiling.registers > MOST_REGISTERS or max(places, work) * (ahead + 1) > MOST_UNROLLED:
                        break
                    if tiling.blocks_per_sm:
                        yield tiling


def tilings(stencil: Stencil) -> Iterator[Tiling]:
    for view in stencil.views():
        if _fits_int32(view) and all(w.stride <= MOST_STRIDE and w.size <= MOST_REGISTERS for w in view.windows):
            yield from _view_tilings(view)


def part_bytes(stencil: Stencil) -> int:
    return stencil.filters * (stencil.taps + 1) * max(stencil.dtype.itemsize, 4)


def walks(tiling: Tiling) -> Iterator[Walk]:
    stencil, total = tiling.stencil, tiling.d.steps
    cuts = [ceil_div(total, pieces) for pieces in (1, 2, 3, 4, 6, 8, 16, 32)]
    for steps in (
        [tiling.gather] if tiling.gather else dict.fromkeys(cuts + [n for n in (64, 16, 4, 2) if n < cuts[-1]])
    ):
        columns = tiling.columns(steps)
        counts = [ceil_div(columns, tiling.spots)]
        if stencil.role == "weight":
            most = max(
                int(SCRATCH_SHARE * math.prod(stencil.source.size) * stencil.dtype.itemsize) // part_bytes(stencil), 1
            )
            least_rounds = ceil_div(counts[0], most)
            counts = list(dict.fromkeys(ceil_div(counts[0], least_rounds * n) for n in (1, 2, 4, 8, 32)))
        for parts in counts:
            walk = Walk(tiling, steps, parts)
            if max(2 * columns, walk.blocks) < INT32_LIMIT:
                yield walk


def best_walk(tiling: Tiling) -> tuple[float, Walk | None]:
    step = cost.step_of(tiling)
    return min(((cost.clocks(w, step), w) for w in walks(tiling)), key=lambda pair: pair[0], default=(math.inf, None))


def best(stencil: Stencil) -> Walk | None:
    bounded = [(cost.least_clocks(tiling, cost.step_of(tiling)), tiling) for tiling in tilings(stencil)]
    least, found = math.inf, None
    for bound, tiling in sorted(bounded, key=lambda pair: pair[0]):
        if bound >= least:
            break
        clocks, walk = best_walk(tiling)
        if clocks < least:
            least, found = clocks, walk
    return found
