"""Has PyTorch's compiler do a graph's small work in few launches.

It gives a kernel of its own to the cast of each weight, and to each of a norm's vectors. Those would be half of a
training step's launches. What goes through one `foreach` operator shares a kernel, with the steps that lead to it.
"""

import operator
from collections import defaultdict
from typing import Any

from torch import fx

from solutions.graph.candidates.elementwise import leading_to, reads_memory
from solutions.graph.capture.meetings import STEPS
from solutions.graph.nodes.editing import VIEWS, Editor, aten, base_of, kind_of, layout_of, tidy_all, value_of
from solutions.graph.nodes.slices import owner_of
from solutions.graph.nodes.values import Value

MOST_SMALL, MOST_CAST = 1 << 16, 1 << 23  # Elements.
MOST_TOGETHER = 24  # Triton takes ten times as long to compile four times as many.
# Inductor's option. In torch 2.11, it fails to reorder the loops of a `foreach` that it has fused with a step.
AS_ORDERED = {"loop_ordering_after_fusion": False}
MOVABLE = {*STEPS, aten.new_empty_strided, aten.full, aten.sum, aten.mean}


def _has_at_most(node: fx.Node, most: int) -> bool:
    fixed = isinstance(value := value_of(node), Value) and all(type(n) is int for n in (*value.shape, *value.strides))
    return fixed and 0 < value.numel() <= most


def _is_plain_cast(node: Any) -> bool:
    if kind_of(node) is not aten._to_copy or not _has_at_most(node, MOST_CAST):
        return False
    return value_of(node).device == value_of(node.args[0]).device and layout_of(node) == layout_of(node.args[0])


def _origins(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Maps what is in memory, and the small work on that, to the last call that it waits for."""
    found: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        inputs = node.all_input_nodes
        if node.op == "placeholder" or reads_memory(node):
            found[node] = next(iter(graph.nodes)) if node.op == "placeholder" else node
        elif all(each in found for each in inputs):
            small = kind_of(node) in MOVABLE and all(_has_at_most(each, MOST_SMALL) for each in (node, *inputs))
            if small or _is_plain_cast(node) or kind_of(node) in VIEWS or node.target is operator.getitem:
                found[node] = max((found[each] for each in inputs), default=next(iter(graph.nodes)))
    return found


def _is_stored_alone(node: fx.Node) -> bool:
    """Says whether the node's values would take a launch, if they are to be in memory."""
    made = kind_of(node) in STEPS and owner_of(node) is node
    return made and value_of(node).dtype.is_floating_point and value_of(node).dim() > 0


def _view_like(editor: Editor, view: Any, base: fx.Node) -> fx.Node:
    if base_of(view) is view:
        return base
    return editor.call(view.target, _view_like(editor, view.args[0], base), *view.args[1:], **view.kwargs)


def _store_together(place: fx.Node, reads: dict[fx.Node, list[tuple[fx.Node, fx.Node]]]) -> None:
    """`reads` has the readers of each value, with the view of it that each takes."""
    for node in sorted(leading_to(reads, place)):
        place.prepend(node)
    call = (editor := Editor(place)).call(aten._foreach_mul.Scalar, list(reads), 1)
    for index, (node, own) in enumerate(reads.items()):
        stored = editor.laid_out(editor.call(operator.getitem, call, index), layout_of(node))
        views = {view: _view_like(Editor(min(r for r, v in own if v is view)), view, stored) for _, view in own}
        for reader, view in own:
            reader.replace_input_with(view, views[view])


def group_small_work(graph: fx.Graph) -> dict[str, Any]:
    """Joins what waits for one call, before the first that reads it. What is only returned comes last, all at once.

    Returns the options that Inductor then needs.
    """
    origins, reads = _origins(graph), defaultdict(list)
    for reader in filter(reads_memory, graph.nodes):
        for view in reader.all_input_nodes:
            if (node := base_of(view)) in origins and _is_stored_alone(node):
                reads[node].append((reader, view))
    end = min([graph.output_node(), *graph.find_nodes(op="call_function", target=aten.copy_.default)])
    groups: dict[Any, list[Any]] = defaultdict(list)
    for node, own in reads.items():
        if node < end and all(reader < end or reader.op == "output" for reader, _ in own):
            groups[own[0][0].op != "output" and origins[node], value_of(node).device].append((node, own))
    for group in groups.values():
        for first in range(0, len(group) - 1, MOST_TOGETHER):
            part = dict(group[first : first + MOST_TOGETHER])
            _store_together(min(end, *(own[0][0] for own in part.values())), part)
    tidy_all(graph)
    return AS_ORDERED if any(len(group) > 1 for group in groups.values()) else {}
