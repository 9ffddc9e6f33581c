"""Rewrites a traced graph, so that each convolution runs as a block and each pool that is left runs as our operator."""

import contextlib
import operator
from typing import Any, NamedTuple

from torch import fx

from solutions.geometry import machine_of
from solutions.graph import choosing, folding, pools, splicing
from solutions.graph.bias import with_late_bias
from solutions.graph.blocks import is_convolution, is_in_memory
from solutions.graph.cutting import IDENTITIES
from solutions.graph.decompositions import simplify
from solutions.graph.editing import VIEWS, Editor, Refused, kind_of, layout_of, name_of, tidy, value_of
from solutions.graph.narrowing import narrowed
from solutions.ops.families import FAMILIES
from solutions.ops.fused import FUSED
from solutions.ops.max_pooling import POOLING
from solutions.ops.operator import layer_of
from solutions.runtime import Plan, planner

FOLDED = "folded into its taps"
MEASURING = ", for the statistics"


class Note(NamedTuple):
    """What became of one convolution or pool."""

    weight: fx.Node | None
    text: str


class Rewritten(NamedTuple):
    notes: list[Note]
    plans: list[Plan]


def _plans(choice: planner.Choice) -> list[Plan]:
    return [*(copy.plan for copy in choice.copies if copy and copy.plan), choice.offer.plan()]


def _label(node: Any) -> str:
    x = value_of(node.args[0])
    return f"on {'x'.join(map(str, x.shape))} {str(x.dtype).removeprefix('torch.')}"


def _describe(chosen: choosing.Chosen, plans: list[Plan]) -> str:
    nodes = dict.fromkeys(
        node.all_input_nodes[0] if node.target is operator.getitem else node for node in chosen.candidate.nodes
    )
    named = [name_of(node) for node in nodes if kind_of(node) not in (*VIEWS, *IDENTITIES, None)]
    text = f"{', '.join(named)} became {' and '.join(dict.fromkeys(plan.file for plan in plans))}"
    left = {f"{name_of(node)} ({why})": None for node, why in chosen.candidate.left.items() if not _ends_chains(node)}
    return text + f"; left out: {', '.join(left)}" * bool(left)


def _ends_chains(node: fx.Node) -> bool:
    return node.op == "output" or node.target is FUSED or is_convolution(node)


def _convolution(node: Any, found: Rewritten) -> None:
    weight, label = node.args[1], _label(node)
    with contextlib.suppress(Refused, ValueError):
        node, name = folding.fold(node)
        label += f", with {name} {FOLDED}"
    parts = [with_late_bias(node)]
    tidy(parts[0].graph)
    with contextlib.suppress(Refused, ValueError):
        parts = narrowed(parts[0])
        label += ", for a slice" * (len(parts) > 1 or value_of(parts[0]).shape != value_of(node).shape)
    for part in parts:
        _fuse(part, found, Note(weight, label))


def _fuse(node: Any, found: Rewritten, title: Note, purpose: str = "") -> None:
    """A convolution that runs again may do so for each total that its chain waits for in turn, as in a softmax."""
    weight, label = title.weight, title.text + purpose
    try:
        chosen = choosing.choose(node)
    except (Refused, ValueError) as reason:
        tidy(node.graph)
        return found.notes.append(Note(weight, f"{label}: left to PyTorch ({reason})"))
    if purpose != MEASURING and choosing.is_better_run_twice(chosen):
        _fuse(splicing.copy_for_totals(chosen.candidate.cut), found, title, MEASURING)
        return _fuse(node, found, title, ", once more")
    joins = chosen.candidate.block.joins(chosen.choice)
    plans = [*_plans(chosen.choice), *(plan for _, launches in joins for plan, _ in launches)]
    found.notes.append(Note(weight, f"{label}: {_describe(chosen, plans)}"))
    found.plans.extend(plans)
    splicing.splice(node, chosen.candidate)


def _pool(node: Any, found: Rewritten) -> None:
    (arguments, result), x = pools.pool_of(node), node.args[0]
    given, own = value_of(x), POOLING[arguments.kind]
    if not is_in_memory(x) or not given.numel() or given.dim() != pools.KINDS[kind_of(node)][1] + 2:
        return
    y = own.describe(arguments, [given])
    choice = planner.choose(layer_of(arguments, layout_of(x), y, None, given.dtype, machine_of(given.device)), FAMILIES)
    if not (plan := choice.offer.plan()).general:
        found.notes.append(Note(None, f"{_label(node)}: {name_of(node)} became {plan.file}"))
        found.plans.append(plan)
        (editor := Editor(node)).replace(result, editor.call(own.forward, x, *own.values(arguments)))


def rewrite(graph: fx.Graph, device_type: str) -> Rewritten:
    """Changes the graph in place. It leaves alone what lies on another type of device."""
    found = Rewritten([], [])
    simplify(graph)
    for node in [node for node in graph.nodes if is_convolution(node)]:
        if value_of(node).device.type == device_type:
            _convolution(node, found)
    for node in [node for node in graph.nodes if kind_of(node) in pools.KINDS]:
        with contextlib.suppress(Refused, ValueError):
            if value_of(node.args[0]).device.type == device_type:
                _pool(node, found)
    tidy(graph)
    return found
