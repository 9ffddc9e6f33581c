"""Gives each concatenation a buffer, so that the kernels which make its parts write them straight into their places.

Concatenations that are runs of another's parts, as in a dense block, are slices of that one's buffer. Other readers of
a part read it there too, unless they count on its strides.
"""

import itertools
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from solutions.geometry import factors_in
from solutions.graph.canonical.gaps import redirect, takes_a_slice
from solutions.graph.capture.meetings import sources_of
from solutions.graph.nodes import pools
from solutions.graph.nodes.editing import (
    POLICY,
    Editor,
    arguments_of,
    aten,
    kind_of,
    layout_of,
    tidy,
    value_of,
)
from solutions.graph.nodes.passes import gradients_in
from solutions.graph.nodes.rounding import HALVES, PLAIN_STEPS
from solutions.graph.nodes.slices import STRIDED, is_exposed, owner_of
from solutions.ops.concatenation import CONCATENATED, PART
from solutions.ops.phases import PHASE
from solutions.ops.resampling import RESAMPLINGS

SECTOR = 32  # Bytes. A kernel that wrote a part of one would have it read first.
LAYERS = {aten.convolution, *(each.overloadpacket for each in (PHASE, *RESAMPLINGS)), *pools.KINDS}
# Under this key, a concatenation along the width says that its parts are convolutions' own.
INTERLEAVES = "interleaves"
STORING = {*LAYERS, aten.cat, aten.mm, aten.addmm, aten.bmm}


@dataclass
class Buffer:
    whole: fx.Node  # The concatenation of all its parts.
    leaves: list[fx.Node]
    members: dict[fx.Node, range] = field(default_factory=dict)  # Each concatenation in it, with its run of the leaves.


def _dim_of(cat: fx.Node) -> int:
    return arguments_of(cat)["dim"] % value_of(cat).dim()


def _is_plain(node: Any) -> bool:
    """Says whether the node is a concatenation whose parts would be samples by channels by positions in its result.

    Other parts have gaps between their rows, which only a convolution's own store can leave.
    """
    if node.target is not aten.cat.default or (own := value_of(node)).dim() < 3:
        return False
    if (dim := _dim_of(node)) > 2 and INTERLEAVES not in node.meta:
        return False
    parts = [value_of(each) for each in node.args[0]]
    alike = all((each.dim(), each.dtype, each.device) == (own.dim(), own.dtype, own.device) for each in parts)
    if not (alike and own.dtype in (*HALVES, torch.float32) and any(map(layout_of(node).is_dense, (False, True)))):
        return False
    images = all(each.numel() and each.shape[1] != 1 and any(n != 1 for n in each.shape[2:]) for each in parts)
    pitch = own.strides[dim] * own.dtype.itemsize
    return images and not any(factors_in(each.shape[dim]) or each.shape[dim] * pitch % SECTOR for each in parts)


def _kind(cat: fx.Node) -> tuple[int, bool]:
    return _dim_of(cat), layout_of(cat).channels_last


def _leaves(cats: list[Any]) -> dict[fx.Node, list[fx.Node]]:
    """Lists the parts of each, with those of the concatenations among them in their place."""
    found: dict[fx.Node, list[fx.Node]] = {}
    for cat in cats:
        inner = (found[each] if each in found and _kind(each) == _kind(cat) else [each] for each in cat.args[0])
        found[cat] = list(itertools.chain.from_iterable(inner))
    return found


def _computed_by_us(graph: fx.Graph) -> tuple[set[fx.Node], set[fx.Node]]:
    """Returns the nodes that a chain or a pass can store, and those that are in memory at no further cost."""
    made, stored = set[fx.Node](), set[fx.Node]()
    for node in graph.nodes:
        source = node.args[0] if node.target is operator.getitem else node
        if kind_of(source) in LAYERS:
            made.add(node)
        elif kind_of(node) in PLAIN_STEPS and torch.is_tensor(node.meta.get("val")):
            count = value_of(node).numel()
            full = [each for each in node.all_input_nodes if value_of(each).numel() == count]
            made |= {node} if full and stored.issuperset(full) else set()
        if node in made or node.op == "placeholder" or kind_of(node) in STORING or owner_of(node) in stored:
            stored.add(node)
    return made, stored


def _ends_a_chain(node: Any) -> bool:
    """Says whether the node is all that a convolution's chain has to store, which it can do in either layout."""
    while kind_of(node) in PLAIN_STEPS and node.all_input_nodes and len(node.users) == 1:
        node = node.all_input_nodes[0]
    return kind_of(node) is aten.convolution and len(node.users) == 1


