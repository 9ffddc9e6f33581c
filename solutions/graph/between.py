"""Rewrites what lies between the layers: interpolations, passes, an MLP's hidden tensor and the steps after a total."""

import contextlib
from collections.abc import Collection
from typing import Any

from torch import fx

from solutions.geometry import example_of, filled
from solutions.graph.candidates import elementwise, finishing, pairs, resampling
from solutions.graph.candidates.blocks import Candidate
from solutions.graph.capture import meetings
from solutions.graph.choice import pairs as pair_choice
from solutions.graph.choice.elementwise import choose as choose_pass
from solutions.graph.choice.elementwise import choose_resampling
from solutions.graph.choice.overwriting import overwrites
from solutions.graph.nodes.editing import Refused, tidy, value_of
from solutions.graph.nodes.passes import gradients_in
from solutions.graph.notes import describe, in_other_kernels, input_label, label_of
from solutions.graph.outcome import NOTE, Rewritten
from solutions.graph.report import Note
from solutions.graph.splice import splicing
from solutions.graph.splice.buffers import OVERWRITE
from solutions.ops.block import Block
from solutions.ops.concatenation import PART
from solutions.ops.fused import BLOCKS, FUSED, register
from solutions.runtime import planner, selection, torch_private


def _take(node: fx.Node, candidate: Candidate, choice: planner.Choice, found: Rewritten, label: str) -> None:
    """Splices in a block that has no convolution, and so no contest."""
    plans = filled(candidate.block).plans(choice)
    note = Note(None, f"{label}: {describe(candidate, plans)}")
    found.add(splicing.splice(node, candidate, planner.pick_of(choice)), plans, note)


def _pass(node: fx.Node, found: Rewritten, stored: Collection[fx.Node]) -> None:
    candidate = elementwise.candidate(node, stored)
    choice = choose_pass(candidate, value_of(candidate.region.root).device)
    _take(node, candidate, choice, found, label_of(candidate.region.root))


def take_resampling(node: Any, found: Rewritten, device_type: str) -> None:
    try:
        if (device := value_of(node).device).type != device_type:
            raise Refused("we have no kernel for its device")
        _take(node, *choose_resampling(resampling.candidates(node), device), found, input_label(node))
    except Refused:
        resampling.give_back(node)
        tidy(node.graph)


def take_passes(graph: fx.Graph, found: Rewritten, device_type: str) -> None:
    """What meets its own total must have that total's bits. A gradient's sums are only averaged into it."""
    gradients = gradients_in(graph)
    stored = {meetings.values_of(total) for total in meetings.met_totals(graph) if total not in gradients}
    for node in list(graph.nodes):
        if not torch_private.is_erased(node) and (values := elementwise.sink_values(node, stored)):
            own = value_of(values)
            pays = node.target is PART or example_of(own.numel()) >= selection.LEAST_ELEMENTS
            if own.device.type == device_type and pays:
                with contextlib.suppress(Refused):
                    _pass(node, found, stored)
                tidy(graph)


def _withdraw(call: Any, found: Rewritten) -> None:
    """Takes the call's block off the lists of what is to be built."""
    old = BLOCKS[call.args[-1]]
    found.blocks.remove(old)
    for plan in filled(old.block).plans(_choice(call, old.block)):
        with contextlib.suppress(ValueError):
            found.plans.remove(plan)


def _choice(call: Any, block: Block) -> planner.Choice:
    """Returns the call's tiling for its own block, or for one that differs from it in nothing that a tiling sees."""
    choice = BLOCKS[call.args[-1]].choice(filled(block), value_of(call)[0].device, may_build=True)
    assert choice, "the tiling that took the one takes the other"
    return choice


def _enter(block: Block, choice: planner.Choice, found: Rewritten) -> str:
    """Registers a block that takes the place of others, and returns its name."""
    found.plans.extend(filled(block).plans(choice))
    found.blocks.append(BLOCKS[name := register(block, planner.pick_of(choice))])
    return name


def _exchange(call: Any, new: Block, found: Rewritten) -> str:
    """Registers another block for a call, on the same tiling. Returns its name."""
    _withdraw(call, found)
    return _enter(new, _choice(call, new), found)


def _pair(later: Any, found: Rewritten) -> None:
    earlier, block, inputs = pairs.pair_of(later)
    verdict, choice = pair_choice.verdict_on(earlier, later, block)
    title = found.notes[later.meta[NOTE]]._replace(text=f"{input_label(earlier)}, with the next layer")
    found.verdicts.append((title, verdict))
    if verdict.winner != pair_choice.TOGETHER:
        return
    for call in earlier, later:
        _withdraw(call, found)
        note = found.notes[call.meta[NOTE]]
        saved = note.saved_seconds + verdict.saved_seconds(pair_choice.APART) / 2
        found.notes[call.meta[NOTE]] = in_other_kernels(note, choice.plans())._replace(saved_seconds=saved)
    splicing.splice_pair(later, inputs, _enter(block, choice, found))


def take_pairs(graph: fx.Graph, found: Rewritten) -> None:
    """Runs two pointwise layers in one kernel, where the clock has found that quicker."""
    for call in graph.find_nodes(op="call_function", target=FUSED):
        with contextlib.suppress(Refused):
            _pair(call, found)


def take_finishes(graph: fx.Graph, found: Rewritten) -> None:
    """Has each kernel that joins a block's totals take the small steps that follow them."""
    for call in graph.find_nodes(op="call_function", target=FUSED):
        with contextlib.suppress(Refused):
            candidate = finishing.candidate(call)
            splicing.splice_finished(call, candidate, _exchange(call, candidate.block, found))
        tidy(graph)


def work_in_place(graph: fx.Graph, found: Rewritten, donated: Collection[str]) -> None:
    for call, overwrite in overwrites(graph, donated).items():
        call.update_arg(len(call.args) - 1, _exchange(call, finishing.block_of(call)._replace(in_place=True), found))
        call.meta[OVERWRITE] = overwrite
