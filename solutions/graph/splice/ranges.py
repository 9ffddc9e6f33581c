"""Supplies a graph with kernels for every size within a factor of two of those that it has seen."""

import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from solutions.geometry import Refused
from solutions.geometry.sizes import Factor
from solutions.graph.nodes.values import factors_of
from solutions.ops.repertoire import Repertoire, Sizes
from solutions.ops.stand_ins import build_available
from solutions.runtime import Plan, dynamo_private, torch_private

REACH = 2
SAMPLES = 256  # Of the sizes in a range. They meet each alignment that a kernel is built for.
MOST_REMEMBERED = 4096
Point = Mapping[Any, int]  # The value of each symbol.


def open_factors(graphs: Sequence[fx.Graph]) -> list[Factor]:
    """Lists the factors of the sizes and strides of the tensors in traced graphs."""
    fakes = filter(torch.is_tensor, torch_private.leaves([node.meta.get("val") for g in graphs for node in g.nodes]))
    numbers = (number for fake in fakes if fake.layout == torch.strided for number in (*fake.shape, *fake.stride()))
    sizes = {torch_private.expression_of(each): each for each in numbers if isinstance(each, torch.SymInt)}
    return list(dict.fromkeys(factor for size in sizes.values() for factor, _ in factors_of(size)[1]))


class Range:
    def __init__(self, factors: Sequence[Factor], places: Mapping[Any, int], device: torch.device) -> None:
        """`places` says which of the graph's inputs brings each symbol. Raises Refused if none brings one."""
        self.least = 2  # Of an open factor. As under `torch.compile`, a size of 1 has a graph of its own.
        self.factors, self.device, self.blocks, self._brought = factors, device, list[Repertoire](), places
        self.places = self._places()
        self.bounds: dict[Any, tuple[int, int]] = {}
        self._known: dict[tuple[int, ...], bool] = {}

    def _places(self) -> dict[Any, int]:
        symbols = sorted({symbol for factor in self.factors for symbol in factor.expression.free_symbols}, key=str)
        if not self._brought.keys() >= set(symbols):
            raise Refused("its sizes follow from no input")
        return {symbol: self._brought[symbol] for symbol in symbols}

    def supply(self, blocks: Iterable[Repertoire]) -> None:
        """A block may have a size that no traced tensor has, as a phase of an upsampled layer does."""
        self.blocks = list(dict.fromkeys(blocks))
        self.factors = list(dict.fromkeys([*self.factors, *(each for block in self.blocks for each in block.factors)]))
        self.places = self._places()

    def _sizes(self, point: Point) -> Sizes | None:
        """Returns None where the graph was rewritten on an assumption that fails there."""
        found = {each.text: int(torch_private.worked_out(each.expression, dict(point))) for each in self.factors}
        pairs = ((found[each.text], each.example) for each in self.factors)
        return found if all(value >= self.least if was > 1 else value == was for value, was in pairs) else None

    def _anchors(self) -> Iterator[Point]:
        """They are powers of two, so that processes which meet other sizes first still share plans and builds."""
        powers = {s: range(math.ceil(math.log2(low)), high.bit_length()) for s, (low, high) in self.bounds.items()}
        powers = {symbol: own or range(own.stop - 1, own.stop) for symbol, own in powers.items()}
        steps = max(map(len, powers.values()))
        for step in range(steps):
            yield {symbol: 1 << own[step * len(own) // steps] for symbol, own in powers.items()}

    def _samples(self) -> Iterator[Point]:
        draw = random.Random(0)

        def value(low: int, high: int) -> int:
            found, unit = round(low * (high / low) ** draw.random()), 1 << draw.choice((0, 0, 0, 1, 2, 3, 5))
            return found - found % unit if found - found % unit >= low else found

        for end in (0, 1):
            yield from ({s: own[end] + (1 - 2 * end) * n for s, own in self.bounds.items()} for n in (0, 1))
        yield from ({symbol: value(*own) for symbol, own in self.bounds.items()} for _ in range(SAMPLES))

    def extend(self, seen: Mapping[Any, Sequence[int]]) -> list[Plan]:
        """Widens the range around these values of its symbols, and returns all the plans that it then needs."""
        for symbol in self.places:
            ends = max(min(seen[symbol]) // REACH, 2), max(*seen[symbol], 1) * REACH, *self.bounds.get(symbol, ())
            self.bounds[symbol] = min(ends), max(ends)
        return self._plans()

    def cover(self, bounds: Mapping[Any, tuple[int, int]]) -> list[Plan]:
        """Returns the plans for exactly this range, which one graph must serve. Raises Refused if it cannot."""
        self.bounds, self.least = {symbol: bounds[symbol] for symbol in self.places}, 1
        for end in (0, 1):
            if self._sizes({symbol: own[end] for symbol, own in self.bounds.items()}) is None:
                raise Refused("a size in the model is 1 for the example and not in all of the range, or comes to 0")
        return self._plans()

    def _plans(self) -> list[Plan]:
        if not self.bounds:
            return []
        anchors, samples = ([*filter(None, map(self._sizes, each))] for each in (self._anchors(), self._samples()))
        return [plan for block in self.blocks for plan in block.extend(anchors, samples, self.device)]

    def _prepare(self, point: Point) -> bool:
        if (sizes := self._sizes(point)) is None:
            return False
        inside = all(low <= point[symbol] <= high for symbol, (low, high) in self.bounds.items())
        plans = [] if inside else self.extend({symbol: [value] for symbol, value in point.items()})
        for block in self.blocks:
            if (own := block.plans(sizes, self.device)) is None:
                return False
            plans += own
        build_available(plans, progress=not inside and self.device.type == "cuda")
        return True

    def serves(self, inputs: Sequence[Any]) -> bool:
        """Says whether the graph can run on these inputs, once it has built what they need."""
        key = tuple([inputs[place] for place in self.places.values()])
        if (found := self._known.get(key)) is None:
            if len(self._known) >= MOST_REMEMBERED:
                self._known.clear()
            with dynamo_private.tracing_lock():
                found = self._known[key] = self._prepare(dict(zip(self.places, key, strict=True)))
        return found
