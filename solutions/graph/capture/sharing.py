"""Has a graph's results share memory exactly where eager PyTorch's do.

A chain stores each result by itself, and Inductor may copy a view or drop a copy. So results that share memory leave
the graph as the one tensor that owns it, and their views are taken afterwards. Results that share an input's memory
need none of this, since PyTorch's tracer takes those views again itself.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from solutions.graph.nodes.editing import aten, tidy_all
from solutions.graph.nodes.slices import owner_of
from solutions.graph.nodes.values import fake_of
from solutions.ops.concatenation import IN_BUFFERS
from solutions.runtime import torch_private

Steps = list[tuple[Any, tuple[Any, ...], dict[str, Any]]]  # Each is a view's operator, with its other arguments.


@dataclass(frozen=True)
class _Result:
    """Stands for an open size, which the graph returns in this place."""

    place: int


def _steps(node: Any, owner: fx.Node, results: list[Any]) -> Steps:
    def returned(size: fx.Node) -> Any:
        results.append(size)
        return _Result(len(results) - 1)

    if node is owner:
        return []
    return [*_steps(node.args[0], owner, results), (node.target, fx.map_arg(node.args[1:], returned), node.kwargs)]


def _is_new(owner: Any) -> bool:
    """Says whether the node is a dense tensor that the graph has made. A write returns the input that it changes.

    Only a backward pass is given the slices of a concatenation's buffer, which are meant to share it.
    """
    dense = torch.is_tensor(value := owner.meta.get("val")) and value.layout == torch.strided
    return dense and owner.op == "call_function" and owner.target not in (aten.copy_.default, *IN_BUFFERS)


class Sharing:
    """It is made before a graph is rewritten, and adds the owners of shared memory to the graph's results."""

    def __init__(self, graph: fx.Graph) -> None:
        output: Any = graph.output_node()
        results: list[Any] = [*output.args[0]]
        groups = defaultdict(list)
        self.count = len(results)
        for place, node in enumerate(results):
            if isinstance(node, fx.Node) and _is_new(owner := owner_of(node)):
                groups[owner].append(place)
        self.views: dict[int, tuple[int, Steps]] = {}  # By its place: that of a result's owner, and the way from there.
        self.apart = [places[0] for places in groups.values() if len(places) == 1]
        # A backward pass knows them by these names. It may write over those that start where their memory does.
        starts = {results[place].name: fake_of(results[place]).storage_offset() for place in self.apart}
        self.alone = {name for name, start in starts.items() if isinstance(start, int) and not start}
        for owner, places in groups.items():
            if len(places) > 1:
                self.apart.append(len(results))
                results.append(owner)
                self.views |= {place: (self.apart[-1], _steps(results[place], owner, results)) for place in places}
        output.args = (tuple(results),)
        self.copied: list[int] | None = None
        self.viewed: list[int] = []  # Autograd lets no caller write to a result that a rewrite has made a view.
        self.is_settled = False  # Whether the results are known to be right as the graph returns them.

    def drop_views(self, graph: fx.Graph) -> None:
        """Takes the views out of the rewritten graph. Until then they have kept what is returned from being cut."""
        if self.views:
            output: Any = graph.output_node()
            output.args = (tuple(None if i in self.views else each for i, each in enumerate(output.args[0])),)
            tidy_all(graph)

    def _wrongly_shared(self, results: Sequence[Any], inputs: Sequence[Any]) -> list[int]:
        taken, found = {each.untyped_storage().data_ptr() for each in inputs if torch.is_tensor(each)}, []
        for place in (place for place in self.apart if results[place] is not None):  # A token has become None.
            memory = results[place].untyped_storage()
            if memory.nbytes() and memory.data_ptr() in taken:
                found.append(place)
            taken.add(memory.data_ptr())
        return found

    def finish(self, returned: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """Compiled code shares memory in the same way on every call, so the first one shows what must be copied."""
        if self.copied is None:
            self.copied = self._wrongly_shared(returned, inputs)
            self.viewed = [i for i in self.apart if returned[i] is not None and torch_private.is_view(returned[i])]
            self.is_settled = not (self.copied or self.viewed or self.views)
        results = list(returned)

        def size(given: Any) -> Any:
            return returned[given.place] if isinstance(given, _Result) else given

        for place in self.viewed:
            results[place] = results[place].detach()
        for place in self.copied:
            results[place] = results[place].clone()
        for place, (owner, steps) in self.views.items():
            results[place] = results[owner]
            for view, arguments, keywords in steps:
                results[place] = view(results[place], *fx.node.map_aggregate(arguments, size), **keywords)
        return results[: self.count]
