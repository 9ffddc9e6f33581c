"""Finds the graphs in which Inductor must round as eager PyTorch does.

It works a value out again for each use, drops casts to 16 bits, and contracts products and sums. So a value could
differ from its own maximum. Rounding each step costs time, and matters only where a value meets such a total again.
"""

import operator
from collections.abc import Iterator
from typing import Any

from torch import fx

from solutions.graph.nodes import pools
from solutions.graph.nodes.editing import VIEWS, aten, kind_of
from solutions.graph.nodes.lowering import LOWERINGS
from solutions.graph.nodes.rounding import IDENTITIES, MOMENTS, origin_of
from solutions.graph.nodes.slices import SPLITS

AS_EAGER = {"emulate_precision_casts": True}  # Inductor's option, which also turns the contractions off.
MEETINGS = aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.sub, aten.rsub, aten.div
PICKS = aten.max, aten.min, aten.median, aten.kthvalue, aten.topk, aten.sort, aten.cummax, aten.cummin
TOTALS = {*pools.REDUCTIONS, *pools.KINDS, *pools.ADAPTIVE_MAXIMA, *PICKS}
AVERAGES = *MOMENTS, aten.mean, aten.sum
MOVES = {
    *VIEWS,
    *IDENTITIES,
    *SPLITS,
    aten.copy,
    aten.expand,
    aten.slice,
    aten.select,
    aten.repeat,
    aten.constant_pad_nd,
}
STEPS = {*MOVES, *LOWERINGS}


def sources_of(node: fx.Node) -> set[fx.Node]:
    """Returns the node, and all that leads to it through elementwise operators and views."""
    found, pending = {node}, [node]
    while pending:
        if kind_of(node := pending.pop()) in STEPS or node.target is operator.getitem:
            pending += (new := set(node.all_input_nodes) - found)
            found |= new
    return found


def _totals(node: fx.Node) -> Iterator[tuple[fx.Node, set[fx.Node]]]:
    """Yields the totals that the node is made of, which may be totals of totals, and what leads to each."""
    totals = [each for each in sources_of(node) if kind_of(each) in TOTALS]
    for total in totals:
        yield total, (sources := sources_of(total.all_input_nodes[0]))
        totals += [each for each in sources if kind_of(each) in TOTALS and each not in totals]


def _is_in_softmax(node: Any) -> bool:
    """A softmax gives the same whatever it subtracts, and its quotients need not be exact."""
    if kind_of(node) is aten.sub:
        return any(kind_of(user) is aten.exp for user in node.users)
    return kind_of(node) is aten.div and kind_of(node.all_input_nodes[0]) is aten.exp


def met_totals(graph: fx.Graph) -> Iterator[fx.Node]:
    for node in graph.nodes:
        if kind_of(node) in MEETINGS and len(pair := node.all_input_nodes) == 2 and not _is_in_softmax(node):
            for first, second in (pair, pair[::-1]):
                if totals := list(_totals(first)):
                    others = sources_of(second)
                    yield from (total for total, sources in totals if not sources.isdisjoint(others))


def meets_own_total(graph: fx.Graph) -> bool:
    return any(met_totals(graph))


def is_average(total: fx.Node) -> bool:
    return kind_of(total) in AVERAGES


def values_of(total: Any) -> fx.Node:
    """Returns the first node that has exactly the values which a total is taken of."""
    return origin_of(total.args[0])
