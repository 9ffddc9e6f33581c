"""Ranks a convolution's candidates by the planner's estimates and the passes over memory that each leaves."""

import functools
import math
from collections import Counter
from itertools import filterfalse
from typing import Any, NamedTuple

from torch import fx

from solutions.epilogue.chain import Chain
from solutions.geometry import Layer, example_of, filled
from solutions.graph.candidates import resampling, weight_gradients
from solutions.graph.candidates.blocks import Candidate, bare_block, candidates, input_bytes, is_convolution
from solutions.graph.candidates.linear import LINEAR
from solutions.graph.candidates.prologue import Prologue, prologue_of
from solutions.graph.candidates.regions import MOMENTS
from solutions.graph.capture import meetings
from solutions.graph.choice.elementwise import choose_resampling
from solutions.graph.nodes.editing import Refused, kind_of, layout_of, value_of
from solutions.graph.nodes.padding import padding_of, pads_space
from solutions.graph.nodes.passes import BACKWARD
from solutions.graph.nodes.pools import REDUCTIONS
from solutions.ops.block import Block
from solutions.ops.families import FAMILIES
from solutions.ops.weight_gradient import WeightAndBiasGradient
from solutions.runtime import Copy, planner
from solutions.runtime.plan import C_TYPES

TIE = 0.98  # A block that holds less must seem quicker than this share.
TURNING = 3  # PyTorch's compiler takes so many times as long to change a layout as to copy.
VALUES_PER_CLOCK = 100  # That one instruction takes on a multiprocessor, whose peak is 128.


class Option(NamedTuple):
    """A candidate, on one family's kernel."""

    clocks: float  # They include the passes.
    candidate: Candidate
    layer: Layer  # With the sizes of the example.
    pick: planner.Pick
    passes: tuple[int, ...]  # The bytes of each pass over memory that it leaves, beyond those that `whole` does.
    whole: Candidate

    @property
    def choice(self) -> planner.Choice:
        return planner.remade(self.layer, self.pick, self.candidate.block.families)

    @property
    def name(self) -> str:
        copy = " on a copy" * any(self.pick.copies)
        return f"{self.pick.family} {list(map(int, self.pick.recipe))}{copy}, {len(self.candidate.nodes)} nodes"


def _layer(block: Block, node: fx.Node) -> Layer:
    return filled(block).layer(value_of(node.args[0]).device)


def _estimates(layer: Layer) -> list[planner.Estimate]:
    """A general kernel is left out."""
    return [each for each in planner.estimates(layer, FAMILIES) if math.isfinite(each.clocks)]


def _least_clocks(layer: Layer) -> float:
    return min((each.clocks for each in _estimates(layer)), default=math.inf)


def _pass_clocks(layer: Layer, nbytes: float) -> float:
    return nbytes / Copy.rates.bytes_per_clock / layer.machine.multiprocessors + Copy.rates.launch


def _stored_bytes(block: Block) -> int:
    return sum(example_of(layout.elements) * dtype.itemsize for layout, dtype in block.results())


def _only_rearranges(whole: Candidate) -> bool:
    """Says whether all that fuses is a change of layout, which the reductions that follow can make in their pass."""
    reduced = all(kind_of(user) in (*REDUCTIONS, *MOMENTS) for user in whole.left)
    return reduced and whole.block.first.is_empty and not whole.block.pool


def _after(block: Block) -> Block:
    """Returns the block without its prologue, and without the source that comes with that."""
    return block._replace(source=block.output, prologue=Chain(), given=block.given[len(block.prologue.operands) :])


def _is_repeated(node: fx.Node) -> bool:
    """Says whether another run of the convolution works the node out too, so that this run's chain must hold it."""
    return "repeated" in node.meta


def _spared(whole: Candidate) -> list[fx.Node]:
    """Lists what later convolutions can work out again from a value that is stored anyway, which saves an output."""
    stored, found = {node for nodes in whole.region.results.values() for node in nodes}, []
    users = (user for node in whole.left for user in (node.users if pads_space(node) else [node]))
    for user in filter(is_convolution, users):
        prologue = prologue_of(user, stored.__contains__)
        if prologue and block_clocks(bare_block(user), user, prologue) < bare_clocks(user, input_bytes(user), 1):
            found += prologue.nodes
    return found


def block_clocks(block: Block, node: fx.Node, prologue: Prologue | None = None) -> float:
    block = block._replace(source=layout_of(prologue.source), prologue=prologue.chain) if prologue else block
    return _least_clocks(_layer(block, node))


def bare_clocks(node: Any, nbytes: float = 0, launches: int = 0) -> float:
    """Estimates a convolution with nothing fused, after some launches that move this many bytes in all."""
    layer = _layer(bare_block(node), node)
    return _least_clocks(layer) + launches * _pass_clocks(layer, nbytes / max(launches, 1))


def _only_totals(block: Block) -> bool:
    """Says whether a pass would store nothing for the chain, since what waits for its totals can work it out again."""
    chain, kinds = block.first, {kind for _, kind in block.first.totals}
    tensors = sum(each.is_large for each in chain.operands)
    is_plain = all(step.operation.startswith(("value", "as_")) for step in chain.steps)
    return bool(kinds) and not (block.pool or chain.outputs) and (is_plain or (kinds == {"sum"} and tensors < 2))


def _pools_slowly(block: Block) -> bool:
    """Says whether PyTorch's compiler, given the steps before the block's pool too, takes as long as two passes.

    It stores what several windows read. In channels first, a window's cells are read in strides.
    """
    if not block.pool:
        return False
    return not block.target.channels_last or any(each.size > each.stride for each in block.pool.windows)


