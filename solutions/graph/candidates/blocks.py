"""Finds the blocks that one convolution could become, from the one that holds the most to the bare layer."""

import contextlib
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from torch import fx

from solutions.geometry import INT32_LIMIT, Arguments, Summing, dense, factors_in
from solutions.graph.candidates.cropping import Crop, cropped
from solutions.graph.candidates.prologue import Prologue, prologue_of
from solutions.graph.candidates.regions import FLOATS, Region
from solutions.graph.nodes import pools
from solutions.graph.nodes.editing import (
    Editor,
    Refused,
    aten,
    base_of,
    fitted,
    kind_of,
    layout_of,
    understood,
    value_of,
)
from solutions.graph.nodes.grid import Grid
from solutions.graph.nodes.padding import added_by, input_of, padding_of
from solutions.graph.nodes.passes import BACKWARD
from solutions.graph.nodes.rounding import is_new_layout
from solutions.graph.nodes.slices import sliced
from solutions.ops.block import Block
from solutions.ops.concatenation import CONCATENATED, PART
from solutions.ops.convolution import DENSE, DEPTHWISE, TRANSPOSED
from solutions.ops.fused import FUSED
from solutions.ops.max_pooling import MAX_POOL, POOLING
from solutions.ops.phases import PHASE
from solutions.ops.pooling import POOL
from solutions.ops.resampling import RESAMPLINGS
from solutions.runtime.plan import C_TYPES

OURS = {each.forward: each for each in (DENSE, DEPTHWISE, TRANSPOSED)} | {PHASE: DENSE}
_STORING = {FUSED, *RESAMPLINGS, PART, CONCATENATED, *(each.forward for each in POOLING.values())}
_STORING |= {POOL.backward, MAX_POOL.choosing, MAX_POOL.backward}
ABILITIES = "pools", "pool", "across", "channel totals", "totals", "elementwise"
# Each is given up in turn. The pools get a second chance, for a layer with more channels than a tile holds.
RUNGS = [ABILITIES[first:] for first in range(len(ABILITIES) + 1)]
RUNGS.insert(2, tuple(each for each in ABILITIES if each != "across"))


class Alternative(NamedTuple):
    """Convolutions that could take another's place. Nothing uses them until `take` is called."""

    convolutions: list[fx.Node]
    take: Callable[[], None]
    label: str  # What the report says of it.
    nbytes: int  # That the passes move which one of the two ways needs, and the other does not.
    launches: int  # Of those passes.


class Candidate(NamedTuple):
    block: Block
    inputs: tuple[Any, ...]  # The operator's input, weights, bias and list of operands.
    region: Region  # The last.
    nodes: list[fx.Node]  # All that it takes the place of.
    left: dict[fx.Node, str]
    bias_gradient: fx.Node | None = None  # The sum that the block's last result takes the place of.


def is_convolution(node: fx.Node) -> bool:
    return node.target is aten.convolution.default or node.target in OURS


def is_in_memory(node: Any) -> bool:
    """Says whether the value is stored whatever follows. PyTorch's compiler extends any other for free."""
    node = base_of(node)
    node = node.args[0] if node.target is operator.getitem else node
    return node.op == "placeholder" or is_convolution(node) or is_new_layout(node) or node.target in _STORING


