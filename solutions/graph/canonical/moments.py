"""Makes the moments of a concatenation from those of its parts, as a U-Net's norms need them.

The kernel that makes a part can take its moments in passing, while those of the whole would take a pass.
"""

import operator
from typing import Any

import torch
from torch import fx

from solutions.geometry import example_of
from solutions.graph.nodes.editing import (
    RESHAPES,
    Editor,
    Refused,
    arguments_of,
    aten,
    kind_of,
    rewrite_each,
    tidy,
    value_of,
)
from solutions.graph.nodes.pools import reduced_dims
from solutions.graph.nodes.rounding import IDENTITIES
from solutions.runtime import selection

MOST_PARTS = 4  # Each takes a launch to join its moments.


def _concatenation_of(node: Any) -> Any:
    """Finds the one along the channels that the node is, once widened, and perhaps with its channels in groups."""
    x = value_of(node)
    while kind_of(node) in (*RESHAPES, *IDENTITIES) and value_of(node).dtype in (x.dtype, value_of(node.args[0]).dtype):
        node = node.args[0]
    if node.target is not aten.cat.default or (own := value_of(node)).dim() < 3 or x.dtype != torch.float32:
        raise Refused("it is no concatenation of images in float32")
    parts, space = node.args[0], own.shape[2:]
    alike = all((each.dim(), each.dtype) == (own.dim(), own.dtype) and each.numel() for each in map(value_of, parts))
    if not alike or arguments_of(node)["dim"] % own.dim() != 1 or own.device != x.device:
        raise Refused("its parts differ, or do not lie along the channels")
    if x.dim() < own.dim() or (x.shape[0], x.shape[-len(space) :]) != (own.shape[0], space):
        raise Refused("its samples or its positions have been reshaped")
    nests = any(kind_of(each) is aten.cat for each in parts)
    small = any(example_of(value_of(each).numel()) < selection.LEAST_ELEMENTS for each in parts)
    if nests or small or len(parts) > MOST_PARTS:
        raise Refused("one pass is quicker than the launches for its parts")
    return node


def _pair(editor: Editor, x: fx.Node, dims: list[int]) -> list[fx.Node]:
    both = editor.call(aten.var_mean.correction, x, dims, correction=0)
    return [editor.call(operator.getitem, both, index) for index in range(2)]


def _from_parts(node: Any) -> None:
    """A group's variance is the mean of its channels' variances, and the variance of their means."""
    x, dims, editor = value_of(node.args[0]), reduced_dims(node), Editor(node)
    cat = _concatenation_of(node.args[0])
    space = [*range(2, value_of(cat).dim())]
    first = x.dim() - len(space)
    if dims[-len(space) :] != [*range(first, x.dim())] or arguments_of(node).get("correction") != 0:
        raise Refused("it leaves a part of space, or corrects its variance")
    joins = dims[0] == 0
    wide = (editor.converted(part, torch.float32, x.device) for part in cat.args[0])
    pairs = [_pair(editor, each, [0] * joins + space) for each in wide]
    joined = (editor.call(aten.cat.default, list(own), -1) for own in zip(*pairs, strict=True))
    variance, mean = (editor.reshaped(each, x.shape[joins:first]) for each in joined)
    if grouped := [dim - joins for dim in dims if 0 < dim < first]:
        spread, mean = _pair(editor, mean, grouped)
        variance = editor.call(aten.add.Tensor, editor.call(aten.mean.dim, variance, grouped), spread)
    for user in list(node.users):
        editor.replace(user, (variance, mean)[user.args[1]])


def measure_parts(graph: fx.Graph) -> None:
    rewrite_each(graph, [aten.var_mean], _from_parts)
    tidy(graph)
