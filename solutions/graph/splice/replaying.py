"""Replays a compiled graph as a CUDA graph, by the trees that `torch.compile` uses for the same mode."""

from collections.abc import Callable, Collection

import torch
from torch import fx

from solutions.geometry import Refused
from solutions.graph.nodes.editing import aten
from solutions.graph.splice.hoisting import Boxed
from solutions.runtime import inductor_private, torch_private


def replayer(module: fx.GraphModule, state: Collection[int], device: torch.device) -> Callable[[Boxed], Boxed]:
    """Takes a graph, and the places of its parameters and buffers. Raises Refused if it cannot be captured."""
    inputs = module.graph.find_nodes(op="placeholder")
    values = torch_private.leaves([node.meta.get("val") for node in module.graph.nodes])
    if device.type != "cuda" or any(each.device != device for each in values if torch.is_tensor(each)):
        raise Refused("not all of its tensors are on one GPU")
    written = [node.args[0] for node in module.graph.find_nodes(op="call_function", target=aten.copy_.default)]
    places = [place for place, node in enumerate(inputs) if node in written]
    if not set(places) <= set(state):
        raise Refused("it writes to an input")
    if node := inductor_private.uncapturable_node(module):
        raise Refused(f"{node.target} cannot be captured")
    return inductor_private.cuda_graphs(module.graph, sorted(state), places, device.index)
