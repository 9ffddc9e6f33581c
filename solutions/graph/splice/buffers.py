"""Has blocks write where the rewrites have planned: into a concatenation's buffer, or over one of their operands.

The graph then changes tensors, and its order matters. So this comes after all other rewrites.
"""

import operator
from typing import Any, NamedTuple

from torch import fx

from solutions.geometry import filled
from solutions.graph.nodes.editing import (
    VIEWS,
    Editor,
    aten,
    kind_of,
    note_edited,
    rewrite_each,
    tidy,
    value_of,
)
from solutions.graph.nodes.slices import has_row_gaps
from solutions.graph.splice.copies import settle_copies
from solutions.ops.concatenation import CONCATENATED, PART, PLACE
from solutions.ops.fused import FUSED, FUSED_INTO

# Inductor's option. Moved past a later write, a reader of a buffer would make it copy that whole buffer.
IN_ORDER = {"reorder_for_locality": False}
OVERWRITE = "overwrite"  # Under this key, a call has the places of a result and of the operand that it is written over.


class Slot(NamedTuple):
    concatenation: Any  # One of those that hold it.
    start: int
    part: Any


def _result_of(node: Any) -> Any:
    """Returns the result of a block that the node is a view of, or None."""
    if kind_of(node) not in VIEWS:
        return node if node.target is operator.getitem and node.args[0].target is FUSED else None
    copies = kind_of(node) is aten.reshape and not value_of(node.args[0]).has_view(value_of(node).shape)
    return None if copies else _result_of(node.args[0])


def _write_into(call: Any, targets: dict[int, fx.Node]) -> None:
    """Its other results get tensors of their own."""
    editor = Editor(call)
    results = [targets.get(index) or editor.empty(each.shape, each) for index, each in enumerate(value_of(call))]
    editor.call(FUSED_INTO, *call.args[:4], results, *call.args[4:])
    for user in call.users:
        user.replace_all_uses_with(results[user.args[1]])
        note_edited(user)


def _overwrite(call: Any) -> None:
    """The operand lies in channels last, whatever the order of its dimensions."""
    (result, place), editor = call.meta[OVERWRITE], Editor(call)
    (samples, channels, *space), operand = value_of(call)[result].shape, call.args[3][place]
    strides = filled(value_of(operand).strides)
    ordered = editor.permuted(operand, sorted(range(len(strides)), key=strides.__getitem__, reverse=True))
    rows = editor.call(aten.view.default, ordered, [samples, *space, channels])
    _write_into(call, {result: editor.permuted(rows, (0, len(space) + 1, *range(1, len(space) + 1)))})


class _Buffers:
    def __init__(self) -> None:
        self.made: dict[int, fx.Node] = {}

    def slice(self, editor: Editor, concatenation: Any, start: int, like: fx.Node) -> fx.Node:
        """A buffer is made where it is first written."""
        *_, dim, number, _, length = concatenation.args
        if number not in self.made:
            own = value_of(concatenation)
            self.made[number] = editor.empty((*own.shape[:dim], length, *own.shape[dim + 1 :]), own)
        if (end := start + value_of(like).shape[dim]) - start == length:
            return self.made[number]
        return editor.call(aten.slice.Tensor, self.made[number], dim, start, end)

    def fill_by_block(self, call: Any, slots: list[Slot]) -> None:
        editor, places = Editor(call), {_result_of(slot.part).args[1]: slot for slot in slots}
        shapes = [list(each.shape) for each in value_of(call)]
        views = {i: editor.call(aten.view.default, self.slice(editor, *slot), shapes[i]) for i, slot in places.items()}
        _write_into(call, views)

    def fill_by_copy(self, slot: Slot) -> None:
        editor = Editor(slot.part.next)
        target = self.slice(editor, *slot)
        if slot.part.target is PART:
            slot.part.replace_all_uses_with(target)
            note_edited(slot.part)
        editor.call(PLACE, target, slot.part.args[0] if slot.part.target is PART else slot.part)


def _writers(concatenations: list[Any]) -> dict[fx.Node, list[Slot]]:
    """Groups the slots by the call of the block that writes them. A part that is to be copied stands for itself."""
    slots: dict[tuple[int, int], Slot] = {}
    for node in concatenations:
        parts, _, dim, number, start, _ = node.args
        for part in parts:
            slots.setdefault((number, start), Slot(node, start, part))
            start += value_of(part).shape[dim]
    found: dict[fx.Node, list[Slot]] = {}
    for slot in slots.values():
        found.setdefault(result.args[0] if (result := _result_of(slot.part)) else slot.part, []).append(slot)
    return found


def _give_back(concatenation: Any) -> None:
    """No pass of ours leaves gaps between rows. So if no block has taken such parts, PyTorch's compiler joins them."""
    parts, _, dim, *_ = concatenation.args
    if all(part.target is PART and has_row_gaps(part) for part in parts):
        editor = Editor(concatenation)
        editor.replace(concatenation, editor.call(aten.cat.default, [part.args[0] for part in parts], dim))


def make_buffers(graph: fx.Graph) -> dict[str, Any]:
    """Returns the options that Inductor then needs."""
    rewrite_each(graph, [CONCATENATED.overloadpacket], _give_back)
    tidy(graph)
    concatenations: list[Any] = graph.find_nodes(op="call_function", target=CONCATENATED)
    buffers = _Buffers()
    for writer, slots in sorted(_writers(concatenations).items()):
        if writer.target is FUSED:
            buffers.fill_by_block(writer, slots)
        else:
            buffers.fill_by_copy(*slots)
    for node in concatenations:
        node.replace_all_uses_with(buffers.slice(Editor(node), node, node.args[4], node))
        note_edited(node)
    for call in (in_place := [node for node in graph.nodes if OVERWRITE in node.meta]):
        _overwrite(call)
    settle_copies(graph, buffers.made.values())
    tidy(graph)
    return IN_ORDER if concatenations or in_place else {}
