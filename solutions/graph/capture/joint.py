"""Cuts the joint graph of a training step into its forward and its backward pass."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from solutions.graph.capture import meetings
from solutions.graph.nodes.editing import CHECKPOINT, POLICY, Refused, aten, kind_of, layout_of, value_of
from solutions.graph.nodes.lowering import LOWERINGS
from solutions.graph.nodes.passes import gradients_in
from solutions.graph.nodes.rounding import HALVES, is_new_layout
from solutions.graph.nodes.slices import owner_of
from solutions.graph.nodes.values import is_number
from solutions.ops.concatenation import IN_BUFFERS
from solutions.runtime import torch_private

SMALL = 16  # An operand is, if the result is this many times as large.
# It takes the joint graph and its forward part, and says of some nodes, by name, whether they are to be saved.
Savings = Callable[[fx.Graph, fx.Graph], Mapping[str, bool]]
Arrange = Callable[[fx.Graph, Collection[fx.Node]], None]  # It may give all tensors other strides, and those results.


def is_more_than_a_call(node: Any) -> bool:
    """Says whether the node is a higher-order operator or a collective."""
    return torch_private.is_higher_order(node.target) or "c10d" in getattr(node.target, "namespace", "")


def _require_plain(graph: fx.Graph) -> None:
    """Inductor could not trace a higher-order operator again, as it must once a graph has been rewritten.

    Collectives must come in one order in all processes, and each process times its own rewrites.
    """
    for node in filter(is_more_than_a_call, graph.nodes):
        raise Refused(f"it needs the gradient of a graph with {node.target.__name__}")


def _save_what_meets_its_total(graph: fx.Graph, gradients: set[fx.Node]) -> None:
    """Worked out again, a value could differ from its saved maximum, and then no place would get that one's gradient.

    A checkpoint still drops what leads to a mean or a variance, since it works those out again too.
    """
    for total in meetings.met_totals(graph):
        values = meetings.values_of(total)
        if total not in gradients and (POLICY not in values.meta or not meetings.is_average(total)):
            values.meta[POLICY] = CheckpointPolicy.MUST_SAVE


def _save_what_reads_a_written_input(graph: fx.Graph, gradients: set[fx.Node]) -> None:
    """The partitioner would work such a value out again from the input, which has changed by then."""
    written = {node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}
    for node in graph.nodes:
        made = node.op == "call_function" and kind_of(node) is not aten.copy_ and owner_of(node) is node
        if made and node not in gradients and any(owner_of(each) in written for each in node.all_input_nodes):
            node.meta[POLICY] = CheckpointPolicy.MUST_SAVE


def _save_statistics_unrounded(graph: fx.Graph, gradients: set[fx.Node], forward: Collection[str]) -> None:
    """A norm of 16 bits may round its mean only to save it. The gradient should get the one that made the result."""
    for node in graph.find_nodes(op="call_function", target=aten._to_copy.default):
        narrow = node.args[0]
        while kind_of(narrow) is aten.detach:
            narrow = narrow.args[0]
        only_saved = kind_of(narrow) is aten._to_copy and narrow.name not in forward and narrow not in gradients
        if only_saved and value_of(narrow).dtype in HALVES and value_of(node) == value_of(narrow.args[0]):
            node.replace_all_uses_with(narrow.args[0])


def _save_what_costs_nothing(graph: fx.Graph, part: fx.Graph) -> None:
    """Saves a convolution's output in the layout that it is stored in, a ReLU that is returned, and a norm's scale.

    The slices of a concatenation's buffer are saved too.
    """
    forward, returned = ({node.name for node in each} for each in (part.nodes, part.output_node().all_input_nodes))
    for node in graph.nodes:
        if is_new_layout(node) or node.target in IN_BUFFERS or (kind_of(node) is aten.relu and node.name in returned):
            node.meta.setdefault(POLICY, CheckpointPolicy.MUST_SAVE)
    for node in (node for node in graph.nodes if kind_of(node) in LOWERINGS and node.name in forward):
        for each in map(owner_of, node.all_input_nodes):
            made = kind_of(each) and not is_number(each) and each.all_input_nodes
            if made and value_of(each).nbytes * SMALL <= value_of(node).nbytes:
                each.meta.setdefault(POLICY, CheckpointPolicy.MUST_SAVE)


def _forward_part(joint: fx.Graph, outputs: int) -> fx.Graph:
    """Copies what leads to the first `outputs` results, which are the forward pass's. The nodes keep their names."""
    graph = fx.Graph(joint.owning_module)
    results: Any = graph.graph_copy(joint, {})
    graph.output(results[:outputs])
    graph.eliminate_dead_code()
    return graph


def _require_fusable(graph: fx.Graph) -> None:
    """Raises Refused for a step that PyTorch's compiler should take whole."""
    if not graph.find_nodes(op="call_function", target=aten.convolution.default):
        raise Refused("it needs gradients, and has no convolution")
    _require_plain(graph)


def _free_gradients(graph: fx.Graph, outputs: int) -> list[fx.Node]:
    """Lists the gradients of the inputs that lie in channels last. Autograd takes a gradient in any layout."""
    results: Any = graph.output_node().args[0]
    pairs = zip(graph.find_nodes(op="placeholder"), results[outputs:], strict=False)
    return [each for given, each in pairs if each and value_of(given).dim() > 3 and layout_of(given).channels_last]


def partition(
    joint: fx.GraphModule, inputs: Any, arrange: Arrange, savings: Savings, **facts: Any
) -> tuple[fx.GraphModule, ...]:
    """The model's own checkpoints go before `savings`, and PyTorch's partitioner decides the rest."""
    _require_fusable(joint.graph)
    outputs = facts["num_fwd_outputs"]
    names = {node.name for node in _forward_part(joint.graph, outputs).nodes}
    _save_statistics_unrounded(joint.graph, gradients_in(joint.graph), names)
    with torch.no_grad(), torch_private.without_autocast(), torch_private.without_dispatch_modes():
        arrange(joint.graph, _free_gradients(joint.graph, outputs))
        joint.graph = torch_private.without_repeats(joint.graph)
        forward, gradients = _forward_part(joint.graph, outputs), gradients_in(joint.graph)
        saved = savings(joint.graph, forward)
    _save_what_costs_nothing(joint.graph, forward)
    _save_what_meets_its_total(joint.graph, gradients)
    _save_what_reads_a_written_input(joint.graph, gradients)
    for node in joint.graph.nodes:
        if node.name in saved and POLICY not in node.meta:
            policy = CheckpointPolicy.MUST_SAVE if saved[node.name] else CheckpointPolicy.MUST_RECOMPUTE
            node.meta |= {POLICY: policy, CHECKPOINT: 0}
    halves = torch_private.partitioned(joint, inputs, **facts)
    for half in halves:
        _require_plain(half.graph)  # A checkpoint has now wrapped each random draw in it.
    return halves
