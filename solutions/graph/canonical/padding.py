"""Brings each padding with zeros next to its convolution, and makes plain copies of the paddings that need no more."""

from typing import Any

import torch
from torch import fx

from solutions.graph.nodes.editing import Editor, arguments_of, aten, kind_of, note_edited, rewrite_each, tidy, value_of
from solutions.graph.nodes.padding import PAD, added_by, amounts_of, input_of, padding_of, pads_space
from solutions.graph.nodes.passes import BACKWARD

MOST_REPEATS = 4  # Each is a launch.
FROM_THE_EDGE = {getattr(aten, f"{kind}_pad{axes}d") for kind in ("reflection", "replication") for axes in (1, 2, 3)}


def _join(node: Any) -> None:
    """Moves a padding past a copy or a cast, as autocast makes, and into a further padding."""
    editor, inner = Editor(node), node.args[0]
    if not pads_space(inner) or len(inner.users) > 1:
        return
    if kind_of(node) is not aten.constant_pad_nd:
        source = editor.call(node.target, inner.args[0], *node.args[1:], **node.kwargs)
        editor.replace(node, editor.call(PAD, source, *inner.args[1:]))
    elif pads_space(node):
        pairs = zip(amounts_of(node) or (), amounts_of(inner) or (), strict=True)
        amounts = [a + b for outer, own in reversed([*pairs]) for a, b in zip(outer, own, strict=True)]
        editor.replace(node, editor.call(PAD, inner.args[0], amounts))


def _as_slices(node: Any) -> None:
    """A padding's gradient is such a one."""
    amounts, editor, kept = amounts_of(node), Editor(node), node.args[0]
    if amounts and max(map(max, amounts)) <= 0 and value_of(node).numel():
        for dim, (before, after) in enumerate(amounts):
            kept = editor.call(aten.slice.Tensor, kept, dim, -before, after or None) if before or after else kept
        editor.replace(node, editor.call(aten.clone.default, kept))


def _contiguous(editor: Editor, node: Any) -> fx.Node:
    """Returns a copy, which layouts.py undoes where a convolution reads it."""
    return editor.call(aten.clone.default, node, memory_format=torch.contiguous_format)


def _as_copy(node: Any) -> None:
    """Some models pad by nothing before a pointwise layer."""
    if all(type(each) is int and not each for each in node.args[1]) and value_of(node).is_contiguous():
        (editor := Editor(node)).replace(node, _contiguous(editor, node.args[0]))


def _list_repeats(cat: Any) -> None:
    """A video layer may pad by repeating a frame. Each copy becomes a part, so the rest is written into its place."""
    dim, parts = arguments_of(cat)["dim"] % value_of(cat).dim(), []
    for part in cat.args[0]:
        counts = part.args[1] if part.target is aten.repeat.default else ()
        along = len(counts) == value_of(cat).dim() and all(n == 1 for i, n in enumerate(counts) if i != dim)
        few = along and value_of(part.args[0]).dim() == len(counts) and counts[dim] in range(1, MOST_REPEATS + 1)
        parts += [part.args[0]] * counts[dim] if few else [part]
    if parts != [*cat.args[0]] and value_of(cat).is_contiguous():
        joined = (editor := Editor(cat)).call(cat.target, parts, dim)
        editor.replace(cat, joined if value_of(joined).is_contiguous() else _contiguous(editor, joined))


def _absorb(node: Any) -> None:
    """PyTorch's own convolution can stand for a padding that is the same at both ends."""
    if not padding_of(node):
        return
    added, place, given = added_by(node), int(node.target is BACKWARD), list(node.args)
    own = [*given[4 + place]] * (len(added) // len(given[4 + place]))
    if all(before == after for before, after in added) and all(type(n) is int for n in own):
        given[place], given[4 + place] = input_of(node), [n + more for n, (more, _) in zip(own, added, strict=True)]
        if value_of(new := Editor(node).call(node.target, *given)) == value_of(node):
            node.replace_all_uses_with(new)
            note_edited(node)


def arrange_paddings(graph: fx.Graph) -> None:
    rewrite_each(graph, FROM_THE_EDGE, _as_copy)
    rewrite_each(graph, [aten.cat], _list_repeats)
    rewrite_each(graph, [aten.constant_pad_nd], _as_slices)
    rewrite_each(graph, [aten.constant_pad_nd, aten._to_copy, aten.clone], _join)
    rewrite_each(graph, [aten.convolution, aten.convolution_backward], _absorb)
    tidy(graph)
