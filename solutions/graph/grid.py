"""Follows a convolution's output through views, and brings other tensors into its samples, channels and positions.

A *probe* is a meta tensor that has a node's shape, and whose strides count in the contiguous output. So it says which
of the output's values each element stands for, however the real tensor lies in memory.
"""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import fx

from solutions.epilogue.chain import Strided
from solutions.geometry import Layout, dense
from solutions.graph.editing import Editor, Refused, aten, layout_of, value_of

SAMPLE, CHANNEL, POSITION = range(3)


def probe_of(size: Sequence[int], stride: Sequence[int]) -> torch.Tensor:
    return torch.empty_strided(size, stride, device="meta")


class Atom(NamedTuple):
    """A factor of one of a probe's dimensions that lies along one axis of the grid."""

    stride: int
    size: int
    axis: int
    dim: int


def outermost_first(atoms: Sequence[Atom]) -> list[int]:
    return sorted(range(len(atoms)), key=lambda index: -atoms[index].stride)


class Grid(NamedTuple):
    size: tuple[int, ...]  # The samples, the channels, and each axis of space.

    @property
    def positions(self) -> int:
        return math.prod(self.size[2:])

    def probe(self) -> torch.Tensor:
        return probe_of(*dense(self.size, False)[:2])

    def atoms(self, probe: torch.Tensor) -> list[Atom]:
        """Lists them in the probe's order."""
        found, borders = [], (self.size[1] * self.positions, self.positions, 1)
        for dim, (size, stride) in enumerate(zip(probe.shape, probe.stride(), strict=True)):
            for axis, border in enumerate(borders):
                inner = max(border // max(stride, 1), 1)
                if size > inner:
                    if not stride or size % inner or (stride < border and border % stride):
                        raise Refused("it cuts across the output's channels and positions")
                    found.append(Atom(stride * inner, size // inner, axis, dim))
                    size = inner
        return found

    def extents(self, atoms: Iterable[Atom]) -> tuple[int, ...]:
        """Counts the samples, the channels and the positions that the atoms cover."""
        atoms = list(atoms)
        return tuple(math.prod(atom.size for atom in atoms if atom.axis == axis) for axis in range(3))

    def is_channels_last(self, node: fx.Node, probe: torch.Tensor) -> bool:
        """Says whether the node's channels lie closer together in memory than its positions."""
        atoms = self.atoms(probe)
        strides = probe_of(*layout_of(node)[:2]).view([atom.size for atom in atoms]).stride()
        closest = min(zip(strides, atoms, strict=True), default=None)
        return closest is not None and closest[1].axis == CHANNEL

    def placed(self, editor: Editor, node: fx.Node, probe: torch.Tensor) -> fx.Node:
        """Takes a tensor whose elements are in the grid's order, and brings them into the probe's."""
        return node if probe.is_contiguous() else scattered(editor, node, self.atoms(probe))

    def gathered(self, editor: Editor, node: fx.Node, probe: torch.Tensor) -> tuple[fx.Node, Strided]:
        """Takes a tensor that broadcasts to the probe. Returns it, or else a copy, with its strides along the grid."""
        atoms, dtype = self.atoms(probe), value_of(node).dtype
        order, sizes = outermost_first(atoms), [atom.size for atom in atoms]
        spread = probe_of(*layout_of(node)[:2]).expand(probe.shape).view(sizes).permute(order)
        varying = {atoms[index].axis for index, stride in zip(order, spread.stride(), strict=True) if stride}
        kept = [atoms[index].size if atoms[index].axis in varying else 1 for index in order]
        size = self.extents(atom for atom in atoms if atom.axis in varying)
        with contextlib.suppress(RuntimeError):  # An axis of the grid may not have one stride.
            return node, Strided(Layout(size, probe_of(kept, spread.stride()).view(size).stride()), dtype)
        node = editor.permuted(editor.reshaped(editor.call(aten.expand.default, node, probe.shape), sizes), order)
        for dim in (dim for dim, count in enumerate(kept) if count == 1):
            node = editor.call(aten.slice.Tensor, node, dim, 0, 1)
        node = editor.reshaped(editor.call(aten.clone.default, node, memory_format=torch.contiguous_format), size)
        return node, Strided(dense(size, False), dtype)


def scattered(editor: Editor, node: fx.Node, atoms: Sequence[Atom]) -> fx.Node:
    """Takes a tensor whose elements are in the grid's order, and gives it one dimension for each atom, in theirs."""
    order = outermost_first(atoms)
    node = editor.reshaped(node, [atoms[index].size for index in order])
    return editor.permuted(node, [order.index(index) for index in range(len(atoms))])
