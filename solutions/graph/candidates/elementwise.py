"""Finds the passes over memory that the convolutions have left, such as a norm's second one or its gradient.

A *sink* is a value that has to be stored, or a total over space. A pass works each of its sinks out from tensors that
are in memory. So what lies between two passes is computed twice and not stored, unless it joins several tensors.
"""

import contextlib
import heapq
import math
from collections.abc import Collection, Iterable, Iterator
from itertools import filterfalse
from typing import Any

import torch
from torch import fx

from solutions.geometry import Arguments, dense
from solutions.graph.candidates.blocks import Candidate, is_convolution
from solutions.graph.candidates.regions import (
    FLOATS,
    MOST_INSTRUCTIONS,
    MOST_OPERANDS,
    Held,
    Region,
    Stored,
    constant_of,
)
from solutions.graph.nodes.editing import ALIASES, RESHAPES, VIEWS, Editor, Refused, aten, kind_of, layout_of, value_of
from solutions.graph.nodes.grid import Grid
from solutions.graph.nodes.lowering import LOWERINGS
from solutions.graph.nodes.passes import BACKWARD
from solutions.graph.nodes.pools import REDUCTIONS, reduced_dims
from solutions.graph.nodes.rounding import HALVES, MOMENTS, PLAIN_STEPS, origin_of
from solutions.graph.nodes.slices import SPLITS, owner_of
from solutions.graph.nodes.values import Value
from solutions.ops.concatenation import PART
from solutions.ops.elementwise import Elementwise

MOST_READ, MOST_SINKS = 5, 4  # Of the tensors of full size. More would not fit the registers.
MOST_STEPS = 100  # In a row.
LEAST_JOINED = 3  # A value of this many tensors is stored, if a later pass needs it too.


def reads_memory(node: fx.Node) -> bool:
    """Says whether PyTorch's compiler would have to store the node's inputs."""
    ours = getattr(node.target, "namespace", "") == "kernelgauge" and node.target is not PART
    heavy = is_convolution(node) or node.target is BACKWARD or kind_of(node) in (aten.mm, aten.addmm, aten.bmm)
    return ours or heavy or node.op == "output"


def _is_read(node: fx.Node) -> bool:
    """No pass reaches through a slice, so what is cut into pieces counts too."""
    if sum(len(user.users) if kind_of(user) in SPLITS else kind_of(user) is aten.slice for user in node.users) > 1:
        return True
    views = *VIEWS, *ALIASES, aten.slice
    return any(_is_read(user) if kind_of(user) in views else reads_memory(user) for user in node.users)


def _is_total(node: fx.Node) -> bool:
    return kind_of(node) in (*REDUCTIONS, *MOMENTS)


def _is_step(node: Any) -> bool:
    if kind_of(node) not in PLAIN_STEPS or node.target is aten.view.dtype:
        return False
    turns = kind_of(node) is aten.clone and value_of(node).dim() > 2 and not _is_step(node.args[0])
    turns = turns and not any(user.target is PART for user in node.users)
    if turns and layout_of(node).channels_last != layout_of(node.args[0]).channels_last:
        return False  # PyTorch's compiler turns that tensor over, and the passes then read one layout.
    sides = value_of(node), *([value_of(node.args[0])] if kind_of(node) not in LOWERINGS else [])
    return all(each.dtype in (*FLOATS, torch.bool) and each.device == sides[0].device for each in sides)


def sink_values(node: Any, stored: Collection[fx.Node]) -> Any:
    """Returns the node whose values a sink takes, or None if this is no sink. The `stored` nodes are sinks too."""
    if _is_total(node):
        return node.args[0]
    computed = _is_step(node) and kind_of(node) not in (*RESHAPES, *ALIASES) and value_of(node).dtype in FLOATS
    return node if computed and (node in stored or _is_read(node)) else None


