"""Rewrites a traced graph, so that each convolution runs as a block and each pool that is left runs as our operator."""

import contextlib
from collections.abc import Collection
from typing import Any

from torch import fx

from harness.build import dry_run
from solutions.geometry import factors_in, filled, machine_of
from solutions.graph import between
from solutions.graph.candidates import folding, linear
from solutions.graph.candidates.bias import leave_bias_to_passes, with_late_bias
from solutions.graph.candidates.blocks import candidates, check, is_convolution, is_in_memory
from solutions.graph.canonical.concatenations import share_buffers
from solutions.graph.canonical.decompositions import simplify
from solutions.graph.canonical.pool_gradients import PLANNED
from solutions.graph.capture import meetings
from solutions.graph.choice import alternatives, ranking, timing
from solutions.graph.nodes import pools
from solutions.graph.nodes.editing import (
    Editor,
    Refused,
    aten,
    fitted,
    kind_of,
    layout_of,
    name_of,
    rewrite_each,
    tidy,
    value_of,
)
from solutions.graph.nodes.padding import input_of
from solutions.graph.nodes.passes import BACKWARD, RECOMPUTED, WEIGHTS_ALONE, gradients_in
from solutions.graph.nodes.values import fake_of
from solutions.graph.notes import describe, input_label, label_of, left_to_pytorch
from solutions.graph.outcome import Rewritten
from solutions.graph.report import Note
from solutions.graph.splice import splicing
from solutions.ops.families import FAMILIES
from solutions.ops.max_pooling import POOLING
from solutions.ops.operator import layer_of
from solutions.ops.resampling import RESAMPLINGS
from solutions.runtime import Plan, contest, planner, torch_private
from solutions.runtime.kernel import Builder, Kernel

MEASURING = ", for the statistics"
OF_INPUT, OF_WEIGHTS, AGAIN = "input's gradient", "weights' gradient", "checkpoint"


def _leave(node: fx.Node, found: Rewritten, title: Note, reason: Refused | str) -> None:
    found.notes.append(left_to_pytorch(title, reason))
    leave_bias_to_passes(node)
    tidy(node.graph)


def _fold_upsamplings(graph: fx.Graph, found: Rewritten, device_type: str) -> dict[fx.Node, Note]:
    """Returns the convolutions of the phases, each with the title of its layer."""
    titles: dict[fx.Node, Note] = {}
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        with contextlib.suppress(Refused):
            if value_of(node).device.type == device_type:
                title = Note(node.args[1], f"{label_of(input_of(node))}, with its upsampling {folding.FOLDED}")
                phases, verdict = alternatives.fold_upsampling(node)
                saved = verdict.saved_seconds()
                titles |= {each: title._replace(saved_seconds=saved / len(phases)) for each in phases}
                found.verdicts.append((title._replace(text=f"{title.text}, or without"), verdict))
    return titles


def _convolution(node: Any, found: Rewritten, role: str) -> None:
    title = Note(node.args[1], label := label_of(input_of(node)), role)
    try:
        check(node)
    except Refused as reason:
        return found.notes.append(left_to_pytorch(title, reason))
    with contextlib.suppress(Refused):
        (node,), _, how, *_ = alternatives.fold(node)
        label += f", {how}"
        found.plans.append(folding.plan_of_weights(node))
    parts = [with_late_bias(node)]
    tidy(parts[0].graph)
    with contextlib.suppress(Refused):
        parts, _, how, *_ = alternatives.narrow(parts[0])
        label += f", {how}" * (len(parts) > 1 or value_of(parts[0]).shape != value_of(node).shape)
    for part in parts:
        _fuse(part, found, title._replace(text=label))


def _fuse(node: Any, found: Rewritten, title: Note, purpose: str = "") -> None:
    """A convolution that runs again may do so for each total that its chain waits for in turn, as in a softmax."""
    own = title._replace(text=title.text + purpose)
    try:
        options = ranking.options(node)
    except Refused as reason:
        return _leave(node, found, own, reason)
    if purpose != MEASURING and alternatives.rerun_seems_quicker(options[0]):
        try:
            copy = alternatives.rerun(options[0])
        except Refused:
            options = ranking.options(node)  # The trial has dropped the nodes that the first ones had added.
        else:
            _fuse(copy, found, title, MEASURING)
            return _fuse(node, found, title, ", once more")
    _settle(node, options, found, own)


def _settle(node: fx.Node, options: list[ranking.Option], found: Rewritten, title: Note) -> None:
    verdict = timing.verdict_on(node, options, found.layers)
    if found.ahead and verdict.is_open:
        found.ahead.add(map(Kernel, verdict.timed_plans()))
    if chosen := verdict.option:
        plans = filled(chosen.candidate.block).plans(chosen.choice)
        text = f"{title.text}: {describe(chosen.candidate, plans)}"
        saved = title.saved_seconds + verdict.saved_seconds()
        call = splicing.splice(node, chosen.candidate, chosen.pick)
        found.add(call, plans, title._replace(text=text, is_ours=True, saved_seconds=saved))
    else:
        _leave(node, found, title, timing.reason_for(verdict))
    found.verdicts.append((found.notes[-1], verdict))


