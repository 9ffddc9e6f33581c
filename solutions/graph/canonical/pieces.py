"""Works on a tensor whole, where a graph cuts it into pieces and treats all of them alike."""

import itertools
import operator
from typing import Any, NamedTuple

from torch import fx

from solutions.geometry import factors_in
from solutions.graph.canonical.gaps import redirect, takes_a_slice
from solutions.graph.nodes.editing import Editor, arguments_of, aten, kind_of, note_edited, tidy, value_of
from solutions.graph.nodes.slices import is_exposed
from solutions.graph.nodes.values import is_number


class Piece(NamedTuple):
    whole: fx.Node
    dim: int
    start: int
    stop: int


def _piece_of(node: Any) -> Piece | None:
    """Reads a slice with no step, or a part of a split, of a dimension whose size is fixed."""
    cut = node.args[0] if getattr(node, "target", None) is operator.getitem else node
    if not isinstance(cut, fx.Node) or kind_of(cut) not in (aten.slice, aten.split, aten.split_with_sizes):
        return None
    given, shape = arguments_of(cut), value_of(cut.args[0]).shape
    dim = given["dim"] % len(shape)
    if factors_in(shape[dim]) or any(map(is_number, cut.all_input_nodes)) or given.get("step", 1) != 1:
        return None
    if cut is node:
        start = range(shape[dim])[given["start"] :].start
    else:
        start = sum(part.shape[dim] for part in value_of(cut)[: node.args[1]])
    return Piece(cut.args[0], dim, start, start + value_of(node).shape[dim])


def _lie_in_a_row(pieces: list[Piece]) -> bool:
    return all(first.stop == second.start for first, second in itertools.pairwise(pieces))


def _rejoin(cat: Any) -> None:
    """A concatenation takes a tensor in the place of all its pieces, so that it can be written into its buffer."""
    dim, parts = arguments_of(cat)["dim"] % value_of(cat).dim(), list[fx.Node]()
    for key, run in itertools.groupby(cat.args[0], lambda part: (piece := _piece_of(part)) and piece[:2]):
        own = list(run)
        pieces = [*filter(None, map(_piece_of, own))]
        covers = key and key[1] == dim and pieces[-1].stop - pieces[0].start == value_of(key[0]).shape[dim]
        parts += [pieces[0].whole] if covers and _lie_in_a_row(pieces) else own
    if len(parts) < len(cat.args[0]) and value_of(new := Editor(cat).call(cat.target, parts, dim)) == value_of(cat):
        cat.replace_all_uses_with(new)
        note_edited(cat)


def _alike_sums(first: fx.Node) -> dict[Piece, fx.Node]:
    """Finds the sums of pieces from the same places of the two tensors that this one adds pieces of."""

    def key(node: fx.Node) -> Any:
        a, b = map(_piece_of, node.args) if node.target is aten.add.Tensor and not node.kwargs else (None, None)
        plain = a and b and a[1:] == b[1:] and len({value_of(each).shape for each in (node, *node.args)}) == 1
        return plain and a and b and (a.whole, b.whole, a.dim)

    if not (own := key(first)):
        return {}
    cuts = [each for cut in own[0].users for each in (cut.users if isinstance(value_of(cut), list) else [cut])]
    sums = [user for cut in cuts for user in cut.users if user >= first and key(user) == own]
    free = (each for each in sums if each.users and all(map(takes_a_slice, each.users)) and not is_exposed(each))
    return {piece: each for each in free if (piece := _piece_of(each.args[0]))}


def _add_whole(first: Any) -> None:
    """The gradients of a dense block's features are such sums, and would take a kernel for each layer and feature."""
    pieces = sorted(sums := _alike_sums(first))
    if len(pieces) < 2 or not _lie_in_a_row(pieces):
        return
    editor, dim, start, stop = Editor(first), pieces[0].dim, pieces[0].start, pieces[-1].stop

    def between(node: fx.Node, start: int, stop: int) -> fx.Node:
        is_whole = stop - start == value_of(node).shape[dim]
        return node if is_whole else editor.call(aten.slice.Tensor, node, dim, start, stop)

    wholes = (piece.whole for piece in map(_piece_of, first.args) if piece)
    total = editor.call(first.target, *(between(each, start, stop) for each in wholes))
    for piece, old in sums.items():
        redirect(old, between(total, piece.start - start, piece.stop - start), list(old.users))


def join_pieces(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if node.users:
            _add_whole(node)
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        _rejoin(node)
    tidy(graph)
