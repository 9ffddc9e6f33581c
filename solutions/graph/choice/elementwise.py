"""Decides which passes over memory run our kernel. PyTorch's compiler keeps those that it does as well."""

from collections.abc import Iterable

import torch

from solutions.geometry import filled
from solutions.graph.candidates.blocks import Candidate
from solutions.graph.nodes.editing import Refused, aten, kind_of
from solutions.kernels.elementwise.resampling import PHASES
from solutions.ops.block import as_rows
from solutions.ops.resampling import GRADIENT
from solutions.runtime import planner

LEAST_SHARE = 0.75  # Of the kernel's loads that must be of use.


def _writes_part(candidate: Candidate) -> bool:
    return any(stored.part for stored in candidate.region.results)


def _copies_a_slice(candidate: Candidate) -> bool:
    region = candidate.region
    return kind_of(region.root) is aten.slice and all(kind_of(node) is aten.clone for node in region.held)


def choose(candidate: Candidate, device: torch.device) -> planner.Choice:
    """Ours gains by what it keeps in registers: totals, and operands that vary by channel.

    It also writes the part of a concatenation in place, which would otherwise be stored and then copied. That pays
    even where it reads a tensor that lies in another way.
    """
    block, chain = filled(candidate.block), candidate.block.first
    by_channel = any(each.layout.size[1] > each.layout.size[2] == 1 for each in chain.operands)
    layer = block.layer(device)
    holds_more = (chain.totals or by_channel) and not layer.fusion.strays
    # PyTorch's compiler takes three times as long to turn a slice over as ours takes to turn a part.
    if not (holds_more or _writes_part(candidate) or (layer.fusion.turns and _copies_a_slice(candidate))):
        raise Refused("it is as quick in PyTorch's compiler")
    if not (block.target.channels_last or isinstance(as_rows(candidate.block.target).size[2], int)):
        raise Refused("its rows may not be whole vectors")
    choice = next(planner.choices(layer, block.families), None)
    if not choice or choice.offer.useful_share < LEAST_SHARE:  # type: ignore[attr-defined]
        raise Refused("its tensors lie in different ways, or in short rows")
    return choice


def choose_resampling(candidates: Iterable[Candidate], device: torch.device) -> tuple[Candidate, planner.Choice]:
    """In channels first, ours has no vectors to load. It still saves a pass for a part or a total.

    It takes any gradient, which PyTorch would add up with atomics, in an order that changes, and any sum of phases.
    """
    for each in candidates:
        block = filled(each.block)
        gains = block.first.totals or _writes_part(each)
        if not (block.target.channels_last or gains or block.arguments.kind.endswith((GRADIENT, PHASES))):
            raise Refused("it is as quick in PyTorch's compiler")
        layer = block.layer(device)
        if not layer.fusion.strays and (choice := next(planner.choices(layer, block.families), None)):
            return each, choice
    raise Refused("it is too large")
