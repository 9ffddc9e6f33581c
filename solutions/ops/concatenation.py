"""The operators by which a graph says that the parts of a concatenation lie where its result will.

The first two change no tensor, so the rewrites can treat them as any other. They stand until the graph is compiled.
"""

from collections.abc import Sequence
from typing import Any

import torch

from solutions.ops import library


def _room_for_part(x: torch.Tensor, stride: Sequence[int], *_: Any) -> torch.Tensor:
    return x.new_empty_strided(x.shape, stride)


def _room_for_all(parts: Sequence[torch.Tensor], stride: Sequence[int], dim: int, *_: Any) -> torch.Tensor:
    size = list(parts[0].shape)
    size[dim] = sum(part.shape[dim] for part in parts)
    return parts[0].new_empty_strided(size, stride)


def _place(target: torch.Tensor, x: torch.Tensor) -> None:
    target.copy_(x)


# A copy of a tensor with the strides of the buffer that it will be a slice of. `place` keeps two such copies apart.
PART = library.define(
    "part",
    "(Tensor input, SymInt[] stride, int[] place) -> Tensor",
    lambda x, stride, _: _room_for_part(x, stride).copy_(x),
    _room_for_part,
)
# Such parts, which lie from `start` on in the buffer of this number. That has `length` elements along `dim`.
CONCATENATED = library.define(
    "concatenated",
    "(Tensor[] parts, SymInt[] stride, int dim, int buffer, int start, int length) -> Tensor",
    lambda parts, stride, dim, *_: _room_for_all(parts, stride, dim).copy_(torch.cat(parts, dim)),
    _room_for_all,
)
IN_BUFFERS = PART, CONCATENATED
# PyTorch's compiler could turn a plain write to a slice into a copy of the whole buffer.
PLACE = library.define("place", "(Tensor(a!) target, Tensor input) -> ()", _place, lambda target, x: None)
