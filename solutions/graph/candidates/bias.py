"""Takes the bias out of a convolution that stays with PyTorch, or whose outputs are measured against each other.

A kernel starts its sums from the bias, and tensor cores cut each sum short as they add to it. That costs some tens of
units in the bias's last place. It shows only where a later step removes a bias that is far larger than the rest, so
there the chain adds the bias to the finished sums.
"""

import operator
from typing import Any

import torch
from torch import fx

from solutions.graph.candidates.blocks import is_depthwise
from solutions.graph.candidates.regions import IDENTITIES, MOMENTS
from solutions.graph.nodes.editing import VIEWS, Editor, aten, kind_of, value_of
from solutions.graph.nodes.lowering import LOWERINGS
from solutions.graph.nodes.pools import KINDS, REDUCTIONS
from solutions.graph.nodes.rounding import is_new_layout
from solutions.graph.nodes.slices import SPLITS
from solutions.ops.concatenation import CONCATENATED

CARRIERS = {
    *LOWERINGS,
    *IDENTITIES,
    *VIEWS,
    *KINDS,
    *REDUCTIONS,
    *SPLITS,
    aten.slice,
    aten.select,
    aten.cat,
    CONCATENATED.overloadpacket,
    aten.expand,
}
AFFINE = aten.add, aten.sub, aten.mul, aten.div
NORMS = {aten.sub}, {aten.add, aten.mul}, {aten.add, aten.div}  # The steps by which stored statistics may be applied.


def _broadcasts(node: fx.Node, reached: set[fx.Node]) -> bool:
    """Says whether the node reads a tensor that is smaller than its result, as a mean is."""
    return any(value_of(each).numel() < value_of(node).numel() for each in node.all_input_nodes if each not in reached)


def _may_cancel(node: fx.Node) -> bool:
    """Says whether the node's values reach a variance, both sides of a difference, or a norm's stored statistics."""
    reached, pending, broadcasting = {node}, [node], set()
    while pending:
        for user in pending.pop().users:
            both = kind_of(user) is aten.sub and sum(each in reached for each in user.all_input_nodes) == 2
            broadcasting |= {kind_of(user)} if kind_of(user) in AFFINE and _broadcasts(user, reached) else set()
            if both or kind_of(user) in MOMENTS or any(steps <= broadcasting for steps in NORMS):
                return True
            if user not in reached and (kind_of(user) in CARRIERS or user.target is operator.getitem):
                reached.add(user)
                pending.append(user)
    return False


def _without_bias(node: Any) -> fx.Node:
    """Adds the bias as a step of its own, and returns the convolution that takes the node's place."""
    (x, weight, bias, *rest), result, editor = node.args, value_of(node), Editor(node)
    sums = editor.call(node.target, x, weight, None, *rest)
    shift = editor.reshaped(bias, (result.shape[1], *[1] * (result.dim() - 2)))
    editor.replace(node, editor.call(aten.add.Tensor, sums, shift))
    return sums


def with_late_bias(node: Any) -> fx.Node:
    """Returns the convolution that takes the node's place, or else the node.

    A 16-bit result hides the error anyway, and a depthwise layer sums in float32 as PyTorch's does.
    """
    if node.args[2] is None or value_of(node).dtype != torch.float32 or is_depthwise(node) or not _may_cancel(node):
        return node
    return _without_bias(node)


def leave_bias_to_passes(node: Any) -> None:
    """Takes what stays with PyTorch. cuDNN adds no bias, so that would be a pass, unless the layout changes anyway."""
    if node.target is aten.convolution.default and node.args[2] is not None and not any(map(is_new_layout, node.users)):
        _without_bias(node)
