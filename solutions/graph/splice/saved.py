"""Readies what a forward pass has saved, for a backward pass that writes over some of it and counts on its strides."""

from typing import Any

from torch import fx

from solutions.graph.nodes.editing import layout_of
from solutions.graph.nodes.slices import owner_of
from solutions.graph.splice.buffers import OVERWRITE
from solutions.ops.concatenation import IN_BUFFERS
from solutions.runtime import torch_private


class Saved:
    """It takes the forward pass as it was traced, and the backward pass as it was rewritten."""

    def __init__(self, forward: fx.Graph, backward: fx.Graph) -> None:
        inputs = dict(enumerate(backward.find_nodes(op="placeholder")))
        slices = {node.name for node in forward.output_node().all_input_nodes if owner_of(node).target in IN_BUFFERS}
        calls: list[Any] = [node for node in backward.nodes if OVERWRITE in node.meta]
        overwritten = {owner_of(call.args[3][call.meta[OVERWRITE].operand]) for call in calls}
        self.overwritten = [place for place, node in inputs.items() if node in overwritten]
        self.slices = {place: layout_of(node) for place, node in inputs.items() if node.name in slices}

    def ready(self, values: list[Any]) -> list[Any]:
        """A graph that is kept needs its tensors again. A hook that offloads a slice brings it back without gaps."""
        for place in self.overwritten if torch_private.keeps_graph() else ():
            values[place] = values[place].clone()
        for place, layout in self.slices.items():
            values[place] = layout.restored(values[place])
        return values
