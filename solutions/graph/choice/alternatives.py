"""Decides whether a convolution takes in an average or an upsampling, is narrowed to its slices, or runs twice.

Each raises Refused where that cannot be done.
"""

import contextlib
from typing import Any

from torch import fx

from solutions.graph.candidates import folding, narrowing, rerunning, upsampling
from solutions.graph.candidates.blocks import Alternative, summing_of
from solutions.graph.choice import ranking, timing
from solutions.graph.choice.ranking import Option
from solutions.graph.nodes.editing import Editor, Refused, tidy, value_of

QUICKER = "it is quicker as it is"


def fold(node: fx.Node) -> Alternative:
    found = folding.folded(node)
    if ranking.bare_clocks(found.convolutions[0], found.nbytes, found.launches) >= ranking.choose(node).clocks:
        raise Refused(QUICKER)
    found.take()
    return found


def fold_upsampling(node: fx.Node) -> tuple[list[fx.Node], timing.Verdict]:
    """Returns the convolutions that have taken the node's place, or none if it is quicker as it is.

    Each phase needs a copy of its taps.
    """
    try:
        found = upsampling.folded(node)
        sums = (ranking.sum_option(each, found.further_bytes * (each is found.sums[0])) for each in found.sums)
        phases = (ranking.bare_option(each, 2 * value_of(each.args[1]).nbytes) for each in found.phases)
        whole, parts = ranking.bare_option(node, found.saved_bytes), [*phases, *sums]
        verdict, is_quicker = timing.verdict_on_split(node, whole, parts)
        if is_quicker:
            Editor(node).replace(found.old, found.new)
        return found.phases * is_quicker, verdict
    finally:
        tidy(node.graph)


def narrow(node: fx.Node) -> Alternative:
    try:
        found = narrowing.narrowed(node)
        if sum(map(ranking.bare_clocks, found.convolutions)) >= ranking.bare_clocks(node, found.nbytes, found.launches):
            raise Refused(QUICKER)
        found.take()
        return found
    finally:
        tidy(node.graph)


def rerun_seems_quicker(chosen: Option) -> bool:
    return rerunning.waits_for_totals(chosen.candidate) and ranking.measuring_saves(chosen) > 0


def _in_order(runs: list[fx.Node], order: tuple[Any, ...]) -> list[Option]:
    """Holds the runs to this order, and returns the choice for each, or nothing if one of them has no such kernel."""
    for run in runs:
        run.meta["summing"] = summing_of(run)._replace(order=order)
    with contextlib.suppress(Refused):
        return [ranking.choose(run) for run in runs]
    return []


def rerun(chosen: Option) -> fx.Node:
    """Returns the convolution that runs for the totals alone."""
    root = chosen.candidate.region.root
    copy, undo = rerunning.copy_for_totals(chosen.candidate.region)
    runs = [copy, root]
    orders = dict.fromkeys(each.choice.offer.order for each in (*_in_order(runs, summing_of(root).order), chosen))
    clocks = {order: sum(each.clocks for each in both) for order in orders if (both := _in_order(runs, order))}
    if not clocks:
        undo()
        raise Refused("no order of summing suits both runs")
    _in_order(runs, min(clocks, key=clocks.__getitem__))
    return copy
