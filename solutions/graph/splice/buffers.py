"""Makes the buffers that canonical/concatenations.py has planned, and has each block write its parts into them.

The graph then changes tensors, and its order matters. So this comes after all other rewrites.
"""

import operator
from typing import Any, NamedTuple

from torch import fx

from solutions.graph.nodes.editing import Editor, aten, base_of, note_edited, tidy, value_of
from solutions.graph.nodes.values import Value, fake_of
from solutions.ops.concatenation import CONCATENATED, PART, PLACE
from solutions.ops.fused import FUSED, FUSED_INTO

# Inductor's option. Moved past a later write, a reader of a buffer would make it copy that whole buffer.
IN_ORDER = {"reorder_for_locality": False}


class Slot(NamedTuple):
    concatenation: Any  # One of those that hold it.
    start: int
    part: Any


def _result_of(part: fx.Node) -> Any:
    """Returns the result of a block that the part is a view of, or None."""
    base = base_of(part)
    ours = base.target is operator.getitem and base.args[0].target is FUSED
    return base if ours and fake_of(base).untyped_storage() is fake_of(part).untyped_storage() else None


def _empty(editor: Editor, size: Any, like: Value) -> fx.Node:
    return editor.call(aten.empty_strided.default, list(size), list(like.strides), dtype=like.dtype, device=like.device)


class _Buffers:
    def __init__(self) -> None:
        self.made: dict[int, fx.Node] = {}

    def slice(self, editor: Editor, concatenation: Any, start: int, like: fx.Node) -> fx.Node:
        """A buffer is made where it is first written."""
        *_, dim, number, _, length = concatenation.args
        if number not in self.made:
            own = value_of(concatenation)
            self.made[number] = _empty(editor, (*own.shape[:dim], length, *own.shape[dim + 1 :]), own)
        if (end := start + value_of(like).shape[dim]) - start == length:
            return self.made[number]
        return editor.call(aten.slice.Tensor, self.made[number], dim, start, end)

    def fill_by_block(self, call: Any, slots: list[Slot]) -> None:
        editor, places = Editor(call), {_result_of(slot.part).args[1]: slot for slot in slots}
        results = [
            editor.call(aten.view.default, self.slice(editor, *places[index]), list(each.shape))
            if index in places
            else _empty(editor, each.shape, each)
            for index, each in enumerate(value_of(call))
        ]
        editor.call(FUSED_INTO, *call.args[:4], results, *call.args[4:])
        for user in call.users:
            user.replace_all_uses_with(results[user.args[1]])
            note_edited(user)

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


def make_buffers(graph: fx.Graph) -> dict[str, Any]:
    """Returns the options that Inductor then needs."""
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
    tidy(graph)
    return IN_ORDER if concatenations else {}
