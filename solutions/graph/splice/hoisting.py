"""Does the small work on a graph's parameters and buffers outside the compiled code, for all of them at once.

That code checks each of its inputs on every call, and launches a kernel for each buffer that it writes. Most of a
network's inputs belong to its batch norms.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from solutions.graph.canonical.norms import JOINED, LEAST_JOINED
from solutions.graph.nodes.editing import aten, base_of, tidy_all, value_of
from solutions.ops.fused import FUSED
from solutions.runtime import torch_private

Boxed = Callable[[list[Any]], Any]  # It takes a list of its inputs, which it may clear.


def _hoist_joins(graph: fx.Graph, places: dict[fx.Node, int]) -> list[list[int]]:
    """Adds an input for each group of inputs that the graph joins, and returns the groups."""
    groups = []
    for node in graph.find_nodes(op="call_function", target=JOINED):
        if all(each in places for each in node.args[0]):
            groups.append([places[each] for each in node.args[0]])
            with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                whole = graph.placeholder(f"{node.name}_input")
            node.replace_all_uses_with(whole, propagate_meta=True)
            graph.erase_node(node)
    return groups


def _is_update(write: Any) -> bool:
    """Says whether the node gives a vector or a number a value that nothing else reads, as running statistics get."""
    old, new = write.args[:2]
    finished = (base := base_of(new)).target is operator.getitem and base.args[0].target is FUSED
    made = (finished or new.target in (aten.add.Tensor, aten._to_copy.default)) and len(new.users) == 1
    return old.op == "placeholder" and not write.users and made and value_of(old) == value_of(new)


def _hoist_updates(graph: fx.Graph, places: dict[fx.Node, int]) -> tuple[list[int], list[int]]:
    """Returns the inputs that count up by one, and those whose new values are now the graph's last results."""
    writes: list[Any] = graph.find_nodes(op="call_function", target=aten.copy_.default)
    writes = [each for each in writes if value_of(each).dim() < 2 and _is_update(each)]
    counted, copied, output = list[int](), list[int](), graph.output_node()
    for write in writes if len(writes) >= LEAST_JOINED else ():
        old, new = write.args[:2]
        if new.args == (old, 1) and not new.kwargs:
            counted.append(places[old])
        else:
            copied.append(places[old])
            output.args = ((*output.args[0], new),)  # type: ignore[misc]
        graph.erase_node(write)
    return counted, copied


def hoist(graph: fx.Graph) -> Callable[[Boxed], Boxed]:
    """Changes the graph's inputs and results. Returns what makes a function of the old ones from one of the new."""
    places = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    groups, (counted, copied) = _hoist_joins(graph, places), _hoist_updates(graph, places)
    if not (moved := {*counted, *(index for group in groups for index in group)}) and not copied:
        return lambda run: run
    tidy_all(graph)
    kept = [index for node, index in places.items() if node.users or index not in moved]
    for node in (node for node, index in places.items() if index in moved and not node.users):
        graph.erase_node(node)

    def call(run: Boxed, values: Sequence[Any]) -> Any:
        results = run([values[i] for i in kept] + [torch.cat([values[i] for i in group]) for group in groups])
        if counted:
            torch_private.add_to_each([values[i] for i in counted], 1)
        if copied:
            torch_private.copy_to_each([values[i] for i in copied], results[-len(copied) :])
        return results[: len(results) - len(copied)]

    return lambda run: functools.partial(call, run)
