"""Follows a convolution's output through views, and brings other tensors into its samples, channels and positions.

A node's *probe* has its shape, and strides that count in the contiguous output. So it says which
of the output's values each element stands for, however the real tensor lies in memory.
"""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import fx

from solutions.epilogue.chain import Strided
from solutions.geometry import Layout, Probe, dense
from solutions.graph.nodes.editing import Editor, Refused, aten, value_of

SAMPLE, CHANNEL, POSITION = range(3)


def probe_of(size: Sequence[int], stride: Sequence[int]) -> Probe:
    return Probe(tuple(size), tuple(stride))


class Atom(NamedTuple):
    """A factor of one of a probe's dimensions that lies along one axis of the grid."""

    stride: int
    size: int
    axis: int
    dim: int


def outermost_first(atoms: Sequence[Atom]) -> list[int]:
    return sorted(range(len(atoms)), key=lambda index: atoms[index].stride, reverse=True)


class Grid(NamedTuple):
    size: tuple[int, ...]  # The samples, the channels, and each axis of space.
    order: tuple[int, int, int] = SAMPLE, CHANNEL, POSITION  # In which a probe counts. The last two may be exchanged.

    @property
    def positions(self) -> int:
        return math.prod(self.size[2:])

    def probe(self) -> Probe:
        return probe_of(*dense(self.size, False)[:2])

    def atoms(self, probe: Probe) -> list[Atom]:
        """Lists them in the probe's order."""
        innermost = self.positions if self.order[-1] == POSITION else self.size[1]
        found, borders = [], (self.size[1] * self.positions, innermost, 1)
        for dim, (size, stride) in enumerate(zip(probe.shape, probe.strides, strict=True)):
            for axis, border in zip(self.order, borders, strict=True):
                if size == 1:
                    break
                inner = stride and (1 if stride % border == 0 else 0 if border % stride else border // stride)
                if not inner or (size % inner and inner % size):
                    raise Refused("it cuts across the output's channels and positions")
                if inner % size:
                    found.append(Atom(stride * inner, size // inner, axis, dim))
                    size = inner
        return found

    def extents(self, atoms: Iterable[Atom]) -> tuple[int, ...]:
        """Counts the samples, the channels and the positions that the atoms cover."""
        atoms = list(atoms)
        return tuple(math.prod(atom.size for atom in atoms if atom.axis == axis) for axis in range(3))

    def is_channels_last(self, node: fx.Node, probe: Probe) -> bool:
        """Says whether the node's channels lie closer together in memory than its positions."""
        atoms = self.atoms(probe)
        strides = value_of(node).view([atom.size for atom in atoms]).strides
        closest = min(zip(strides, atoms, strict=True), default=None)
        return closest is not None and closest[1].axis == CHANNEL

    def placed(self, editor: Editor, node: fx.Node, probe: Probe) -> fx.Node:
        """Takes a tensor of samples by channels by positions, and brings its elements into the probe's order."""
        node = editor.permuted(node, self.order)
        return node if probe.is_contiguous() else scattered(editor, node, self.atoms(probe))

    def gathered(self, editor: Editor, node: fx.Node, probe: Probe) -> tuple[fx.Node, Strided]:
        """Takes a tensor that broadcasts to the probe. Returns it, or else a copy, with its strides along the grid."""
        atoms, dtype = self.atoms(probe), value_of(node).dtype
        order, sizes = outermost_first(atoms), [atom.size for atom in atoms]
        spread = value_of(node).expand(probe.shape).view(sizes).permute(order)
        varying = {atoms[index].axis for index, stride in zip(order, spread.strides, strict=True) if stride}
        kept = [atoms[index].size if atoms[index].axis in varying else 1 for index in order]
        size = self.extents(atom for atom in atoms if atom.axis in varying)
        counted = [size[axis] for axis in self.order]
        with contextlib.suppress(Refused):  # An axis of the grid may not have one stride.
            strides = probe_of(kept, spread.strides).view(counted).permute(self.order).strides
            return node, Strided(Layout(size, strides), dtype)
        node = editor.permuted(editor.reshaped(editor.call(aten.expand.default, node, list(probe.shape)), sizes), order)
        for dim in (dim for dim, count in enumerate(kept) if count == 1):
            node = editor.call(aten.slice.Tensor, node, dim, 0, 1)
        node = editor.reshaped(editor.call(aten.clone.default, node, memory_format=torch.contiguous_format), counted)
        return node, Strided(dense(size, self.order[-1] == CHANNEL), dtype)


def scattered(editor: Editor, node: fx.Node, atoms: Sequence[Atom]) -> fx.Node:
    """Takes a tensor whose elements are in the grid's order, and gives it one dimension for each atom, in theirs."""
    order = outermost_first(atoms)
    node = editor.reshaped(node, [atoms[index].size for index in order])
    return editor.permuted(node, [order.index(index) for index in range(len(atoms))])
