"""The kernels that serve one block over a range of sizes, so that a new size needs no search and no build."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import torch

from solutions.geometry import INT32_LIMIT, Layer, factors_in, filled
from solutions.ops.block import Block
from solutions.runtime import Plan, planner
from solutions.runtime.kernel import digest_of
from solutions.runtime.planner import Choice, Pick

REUSED = 1.1  # A tiling that the block has is kept for another size, unless its estimate is this many times the best.
COMPARED = 3  # Of the picks of the nearest sizes.
Sizes = Mapping[str, int]  # The value of each factor.


def _digest(plan: Plan) -> str:
    return digest_of(plan.source())


def _alignment(block: Block) -> tuple[int, ...]:
    """Tells sizes apart for which one tiling may need different builds, as for narrower vectors."""
    sides = block.source.size, block.output.size, block.target.size
    widths = (count for size in sides for count in (size[-1], math.prod(size[2:])))
    single = (count == 1 for size in sides for count in size)
    return block.output.elements.bit_length(), *(math.gcd(count, 8) for count in widths), *single


class Repertoire:
    """It has a pick for each of a few sizes, and gives any other size the best of the nearest ones'."""

    def __init__(self, block: Block) -> None:
        self.block, self.factors = block, factors_in(block)
        self.picks: dict[int, Pick] = {}  # By the elements of the output that each was made for.
        self.replays = False  # Whether its calls are played from tapes.
        self.sources: set[str] = set()  # A digest of each that has been given out to be built.

    def add(self, block: Block, pick: Pick) -> None:
        self.picks.setdefault(block.output.elements, pick)

    def _anchors(self, block: Block) -> list[int]:
        return sorted(self.picks, key=lambda elements: abs(math.log(elements / block.output.elements)))

    def _near(self, block: Block) -> list[Pick]:
        """Lists the picks, those of the nearest sizes first."""
        return list(dict.fromkeys(self.picks[anchor] for anchor in self._anchors(block)))

    def _made(self, block: Block, layer: Layer) -> Iterable[Choice]:
        """A tiling that fills its waves at one size may need another wave just above it, so the estimates go first."""
        made = filter(None, (planner.made(layer, pick, block.families) for pick in self._near(block)))
        compared = 1 if block.output.elements in self.picks else COMPARED
        yield from sorted(itertools.islice(made, compared), key=lambda choice: choice.clocks)
        yield from made

    def choice(self, block: Block, device: torch.device, may_build: bool = False) -> Choice | None:
        """Takes the block with its sizes. Unless it `may_build`, it prefers a kernel that has been built."""
        layer, nearest = block.layer(device), None
        if layer.fusion.source and max(block.output.size[0], math.prod(block.output.size[2:])) >= INT32_LIMIT:
            return None
        for choice in self._made(block, layer):
            if may_build or not self.factors or self.sources.issuperset(map(_digest, choice.plans())):
                return choice
            nearest = nearest or choice
        if nearest or not (found := planner.estimates(layer, block.families)):
            return nearest
        return planner.made(layer, found[0].pick, block.families)

    def plans(self, sizes: Sizes, device: torch.device, may_build: bool = False) -> list[Plan] | None:
        """Lists what a call of these sizes launches, or returns None if no kernel takes it."""
        if not (choice := self.choice(block := filled(self.block, sizes), device, may_build)):
            return None
        found = block.plans(choice)
        self.sources.update(map(_digest, found))
        return found

    def extend(self, anchors: Sequence[Sizes], samples: Iterable[Sizes], device: torch.device) -> list[Plan]:
        """Finds a pick for each anchor. Returns the plans that serve the samples, and so the sizes among them."""
        for sizes in anchors if self.factors else ():
            layer = (block := filled(self.block, sizes)).layer(device)
            if found := planner.estimates(layer, block.families):
                known = min(self._made(block, layer), key=lambda choice: choice.clocks, default=None)
                self.add(
                    block,
                    planner.pick_of(known) if known and known.clocks <= REUSED * found[0].clocks else found[0].pick,
                )
        sides, unlike = Block(*self.block[:6]), {}
        for sizes in samples if self.factors else ():
            own = filled(sides, sizes)
            unlike[*self._near(own)[:2], _alignment(own)] = sizes
        served = [*anchors, *unlike.values()] if self.factors else []
        return [plan for sizes in served for plan in self.plans(sizes, device, may_build=True) or ()]
