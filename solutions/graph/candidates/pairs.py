"""Finds two blocks of pointwise layers, as in an MLP, of which the later is all that reads the earlier."""

import math
import operator
from typing import Any

from torch import fx

from solutions.geometry import Summing, example_of
from solutions.graph.candidates.finishing import block_of
from solutions.graph.nodes.editing import VIEWS, Refused, aten, kind_of, layout_of
from solutions.ops.block import Block, as_rows
from solutions.ops.fused import FUSED
from solutions.ops.pair import Pair
from solutions.runtime import selection


def _is_pointwise(block: Block) -> bool:
    a, plain = block.arguments, type(block) is Block and not block.pool and block.summing == Summing()
    if not plain or a.kind != "dense" or a.groups != 1:
        return False
    return math.prod(block.weight.size[2:]) == max(a.stride) == 1 and not any(a.padding)


def _earlier_call(later: Any) -> Any:
    node = later.args[0]
    while kind_of(node) in VIEWS and node.target is not aten.view.dtype and len(node.users) == 1:
        node = node.args[0]
    ours = node.target is operator.getitem and node.args[0].target is FUSED
    if not ours or len(node.users) > 1 or later.args[0] in later.args[3]:
        raise Refused("its input is not one block's, or has other readers")
    return node.args[0]


def pair_of(later: Any) -> tuple[fx.Node, Pair, tuple[Any, ...]]:
    """Takes the call of a block. Returns the earlier call, the block of both, and that block's inputs."""
    earlier, (_, weight, bias, operands, *_) = _earlier_call(later), later.args
    first, second = block_of(earlier), block_of(later)
    if not (_is_pointwise(first) and _is_pointwise(second) and second.prologue.is_empty):
        raise Refused("they are not both plain pointwise layers")
    chain = first.first
    if chain.results != [chain.kept] or chain.reduces_channels:
        raise Refused("what lies between them has further results, or reduces its channels")
    alike = all(side.is_dense(True) for side in (first.target, second.source))
    if not alike or as_rows(first.target) != as_rows(second.source):
        raise Refused("the later reads other cells than the earlier writes")
    if not layout_of(weight).is_dense(False) or (bias and layout_of(bias).stride != (1,)):
        raise Refused("its parameters have gaps")
    if example_of(first.target.elements) < selection.LEAST_ELEMENTS:
        raise Refused("it is small")
    inputs = *earlier.args[:3], [*earlier.args[3], weight, *operands, *filter(None, [bias])]
    return earlier, Pair.of(first, second, bias and layout_of(bias)), inputs
