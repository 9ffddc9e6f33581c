"""The two operators into which a convolution of an upsampled input is split, as geometry/upsampling.py describes."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from solutions.geometry import dense, is_channels_last
from solutions.ops import library
from solutions.ops.convolution import DENSE

Numbers = Sequence[int]


def _empty_phase(x: torch.Tensor, weight: torch.Tensor, _: None, *settings: Any) -> torch.Tensor:
    padding = settings[2]
    axes = zip(x.shape[2:], weight.shape[2:], padding, padding[x.dim() - 2 :], strict=False)
    size = x.shape[0], weight.shape[0], *(n + before + after - taps + 1 for n, taps, before, after in axes)
    return x.new_empty_strided(size, dense(size, is_channels_last(x)).stride, dtype=torch.float32)


def _phase(x: torch.Tensor, weight: torch.Tensor, _: None, *settings: Any) -> torch.Tensor:
    return DENSE.forward(x.float(), weight.float(), None, *settings)


# A dense layer of stride 1 with no bias, whose sums are not rounded, since those of several phases may cancel.
PHASE: Any = library.define("phase", f"({DENSE.tensors}, {DENSE.schema_fields}) -> Tensor", _phase, _empty_phase)


def summed(x: torch.Tensor, size: Numbers, phases: Numbers, factors: Numbers, shifts: Numbers) -> torch.Tensor:
    """Takes the results of all phases, one after another along the channels, and the size of their sum."""
    total = x.new_zeros(size)
    for part, own in zip(x.split(size[1], 1), itertools.product(*map(range, phases)), strict=True):
        for dim, (phase, factor, shift) in enumerate(zip(own, factors, shifts, strict=True), 2):
            part = part.index_select(dim, (torch.arange(size[dim], device=x.device) + phase + shift) // factor)
        total += part
    return total


def _empty_sum(x: torch.Tensor, size: Numbers, dtype: torch.dtype, *_: Numbers) -> torch.Tensor:
    return x.new_empty_strided(size, dense(size, is_channels_last(x)).stride, dtype=dtype)


SUM_OF_PHASES: Any = library.define(
    "sum_of_phases",
    "(Tensor input, SymInt[] size, ScalarType dtype, int[] phases, int[] factors, int[] shifts) -> Tensor",
    lambda x, size, dtype, *axes: _empty_sum(x, size, dtype).copy_(summed(x, size, *axes)),
    _empty_sum,
)
