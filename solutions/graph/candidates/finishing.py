"""Finds the small steps that follow a block's totals, such as a norm's scale and its running statistics.

The kernel that joins the totals can run them, where PyTorch's compiler would need a launch of its own. They may reduce
groups of adjacent channels, as a group norm's do. The chain then sees each group as a position, with its own channels.
"""

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from solutions.epilogue.chain import TOTAL_WORDS, Step
from solutions.epilogue.totals import WIDEST_GROUP
from solutions.graph.candidates.blocks import Candidate
from solutions.graph.candidates.elementwise import leading_to, reads_memory
from solutions.graph.candidates.regions import Held, Region, Stored
from solutions.graph.nodes.editing import Refused, aten, kind_of, laid_out_from, layout_of, value_of
from solutions.graph.nodes.grid import CHANNEL, POSITION, SAMPLE, Grid, probe_of
from solutions.graph.nodes.pools import REDUCTIONS, reduced_dims
from solutions.graph.nodes.rounding import MOMENTS
from solutions.graph.nodes.slices import STRIDED
from solutions.ops.block import Block
from solutions.ops.concatenation import PART
from solutions.ops.fused import BLOCKS


def block_of(call: Any) -> Block:
    return BLOCKS[call.args[-1]].block


def _words(call: fx.Node) -> dict[fx.Node, int]:
    """Numbers the nodes that select a word of the block's totals, which are all of one kind."""
    totals, found = block_of(call).last.totals, dict[fx.Node, int]()
    first, length = len(value_of(call)) - len(totals), TOTAL_WORDS[totals[0][1]]
    results: list[Any] = [each for each in call.users if each.target is operator.getitem]
    for result in (each for each in results if each.args[1] >= first):
        found |= {word: (result.args[1] - first) * length + word.args[2] for word in result.users}
    return found


class _Finish(Region):
    """Its root is the first of the words, and it holds them all."""

    def _hold_root(self) -> None:
        for node, number in _words(self.root.all_input_nodes[0].all_input_nodes[0]).items():
            self._hold(node, Held(self.steps.add(Step("word", number=number)), self.probe, torch.float32))

    def _join(self, node: Any, abilities: Collection[str], waits: bool) -> None:
        """A word lies among others, so it may have been copied to get the strides of the total that it stands for."""
        if source := laid_out_from(node):
            return self._hold(node, self.held[source])
        if node.target is PART and self.grid.order[-1] == CHANNEL:
            raise Refused("a concatenation does not see the channels in groups")
        if kind_of(node) is aten.expand and not waits:
            return self._hold(node, self._spread(self.held[node.args[0]], value_of(node).shape))
        super()._join(node, abilities, waits)

    def _spread(self, held: Held, shape: Sequence[Any]) -> Held:
        """Gives each channel its group's value. That is a step of its own, since it is stored in another shape."""
        strides, channels = held.probe.expand(shape).strides, self.grid.size[CHANNEL]
        new = [size for size, stride in zip(shape, strides, strict=True) if size > 1 and not stride]
        if self.grid.extents(self.grid.atoms(held.probe))[CHANNEL] > 1 or new != [channels]:
            raise Refused("it spreads the values over more than a group")
        value = self.steps.add(Step("as_float32", (held.value.index,), channels))
        return Held(value, probe_of(shape, [stride or 1 for stride in strides]), held.dtype)

    def _may_repeat(self, node: fx.Node) -> bool:
        return len(node.users) == 1

    def _can_keep(self, stored: Stored) -> bool:
        return False


def _group_of(region: Region, node: Any) -> int:
    """Counts the channels in each group that the node reduces. It is 0 if the node does anything else."""
    if kind_of(node) not in (*REDUCTIONS, *MOMENTS):
        return 0
    atoms = [atom for atom in region.grid.atoms(region.held[node.args[0]].probe) if atom.dim in reduced_dims(node)]
    size = math.prod(atom.size for atom in atoms)
    adjacent = all(atom.axis == CHANNEL and atom.stride < size for atom in atoms)
    return size if adjacent and 1 < size <= WIDEST_GROUP else 0


def _region(root: fx.Node) -> Region:
    samples, channels = value_of(root).shape
    grid, probe = Grid((samples, channels, 1)), probe_of((samples, channels), (channels, 1))
    region = _Finish(root, grid, probe, torch.float32).grow(["elementwise"])
    if not (group := next(filter(None, (_group_of(region, node) for node in region.left)), 0)):
        return region
    grid = Grid((samples, group, channels // group), (SAMPLE, POSITION, CHANNEL))
    spared: set[fx.Node] = set()
    while True:  # What is stored must have no stride of zero, so its `expand` stays outside.
        region = _Finish(root, grid, probe, torch.float32).grow(["elementwise", "across"], spared)
        if not (spread := {node for nodes in region.results.values() for node in nodes if 0 in value_of(node).strides}):
            return region
        spared |= spread


def candidate(call: Any) -> Candidate:
    """Returns the block with its finish. Raises Refused if that would save no launch."""
    block = block_of(call)
    if len(block.alike_totals()) != 1 or block.last.is_across(block.last.totals[0][0]) or not (words := _words(call)):
        raise Refused("its totals are not joined in one launch, over space")
    region = _region(min(words))
    chain, operands, _ = region.chain()
    awaited = any((reads_memory(user) or kind_of(user) in STRIDED) and user.op != "output" for user in region.left)
    ends = all(user.op == "output" or kind_of(user) is aten.copy_ for user in region.left)
    if not (awaited or ends or chain.reduces_channels):
        raise Refused("PyTorch's compiler has a kernel for what follows")
    if not chain.outputs or any(map(reads_memory, leading_to(operands, call))):
        raise Refused("it would have to wait for a later kernel")
    block = block._replace(finish=chain, given=(*block.given, *map(layout_of, operands)))
    return Candidate(block, (*call.args[:3], [*call.args[3], *operands]), region, [*region.held], region.left)
