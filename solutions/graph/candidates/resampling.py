"""Finds the blocks that an interpolation or a sum of phases could become, with what follows it as its chain."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from solutions.geometry import Arguments, dense
from solutions.graph.candidates.blocks import Candidate
from solutions.graph.candidates.regions import Region, Stored
from solutions.graph.nodes.editing import Editor, aten, kind_of, layout_of, value_of
from solutions.graph.nodes.grid import Grid
from solutions.graph.nodes.rounding import HALVES
from solutions.kernels.elementwise.resampling import PHASES
from solutions.ops.resampling import RESAMPLE, Resampling, pytorchs_call

RUNGS = ("elementwise", "totals"), ("elementwise",), ()


class _Walk(Region):
    """Its kernel stores nothing but the chain's outputs, and all in one layout. A copy makes any other."""

    def _can_keep(self, stored: Stored) -> bool:
        return False

    def _is_stored_last(self, node: fx.Node) -> bool:
        return layout_of(self.root).channels_last


def source_of(node: Any) -> Any:
    """Autocast, and many models themselves, widen the input first. The kernel does that as it reads."""
    x = node.args[0]
    widened = kind_of(x) is aten._to_copy and value_of(x).dtype == torch.float32
    own = widened and value_of(x.args[0]).dtype in HALVES and value_of(x.args[0]).device == value_of(x).device
    return x.args[0] if own and layout_of(x.args[0]).channels_last == layout_of(x).channels_last else x


def candidates(node: Any) -> Iterator[Candidate]:
    """The first holds the most."""
    x, grid = source_of(node), Grid(tuple(value_of(node).shape))
    narrower = min(value_of(x).dtype, value_of(node).dtype, key=lambda dtype: dtype.itemsize)
    given = (node.args[2],) if node.target is RESAMPLE else (PHASES, *map(tuple, node.args[3:]))
    source, target = layout_of(x), dense(grid.size, layout_of(node).channels_last)
    for abilities in RUNGS:
        region = _Walk(node, grid, grid.probe(), narrower).grow(abilities)
        chain, operands, _ = region.chain()
        block = Resampling(Arguments(*given), value_of(x).dtype, source, source, target, target, chain)
        block = block._replace(given=tuple(map(layout_of, operands)), joins_samples=region.joins_samples)
        yield Candidate(block, (x, x, None, operands), region, [*region.held, *region.totals], region.left)


def give_back(node: Any) -> None:
    """Makes ATen's operator of it, which PyTorch's compiler can fuse."""
    x, size, mode = node.args
    operator, arguments = pytorchs_call(value_of(x).shape, size, mode)
    (editor := Editor(node)).replace(node, editor.call(operator, x, *arguments))