def convolution_arguments(node: Any) -> Arguments:
    if node.target in OURS:
        return OURS[node.target].arguments([tuple(each) if isinstance(each, list) else each for each in node.args[3:]])
    stride, padding, dilation, transposed, extra, groups = node.args[3 + (node.target is BACKWARD) :][:6]
    axes = value_of(node.args[0]).dim() - 2
    stride, padding, dilation, extra = (
        tuple(each) * (axes // len(each)) for each in (stride, padding, dilation, extra)
    )
    return Arguments("transposed" if transposed else "dense", (), stride, padding, dilation, extra, groups)


def layer_arguments(node: fx.Node) -> Arguments:
    """Returns those of the layer on `input_of(node)`, whose windows stand for a padding before it."""
    a = convolution_arguments(node)
    if not padding_of(node):
        return a
    ends = zip(*added_by(node), strict=True)
    return a._replace(padding=tuple(own + more for end in ends for own, more in zip(a.padding, end, strict=True)))


def check(node: Any) -> None:
    """Refuses a convolution, or its backward pass, that no later step could take.

    PyTorch then runs it, or says what is wrong with it.
    """
    backward, settings = node.target is BACKWARD, "weight stride padding dilation transposed output_padding groups"
    understood(node, f"{settings} {'grad_output bias_sizes output_mask' if backward else 'bias'}")
    y, x, weight, *bias = (value_of(each) for each in (*[node] * (not backward), *node.args[:3]) if each is not None)
    if x.dtype not in C_TYPES or not (x.numel() and y.numel()):
        raise Refused("it is empty, or of a type that we have no kernel for")
    if any((each.dtype, each.device) != (x.dtype, x.device) for each in (weight, *bias)):
        raise Refused("its tensors differ in type or device")
    if not 3 <= x.dim() <= 5:
        raise Refused(f"it has {x.dim() - 2} axes")
    if factors_in(weight.shape):
        raise Refused("the size of its weights may change")
    fitted(convolution_arguments(node), x.example[2:], weight.shape[2:])


def is_depthwise(node: Any) -> bool:
    a = convolution_arguments(node)
    return a.kind == "depthwise" or 1 < a.groups == value_of(node.args[0]).shape[1]


def summing_of(node: fx.Node) -> Summing:
    return node.meta.get("summing", Summing())


def input_bytes(node: fx.Node) -> int:
    return value_of(input_of(node)).nbytes


def bare_block(node: Any) -> Block:
    layouts = map(layout_of, (input_of(node), node.args[1], node, node))
    return Block(layer_arguments(node), value_of(node.args[0]).dtype, *layouts)._replace(summing=summing_of(node))  # type: ignore[arg-type]


def pool_after(region: Region, several: bool = True) -> pools.Pooled:
    """A pool joins only if it is all that uses the chain, and reads a value of every channel."""
    (user, *others), chain = region.left, region.chain()[0]
    if others or region.totals or kind_of(user) not in (*pools.KINDS, *pools.REDUCTIONS):
        raise Refused(region.left[user])
    held = region.held[user.all_input_nodes[0]]
    if not all(chain.variation()[step][1] for step in chain.results) or held.dtype not in FLOATS:
        raise Refused("it pools truth values, or what has been reduced across channels")
    found = pools.pooled(user, region.grid, held.probe)
    with contextlib.suppress(Refused):
        while several and len(users := list(found.node.users)) == 1 and kind_of(users[0]) in pools.KINDS:
            found = pools.merged(found, pools.pooled(users[0], found.grid, found.probe))
    if value_of(found.node).dtype not in FLOATS:
        raise Refused("its result is of another type than a chain works in")
    return found


def _candidate(crop: Crop, abilities: Collection[str], spared: Collection[fx.Node]) -> Candidate:
    arguments, _, (*nodes, root) = crop
    grid, dtype = Grid(tuple(value_of(root).shape)), value_of(crop.nodes[0].args[0]).dtype
    region = Region(root, grid, grid.probe(), dtype).grow(abilities, spared)
    first, operands, target = region.chain()
    block = bare_block(crop.nodes[0])._replace(arguments=arguments, output=target, target=target, first=first)
    nodes = [*filter(None, [padding_of(crop.nodes[0])]), *nodes, *region.held, *region.totals]
    for user in (each for each in region.left if kind_of(each) in pools.KINDS):
        region.left[user] = (
            "no kernel for this layer pools as quickly" if "pool" not in abilities else "others use its input"
        )
    if "pool" in abilities and region.left:
        try:
            found = pool_after(region, "pools" in abilities)
        except Refused as reason:
            region.left[next(iter(region.left))] = str(reason)
        else:
            first, nodes = first._replace(kept=first.results[0], outputs=()), [*nodes, *region.left]
            region = Region(found.node, found.grid, found.probe, dtype, found.scale).grow(abilities, spared)
            second, more, target = region.chain()
            block = block._replace(output=dense(grid.size, False), target=target)
            block = block._replace(first=first, pool=found.pool, second=second)
            operands, nodes = operands + more, list(dict.fromkeys([*nodes, *region.held, *region.totals]))
    block = block._replace(joins_samples=region.joins_samples)
    return Candidate(block, (*crop.nodes[0].args[:3], operands), region, nodes, region.left)


def _reading(found: Candidate, x: fx.Node, before: Sequence[fx.Node] = ()) -> Candidate:
    """Gives the candidate its input, and the operands of a prologue."""
    _, weight, bias, operands = found.inputs
    block = found.block._replace(source=layout_of(x), given=tuple(map(layout_of, (*before, *operands))))
    return found._replace(block=block, inputs=(x, weight, bias, [*before, *operands]))


def behind(prologue: Prologue, found: Candidate, source: fx.Node) -> Candidate:
    """Has the candidate read `source` through the prologue."""
    own = _reading(found, source, prologue.operands)
    return own._replace(block=own.block._replace(prologue=prologue.chain), nodes=[*prologue.nodes, *own.nodes])


def _reduces(block: Block) -> bool:
    return bool(block.pool or block.first.totals or any(map(block.first.is_across, range(len(block.first.steps)))))


def candidates(node: Any, spared: Collection[fx.Node] = ()) -> Iterator[Candidate]:
    """The first holds all that could be fused, apart from the `spared` nodes. They may repeat."""
    size = value_of(node).shape
    able = value_of(node).dtype in FLOATS and max(size[0], math.prod(size[2:])) < INT32_LIMIT
    prologue = prologue_of(node, is_in_memory) if able else None  # From any other value, it would save no pass.
    editor, bare = Editor(node), Crop(layer_arguments(node), (), [node])
    reduces = able  # Once a block reduces nothing, only the last rung can differ from it.
    for abilities in RUNGS:
        if abilities and not reduces:
            continue
        crop = cropped(bare) if "elementwise" in abilities else bare
        found = _candidate(crop, abilities, spared)
        reduces = _reduces(found.block)
        if prologue:
            yield behind(prologue, found, sliced(editor, prologue.source, crop.read))
        yield _reading(found, sliced(editor, input_of(node), crop.read))
