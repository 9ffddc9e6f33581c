"""Reads the nodes that keep a range of one dimension: slices, selections, and the parts of a split."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from torch import fx

from solutions.graph.nodes.editing import Editor, arguments_of, aten, kind_of, understood, value_of

SPLITS = aten.split, aten.split_with_sizes, aten.unbind
STRIDED = aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter  # They address memory, and not elements.
Ranges = tuple[range, ...]  # What is kept of each dimension.


def whole(node: fx.Node) -> Ranges:
    return tuple(map(range, value_of(node).shape))


def has_row_gaps(node: Any) -> bool:
    """Says whether the positions of a slice of images do not lie evenly apart."""
    size = value_of(node).shape
    return not value_of(node).has_view((*size[:2], math.prod(size[2:])))


def kept_by(node: Any, inner: Ranges) -> Ranges:
    """Takes ranges of a slice's result, and returns the same elements as ranges of its input."""
    given, outer = understood(node, "dim start end step"), list(inner)
    dim = given["dim"]
    kept, part = whole(node.args[0])[dim][given["start"] : given["end"] : given["step"]], inner[dim]
    outer[dim] = kept[part.start : part.stop : part.step]
    return tuple(outer)


def _is_view(node: Any) -> bool:
    return getattr((node.args[0] if node.target is operator.getitem else node).target, "is_view", False)


def is_exposed(node: fx.Node) -> bool:
    """Says whether the graph returns the node or a view of it, or addresses its memory. It then has to stay a view."""
    return any(user.op == "output" or kind_of(user) in STRIDED for user in node.users) or any(
        map(is_exposed, filter(_is_view, node.users))
    )


def owner_of(node: Any) -> fx.Node:
    """Returns the node whose memory this one is a view of, or else itself."""
    return owner_of(node.args[0]) if _is_view(node) else node


def sliced(editor: Editor, node: fx.Node, ranges: Sequence[range]) -> fx.Node:
    for dim, (kept, size) in enumerate(zip(ranges, value_of(node).shape, strict=False)):
        if kept != range(size):
            node = editor.call(aten.slice.Tensor, node, dim, kept.start, kept.stop, kept.step)
    return node


def _part(editor: Editor, node: Any, start: int, length: int) -> fx.Node:
    dim = arguments_of(node)["dim"]
    part = editor.call(aten.slice.Tensor, node.args[0], dim, start, start + length)
    return editor.call(aten.squeeze.dim, part, dim) if kind_of(node) in (aten.select, aten.unbind) else part


def as_slices(node: Any) -> None:
    """Makes a slice of a selection, and of each part of a split."""
    editor, given = Editor(node), understood(node, "dim index split_size split_sizes")
    if kind_of(node) is aten.select:
        return editor.replace(node, _part(editor, node, whole(node.args[0])[given["dim"]][given["index"]], 1))
    lengths = [1 if kind_of(node) is aten.unbind else part.shape[given["dim"]] for part in value_of(node)]
    starts = [0, *itertools.accumulate(lengths)]
    for user in [user for user in node.users if user.target is operator.getitem]:
        editor.replace(user, _part(editor, node, starts[user.args[1]], lengths[user.args[1]]))
