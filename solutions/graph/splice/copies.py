"""Settles the copies of slices that change no stride, such as that of the last frames of one video.

Inductor would take the slice in the place of such a copy. A result would then keep all of a larger tensor alive. And a
concatenation's buffer would seem to be read as it was before a later write, and so be copied whole for that write.
"""

from collections.abc import Collection
from typing import Any

from torch import fx

from solutions.graph.nodes.editing import Editor, aten, kind_of, layout_of, value_of
from solutions.graph.nodes.slices import is_exposed, owner_of
from solutions.ops.concatenation import PLACE


def _changes_nothing(node: Any) -> bool:
    if kind_of(node) not in (aten.clone, aten._to_copy):
        return False
    own, given = value_of(node), value_of(source := node.args[0])
    return (own.dtype, own.device) == (given.dtype, given.device) and layout_of(node).has_strides_of(layout_of(source))


def settle_copies(graph: fx.Graph, buffers: Collection[fx.Node]) -> None:
    """One that is returned is really made. Others read their buffer, each part of which is written only once."""
    for copy in filter(_changes_nothing, list[Any](graph.nodes)):
        owner, own, editor = owner_of(source := copy.args[0]), value_of(copy), Editor(copy)
        if not is_exposed(copy):
            if owner in buffers and own == value_of(source):
                editor.replace(copy, source)
        elif owner.op == "call_function" and value_of(owner).nbytes > own.nbytes:
            editor.call(PLACE, room := editor.empty(own.shape, own), source)
            editor.replace(copy, room)
