"""Plans repack.cu: the channels-last copy, with padded channels, that every GEMM can read."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from solutions.geometry import INT32_LIMIT, C, D, Fusion, Layer, Layout, W, dense
from solutions.kernels.dense.merging import merged, packed_pitch
from solutions.runtime import Copy, Family, Offer, Plan, Recipe

Offers = Callable[[Layer], Iterable[Offer]]


def is_near(layer: Layer, side: Layout) -> bool:
    """Says whether offsets within an image take 32 bits. A slice may reach further than `merged` has allowed for."""
    axes = zip(side.size[D:], side.stride[D:], layer.windows, strict=True)
    margins = ((n + 2 * (w.before + w.size * w.dilation + w.stride)) * step for n, step, w in axes if n * w.size > 1)
    return sum(margins) < INT32_LIMIT


def _packed(layer: Layer, side: Layout, big: bool) -> Layout:
    return dense((side.size[0], layer.merged_groups * packed_pitch(layer, big), *side.size[D:]), channels_last=True)


def is_packed(layer: Layer, side: Layout, big: bool) -> bool:
    """Says whether the tensor can be read as its packed copy would be. The layer must be merged."""
    wanted = _packed(layer, side, big)
    widths = {each.vector(layer.itemsize, packed_pitch(layer, big)) for each in (side, wanted)}
    fits = side.size == wanted.size and 1 in (side.stride[C], side.size[C]) and len(widths) == 1
    return side == wanted or (fits and is_near(layer, side))


def _packed_copy(given: Layer, of_source: bool) -> Copy | None:
    side, big = (given.source, not given.scatters) if of_source else (given.target, False)
    if not (layer := merged(given)) or is_packed(layer, side, big):
        return None
    packed, per_word = _packed(layer, side, big), 4 // layer.itemsize
    constants = {
        "kChannels": layer.channels(big),
        "kPitch": packed_pitch(layer, big),
        "kTileChannels": min(1 << (packed.size[C] // per_word - 1).bit_length(), 32) * per_word,
        "kFlat": side.is_dense(False, first_axis=D),
    }
    copying = replace(layer, source=side, target=packed, fusion=Fusion())  # A pool would stand in for its target.
    return Copy(layer, side, packed, Plan.of(copying, "kernels/dense/repack.cu", constants, None))


def split_sectors(layer: Layer, pitch: int) -> float:
    """Counts a multiprocessor's sectors of a channels-first target, if runs of `pitch` elements start inside sectors.

    Stores from registers then each fill a part of a sector, and L2 takes several times as long over those.
    """
    split = layer.fusion.stores and layer.stored.stride[W] == 1 and pitch * layer.itemsize % 32 > 0
    return split * layer.stored.elements * layer.itemsize / 32 / layer.machine.multiprocessors


def gemm_family(
    name: str,
    for_sums: Offers,
    for_weights: Offers = lambda layer: (),
    splits: bool = False,
    remake: Callable[[Layer, Recipe], Iterable[Offer]] | None = None,
) -> Family:
    """Makes a family whose planners get merged layers, and may have packed copies.

    `splits` says whether its kernels can sum in true float32.
    """

    def offers(given: Layer, recipe: Recipe = ()) -> Iterable[Offer]:
        layer = merged(given) if splits or not given.splits else None
        if layer and remake and recipe:
            return remake(layer, recipe)
        return () if not layer else for_weights(layer) if layer.role == "weight" else for_sums(layer)

    def copy(given: Layer, of_source: bool) -> Copy | None:
        return _packed_copy(given, of_source) if splits or not given.splits else None

    return Family(name, offers, copy, offers)
