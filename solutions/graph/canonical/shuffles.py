"""Folds a `pixel_shuffle` into the convolution before it, with the same products.

In channels last, the shuffle along the width only puts the filters in another order. Each row of a square of pixels
then gets a convolution of its own, and joining those along the width interleaves their rows.
"""

from typing import Any

import torch
from torch import fx

from solutions.graph.canonical.concatenations import INTERLEAVES
from solutions.graph.canonical.layouts import CHANNEL_UNIT, LEAST_CHANNELS
from solutions.graph.nodes.editing import Editor, Refused, aten, kind_of, layout_of, rewrite_each, tidy, value_of
from solutions.graph.nodes.lowering import LOWERINGS
from solutions.graph.nodes.rounding import HALVES

MOST_ROWS = 4  # Each reads the input again.


def _goes_on_to(node: fx.Node, user: Any) -> bool:
    """Says whether the user alone reads the node, and does the same to each value wherever that lies."""
    alone = [*node.users] == [user] and user.all_input_nodes == [node]
    return alone and kind_of(user) in LOWERINGS and value_of(user).dtype == value_of(node).dtype


def _path(shuffle: Any) -> list[Any]:
    """Lists the convolution, the shuffle, and such steps before and after that."""
    found = [shuffle.args[0], shuffle]
    while found[0].all_input_nodes and _goes_on_to(found[0].all_input_nodes[0], found[0]):
        found.insert(0, found[0].all_input_nodes[0])
    while found[-1].users and _goes_on_to(found[-1], user := next(iter(found[-1].users))):
        found.append(user)
    if found[0].target is not aten.convolution.default or len(shuffle.args[0].users) > 1:
        raise Refused("it is not all that reads a convolution")
    return found


def _by_rows(editor: Editor, filters: fx.Node, factor: int) -> list[fx.Node]:
    """Takes the weights or the bias. Returns those of each row of a square, by its columns and then by channels."""
    count, *rest = value_of(filters).shape
    last = (4, 5, 3) if rest else ()  # The input's channels go last.
    squares = editor.permuted(editor.reshaped(filters, (count // factor**2, factor, factor, *rest)), (1, 2, 0, *last))
    ordered = editor.call(aten.clone.default, squares, memory_format=torch.contiguous_format)
    rows = editor.reshaped(ordered, (factor, count // factor, *value_of(ordered).shape[3:]))
    rows = editor.permuted(rows, (0, 1, 4, 2, 3)) if rest else rows
    return [editor.call(aten.select.int, rows, 0, row) for row in range(factor)]


def _fold(shuffle: Any) -> None:
    (convolution, *steps), factor, result = _path(shuffle), shuffle.args[1], value_of(shuffle)
    x, weight, bias, *settings = convolution.args
    if result.dim() != 4 or result.dtype not in (*HALVES, torch.float32) or settings[3] or settings[5] != 1:
        raise Refused("its layer is no dense one of images")
    samples, channels, height, width = result.shape
    if not all(type(each) is int for each in (factor, width, *value_of(weight).shape)) or not 1 < factor <= MOST_ROWS:
        raise Refused("its width is open, or its squares are large")
    if channels % CHANNEL_UNIT or channels < LEAST_CHANNELS or not result.numel():
        raise Refused("its channels are no whole vectors")
    editor, parts = Editor(convolution), []
    biases = _by_rows(editor, bias, factor) if bias else [None] * factor
    for filters in zip(_by_rows(editor, weight, factor), biases, strict=True):
        part = editor.call(convolution.target, x, *filters, *settings)
        if not layout_of(part).channels_last:
            part = editor.call(aten.clone.default, part, memory_format=torch.channels_last)
        for step in (each for each in steps if each is not shuffle):
            arguments, keywords = fx.map_arg((step.args, step.kwargs), lambda _, own=part: own)  # type: ignore[misc]
            part = Editor(step).call(step.target, *arguments, **keywords)
        parts.append(part)
    editor = Editor(steps[-1])
    (joined := editor.call(aten.cat.default, parts, 3)).meta[INTERLEAVES] = True
    pixels = editor.reshaped(editor.permuted(joined, (0, 2, 3, 1)), (samples, height, width, channels))
    image = editor.permuted(pixels, (0, 3, 1, 2))
    if value_of(steps[-1]).is_contiguous():  # layouts.py undoes this where a convolution reads it.
        image = editor.call(aten.clone.default, image, memory_format=torch.contiguous_format)
    editor.replace(steps[-1], image)
    tidy(shuffle.graph)


def fold_shuffles(graph: fx.Graph) -> None:
    rewrite_each(graph, [aten.pixel_shuffle], _fold)