def _linear(node: fx.Node, found: Rewritten) -> None:
    """It runs our kernel only where the clock has found that quicker, which takes a chain."""
    try:
        node = linear.as_convolution(node)
    except Refused:
        return
    with contextlib.suppress(Refused):
        if next(candidates(node)).block.instructions:
            title = Note(None, f"{input_label(node)}, as a linear layer")
            _settle(node, ranking.options(node), found, title)
    if not torch_private.is_erased(node):
        linear.give_back(node)


def _backward(node: Any, found: Rewritten) -> None:
    """Takes what canonical/gradients.py has left of a convolution's backward pass."""
    mask = list(node.args[-1])
    title = Note(node.args[2], input_label(node), OF_WEIGHTS if mask[1] else OF_INPUT)
    try:
        check(node)
        if mask != WEIGHTS_ALONE:
            raise Refused("it is of float64" if mask[1] else "no one transposed layer gives its input's size")
        options = ranking.weight_options(node)
    except Refused as reason:
        return _leave(node, found, title, reason)
    _settle(node, options, found, title)


def _mark_recomputed(graph: fx.Graph, gradients: set[fx.Node]) -> None:
    """What meets its own total must have that total's bits, and what a layer is run on again is stored anyway."""
    stored = {meetings.values_of(total) for total in meetings.met_totals(graph)}
    stored |= {input_of(node) for node in graph.nodes if is_convolution(node)}
    for node in graph.nodes:
        node.meta[RECOMPUTED] = node not in gradients and node not in stored


def _note_pool(node: fx.Node, found: Rewritten, name: str, plan: Plan) -> None:
    found.notes.append(Note(None, f"{input_label(node)}: {name} became {plan.name}"))
    found.plans.append(plan)


def _pool(node: Any, found: Rewritten, device_type: str) -> None:
    (arguments, result), x = pools.pool_of(node), node.args[0]
    given, own = value_of(x), POOLING[arguments.kind]
    pools.require_kernel(x, device_type)
    if not is_in_memory(x) or given.dim() != pools.KINDS[kind_of(node)][1] + 2:
        raise Refused("its input has no batch, or is not in memory")
    if factors_in(layout_of(x)):
        raise Refused("our operator would be planned and built for each size")
    fitted(arguments, given.shape[2:])
    y = own.describe(arguments, [fake_of(x)])
    choice = planner.choose(layer_of(arguments, layout_of(x), y, None, given.dtype, machine_of(given.device)), FAMILIES)
    if not (plan := choice.offer.plan()).general:
        _note_pool(node, found, name_of(node), plan)
        (editor := Editor(node)).replace(result, editor.call(own.forward, x, *own.values(arguments)))


def _nested(graph: fx.Graph) -> list[Note]:
    """Notes the convolutions in the graphs that an operator such as `torch.cond` runs."""
    modules = graph.owning_module.modules() if graph.owning_module else ()
    inner = [each for each in modules if isinstance(each, fx.GraphModule) and each.graph is not graph]
    nodes = (node for each in inner for node in each.graph.nodes if is_convolution(node))
    return [Note(None, f"{input_label(node)}: left to PyTorch (it is inside a branch or a loop)") for node in nodes]


def rewrite(
    graph: fx.Graph, device_type: str, donated: Collection[str] = (), ahead: Builder | None = None
) -> Rewritten:
    """Changes the graph in place. It leaves alone what lies on another type of device.

    `donated` names the inputs that it may write over. `ahead` is given the kernels that are to be timed.
    """
    simplify(graph)
    found = Rewritten([], [], [], [], ahead, sum(is_convolution(n) or n.target is BACKWARD for n in graph.nodes))
    convolves, phases = any(map(is_convolution, graph.nodes)), {}
    if gradients := gradients_in(graph):
        _mark_recomputed(graph, gradients)
    elif convolves:
        phases = _fold_upsamplings(graph, found, device_type)
        share_buffers(graph, device_type)
    kinds = *RESAMPLINGS, BACKWARD, *linear.PRODUCTS * (convolves and not gradients)
    layers = [node for node in graph.nodes if is_convolution(node) or node.target in kinds]
    # The weights' gradients come before the inputs', which would otherwise take the sums for the biases.
    for node in sorted(layers, key=lambda node: 1 if node.target is BACKWARD else 2 if node in gradients else 0):
        if node.target in RESAMPLINGS:
            between.take_resampling(node, found, device_type)
        elif node in phases:
            _fuse(node, found, phases[node])
        elif (device := value_of(node.args[0]).device).type != device_type:
            continue
        elif node.target is BACKWARD:
            _backward(node, found)
        elif is_convolution(node):
            _convolution(node, found, OF_INPUT if node in gradients else AGAIN if gradients else "")
        elif dry_run.current or contest.counts_times(device):
            _linear(node, found)
    rewrite_each(graph, pools.KINDS, lambda node: _pool(node, found, device_type))
    for node in (node for node in graph.nodes if PLANNED in node.meta):
        _note_pool(node, found, *node.meta[PLANNED])
    tidy(graph)
    if found.verdicts:
        between.take_pairs(graph, found)
        between.take_passes(graph, found, device_type)
    between.take_finishes(graph, found)
    between.work_in_place(graph, found, donated)
    found.notes.extend(_nested(graph))
    return found
