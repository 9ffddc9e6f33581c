"""Lets a node read a slice of a larger tensor in the place of a dense one."""

from collections.abc import Collection

from torch import fx

from solutions.geometry import Layout
from solutions.graph.canonical.layouts import is_indifferent
from solutions.graph.nodes.editing import RESHAPES, Editor, kind_of, note_edited, value_of
from solutions.graph.nodes.passes import BACKWARD
from solutions.graph.nodes.slices import owner_of


def takes_a_slice(user: fx.Node) -> bool:
    """Says whether the node gives the same values where its input has gaps."""
    takes = is_indifferent(user) and kind_of(user) not in RESHAPES
    return takes and (owner_of(user) is user or all(map(takes_a_slice, user.users)))


def _layouts_of(node: fx.Node) -> list[Layout]:
    values = value if isinstance(value := value_of(node), list) else [value]
    return [Layout(each.shape, each.strides) for each in values if each]


def _traces_alike(node: fx.Node) -> bool:
    """Traces a reader again, and says whether it lays its results out as before. A view passes the gaps on.

    As in layouts.py, the gradient of a layer's weights keeps the layout that it was first traced with.
    """
    if node.target is BACKWARD:
        return True
    before = _layouts_of(node)
    Editor(node).trace(node)
    if owner_of(node) is not node:
        return all([*map(_traces_alike, node.users)])
    return all(map(Layout.has_strides_of, _layouts_of(node), before))


def redirect(old: fx.Node, new: fx.Node, users: Collection[fx.Node]) -> None:
    """PyTorch may go by the strides of dimensions of one element when it chooses a result's layout."""
    for user in users:
        user.replace_input_with(old, new)
        if takes_a_slice(user) and not _traces_alike(user):
            user.replace_input_with(new, old)
            _traces_alike(user)
    note_edited(old)
