"""Puts a chosen block into the graph, in the place of the nodes that it covers."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from solutions.geometry import Size
from solutions.graph.candidates.blocks import Candidate
from solutions.graph.candidates.regions import Region, Total, correction_of, owners_of, reciprocal_count
from solutions.graph.nodes.editing import Editor, arguments_of, aten, kind_of, note_edited, tidy, value_of
from solutions.graph.nodes.grid import POSITION, SAMPLE, scattered
from solutions.graph.nodes.pools import reduced_dims
from solutions.graph.nodes.slices import owner_of
from solutions.ops import fused
from solutions.runtime.planner import Pick

JOINS = {"sum": aten.sum.dim_IntList, "max": aten.amax.default, "min": aten.amin.default}


def _variance(editor: Editor, squares: fx.Node, count: Any, arguments: dict[str, Any]) -> fx.Node:
    if not isinstance(count, Size):
        return editor.call(aten.mul.Tensor, squares, reciprocal_count(count, arguments))
    freedom = editor.call(operator.sub, count, correction_of(arguments))
    return editor.call(aten.div.Tensor, squares, editor.call(torch.sym_max, freedom, 0))


def _replace_total(editor: Editor, node: Any, total: Total, words: fx.Node, joins_samples: bool) -> None:
    """The kernel has reduced along one axis, and perhaps over the samples. What is left is small, and is done here."""
    done = total.axis, *[SAMPLE] * (joins_samples and total.axis == POSITION)
    dims, atoms = reduced_dims(node), [atom for atom in total.atoms if atom.axis not in done]
    rest = [index for index, atom in enumerate(atoms) if atom.dim in dims]
    count = math.prod(atom.size for atom in total.atoms if atom.dim in dims)

    def word(index: int) -> fx.Node:
        return scattered(editor, editor.call(aten.select.int, words, 2, index), atoms)

    def joined(kind: Any, x: fx.Node) -> fx.Node:
        return editor.call(kind, x, rest, True) if rest else x

    if total.kind != "moments":
        result = joined(JOINS[total.kind], word(0))
        return editor.replace(
            node, editor.call(aten.div.Tensor, result, count) if kind_of(node) is aten.mean else result
        )
    mean, squares = word(1), word(2)
    if rest:
        mean = joined(aten.amax.default, mean)  # Measured from one of them, equal means have exactly that mean.
        mean = editor.call(aten.add.Tensor, mean, joined(aten.mean.dim, editor.call(aten.sub.Tensor, word(1), mean)))
        distances = editor.call(aten.sub.Tensor, word(1), mean)
        weighted = editor.call(aten.mul.Tensor, editor.call(aten.mul.Tensor, distances, distances), word(0))
        squares = joined(aten.sum.dim_IntList, editor.call(aten.add.Tensor, squares, weighted))
    results = _variance(editor, squares, count, arguments_of(node)), mean
    for owner, index in owners_of(node).items():
        editor.replace(owner, results[index])


def _call(editor: Editor, inputs: Sequence[Any], name: str) -> list[Any]:
    """Returns a node for each of the block's results."""
    sizes = [Size(1, (factor,)) for factor in fused.BLOCKS[name].factors]
    call = editor.call(fused.FUSED, *inputs, sizes, name)
    return [editor.call(operator.getitem, call, index) for index in range(len(value_of(call)))]


def _replace_stored(editor: Editor, region: Region, groups: list[list[fx.Node]], results: list[fx.Node]) -> None:
    owners = {node: owner_of(node) for node in region.held}
    for nodes, result in zip(groups, results, strict=False):
        for node in nodes:
            # A copy that shares the values of another result must still not share its memory.
            own = result if owners[node] is owners[nodes[0]] else editor.call(aten.clone.default, result)
            editor.replace(node, region.grid.placed(editor, own, region.held[node].probe))
    tidy(editor.place.graph)


def splice(root: fx.Node, candidate: Candidate, pick: Pick) -> fx.Node:
    """Returns the block's call."""
    editor, region = Editor(root), candidate.region
    results = _call(editor, candidate.inputs, fused.register(candidate.block, pick))
    groups, totals = list(region.results.values()), list(dict.fromkeys(total[:2] for total in region.totals.values()))
    for node, total in region.totals.items():
        words = results[len(groups) + totals.index(total[:2])]
        _replace_total(editor, node, total, words, candidate.block.joins_samples)
    if candidate.bias_gradient:
        editor.replace(candidate.bias_gradient, results[-1])
    call = results[0].args[0]
    _replace_stored(editor, region, groups, results)
    return call


def _take_over(call: Any, results: Sequence[fx.Node]) -> None:
    """Gives these the users of the call's first results."""
    for old in [each for each in call.users if each.args[1] < len(results)]:
        old.replace_all_uses_with(results[old.args[1]])
        note_edited(old)


def splice_pair(later: fx.Node, inputs: Sequence[Any], name: str) -> None:
    """Takes the call of the later of two blocks, and the inputs and the name of the block of both."""
    _take_over(later, _call(Editor(later), inputs, name))
    tidy(later.graph)


def splice_finished(call: Any, candidate: Candidate, name: str) -> None:
    """Takes the call of a block, and that block with a finish and its name."""
    editor, region = Editor(call), candidate.region
    results = _call(editor, candidate.inputs, name)
    first = len(results) - len(region.results)
    _take_over(call, results[:first])
    _replace_stored(editor, region, list(region.results.values()), results[first:])
