"""Reads the zeros that a graph puts around a convolution's input, which its windows can stand for."""

from typing import Any

from torch import fx

from solutions.graph.nodes.editing import aten, value_of
from solutions.graph.nodes.passes import BACKWARD, WEIGHTS_ALONE

PAD = aten.constant_pad_nd.default


def amounts_of(node: Any) -> list[tuple[int, int]] | None:
    """Returns what a padding adds before and after each dimension, or None if that may change."""
    given = [*node.args[1], *[0] * (2 * value_of(node).dim() - len(node.args[1]))]
    return [*zip(given[-2::-2], given[::-2], strict=True)] if all(type(each) is int for each in given) else None


def pads_space(node: Any) -> bool:
    """Says whether the node only adds zeros, and only along the axes of space."""
    if node.target is not PAD or node.kwargs or any(each != 0 for each in node.args[2:]):
        return False
    amounts = amounts_of(node)
    plain = amounts and amounts[:2] == [(0, 0)] * 2 and min(map(min, amounts)) >= 0
    return bool(plain and value_of(node.args[0]).numel())


def padding_of(convolution: Any) -> Any:
    """Takes a convolution or its backward pass. Returns the padding that its windows take in, or None."""
    backward = convolution.target is BACKWARD
    if not (convolution.target is aten.convolution.default or (backward and [*convolution.args[-1]] == WEIGHTS_ALONE)):
        return None
    given, transposed = convolution.args[backward], convolution.args[6 + backward]
    return given if pads_space(given) and not transposed else None


def reader_of(convolution: fx.Node) -> fx.Node:
    """Returns the node that reads the layer's input: its padding, or else itself."""
    return padding_of(convolution) or convolution


def input_of(convolution: fx.Node) -> Any:
    """Returns the layer's input without that padding, of a convolution or of its backward pass."""
    return (reader := reader_of(convolution)).args[reader.target is BACKWARD]


def added_by(convolution: Any) -> list[tuple[int, int]]:
    """Returns what that padding adds before and after each axis of space."""
    padding = padding_of(convolution)
    return ((padding and amounts_of(padding)) or [(0, 0)] * value_of(convolution.args[0]).dim())[2:]
