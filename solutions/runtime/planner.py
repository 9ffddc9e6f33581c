"""Asks each family for its offers on a layer, and takes the one with the least estimated time."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from solutions.geometry import Layer
from solutions.runtime import cache, store
from solutions.runtime.offer import Copy, Family, Offer, Recipe
from solutions.runtime.plan import Plan

Kind = TypeVar("Kind", bound=Offer)
Copies = tuple[Copy | None, Copy | None]  # The source's and the target's.
# The most that a multiprocessor gets from memory in a clock, and the most bytes of one factor that it multiplies.
PEAK_BYTES, PEAK_PRODUCT_BYTES = 18, 4096
# Clocks for each value, and each large tensor or word of a total in its chain. It is the median over the contests of
# training steps, in the families that cannot hide those loads.
WAIT = 0.2
# A family's further offers may be worth their builds if they are within this factor, and take so many clocks.
ALIKE, LEAST_TIMED = 1.25, 30_000
MOST_FURTHER = 6


class Choice(NamedTuple):
    clocks: float
    family: Family
    offer: Offer
    copies: Copies

    def plans(self) -> list[Plan]:
        return [*(copy.plan for copy in self.copies if copy and copy.plan), self.offer.plan()]


class Pick(NamedTuple):
    """Names a choice without its sizes."""

    family: str
    copies: tuple[bool, ...]
    recipe: Recipe


class Estimate(NamedTuple):
    clocks: float
    pick: Pick


def charged_clocks(layer: Layer, offer: Offer) -> float:
    """Adjusts an estimate for a chain, for the gradients that the offer makes in passing, and for what it leaves."""
    clocks, fusion = offer.clocks(offer.rates), layer.fusion
    if layer.wanted.bias and not offer.made.bias:
        summed, r = layer.source if layer.wanted.bias == "big" else layer.target, Copy.rates
        clocks += summed.elements * layer.itemsize / r.bytes_per_clock / layer.machine.multiprocessors + 2 * r.launch
    if fusion.partial_words or fusion.channel_totals:
        c = layer.target.size[1]
        words = fusion.partial_words * offer.partials * offer.partial_samples * c
        words += fusion.channel_totals * offer.channel_partials * layer.stored.elements // c
        moved = 8 * words  # They are written and read.
        clocks += moved / Copy.rates.bytes_per_clock / layer.machine.multiprocessors
    if fusion.streams and not offer.counts_operands:
        waits = fusion.streams + fusion.partial_words - (not fusion.stores)
        clocks += waits * WAIT * layer.stored.elements / layer.machine.multiprocessors
    # The source's gradient takes about as long as the weights'.
    return clocks / 2 if offer.made.source else clocks


def cheapest(layer: Layer, offers: Iterable[Kind]) -> tuple[float, Kind] | None:
    best = None
    for bound, offer in sorted(((offer.least_clocks(), offer) for offer in offers), key=lambda pair: pair[0]):
        if best and bound >= best[0]:
            break
        for variant in offer.variants():
            clocks = charged_clocks(layer, variant)
            if not best or clocks < best[0]:
                best = clocks, variant
    return best


def floor_clocks(layer: Layer) -> float:
    """Returns the time that the hardware needs for a dense pass, which no copy of its tensors can shorten."""
    if layer.depthwise or layer.pooling:
        return 0
    reaches = ([w.reaching(tap * w.dilation, tap * w.dilation) for tap in range(w.size)] for w in layer.windows)
    pairs = math.prod(sum(max(end - first, 0) for first, end in axis) for axis in reaches)
    products = layer.source.size[0] * layer.weight.size[0] * layer.weight.size[1] * pairs
    clocks = max(layer.nbytes / PEAK_BYTES, products * layer.itemsize / PEAK_PRODUCT_BYTES)
    return clocks / layer.machine.multiprocessors


def forms(layer: Layer, family: Family) -> Iterator[tuple[Layer, Copies, float]]:
    """Yields the layer as it is and on each set of copies that the family proposes, with the clocks that those take."""
    proposed = family.copy(layer, True), family.copy(layer, False) if layer.role == "weight" else None
    for source, target in itertools.product(*([None, copy] if copy else [None] for copy in proposed)):
        layouts = source.layout if source else layer.source, target.layout if target else layer.target
        clocks = sum(copy.clocks(copy.rates) for copy in (source, target) if copy)
        yield replace(layer, source=layouts[0], target=layouts[1]), (source, target), clocks


@functools.lru_cache(maxsize=4096)
def _best_offers(layer: Layer, family: Family) -> list[tuple[float, Offer]]:
    """Returns the best, and the best of each other style that the estimates cannot tell apart from it."""
    styles = defaultdict(list)
    for offer in (each for each in family.offers(layer) if each.is_usable):
        styles[offer.style].append(offer)
    found = sorted(filter(None, (cheapest(layer, each) for each in styles.values())), key=lambda pair: pair[0])
    return found[:1] + [each for each in found[1:] if LEAST_TIMED < each[0] < ALIKE * found[0][0]][:MOST_FURTHER]


def choices(layer: Layer, families: Sequence[Family]) -> Iterator[Choice]:
    """Yields each family's best offers on each form of the layer, except on copies that take too long to pay."""
    least, floor = math.inf, floor_clocks(layer)
    for family in families:
        for form, copies, copying in forms(layer, family):
            for clocks, offer in () if copying and copying + floor > least else _best_offers(form, family):
                least = min(least, clocks + copying)
                yield Choice(clocks + copying, family, offer, copies)


def pick_of(choice: Choice) -> Pick:
    source, target = choice.copies
    return Pick(choice.family.name, (bool(source), bool(target)), choice.offer.recipe)


def estimates(layer: Layer, families: Sequence[Family]) -> list[Estimate]:
    """Returns what `choices` yields, the least estimate first. They are kept from one process to the next."""
    key = f"estimates of {[family.name for family in families]} for {layer}"
    if (rows := store.read(key)) is None:
        found = sorted(choices(layer, families), key=lambda choice: choice.clocks)
        for choice in found:
            cache.keep((layer, pick_of(choice)), choice)
        rows = store.keep(key, [(choice.clocks, *pick_of(choice)) for choice in found])
    return [Estimate(clocks, Pick(name, tuple(copies), tuple(recipe))) for clocks, name, copies, recipe in rows]


def made(layer: Layer, pick: Pick, families: Sequence[Family]) -> Choice | None:
    """Makes the choice that `pick` names, if the layer allows it. The pick may come from a layer of another size."""
    if known := cache.CALLS.get((layer, pick)):
        return known
    (family,) = (each for each in families if each.name == pick.family)
    for form, copies, copying in forms(layer, family):
        if tuple(map(bool, copies)) == pick.copies and (best := cheapest(form, family.offers_like(form, pick.recipe))):
            return cache.keep((layer, pick), Choice(best[0] + copying, family, best[1], copies))
    return None


def remade(layer: Layer, pick: Pick, families: Sequence[Family]) -> Choice:
    """Takes the pick of one of this layer's own estimates."""
    choice = made(layer, pick, families)
    assert choice, "a family must remake what it has offered"
    return choice


def choose(layer: Layer, families: Sequence[Family]) -> Choice:
    """Returns the choice with the least estimate. One of the families must have an offer for the layer."""
    return remade(layer, estimates(layer, families)[0].pick, families)
