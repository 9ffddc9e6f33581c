"""Keeps `as_strided` and its relatives from Inductor, wherever that could read other memory than eager PyTorch does.

Inductor counts an offset from the start of the buffer that it has chosen for a tensor. That loses the offset of a view,
and that of an input, which may differ from call to call. It also moves an input that is not aligned, and drops a copy
that changes nothing.
"""

import operator
from typing import Any

import torch
from torch import fx

from solutions.geometry import factors_in, filled
from solutions.graph.nodes.editing import Editor, aten, kind_of, layout_of, value_of
from solutions.graph.nodes.slices import STRIDED, is_exposed, owner_of
from solutions.graph.nodes.values import fake_of
from solutions.runtime import inductor_private

MISREAD = "PyTorch's compiler could lose the offset of its as_strided"


def _strided_nodes(graph: fx.Graph) -> list[Any]:
    return [node for node in graph.nodes if kind_of(node) in STRIDED]


def anchor_strided_views(graph: fx.Graph) -> None:
    """Makes `as_strided` of a view read the tensor that owns the memory, if the graph has made that."""
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        owner, result = owner_of(node), value_of(node)
        if owner.op == "call_function" and value_of(owner).dtype == result.dtype:
            editor, offset = Editor(node), fake_of(node).storage_offset()
            offset = offset if isinstance(offset, int) else editor.size(offset)
            new = editor.call(node.target, owner, list(result.shape), list(result.strides), offset)
            editor.replace(node, new)


def _is_alike(node: fx.Node, other: fx.Node) -> bool:
    if not torch.is_tensor(node.meta.get("val")):
        return False
    own, wanted = value_of(node), value_of(other)
    return (own.example, own.dtype) == (wanted.example, wanted.dtype)


def _may_lie_elsewhere(tensor: fx.Node) -> bool:
    """Says whether the tensor has an offset or is an input, or might be replaced by an operand that has or is."""
    found = [tensor]
    for node in found:
        offset = fake_of(node).storage_offset()
        if not isinstance(offset, int) or offset or (owner := owner_of(node)).op != "call_function":
            return True
        found += [each for each in owner.all_input_nodes if _is_alike(each, owner) and each not in found]
    return False


def _held(editor: Editor, node: fx.Node) -> fx.Node:
    """Inductor's own operator for this cannot order strides that are open."""
    strides = value_of(node).strides
    if not factors_in(strides):
        return editor.call(inductor_private.stride_order_operator(), node, list(strides))
    order = sorted(range(len(strides)), key=lambda dim: -filled(strides[dim]))
    dense = editor.call(aten.clone.default, editor.permuted(node, order), memory_format=torch.contiguous_format)
    return editor.permuted(dense, [order.index(dim) for dim in range(len(order))])


def hold_results(graph: fx.Graph) -> None:
    """Inductor traces a graph again by its own rules, but a backward pass counts on the strides of what was saved."""
    for node in (output := graph.output_node()).all_input_nodes:
        call = node.all_input_nodes[0] if node.target is operator.getitem else node
        made = getattr(call.target, "namespace", "") == "aten" and owner_of(node) is node
        if made and value_of(node).dim() > 2 and any(map(layout_of(node).is_dense, (False, True))):
            output.replace_input_with(node, _held(Editor(output), node))


def misleads_inductor(graph: fx.Graph) -> bool:
    return any(_may_lie_elsewhere(node.args[0]) for node in _strided_nodes(graph))


def misleads_tracer(graph: fx.Graph) -> bool:
    """Says whether the graph addresses an input's memory, and then returns that or writes to the input.

    The tracer keeps the first call's offset for a returned view, and writes only within an input's own elements.
    """
    written = {node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}
    nodes = [node for node in _strided_nodes(graph) if owner_of(node.args[0]).op == "placeholder"]
    return any(owner_of(node.args[0]) in written or (owner_of(node) is not node and is_exposed(node)) for node in nodes)


def names_strided(graph: fx.Graph) -> bool:
    """Says whether one of Dynamo's graphs calls such a function itself."""
    calls = (node.target for node in graph.nodes if node.op in ("call_function", "call_method"))
    return any(getattr(each, "__name__", str(each)).startswith("as_strided") for each in calls)
