"""Adds tensors to each other where a graph stacks them only to sum them, as in a feature pyramid."""

import functools
from typing import Any

import torch
from torch import fx

from solutions.graph.nodes.editing import Editor, Refused, arguments_of, aten, kind_of, rewrite_each, tidy, value_of
from solutions.graph.nodes.pools import reduced_dims
from solutions.graph.nodes.rounding import HALVES

MOST_ADDED = 8  # Each is an operand of a chain.


def _add_up(node: Any) -> None:
    """The sum is in float32, as PyTorch's is. Only the first part is converted, so the others are read as they lie."""
    stack, result, editor = node.args[0], value_of(node), Editor(node)
    if kind_of(stack) is not aten.stack or len(stack.users) > 1 or len(parts := stack.args[0]) > MOST_ADDED:
        raise Refused("it reduces no stack, or one that is stored anyway")
    if reduced_dims(node) != [arguments_of(stack)["dim"] % value_of(stack).dim()] or not result.is_contiguous():
        raise Refused("it reduces another dimension, or lies in another way")
    if {value_of(each).dtype for each in parts} != {result.dtype} or result.dtype not in (*HALVES, torch.float32):
        raise Refused("it is of another type than a chain works in")
    first = editor.converted(parts[0], torch.float32, result.device)
    total = functools.reduce(functools.partial(editor.call, aten.add.Tensor), parts[1:], first)
    total = editor.call(aten.div.Tensor, total, len(parts)) if kind_of(node) is aten.mean else total
    narrow = editor.converted(total, result.dtype, result.device)
    editor.replace(node, editor.call(aten.clone.default, narrow, memory_format=torch.contiguous_format))


def add_stacks(graph: fx.Graph) -> None:
    rewrite_each(graph, [aten.sum, aten.mean], _add_up)
    tidy(graph)
