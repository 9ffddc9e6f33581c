"""Traces one of Dynamo's graphs to ATen operators: one graph for inference, and two for a call that needs gradients."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from solutions.geometry import Refused
from solutions.graph.canonical import (
    concatenations,
    decompositions,
    instances,
    layouts,
    masks,
    moments,
    padding,
    pieces,
    pool_gradients,
    shuffles,
    stacks,
)
from solutions.graph.capture import captured, interpolation, joint, meetings, strided
from solutions.graph.choice import saving
from solutions.graph.nodes.editing import aten
from solutions.runtime import dynamo_private, inductor_private, torch_private


class Untraceable(Exception):
    """Its cause is what PyTorch's tracer has raised."""


def arrange(graph: fx.Graph, free: Collection[fx.Node]) -> None:
    if graph.find_nodes(op="call_function", target=aten.convolution.default):
        decompositions.use_plain_casts(graph)
        decompositions.drop_plain_copies(graph)
        padding.arrange_paddings(graph)
        instances.keep_samples_apart(graph)
        masks.mask_by_inputs(graph)
        shuffles.fold_shuffles(graph)
        moments.measure_parts(graph)
        stacks.add_stacks(graph)
        layouts.prefer_channels_last(graph, free)
        pieces.join_pieces(graph)


class Traced:
    """`run` takes the place of Dynamo's graph, once `passes` has been set.

    Our rewrites run when the tracer has finished, so that no fault of theirs is taken for one of its.
    """

    forward: fx.GraphModule
    passes: Any  # Its `forward` and `backward` each take a list of their graph's inputs.

    def __init__(
        self, module: fx.GraphModule, examples: Sequence[Any], kind: str, compiles: bool, replays: bool
    ) -> None:
        """`kind` is the type of our device. The flags say whether Inductor and CUDA graphs are to follow."""
        self.backward: fx.GraphModule | None = None
        self.meets = False  # Whether a value meets its own total, in one pass or from one to the other.
        self._module, self._kind, self._replays, self._partitions = module, kind, replays, False
        table = decompositions.table()
        if compiles and captured.has_gradients(module.graph) and captured.symbol_places(module.graph):
            table = table | inductor_private.max_pools_that_save_bytes()
        try:
            with interpolation.kept_whole(module):
                self.run = torch_private.traced_to_aten(module, examples, self._take, self._partition, table)
        except Exception as error:
            if self._partitions or dynamo_private.restarts_dynamo(error):
                raise
            raise Untraceable(f"{type(error).__name__}: {error}".splitlines()[0]) from error
        if not self.backward:
            with torch.no_grad(), torch_private.without_autocast():
                arrange(self.forward.graph, ())
            self.meets = meetings.meets_own_total(self.forward.graph)

    def _take(self, module: fx.GraphModule, backward: bool) -> Callable[[list[Any]], Any]:
        if backward:
            self.backward = module
            return lambda values: self.passes.backward(values)
        self.forward = module
        return lambda values: self.passes.forward(values)

    def _arrange_step(self, graph: fx.Graph, free: Collection[fx.Node]) -> None:
        arrange(graph, free)
        concatenations.share_buffers(graph, self._kind)
        pool_gradients.take_pools(graph, self._kind)

    def _partition(self, module: fx.GraphModule, inputs: Any, **facts: Any) -> tuple[fx.GraphModule, ...]:
        self._partitions = True
        if self._replays or strided.names_strided(self._module.graph):
            raise Refused("the call needs gradients" + " and CUDA graphs" * self._replays)
        self.meets = meetings.meets_own_total(module.graph)
        savings = functools.partial(saving.savings, device_type=self._kind)
        halves = joint.partition(module, inputs, self._arrange_step, savings, **facts)
        self._partitions = False
        return halves