def _buffers(graph: fx.Graph, device_type: str) -> list[Buffer]:
    """The longest concatenations come first, and take in those that are runs of their parts."""
    cats = [n for n in graph.find_nodes(op="call_function", target=aten.cat.default) if _is_plain(n)]
    leaves, found = _leaves([cat for cat in cats if value_of(cat).device.type == device_type]), list[Buffer]()
    homes: dict[tuple[fx.Node, tuple[int, bool]], tuple[Buffer, int]] = {}
    for cat in sorted(reversed(leaves), key=lambda cat: -len(leaves[cat])):
        own, (home, first) = leaves[cat], homes.get((leaves[cat][0], _kind(cat)), (None, 0))
        if home and home.leaves[first : first + len(own)] == own:
            if all(user in home.members or takes_a_slice(user) for user in cat.users):
                home.members[cat] = range(first, first + len(own))
        elif len(own) > 1:
            found.append(Buffer(cat, own, {cat: range(len(own))}))
            homes = {(leaf, _kind(cat)): (found[-1], place) for place, leaf in reversed([*enumerate(own)])} | homes
    return found


def _parts(buffer: Buffer, number: int, written: set[fx.Node]) -> Iterator[fx.Node]:
    """A part that must be copied is copied when it is first needed."""
    strides = list(value_of(buffer.whole).strides)
    for place, leaf in enumerate(buffer.leaves):
        first = min(cat for cat, run in buffer.members.items() if place in run)
        own = leaf in written and buffer.leaves.index(leaf) == place
        users = [user for user in leaf.users if own and user not in buffer.members and takes_a_slice(user)]
        part = Editor(leaf.next if own else first).call(PART, leaf, strides, [number, place])
        redirect(leaf, part, users)
        yield part


def _share(buffer: Buffer, number: int, written: set[fx.Node]) -> None:
    parts, dim, whole = list(_parts(buffer, number, written)), _dim_of(buffer.whole), value_of(buffer.whole)
    starts = [0, *itertools.accumulate(value_of(part).shape[dim] for part in parts)]
    for cat, run in buffer.members.items():
        where = list(whole.strides), dim, number, starts[run.start], starts[-1]
        new = Editor(cat).call(CONCATENATED, parts[run.start : run.stop], *where)
        redirect(cat, new, [user for user in cat.users if user not in buffer.members])


def _can_be_saved(buffer: Buffer, gradients: Collection[fx.Node]) -> bool:
    """Says whether a forward pass can keep slices of the buffer. A caller might write to one that is returned."""
    apart = any(node in gradients or POLICY in node.meta for node in (*buffer.leaves, *buffer.members))
    return not (apart or is_exposed(buffer.whole) or factors_in(layout_of(buffer.whole)))


def has_buffers(graph: fx.Graph) -> bool:
    return bool(graph.find_nodes(op="call_function", target=CONCATENATED))


def share_buffers(graph: fx.Graph, device_type: str) -> None:
    """A concatenation stays with PyTorch if more would be copied than is saved, or stored only to be copied.

    If the joint graph of a training step gets buffers, both passes read them, and the forward pass gets no others.
    """
    if has_buffers(graph):
        return
    # What `as_strided` may come to read must keep its offset.
    read = (node.all_input_nodes[0] for node in graph.nodes if kind_of(node) in STRIDED)
    addressed = {each for node in read for each in sources_of(node)}
    buffers = [each for each in _buffers(graph, device_type) if addressed.isdisjoint([*each.leaves, *each.members])]
    if gradients := gradients_in(graph):
        buffers = [each for each in buffers if _can_be_saved(each, gradients)]
    if not buffers:
        return
    (made, stored), placed = _computed_by_us(graph), set[fx.Node]()
    for number, buffer in enumerate(buffers):
        last = layout_of(buffer.whole).channels_last
        written = {leaf for leaf in made.intersection(buffer.leaves) - placed if owner_of(leaf) is leaf}
        written = {leaf for leaf in written if layout_of(leaf).channels_last == last or _ends_a_chain(leaf)}
        copied = value_of(buffer.whole).nbytes - sum(value_of(leaf).nbytes for leaf in written)
        pays = sum(value_of(cat).nbytes for cat in buffer.members) >= 2 * copied
        if pays and stored.issuperset(buffer.leaves) and placed.isdisjoint(n for n in buffer.leaves if n not in made):
            _share(buffer, number, written)
            placed |= {*written, *buffer.members}
    tidy(graph)
