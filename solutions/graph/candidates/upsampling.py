"""Folds nearest upsampling into the convolution that follows it, which saves three of four products at a factor of 2.

Each phase of the taps gets a convolution of the small input, and one pass adds their sums in float32. No weights are
added to each other, so nothing is rounded that eager PyTorch does not round. See geometry/upsampling.py.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from solutions.geometry import Arguments, factors_in, filled
from solutions.geometry.upsampling import UpsampledAxis
from solutions.graph.candidates.blocks import candidates, check, input_bytes, layer_arguments
from solutions.graph.candidates.resampling import source_of
from solutions.graph.canonical.concatenations import SECTOR, has_buffers
from solutions.graph.nodes.editing import Editor, Refused, aten, kind_of, layout_of, value_of
from solutions.graph.nodes.padding import input_of, reader_of
from solutions.graph.nodes.rounding import HALVES, IDENTITIES, is_new_layout
from solutions.ops.convolution import DENSE
from solutions.ops.phases import PHASE, SUM_OF_PHASES
from solutions.ops.resampling import RESAMPLE

NEAREST = "nearest", "nearest-exact"
# Past either of these, PyTorch's float32 can find other cells than a division of integers does.
MOST_FACTOR, MOST_EXTENT = 8, 1 << 22
MOST_PHASES = 9  # Each is a build and a launch.
PIECES = 1, 2, 4  # Into which the output's channels may be cut.


class Folded(NamedTuple):
    """Nothing uses its nodes until `new` takes the place of `old`."""

    old: fx.Node
    new: fx.Node
    phases: list[fx.Node]
    sums: list[fx.Node]  # One for each piece of the channels.
    saved_bytes: int  # That the upsampling moves, if nothing else reads its result.
    further_bytes: int  # That a pass moves for steps which the layer's own chain could hold, and no sum's can.


def _path(node: fx.Node) -> list[Any]:
    """Lists the upsampling, and the copies and casts that lead from it to the layer."""
    found = [input_of(node)]
    while kind_of(found[0]) in IDENTITIES and value_of(found[0].args[0]).dtype in (*HALVES, torch.float32):
        found.insert(0, found[0].args[0])
    if found[0].target is not RESAMPLE or found[0].args[2] not in NEAREST:
        raise Refused("no nearest upsampling comes before it")
    return found


def _axes(node: Any, upsampling: Any) -> list[UpsampledAxis]:
    a, small, large = layer_arguments(node), value_of(upsampling.args[0]).shape[2:], value_of(upsampling).shape[2:]
    if a.kind != "dense" or a.groups != 1 or {*a.stride, *a.dilation} != {1}:
        raise Refused("it is transposed, grouped, strided or dilated")
    if any(after % before for before, after in zip(small, large, strict=True)):
        raise Refused("a factor is not whole")
    factors = [after // before for before, after in zip(small, large, strict=True)]
    if not all(type(each) is int and each <= MOST_FACTOR for each in factors):
        raise Refused("a factor is large, or may change")
    if max(filled(large)) > MOST_EXTENT or (len(large) == 1 and factors_in(large)):
        raise Refused("it is very long, or is a sequence that may become so")
    padding = a.padding[: len(small)], a.padding[-len(small) :]
    axes = [*map(UpsampledAxis, factors, value_of(node.args[1]).shape[2:], *padding)]
    if math.prod(axis.phases for axis in axes) > MOST_PHASES:
        raise Refused("it would take too many launches")
    return axes


def _pieces(node: fx.Node, axes: Sequence[UpsampledAxis]) -> int:
    """Cuts the channels until the sums in float32 fit the memory that the graph's largest layer takes anyway."""
    y, layers = value_of(node), (each for each in node.graph.nodes if each.target is aten.convolution.default)
    room = max(input_bytes(each) + value_of(each).nbytes for each in layers) - y.nbytes
    positions = input_bytes(node) // y.dtype.itemsize // value_of(node.args[1]).shape[1]
    sums = positions * y.shape[1] * torch.float32.itemsize * math.prod(axis.phases / axis.factor for axis in axes)
    for count in PIECES:
        narrowest = y.dtype if count > 1 else torch.float32  # Of the parts that are written into a buffer.
        if sums <= count * room and y.shape[1] * narrowest.itemsize % (count * SECTOR) == 0:
            return count
    raise Refused("its channels are no whole sectors, or their sums would take too much memory")


