"""Describes a convolution together with the chains that are fused with it. Its sizes may be open."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from solutions.epilogue import totals
from solutions.epilogue.chain import TOTAL_WORDS, Chain, Strided
from solutions.epilogue.source import source_of
from solutions.geometry import Arguments, Fusion, Layer, Layout, PrologueCost, Summing, Window, dense, machine_of
from solutions.ops import binding
from solutions.ops.families import FAMILIES
from solutions.ops.operator import layer_of
from solutions.runtime import Family, Plan, planner


def as_rows(layout: Layout) -> Layout:
    """Returns a dense layout as samples by channels by positions."""
    size = *layout.size[:2], math.prod(layout.size[2:])
    return dense(size, not layout.is_dense(False))


def _entry(prologue: Chain) -> PrologueCost:
    own = prologue.needing_value()
    steps = [prologue.steps[index] for index in own]
    held = {i for step in steps for i in step.inputs if i not in own and prologue.steps[i].operation != "constant"}
    by_sample = any(each.layout.size[0] > 1 for each in prologue.operands)
    return PrologueCost(Chain(tuple(steps)).instructions, len(prologue.operands), len(held), by_sample)


class Pool(NamedTuple):
    kind: str  # "sum", "max" or "min", or LAYER in a Pair.
    windows: tuple[Window, ...]  # One for each axis of the convolution.


class Join(NamedTuple):
    """Joins the partial results of some totals."""

    places: list[int]  # Among the chain's totals.
    partial: Layout  # That of each one's partial results.
    launches: list[tuple[Plan, Layout]]


class Block(NamedTuple):
    """A convolution, the chain before it and the chain after it. After that there may be a pool and one more chain."""

    arguments: Arguments
    dtype: torch.dtype
    source: Layout
    weight: Layout
    output: Layout  # The convolution's own.
    target: Layout  # That of the value which the last chain keeps.
    first: Chain = Chain()
    pool: Pool | None = None
    second: Chain = Chain()
    prologue: Chain = Chain()
    given: tuple[Layout, ...] = ()  # Those that the operands had when they were traced, on which their strides count.
    summing: Summing = Summing()
    joins_samples: bool = False  # Whether the totals over space are over all samples too, as a batch norm's are.
    finish: Chain = Chain()  # It runs on the words of the totals, and its outputs then take their place.
    in_place: bool = False  # Whether one of its results may lie where an operand does.

    @property
    def families(self) -> tuple[Family, ...]:
        return FAMILIES

    @property
    def last(self) -> Chain:
        return self.second if self.pool else self.first

    @property
    def operands(self) -> tuple[Strided, ...]:
        return self.prologue.operands + self.first.operands + self.second.operands + self.finish.operands

    @property
    def instructions(self) -> int:
        return self.prologue.instructions + self.first.instructions + self.second.instructions

    @property
    def has_gaps(self) -> bool:
        return not any(map(self.target.is_dense, (False, True)))

    def fusion(self) -> Fusion:
        if not (self.pool or self.summing.folded) and self.first.is_empty and self.prologue.is_empty:
            return Fusion(summing=self.summing, has_gaps=self.has_gaps)
        kind, target = self.pool.kind if self.pool else "", Strided(as_rows(self.target), self.dtype)
        read = self.first.operands + self.second.operands
        across = sum(chain.is_across(i) for chain in (self.first, self.second) for i in range(len(chain.steps)))
        over_space = [kind for step, kind in self.last.totals if not self.last.is_across(step)]
        in_parts = sum(TOTAL_WORDS[kind] for step, kind in self.last.totals if self.last.is_across(step))
        further = [*read, *(each for _, each in self.last.outputs)]
        large = [each for each in further if each.layout.size[2] > 1]
        strays = [each for each in large if not each.has_vectors_of(target)]
        fusion = Fusion(
            "#define KG_IN_PLACE\n" * self.in_place + source_of(self.prologue, self.first, kind, self.second, target),
            stores=self.last.kept is not None,
            other_bytes=sum(tensor.nbytes for tensor in further),
            streams=len(large),
            like_target=len(self.last.operands_like(target)),
            widest_item=max((each.dtype.itemsize for each in large), default=0),
            strays=bool(strays),
            turns=any(each.is_large for each in strays),
            instructions=self.first.instructions,
            sample_operands=sum(each.layout.size[0] > each.layout.size[2] == 1 for each in read),
            across_channels=0 if in_parts else across,
            channel_totals=in_parts,
            partial_words=sum(TOTAL_WORDS[kind] for kind in over_space),
            joins_samples=self.joins_samples,
            prologue=None if self.prologue.is_empty else _entry(self.prologue),
            summing=self.summing,
            has_gaps=self.has_gaps,
        )
        if not self.pool:
            return fusion
        windows = *[Window()] * (3 - len(self.pool.windows)), *self.pool.windows
        return fusion._replace(pool=windows, pooled=self.target.as_volume())

    def layer(self, device: torch.device) -> Layer:
        """Its sizes must have been filled in."""
        sides = self.source, self.output, self.weight
        plain = layer_of(self.arguments, *sides, self.dtype, machine_of(device), self.summing.exact)
        return replace(plain, fusion=self.fusion())

    def run(self, bound: binding.Pass, *tensors: Any) -> None:
        """Takes the target, the input, the weights, the bias, and the chains' operands and outputs."""
        bound.convolve(*tensors)

    def _total(self, across: bool, words: int, last: bool) -> Layout:
        """Lays a total's words out for each channel, for each sample and channel, or for each sample and position."""
        samples, channels, positions = as_rows(self.target).size
        if across:
            return dense((samples, positions, words), last)
        return dense((1 if self.joins_samples else samples, channels, words), last)

    def results(self) -> list[tuple[Layout, torch.dtype]]:
        """Describes what the operator returns: the kept value, the other outputs, and the totals or their finish."""
        words = ((self.last.is_across(step), TOTAL_WORDS[kind]) for step, kind in self.last.totals)
        sums = [(self._total(*each, False), torch.float32) for each in words]
        kept = [(self.target, self.dtype)] * (self.last.kept is not None)
        return [*kept, *(each for _, each in self.last.outputs), *([each for _, each in self.finish.outputs] or sums)]

    @property
    def own_results(self) -> int:
        """Counts the results that its own kernel finishes. The others come from the kernels that join its totals."""
        return len(self.results()) - len(self.finish.outputs or self.last.totals)

    def alike_totals(self) -> list[list[int]]:
        """Groups the places of the totals that share their launches. Those are of one kind, and along one axis."""
        alike = defaultdict(list)
        for place, (step, kind) in enumerate(self.last.totals):
            alike[kind, self.last.is_across(step)].append(place)
        return [own[i : i + totals.MOST] for own in alike.values() for i in range(0, len(own), totals.MOST)]

    def joins(self, choice: planner.Choice) -> list[Join]:
        offer, found = choice.offer, []
        for places in self.alike_totals():
            step, kind = self.last.totals[places[0]]
            across = self.last.is_across(step)
            words = TOTAL_WORDS[kind] * (offer.channel_partials if across else offer.partials)
            samples = offer.partial_samples if self.joins_samples and not across else 1
            partial = joined = self._total(across, samples * words, offer.partials_last)
            if samples > 1:  # The kernel tells them apart, and the join does not.
                (_, channels, _), (_, *strides) = joined.size, joined.stride
                partial = Layout((samples, channels, words), (words * strides[1], *strides))
            found.append(
                Join(places, partial, totals.plans(kind, joined, offer.layer.machine, len(places), self.finish))
            )
        return found

    def plans(self, choice: planner.Choice) -> list[Plan]:
        return [*choice.plans(), *(plan for join in self.joins(choice) for plan, _ in join.launches)]
