"""Finds the operators before a convolution that its kernel can run on the input as that is staged."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from solutions.epilogue.chain import Chain, Step
from solutions.graph.candidates.regions import IDENTITIES, Region, constant_of
from solutions.graph.nodes import lowering
from solutions.graph.nodes.editing import VIEWS, Editor, Refused, aten, kind_of, value_of
from solutions.graph.nodes.grid import POSITION, Grid
from solutions.graph.nodes.padding import input_of, reader_of
from solutions.graph.nodes.passes import RECOMPUTED

FREE = *VIEWS, *IDENTITIES  # Others may use their results, since PyTorch's compiler need not store them.


class Prologue(NamedTuple):
    chain: Chain
    source: fx.Node
    operands: list[fx.Node]
    nodes: list[fx.Node]


def _span(convolution: Any, is_stored: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """Lists the nodes that lead from one stored value to the convolution's input, that value first.

    None that is worked out has another user, except a concatenation, which works it out again as it copies, and except
    where it is recomputed anyway.
    """
    x, node = value_of(input_of(convolution)), reader_of(convolution)
    pending, own, nodes = {input_of(convolution)}, {node}, list[fx.Node]()
    while pending:
        if (node := node.prev) not in pending:
            continue
        pending.remove(node)
        nodes.insert(0, node)
        alike = (value_of(node).shape, value_of(node).dtype) == (x.shape, x.dtype)
        if nodes[1:] and not pending and alike and is_stored(node):
            return nodes
        if node.meta.get(RECOMPUTED) or all(user in own or kind_of(user) is aten.cat for user in node.users):
            own.add(node)
        if kind_of(node) not in FREE and not (kind_of(node) in lowering.LOWERINGS and node in own):
            break
        given = (each for each in node.all_input_nodes if constant_of(each) is None)
        pending.update(each for each in given if value_of(each).numel() == x.numel())
    raise Refused("its input does not come from one stored value")


def _keeps_zero(source: fx.Node, nodes: list[Any]) -> bool:
    found = {source: torch.zeros((), device="cpu")}

    def value(node: fx.Node) -> torch.Tensor:
        given = found[node] if node in found else found[source].new_tensor(constant_of(node))
        return given.bool() if value_of(node).dtype == torch.bool else given.float()

    for node in nodes:
        arguments, keywords = fx.map_arg((node.args, node.kwargs), value)
        found[node] = arguments[0] if kind_of(node) in FREE else node.target(*arguments, **keywords)
    return bool(found[nodes[-1]] == 0)


def _gathered(chain: Chain, steps: lowering.Steps) -> lowering.Value:
    """Adds the chain to `steps`, with the scales and shifts that it starts with gathered into one of each.

    A difference that comes before any scale stays apart, since it may cancel all of the value. A norm then takes two
    instructions for each value, and three registers for each channel.
    """
    values, own = [lowering.Value(steps, 0)], chain.needing_value()
    uses = Counter(each for step in chain.steps for each in step.inputs)
    affine: dict[int, tuple[Any, Any, Any]] = {0: (values[0], None, None)} if len(chain.operands) > 2 else {}
    for index, (operation, inputs, number) in enumerate(chain.steps[1:], 1):
        first, second = sorted(inputs, key=own.__contains__, reverse=True) if len(inputs) == 2 else (-1, -1)
        linear = operation in ("add", "mul") or (operation == "sub" and first == inputs[0])
        if linear and first in affine and uses[first] == 1 and second not in own:
            (base, scale, shift), other = affine[first], values[second]
            if operation == "mul":
                scale, shift = other * (scale or 1), shift and shift * other
            elif not scale:
                base = lowering.apply(operation, base, other)
            else:
                other = lowering.apply("neg", other) if operation == "sub" else other
                shift = shift + other if shift else other
            affine[index] = base, scale, shift
            values.append(base * scale + shift if shift else base * (scale or 1))
        else:
            values.append(steps.add(Step(operation, tuple(values[each].index for each in inputs), number)))
    return values[chain.results[0]]


def prologue_of(convolution: Any, is_stored: Callable[[fx.Node], bool]) -> Prologue | None:
    """Takes elementwise operators whose other operands vary by sample and channel at most. Padding stays zero."""
    x = value_of(input_of(convolution))
    grid = Grid(tuple(x.shape))
    try:
        source, *nodes = _span(convolution, is_stored)
        region = Region(source, grid, grid.probe(), x.dtype).take(nodes, Editor(convolution))
    except Refused:
        return None
    value, probe, _ = region.held[input_of(convolution)]
    chain = Chain(region.steps.frozen(), tuple(tensor for _, tensor in region.operands), value.index)
    if not value.index or not probe.is_contiguous() or any(each.layout.size[POSITION] > 1 for each in chain.operands):
        return None
    value = _gathered(chain, steps := lowering.Steps())
    if chain.operands or not _keeps_zero(source, nodes):
        value = lowering.apply("where", steps.add(Step("inside")), value, 0)
    chain, used = chain._replace(steps=steps.frozen(), kept=value.index).pruned()
    operands = [node for node, _ in region.operands]
    return Prologue(chain, source, [operands[index] for index in used], nodes)
