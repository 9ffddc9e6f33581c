"""Finds the values of a chain that must be rounded to their own type, so that all who read one see the same bits.

A chain works in float32. That is harmless while a value stays inside it, but its stored copy is rounded, and so is the
result of a reduction in 16 bits. Those meet again later, as in `y == y.amax()` or a norm.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import fx

from solutions.graph.nodes.editing import ALIASES, RESHAPES, VIEWS, aten, kind_of, value_of
from solutions.graph.nodes.lowering import LOWERINGS
from solutions.graph.nodes.pools import REDUCTIONS
from solutions.ops.concatenation import PART

IDENTITIES = aten.clone, *ALIASES, aten._to_copy, PART.overloadpacket
PLAIN_STEPS = {*LOWERINGS, *IDENTITIES, *RESHAPES}  # The steps that keep each value in its place.
MOMENTS = aten.var_mean, aten.var
HALVES = torch.bfloat16, torch.float16


def is_new_layout(node: Any) -> bool:
    """Says whether the node is all that reads a convolution, and has it store its output in channels last."""
    relays = kind_of(node) is aten.clone and kind_of(node.args[0]) is aten.convolution and len(node.args[0].users) == 1
    return relays and node.kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d)


def origin_of(node: Any) -> fx.Node:
    """Returns the first node that has exactly this one's values, and could be stored."""
    if kind_of(node) not in (*VIEWS, *IDENTITIES) or is_new_layout(node):
        return node
    return origin_of(node.args[0]) if value_of(node).dtype in (value_of(node.args[0]).dtype, torch.float32) else node


def _origins(dtypes: Mapping[Any, torch.dtype]) -> dict[fx.Node, fx.Node]:
    """Maps each node to the first one that has its values."""
    found: dict[fx.Node, fx.Node] = {}
    for node, dtype in dtypes.items():
        same = kind_of(node) in (*VIEWS, *IDENTITIES) and dtypes.get(node.args[0]) == dtype
        found[node] = found[node.args[0]] if same else node
    return found


def roundings(
    dtypes: Mapping[Any, torch.dtype], left: Collection[fx.Node], totals: Collection[fx.Node]
) -> set[fx.Node]:
    """Takes the type of each node of a chain in order, the users that it has left outside, and its totals.

    A node that rerunning.py has marked as settled has a reader in another run of the convolution.
    """
    origins, readers = _origins(dtypes), defaultdict[fx.Node, set[fx.Node | None]](set)
    for node, origin in origins.items():  # None stands for the store, which serves all users outside.
        readers[origin] |= {None if user in left else user for user in node.users if origins.get(user) is not origin}

    def leaves(reader: fx.Node | None) -> bool:
        return not reader or reader in totals or (kind_of(reader) in REDUCTIONS and value_of(reader).dtype in HALVES)

    settled = {origin for node, origin in origins.items() if node.meta.get("settled") and dtypes[node] != torch.bool}
    shared = {origin for origin, own in readers.items() if len(own) > 1 and dtypes[origin] in HALVES}
    # A rounded value may be compared with those that it came from, so one rounding calls for all.
    return settled | shared if settled or any(leaves(reader) for each in shared for reader in readers[each]) else set()
