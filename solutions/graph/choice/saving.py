"""Finds what a training step need not save for its backward pass, since the kernels that read it can make it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from solutions.graph.candidates import blocks, weight_gradients
from solutions.graph.candidates.prologue import Prologue, prologue_of
from solutions.graph.capture import meetings
from solutions.graph.choice import ranking
from solutions.graph.nodes.editing import Refused, aten, kind_of, value_of
from solutions.graph.nodes.lowering import LOWERINGS
from solutions.graph.nodes.padding import input_of, padding_of
from solutions.graph.nodes.passes import BACKWARD, WEIGHTS_ALONE, gradients_in


def _is_stored(node: fx.Node) -> bool:
    """A residual stream is stored by the chain that makes it, since a later chain reads it too."""
    return blocks.is_in_memory(node) or (kind_of(node) is aten.add and any(kind_of(u) is aten.add for u in node.users))


def _masks(joint: fx.Graph, forward: fx.Graph) -> Iterator[fx.Node]:
    """Yields the masks that a chain would make or read. It compares for nothing, but cannot store truth values."""
    gradients, made = gradients_in(joint), {node.name for node in forward.nodes}
    for node in joint.find_nodes(op="call_function", target=aten.where.self):
        behind = meetings.sources_of(node.all_input_nodes[0]) - gradients
        if any(map(blocks.is_convolution, behind | meetings.sources_of(node) & gradients)):
            own = (each for each in behind if each.name not in made and kind_of(each) in LOWERINGS)
            yield from (each for each in own if value_of(each).dtype == torch.bool)


def _paying_prologue(convolution: fx.Node, gradient: fx.Node) -> Prologue | None:
    """Returns the layer's prologue, if that seems quicker in both kernels than one pass before them."""
    blocks.check(convolution)
    if blocks.convolution_arguments(convolution).kind == "transposed":
        return None
    if not (prologue := prologue_of(convolution, _is_stored)):
        return None
    bare = blocks.bare_block(convolution), weight_gradients.bare_block(gradient)
    own = sum(ranking.block_clocks(each, convolution, prologue) for each in bare)
    stored = ranking.bare_clocks(convolution, 2 * blocks.input_bytes(convolution), 1)
    return prologue if own < stored + ranking.block_clocks(bare[1], convolution) else None


def savings(joint: fx.Graph, forward: fx.Graph, device_type: str) -> dict[str, bool]:
    """Takes a joint graph and a copy of its forward part. Says of some nodes, by name, whether they are to be saved."""
    nodes: list[Any] = joint.find_nodes(op="call_function", target=BACKWARD)
    gradients = {input_of(node).name: node for node in nodes if list(node.args[-1]) == WEIGHTS_ALONE}
    found = {node.name: False for node in _masks(joint, forward)}
    for node in forward.find_nodes(op="call_function", target=aten.convolution.default):
        gradient = value_of(node).device.type == device_type and gradients.get(input_of(node).name)
        if not gradient:
            continue
        if padding := padding_of(node):
            found |= {padding.name: False, input_of(node).name: True}
        with contextlib.suppress(Refused):
            if prologue := _paying_prologue(node, gradient):
                found |= {each.name: False for each in prologue.nodes} | {prologue.source.name: True}
    return found
