"""Finds the blocks that should write a result over an operand, because a graph holds most memory while they run."""

import operator
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torch import fx

from solutions.epilogue.chain import Step, Strided
from solutions.graph.candidates.elementwise import reads_memory
from solutions.graph.nodes.editing import base_of, value_of
from solutions.graph.nodes.slices import owner_of
from solutions.graph.nodes.values import Value
from solutions.ops.block import Block, as_rows
from solutions.ops.concatenation import CONCATENATED
from solutions.ops.elementwise import Elementwise
from solutions.ops.fused import BLOCKS, FUSED


class Overwrite(NamedTuple):
    result: int  # Its place among the call's.
    operand: int


def _maker(owner: Any) -> fx.Node:
    return owner.args[0] if owner.target is operator.getitem else owner


def _last_readers(graph: fx.Graph, donated: Collection[str]) -> dict[fx.Node, fx.Node]:
    """Maps each tensor that the graph stores and may free to the node after which it does."""
    found = {}
    for node in graph.nodes:
        for owner in map(owner_of, node.all_input_nodes):
            stored = reads_memory(node) or reads_memory(_maker(owner)) or owner in found
            own = owner.name in donated if owner.op == "placeholder" else owner.op == "call_function" and stored
            if own and isinstance(value_of(owner), Value):
                found[owner] = node
    return found


def _held_bytes(graph: fx.Graph, last: dict[fx.Node, fx.Node]) -> dict[fx.Node, int]:
    """Counts those tensors' bytes as each node runs."""
    found, changes, held = {}, dict.fromkeys(graph.nodes, 0), 0
    for owner, reader in last.items():
        changes[_maker(owner)] += value_of(owner).nbytes
        if reader.op != "output":
            changes[reader.next] -= value_of(owner).nbytes
    for node, change in changes.items():
        found[node] = held = held + change
    return found


def _writable(block: Block) -> Iterator[tuple[int, Strided]]:
    """Yields the step and the tensor of each of the first results, as far as they could lie where an operand does.

    A layer must have one result alone. Its tile reads any cell in the place of one in its overhang, which a total or a
    pool could see change, and nothing would order the loads for another result before its stores.
    """
    chain = block.first
    if type(block) is Elementwise:
        yield from chain.outputs
    elif (
        type(block) is Block
        and chain.kept is not None
        and len(chain.results) == 1
        and not (block.pool or block.has_gaps)
    ):
        yield chain.kept, Strided(as_rows(block.target), block.dtype)


def _overwrites(call: Any, last: dict[fx.Node, fx.Node], placed: Collection[fx.Node]) -> Iterator[Overwrite]:
    """A thread must have loaded a vector before it stores one there, so the result must depend on the operand.

    In channels first, each load would have to wait for the store before it.
    """
    block = BLOCKS[call.args[-1]].block
    if not block.target.channels_last or call in placed:
        return
    chain, first = block.first, len(block.prologue.operands)
    factors = () if type(block) is Elementwise else filter(None, call.args[:3])
    owners = [owner_of(each) for each in (*call.args[3], *factors)]
    for result, (step, written) in enumerate(_writable(block)):
        needed = {chain.steps[index] for index in chain.needed([step])}
        for place, read in enumerate(chain.operands, first):
            node, owner = call.args[3][place], owners[place]
            ours = owner.op == "placeholder" or (reads_memory(_maker(owner)) and _maker(owner) not in placed)
            dies = last.get(owner) is call and owners.count(owner) == 1 and base_of(node) is owner
            alike = read.lies_as(written) and read.layout.has_strides_of(as_rows(block.target))
            if ours and dies and alike and Step("operand", number=place - first) in needed:
                yield Overwrite(result, place)


def overwrites(graph: fx.Graph, donated: Collection[str]) -> dict[fx.Node, Overwrite]:
    """Returns those without which the peak would be higher. `donated` names the inputs that may be written to."""
    last = _last_readers(graph, donated)
    held, calls = _held_bytes(graph, last), graph.find_nodes(op="call_function", target=FUSED)
    # A concatenation shares its buffer with what writes its parts.
    cats = graph.find_nodes(op="call_function", target=CONCATENATED)
    placed = {*cats, *(_maker(owner_of(part)) for cat in cats for part in cat.all_input_nodes)}
    found = {call: own for call in calls if (own := next(_overwrites(call, last, placed), None))}
    saved = {call: value_of(call)[own.result].nbytes for call, own in found.items()}
    peak = max(nbytes - saved.get(node, 0) for node, nbytes in held.items())
    return {call: own for call, own in found.items() if held[call] > peak}
