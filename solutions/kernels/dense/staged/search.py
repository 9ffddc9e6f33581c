"""Lists the tilings of gemm.cu that are worth an estimate."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from solutions.geometry import Layer, ceil_div
from solutions.kernels.dense.merging import mergings
from solutions.kernels.dense.staged import estimate, pools, trays
from solutions.kernels.dense.staged.cuts import NO_POOL, Cut, Taps, cuts_of, groupings
from solutions.kernels.dense.staged.gemm import Tiling, as_gather
from solutions.kernels.dense.staged.ring import chunk_choices, column_choices, promising
from solutions.kernels.dense.staged.tile import staged_view
from solutions.kernels.dense.staged.trays import Crew
from solutions.runtime import Recipe

MOST_SUMS = {2: 128, 3: 96}  # Registers a thread, for each number of consumers.
RUNS = (1, False), *itertools.product((2, 4, 8), (False, True)), (3, True)  # Lengths, and whether they lie along h.
BRIEF = 30_000  # Clocks. In a quicker layer, the launch that packs the weights is a tenth of the time or more.
MOST_UNPACKED_COLUMNS = 64  # With more, the loaders take longer over the weights than that launch does.
SPLITS = 2, 4, 8


def _view(layer: Layer) -> Layer | None:
    """Takes a merged layer: a gather, or a scatter of stride 1, which is a gather through the reversed windows."""
    strided = layer.scatters and any(w.stride > 1 for w in layer.windows)
    return None if strided else staged_view(replace(layer, windows=as_gather(layer)))


def remade(layer: Layer, recipe: Recipe) -> Iterator[Tiling]:
    if not (view := _view(layer)):
        return
    merge, run, columns, chunks, consumers, down, direct, *rest = recipe
    grouping, pooled = tuple(Taps(*rest[first : first + 3]) for first in (0, 4, 8)), pools.in_block(layer) or NO_POOL
    if grouping in groupings(view.windows, pooled) and (view.source.stride[1] == 1 or not direct):
        cuts = tuple(map(Cut, view.windows, grouping, rest[3:12:4], pooled))
        own = run, columns, chunks, consumers, bool(down), bool(direct), bool(rest[12]), Crew(rest[13]), direct > 1
        found = (Tiling(each, cuts, *own, *rest[20:]) for each in mergings(view) if each.merge == merge)
        yield from (tiling for tiling in found if tiling.recipe == recipe and tiling.fits())


def _spreading_widths(layer: Layer) -> list[int]:
    """Lists the narrow tiles that spread a small layer over multiprocessors which wider ones would leave idle."""
    tiles = ceil_div(layer.target.elements // layer.target.size[1], 128) * layer.merged_groups
    widths = (n for n in (16, 32) if n < layer.target_channels)
    return [n for n in widths if tiles * ceil_div(layer.target_channels, n) <= layer.machine.multiprocessors]


def _is_brief(tiling: Tiling) -> bool:
    once = tiling.items <= tiling.layer.machine.multiprocessors
    return once and tiling.columns <= MOST_UNPACKED_COLUMNS and tiling.clocks(tiling.rates) < BRIEF


def _forms(tiling: Tiling) -> Iterator[Tiling]:
    """Yields the ways to bring a tiling's operands and to share its items."""
    for maps, packs, splits in itertools.product((False, True)[: 1 + tiling.direct], (True, False), (1, 2, 4, 8)):
        if splits == 1 or tiling.items <= estimate.clusters(tiling.layer.machine, splits):
            each = replace(tiling, maps=maps, packs=packs, splits=splits)
            if each.fits() and (packs or each.maps_filters or _is_brief(each)):
                yield each


def tilings(layer: Layer) -> Iterator[Tiling]:
    if not (view := _view(layer)):
        return
    windows = as_gather(layer)
    enters = bool(layer.fusion.prologue)
    may_copy = (False, True) if view.source.stride[1] == 1 and (layer.machine.has_wgmma or not enters) else (False,)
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
            alike = (
                Tiling(each, cuts, run, columns, n, consumers, down, direct, crew=crew, maps=direct and enters)
                for cuts, n in choices
            )
            for tiling in promising(alike, estimate.rough_clocks, Tiling.fits):
                yield from _forms(tiling)
