"""Runs a convolution once for its totals and again for what waits for them, so that its output is never stored.

The second run's values meet the first run's totals, so both must have the same bits. They add their products in one
order, each holds all the steps that lead to the totals, and they round at the same nodes.
"""

from collections.abc import Callable

from torch import fx

from solutions.graph.candidates.blocks import Candidate, is_convolution
from solutions.graph.candidates.regions import WAITS, Region
from solutions.graph.nodes.editing import note_edited, tidy


def waits_for_totals(candidate: Candidate) -> bool:
    """A chain with a large operand is left out. Both runs would read that, which a pass does far more quickly."""
    region, operands = candidate.region, candidate.block.first.operands
    plain = is_convolution(region.root) and not any(each.is_large for each in operands)
    return plain and bool(region.totals) and set(candidate.left.values()) == {WAITS}


def _leading_to_totals(region: Region) -> list[fx.Node]:
    found, inside = {*region.totals}, sorted({*region.held, *region.pairs})
    for node in reversed(inside):
        if not found.isdisjoint(node.users):
            found.add(node)
    return [node for node in inside if node in found]


def copy_for_totals(region: Region) -> tuple[fx.Node, Callable[[], None]]:
    """Gives the totals a copy of the chain to themselves. Returns that copy's convolution, and what undoes this."""
    graph, copies = region.root.graph, dict[fx.Node, fx.Node]()
    before = {node: dict(node.meta) for node in _leading_to_totals(region)}
    for node in before:
        node.meta |= {"repeated": True, "settled": node.meta.get("settled") or len(node.users) > 1}
    for node in before:
        with graph.inserting_before(region.root):
            copies[node] = graph.node_copy(node, lambda each: copies.get(each, each))
    for node in region.totals:
        node.args = fx.map_arg(node.args, lambda each: copies.get(each, each))
    note_edited(*copies, *copies.values())
    tidy(graph)

    def undo() -> None:
        for node, copy in copies.items():
            node.meta, copy.meta = before[node], dict(before[node])
            if node.users:
                copy.replace_all_uses_with(node)
        note_edited(*copies.values())
        tidy(graph)

    return copies[region.root], undo