class _Pass(Region):
    """Its values lie in the root's order, whatever their shapes. It has no other use for the root.

    With `in_rows` the root's last dimension holds the channels, as around a linear layer, and all others the positions.
    """

    def __init__(
        self, root: fx.Node, first: fx.Node, dtype: torch.dtype, stored: Collection[fx.Node], in_rows: bool
    ) -> None:
        shape = value_of(root).shape
        grid = Grid((1, shape[-1], math.prod(shape[:-1])) if in_rows else tuple(shape))
        probe = grid.probe().permute([0, 2, 1]).view(shape) if in_rows else grid.probe()
        super().__init__(root, grid, probe, dtype, rounded=stored)
        self.editor, self.held = Editor(first), {}

    def add(self, node: Any) -> None:
        value = node.args[0] if _is_total(node) else node
        probe = self.probe.view(value_of(value).shape)
        if not _is_total(node):
            return self._hold(node, Held(self._recomputed(node, probe), probe, value_of(node).dtype))
        if value_of(value).dtype not in FLOATS:
            raise Refused("it reduces another type than a chain works in")
        self.held.setdefault(value, Held(self._value(value, probe), probe, value_of(value).dtype))
        self._reduce(node, ["totals"])

    def _may_repeat(self, node: fx.Node) -> bool:
        return False

    def _can_keep(self, stored: Stored) -> bool:
        return False

    @property
    def results(self) -> dict[Stored, list[fx.Node]]:
        found: dict[Stored, list[fx.Node]] = {}
        for node in sorted(self.rounded):
            found.setdefault(self._stored(node), []).append(node)
        return found


class _Search:
    """Gathers the sinks that can share a pass with the first one."""

    def __init__(self, first: fx.Node, stored: Collection[fx.Node]) -> None:
        self.first, self.stored, self.count = first, stored, value_of(sink_values(first, stored)).numel()
        self.sinks: list[fx.Node] = []
        self.steps: set[fx.Node] = set()
        self._read: dict[fx.Node, frozenset[fx.Node]] = {}  # The tensors of full size that each step is made of.
        self._ready: dict[fx.Node, bool] = {}
        self._take(first)
        border = first.next  # The first kernel that has no use for this sink.
        while border.op != "output" and (not reads_memory(border) or first in map(owner_of, border.all_input_nodes)):
            border = border.next
        for node in self._neighbours():
            # A later store would only lie in memory for longer.
            if node > first and sink_values(node, stored) and (_is_total(node) or node < border):
                with contextlib.suppress(Refused):
                    self._take(node)

    def _is_full(self, node: fx.Node) -> bool:
        return isinstance(value := value_of(node), Value) and value.numel() == self.count

    def _is_inside(self, node: fx.Node) -> bool:
        return self._is_full(node) and _is_step(node) and (node in self.sinks or not sink_values(node, self.stored))

    def _is_ready(self, node: fx.Node, depth: int = 0) -> bool:
        """Says whether the node comes before the pass, or is small and could."""
        if node < self.first or constant_of(node) is not None:
            return True
        if node not in self._ready:
            small = not (self._is_full(node) or reads_memory(node) or any(map(self._is_full, node.all_input_nodes)))
            self._ready[node] = (
                small and depth < MOST_STEPS and all(self._is_ready(each, depth + 1) for each in node.all_input_nodes)
            )
        return self._ready[node]

    def read_by(self, node: fx.Node, depth: int = 0) -> frozenset[fx.Node]:
        """Raises Refused if one of them comes too late, or if they are too many."""
        if depth > MOST_STEPS:
            raise Refused("the chain is longer than pays")
        if node not in self._read:
            found: set[fx.Node] = set()
            for each in node.all_input_nodes:
                if self._is_inside(each):
                    found |= self.read_by(each, depth + 1)
                elif not self._is_ready(each):
                    raise Refused("it needs a later result")
                elif self._is_full(each) and constant_of(each) is None and 0 not in value_of(each).strides:
                    found.add(each)
            if len(found) > MOST_READ:
                raise Refused("it reads too many tensors")
            self._read[node] = frozenset(found)
        return self._read[node]

    def read(self, *more: fx.Node) -> list[fx.Node]:
        return sorted({each for sink in (*self.sinks, *more) for each in self.read_by(sink)})

    def _take(self, sink: fx.Node) -> None:
        if len(self.read(sink)) > MOST_READ or len(self.sinks) == MOST_SINKS:
            raise Refused("it reads or writes too many tensors")
        self.sinks.append(sink)
        pending = [sink]
        while pending:
            pending += (new := set(filter(self._is_inside, pending.pop().all_input_nodes)) - self.steps)
            self.steps |= new

    def _neighbours(self) -> Iterator[fx.Node]:
        """Yields what can be worked out from the tensors that the first sink reads, in the graph's order."""
        seen = {user for each in self.read() for user in each.users}
        heapq.heapify(pending := list(seen))
        while pending:
            yield (node := heapq.heappop(pending))
            with contextlib.suppress(Refused):
                if self._is_inside(node) and self.read_by(node):
                    for user in node.users.keys() - seen:
                        seen.add(user)
                        heapq.heappush(pending, user)

    def junctions(self) -> Iterator[fx.Node]:
        """Yields the steps that later passes should read, and not work out again, as a residual stream."""
        inside = {*self.steps, *self.sinks}
        awaited = leading_to({each for node in inside for each in node.all_input_nodes} - inside, min(inside))
        shared = {origin_of(node) for node in self.steps if node.users.keys() - inside}
        for node in sorted(shared & self.steps - {*self.sinks} - awaited):
            joins = len(self.read_by(node)) >= (2 if kind_of(node) is aten.add else LEAST_JOINED)
            if joins and value_of(node).dtype in FLOATS:
                yield node


