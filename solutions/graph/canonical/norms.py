"""Makes a scale and a shift of each batch norm with running statistics, so that it takes one product and one sum.

A network has dozens of such norms, and a launch for each would cost the host a fifth of a call. So the scales and the
shifts of norms that are alike come from one pass over their joined parameters.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from solutions.graph.nodes.editing import Editor, aten, value_of
from solutions.ops import library

LEAST_JOINED = 6  # Joining takes launches of its own.
ALIGNMENT = 4  # Channels. A chain reads 16 bytes at a time, and copies an operand that starts elsewhere.

# PyTorch's compiler would turn `cat` into a copy for each tensor.
JOINED = library.define("joined", "(Tensor[] tensors) -> Tensor", torch.cat, torch.cat)


def _parts(editor: Editor, tensors: list[fx.Node], count: int) -> list[fx.Node]:
    """Joins the tensors in memory, and cuts the whole into `count` equal parts."""
    whole = editor.reshaped(editor.call(JOINED, tensors), (count, -1))
    return [editor.call(aten.select.int, whole, 0, index) for index in range(count)]


def _scale_and_shift(nodes: list[Any]) -> list[fx.Node]:
    editor, (x, *first, _, eps), several = Editor(nodes[0]), nodes[0].args, len(nodes) > 1
    wide, places = torch.promote_types(value_of(x).dtype, torch.float32), [i for i, each in enumerate(first) if each]
    given = [node.args[1 + place] for place in places for node in nodes]
    given = _parts(editor, given, len(places)) if several else given
    own = {place: editor.converted(each, wide, value_of(x).device) for place, each in zip(places, given, strict=True)}
    weight, bias, mean, variance = own.get(0, 1), own.get(1, 0), own[2], own[3]
    spread = editor.call(aten.rsqrt.default, editor.call(aten.add.Tensor, variance, eps))
    scale = editor.call(aten.mul.Tensor, spread, weight)
    moved = editor.call(aten.neg.default, editor.call(aten.mul.Tensor, mean, scale))
    found = [scale, editor.call(aten.add.Tensor, moved, bias)]
    # If these were not in memory, the compiler would work each slice out in a launch of its own.
    return _parts(editor, found, 2) if several else found


def _replace(nodes: list[Any]) -> None:
    """Tracing a reshape is slow, so norms of one rank share theirs."""
    whole, end, shaped = _scale_and_shift(nodes), 0, dict[int, list[fx.Node]]()
    for node in nodes:
        editor, (_, channels, *space) = Editor(node), value_of(node.args[0]).shape
        if len(space) not in shaped:
            shaped[len(space)] = [editor.reshaped(each, (*value_of(each).shape, *[1] * len(space))) for each in whole]
        own = shaped[len(space)]
        if nodes[1:]:  # A norm by itself may have an open number of channels, as an instance norm does.
            own, end = [editor.call(aten.slice.Tensor, each, 0, end, end + channels) for each in own], end + channels
        scale, shift = own
        result = editor.call(aten.add.Tensor, editor.call(aten.mul.Tensor, node.args[0], scale), shift)
        for user in [user for user in node.users if (user.target, user.args[1]) == (operator.getitem, 0)]:
            editor.replace(user, result)


def decompose_running_norms(graph: fx.Graph) -> None:
    alike: dict[Any, list[fx.Node]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=aten._native_batch_norm_legit_no_training.default):
        x, *tensors, _, eps = node.args
        joins = value_of(x).shape[1] % ALIGNMENT == 0 and all(each.op == "placeholder" for each in tensors if each)
        kinds = (each and (value_of(each).dtype, value_of(each).device) for each in (x, *tensors))
        alike[(eps, *kinds) if joins else node].append(node)
    for nodes in alike.values():
        for group in [nodes] if len(nodes) >= LEAST_JOINED else [[node] for node in nodes]:
            _replace(group)