def _small_input(editor: Editor, path: Sequence[fx.Node], last: bool) -> fx.Node:
    """Returns the upsampling's input, with the casts that its result went through."""
    x = source_of(path[0])
    for step in (each for each in path if value_of(each).dtype in HALVES or each is path[-1]):
        x = editor.converted(x, value_of(step).dtype, value_of(step).device)
    if layout_of(x).channels_last == last or value_of(x).dim() == 3:
        return x
    return editor.call(aten.clone.default, x, memory_format=_format(x, last))


def _format(node: fx.Node, last: bool) -> torch.memory_format:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if last else {}
    return formats.get(value_of(node).dim(), torch.contiguous_format)


def _phase(editor: Editor, x: fx.Node, weight: fx.Node, axes: Sequence[UpsampledAxis], own: Sequence[int]) -> fx.Node:
    last = layout_of(weight).channels_last
    for dim, (axis, phase) in enumerate(zip(axes, own, strict=True), 2):
        weight = editor.call(aten.slice.Tensor, weight, dim, phase, None, axis.factor)
    weight = editor.call(aten.clone.default, weight, memory_format=_format(weight, last))
    padding, ones = zip(*map(UpsampledAxis.padding, axes, own), strict=True), (1,) * len(axes)
    return editor.call(PHASE, x, weight, None, *DENSE.values(Arguments("dense", (), ones, sum(padding, ()), ones)))


def folded(node: Any) -> Folded:
    """Raises Refused unless the node is a plain convolution of an input that was upsampled by whole factors."""
    path = _path(node)
    check(node)
    if has_buffers(node.graph):
        raise Refused("the phases could get no buffer")
    axes, old = _axes(node, path[0]), next(filter(is_new_layout, node.users), node)
    (samples, channels, *space), dtype, count = value_of(node).shape, value_of(node).dtype, _pieces(node, axes)
    whole = next(candidates(node)).block
    needs_a_tile = whole.pool or whole.first.reduces_channels
    editor, (_, weight, bias) = Editor(node), node.args[:3]
    x = _small_input(editor, path, layout_of(old).channels_last)
    settings = [[getattr(axis, name) for axis in axes] for name in ("phases", "factor", "shift")]
    phases, sums, pieces = list[fx.Node](), [], []
    for first, end in itertools.pairwise(range(0, channels + 1, channels // count)):
        filters = editor.call(aten.slice.Tensor, weight, 0, first, end)
        own = [_phase(editor, x, filters, axes, each) for each in itertools.product(*map(range, settings[0]))]
        joined = editor.call(aten.cat.default, own, 1) if own[1:] else own[0]
        sums.append(piece := editor.call(SUM_OF_PHASES, joined, [samples, end - first, *space], dtype, *settings))
        if bias:
            shift = editor.call(aten.slice.Tensor, bias, 0, first, end)
            piece = editor.call(aten.add.Tensor, piece, editor.reshaped(shift, (end - first, *[1] * len(axes))))
        phases += own
        pieces.append(piece)
    # A sum that nothing read would store nothing as it was timed.
    new = editor.call(aten.cat.default, pieces, 1) if count > 1 else editor.call(aten.alias.default, pieces[0])
    is_private = all(len(each.users) == 1 for each in {*path, reader_of(node)} - {node})
    saved = (value_of(x).nbytes + input_bytes(node)) * is_private
    return Folded(old, new, phases, sums, saved, value_of(node).nbytes * (2 if needs_a_tile else count > 1))
