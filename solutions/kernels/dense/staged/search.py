"""Lists the tilings of gemm.cu that are worth an estimate."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from solutions.geometry import Layer, ceil_div
from solutions.kernels.dense.merging import mergings
from solutions.kernels.dense.staged import estimate, pools, trays
from solutions.kernels.dense.staged.cuts import NO_POOL, Cut, Taps, cuts_of, groupings
from solutions.kernels.dense.staged.gemm import Tiling, as_gather
from solutions.kernels.dense.staged.ring import WIDEST_PRODUCT, WIDTHS, chunk_choices, column_choices, promising
from solutions.kernels.dense.staged.tile import staged_view
from solutions.kernels.dense.staged.trays import Crew
from solutions.runtime import Recipe

MOST_SUMS = {2: 128, 3: 96}  # Registers a thread, for each number of consumers.
RUNS = (1, False), *itertools.product((2, 4, 8), (False, True)), (3, True)  # Lengths, and whether they lie along h.
BRIEF = 30_000  # Clocks. In a quicker layer, the launch that packs the weights is a tenth of the time or more.
MOST_UNPACKED_COLUMNS = 64  # With more, the loaders take longer over the weights than that launch does.
SPLITS = 2, 4, 8
MOST_SPLIT = 6  # Tilings of one kind that are also tried on clusters.


def _view(layer: Layer) -> Layer | None:
    """Takes a merged layer: a gather, or a scatter of stride 1, which is a gather through the reversed windows."""
    strided = layer.scatters and any(w.stride > 1 for w in layer.windows)
    return None if strided else staged_view(replace(layer, windows=as_gather(layer)))


def remade(layer: Layer, recipe: Recipe) -> Iterator[Tiling]:
    if not (view := _view(layer)):
        return
    merge, run, columns, chunks, consumers, down, direct, *rest, maps, splits = recipe
    grouping, pooled = tuple(Taps(*rest[first : first + 3]) for first in (0, 4, 8)), pools.in_block(layer) or NO_POOL
    if grouping in groupings(view.windows, pooled) and (view.source.stride[1] == 1 or not direct):
        cuts = tuple(map(Cut, view.windows, grouping, rest[3:12:4], pooled))
        own = run, columns, chunks, consumers, bool(down), bool(direct), bool(rest[12]), Crew(rest[13])
        found = (Tiling(each, cuts, *own, bool(maps), splits) for each in mergings(view) if each.merge == merge)
        yield from (tiling for tiling in found if tiling.recipe == recipe and tiling.fits())


def _spreading_widths(layer: Layer) -> list[int]:
    """Lists the narrow tiles that spread a small layer over multiprocessors which wider ones would leave idle."""
    tiles = ceil_div(layer.target.elements // layer.target.size[1], 128) * layer.merged_groups
    widths = (n for n in (16, 32) if n < layer.target_channels)
    return [n for n in widths if tiles * ceil_div(layer.target_channels, n) <= layer.machine.multiprocessors]


def _is_brief(tiling: Tiling) -> bool:
    once = tiling.items <= tiling.layer.machine.multiprocessors
    return once and tiling.columns <= MOST_UNPACKED_COLUMNS and tiling.clocks(tiling.rates) < BRIEF


def _splits(tiling: Tiling) -> list[Tiling]:
    """Shares the items of a small layer among the two largest clusters of which all run at once."""
    sizes = (n for n in SPLITS if tiling.items <= estimate.clusters(tiling.layer.machine, n))
    return [each for n in sizes if (each := replace(tiling, splits=n)).fits()][-2:]


def _weighted(tiling: Tiling) -> Iterator[Tiling]:
    """Yields the ways to bring its weights. Only a long layer may be quicker on packed ones than through a map."""
    plain = replace(tiling, packs=False) if tiling.may_skip_packing else tiling
    if plain.maps_filters:
        yield from (plain, tiling)[: 1 + (estimate.rough_clocks(tiling) > BRIEF)]
    else:
        yield plain if not plain.packs and _is_brief(tiling) else tiling


def _by_paths(layer: Layer, tilings_by: Callable[[bool, bool], list[Tiling]]) -> Iterator[list[Tiling]]:
    """Takes what lists tilings, given `direct` and `maps`. A map is the quickest way for 16 bits and no stride."""
    adjacent = layer.source.stride[1] == 1
    yield (mapped := tilings_by(True, True) if adjacent and layer.machine.has_wgmma else [])
    strided = layer.windows[2].stride > 1 and layer.windows[2].size > 1
    if not mapped or strided or layer.itemsize > 2:
        yield tilings_by(False, False)
    # Where no map can bring a brief layer's weights, the loaders can copy them with its tile.
    unmapped = any(each.may_copy_weights and not each.has_filter_boxes and _is_brief(each) for each in mapped[:1])
    if adjacent and not layer.fusion.prologue and (strided or unmapped or not mapped):
        yield tilings_by(True, False)


def _of_kind(layer: Layer, consumers: int, run: int, down: bool, columns: int, crew: Crew) -> Iterator[Tiling]:
    def tilings_by(direct: bool, maps: bool) -> list[Tiling]:
        if crew == Crew.APART and not direct:
            return []
        choices, own = itertools.product(shapes, slabs[len(slabs) > 1 :]), (consumers, down, direct, True, crew, maps)
        alike = (Tiling(layer, cuts, run, columns, chunks, *own) for cuts, chunks in choices)
        return list(promising(alike, estimate.rough_clocks, Tiling.fits))

    rows, pooled = pools.in_thread(layer)[0], pools.in_block(layer) or NO_POOL
    shapes = list(cuts_of(layer.windows, (run, 1) if down else (rows, run), 64 * consumers // rows, pooled))
    slabs = chunk_choices(layer.source_channels, layer.itemsize, 4)
    for found in _by_paths(layer, tilings_by):
        for tiling in (*found, *(each for whole in found[:MOST_SPLIT] for each in _splits(whole))):
            yield from _weighted(tiling)


def tilings(layer: Layer) -> Iterator[Tiling]:
    if not (view := _view(layer)):
        return
    windows, (rows, cells) = as_gather(layer), pools.in_thread(layer)
    runs = [(run, down) for run, down in RUNS if run % cells == 0 and not (down and rows * cells > 1)]
    for each in mergings(view):
        widths, spreading = column_choices(each.target_channels, (*WIDTHS, WIDEST_PRODUCT)), _spreading_widths(each)
        kinds = itertools.product(MOST_SUMS, runs, sorted({*widths, *spreading}), trays.crews_for(each))
        for consumers, (run, down), columns, crew in kinds:
            too_short = run * columns < 64 and run < min(4, windows[2 - down].out_extent // 8)
            fits = run * columns // 2 <= MOST_SUMS[consumers] and (not too_short or columns in spreading)
            if fits and (crew != Crew.APART or (consumers == 2 and layer.machine.has_wgmma)):
                yield from _of_kind(each, consumers, run, down, columns, crew)
