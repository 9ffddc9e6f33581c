"""Readies what a forward pass has saved, for a backward pass that writes over some of it and counts on its strides."""

from collections.abc import Collection
from typing import Any

from torch import fx

from solutions.graph.nodes.editing import layout_of
from solutions.graph.nodes.slices import owner_of
from solutions.ops.concatenation import IN_BUFFERS
from solutions.runtime import torch_private


class Saved:
    """It takes both graphs as they were traced, and the names of the inputs that the backward pass writes over."""

    def __init__(self, forward: fx.Graph, backward: fx.Graph, overwritten: Collection[str]) -> None:
        inputs = dict(enumerate(backward.find_nodes(op="placeholder")))
        slices = {node.name for node in forward.output_node().all_input_nodes if owner_of(node).target in IN_BUFFERS}
        self.overwritten = [place for place, node in inputs.items() if node.name in overwritten]
        self.slices = {place: layout_of(node) for place, node in inputs.items() if node.name in slices}

    def ready(self, values: list[Any]) -> list[Any]:
        """A graph that is kept needs its tensors again. A hook that offloads a slice brings it back without gaps."""
        for place in self.overwritten if torch_private.keeps_graph() else ():
            values[place] = values[place].clone()
        for place, layout in self.slices.items():
            if values[place].stride() != layout.stride:
                values[place] = layout.empty(values[place]).copy_(values[place])
        return values