def _summed_bytes(total: Any) -> int:
    """Counts what a bias's gradient reads by itself. A norm's gradient is a pass, which can take that sum with it."""
    sources = meetings.sources_of(dy := total.args[0])
    return 0 if any(map(meetings.is_average, sources)) else value_of(dy).nbytes


def _idle_totals(block: Block, whole: Candidate) -> int:
    """Counts totals across channels that only cost the launch which joins them.

    PyTorch's compiler takes them in the pass that follows, if the channels are adjacent. Ours, for a part, cannot.
    """
    rereads = block.target.channels_last and block.last.kept is not None and not whole.block.last.totals
    if not rereads or any(stored.part for stored in whole.region.results):
        return 0
    return sum(block.last.is_across(step) for step, _ in block.last.totals)


def _passes(block: Block, whole: Candidate, layer: Layer) -> tuple[int, ...]:
    """Counts the bytes of the passes before and after the block, which `whole` would spare."""
    found = []
    if block.prologue != whole.block.prologue:
        found.append(2 * layer.source.elements * layer.itemsize)
    if whole.bias_gradient and not isinstance(block, WeightAndBiasGradient):
        found.append(_summed_bytes(whole.bias_gradient))
    if _after(block) != _after(whole.block) and not _only_rearranges(whole):
        unread = filled(tuple((Counter(_after(whole.block).operands) - Counter(_after(block).operands)).elements()))
        written = 0 if _only_totals(whole.block) else _stored_bytes(whole.block)
        found.append(_stored_bytes(block) + written + sum(tensor.nbytes for tensor in unread))
        if _pools_slowly(whole.block) and not block.pool and block.first.instructions < whole.block.first.instructions:
            found.append(2 * _stored_bytes(block))
        if not written and block.target.channels_last != whole.block.target.channels_last:
            found.append(TURNING * 2 * _stored_bytes(block))
        found += [0] * (len(whole.block.last.totals) - len(block.last.totals))  # Each total has a launch that joins it.
        found += [0] * _idle_totals(block, whole)
    return tuple(found)


def passes_of_pytorch(node: Any, option: Option) -> tuple[int, ...]:
    """The pass for a prologue would pad too."""
    backward, enters = node.target is BACKWARD, not option.whole.block.prologue.is_empty
    found = _passes((weight_gradients.bare_block if backward else bare_block)(node), option.whole, option.layer)
    if not backward and node.args[2] is not None and LINEAR not in node.meta and len(found) == enters:
        found += (2 * value_of(node).nbytes,)
    if (padding := padding_of(node)) and not enters:
        found += (input_bytes(node) + value_of(padding).nbytes,)
    return found


def options(node: Any) -> list[Option]:
    """Lists them by their estimates, the best first. Raises Refused if there is none."""
    if value_of(node).dtype not in C_TYPES or not value_of(node).numel() or not value_of(node.args[0]).numel():
        raise Refused("it is empty, or of a type that we have no kernel for")
    unlike: dict[str, Candidate] = {}
    for each in candidates(node, [*filterfalse(_is_repeated, _spared(next(candidates(node))))]):
        if not any(map(_is_repeated, each.left)):
            unlike.setdefault(repr(each.block), each)
    if not unlike:
        raise Refused("no chain holds all that its other run does")
    return _ranked(node, list(unlike.values()))


def bare_option(node: fx.Node, nbytes: int = 0) -> Option:
    """Returns the best for a convolution with nothing fused, which leaves a pass of so many bytes if there are any."""
    *_, bare = candidates(node)
    return _leaving(_ranked(node, [bare])[0], nbytes)


def sum_option(node: Any, nbytes: int) -> Option:
    """Does the same for a sum of phases. Its own estimate leaves its input out."""
    *_, bare = resampling.candidates(node)
    choice = choose_resampling([bare], value_of(node).device)[1]
    clocks = _pass_clocks(choice.offer.layer, value_of(node.args[0]).nbytes + value_of(node).nbytes)
    return _leaving(Option(clocks, bare, choice.offer.layer, planner.pick_of(choice), (), bare), nbytes)


def _leaving(option: Option, nbytes: int) -> Option:
    clocks = option.clocks + _pass_clocks(option.layer, nbytes)
    return option._replace(clocks=clocks, passes=(nbytes,)) if nbytes else option


def weight_options(node: Any) -> list[Option]:
    """Does what `options` does, for the gradient of a layer's weights."""
    return _ranked(node, weight_gradients.candidates(node))


def _ranked(node: fx.Node, unlike: list[Candidate]) -> list[Option]:
    whole, found = unlike[0], list[Option]()
    for each in unlike:
        layer = _layer(each.block, node)
        passes = _passes(each.block, whole, layer)
        for clocks, pick in _estimates(layer):
            clocks += sum(_pass_clocks(layer, nbytes) for nbytes in passes)
            found.append(Option(clocks, each, layer, pick, passes, whole))
    if not found:
        raise Refused("only a general kernel takes it")
    best = functools.reduce(lambda best, each: each if each.clocks < best.clocks * TIE else best, found)
    return sorted(found, key=lambda each: (each is not best, each.clocks))


def choose(node: Any) -> Option:
    return options(node)[0]


def measuring_saves(chosen: Option) -> float:
    """Estimates the clocks that a further run for the totals alone saves, against storing the output and reading it."""
    block = chosen.candidate.block
    measuring = block._replace(first=block.first._replace(kept=None, outputs=()).pruned()[0])
    layer = _layer(measuring, chosen.candidate.region.root)
    chain = block.first.instructions * layer.target.elements / VALUES_PER_CLOCK / layer.machine.multiprocessors
    return _pass_clocks(layer, 2 * _stored_bytes(block)) - _least_clocks(layer) - chain
