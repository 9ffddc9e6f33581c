"""Takes the slices of space that follow a convolution into its padding and its stride."""

import contextlib
from typing import Any, NamedTuple

from torch import fx

from solutions.geometry import Arguments
from solutions.graph.nodes.editing import Refused, aten, fitted, kind_of, value_of
from solutions.graph.nodes.padding import input_of
from solutions.graph.nodes.slices import Ranges, is_exposed, kept_by, whole


class Crop(NamedTuple):
    arguments: Arguments
    read: Ranges  # Of the input, where more may be dropped than the padding has added.
    nodes: list[fx.Node]  # The convolution, and then the slices.


def _crop(nodes: list[Any], a: Arguments) -> Crop | None:
    kept, x, weight = whole(nodes[-1]), input_of(nodes[0]), nodes[0].args[1]
    for node in reversed(nodes[1:]):
        kept = kept_by(node, kept)
    if not all(kept) or kept[:2] != whole(nodes[0])[:2]:
        return None
    pairs, read = [], list(whole(x)[:2])
    windows = fitted(a, value_of(x).shape[2:], value_of(weight).shape[2:])
    if a.kind == "transposed":
        for w, own in zip(windows, kept[2:], strict=True):
            pairs.append((w.before + own.start, w.before + w.extent - own[-1] - 1))
        adjacent = all(len(own) == 1 or own.step == 1 for own in kept)
        return Crop(a._replace(padding=sum(zip(*pairs, strict=True), ())), whole(x), nodes) if adjacent else None
    strides = tuple(stride * own.step for stride, own in zip(a.stride, kept[2:], strict=True))
    for w, own, stride in zip(windows, kept[2:], strides, strict=True):
        first, end = own.start * w.stride - w.before, own[-1] * w.stride - w.before + w.span + 1
        pairs.append((max(-first, 0), max(end - w.extent, 0)))
        read.append(range(max(first, 0), w.extent if end + stride > w.extent else end))
    a = a._replace(stride=strides, padding=sum(zip(*pairs, strict=True), ()))
    return Crop(a, tuple(read), nodes) if all(read) else None


def cropped(bare: Crop) -> Crop:
    found, a = bare, bare.arguments
    while [kind_of(user) for user in found.nodes[-1].users] == [aten.slice]:
        (user,) = found.nodes[-1].users
        further = None
        with contextlib.suppress(Refused):
            further = _crop([*found.nodes, user], a)
        if is_exposed(user) or not further:
            break
        found = further
    return found