def leading_to(nodes: Iterable[fx.Node], earliest: fx.Node) -> set[fx.Node]:
    found = set(pending := [node for node in nodes if node >= earliest])
    while pending:
        pending += (new := {each for each in pending.pop().all_input_nodes if each >= earliest} - found)
        found |= new
    return found


def _is_in_rows(sinks: Collection[Any]) -> bool:
    """Says whether the pass stores a matrix and sums its rows, as for the gradient of a linear layer's bias."""
    totals = [*filter(_is_total, sinks)]
    of_rows = (value_of(each.args[0]).dim() == 2 and reduced_dims(each) == [0] for each in totals)
    return 0 < len(totals) < len(sinks) and all(of_rows)


def candidate(first: fx.Node, stored: Collection[fx.Node]) -> Candidate:
    """Returns the pass that makes this sink, and as many later ones as can share its reads."""
    search = _Search(first, stored)
    read = [each for each in search.read() if value_of(each).dtype in FLOATS]
    in_rows = _is_in_rows(search.sinks)
    if not (root := next((each for each in read if value_of(each).dim() > 2 - in_rows), None)):
        raise Refused("it reads no tensor with channels and space")
    root = first if first.target is PART else root
    dtype = next((value_of(each).dtype for each in read if value_of(each).dtype in HALVES), torch.float32)
    region = _Pass(root, first, dtype, {*search.junctions(), *filterfalse(_is_total, search.sinks)}, in_rows)
    nodes = sorted({*search.steps, *search.sinks})
    for node in nodes:
        region.add(node)
    chain, operands, _ = region.chain()
    if chain.instructions > MOST_INSTRUCTIONS or len(operands) > MOST_OPERANDS or not operands:
        raise Refused("the chain is longer than pays")
    if sum(each.layout.elements == search.count for each in chain.operands) > len(search.read()):
        raise Refused("an operand varies along only some axes of space, and would have to be spread out first")
    target = dense(region.grid.size, in_rows or layout_of(root).channels_last)
    given = tuple(map(layout_of, operands))
    block = Elementwise(Arguments("elementwise"), dtype, given[0], given[0], target, target, chain, given=given)
    block = block._replace(joins_samples=region.joins_samples)
    return Candidate(block, (operands[0], operands[0], None, operands), region, nodes, {})
