"""Finds the operators before a convolution that its kernel can run on the input as that is staged."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from solutions.epilogue.chain import Chain
from solutions.graph import lowering
from solutions.graph.cutting import constant_of
from solutions.graph.editing import Refused, kind_of, layout_of, value_of


class Prologue(NamedTuple):
    chain: Chain
    source: fx.Node
    nodes: list[fx.Node]


def _given(node: fx.Node, value: Any, of_constant: Callable[[float], Any]) -> Any:
    """Returns the node's arguments and keywords, with `value` in the place of the one tensor that is no constant."""

    def replaced(each: fx.Node) -> Any:
        return value if (number := constant_of(each)) is None else of_constant(number)

    return fx.map_arg((node.args, node.kwargs), replaced)


def _lowered(nodes: list[Any]) -> Chain | None:
    steps, zero = lowering.Steps(), torch.zeros((), device="cpu")
    value = lowering.Value(steps, 0)
    for node in nodes:
        arguments, keywords = _given(node, value, steps.value)
        try:
            value = lowering.LOWERINGS[kind_of(node)](*arguments, **keywords)
        except Refused:
            return None
        arguments, keywords = _given(node, zero, zero.new_tensor)
        zero = node.target(*arguments, **keywords)
    return Chain(steps.frozen(), kept=value.index) if zero == 0 else None


def prologue_of(convolution: Any) -> Prologue | None:
    """Takes the operators before a convolution that need nothing but one value, if they keep padding zero."""
    last, nodes = convolution.args[0], list[fx.Node]()
    while kind_of(last) in lowering.LOWERINGS and len(last.users) == 1:
        given = [each for each in last.all_input_nodes if constant_of(each) is None]
        if [(value_of(each).dtype, layout_of(each)) for each in given] != [(value_of(last).dtype, layout_of(last))]:
            break
        nodes, last = [last, *nodes], given[0]
    chain = _lowered(nodes) if nodes else None
    return chain and Prologue(chain, last, nodes)
