"""Tells the gradients in a graph of a training step from what the forward pass has worked out."""

from torch import fx

from solutions.graph.nodes.editing import aten

BACKWARD = aten.convolution_backward.default
WEIGHTS_ALONE = [False, True, False]  # Its mask.
# Under this key, a node of a backward graph says that a chain may work it out again from what was saved.
RECOMPUTED = "recomputed"


def gradients_in(graph: fx.Graph) -> set[fx.Node]:
    """Returns the nodes that depend on the gradients of the outputs. A forward graph has none."""
    found = {node for node in graph.find_nodes(op="placeholder") if str(node.target).startswith("tangents")}
    for node in graph.nodes if found else ():
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found
