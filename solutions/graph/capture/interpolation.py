"""Has a large interpolation traced as one operator. PyTorch's tracer would break it into indices and gathers."""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from solutions.geometry import is_channels_last
from solutions.graph.nodes.rounding import HALVES
from solutions.ops.resampling import RESAMPLE, pytorchs_call
from solutions.runtime import selection, torch_private

MOST_READERS = 64  # Of one cell. One thread sums them all for its gradient.
MODES = {"nearest": "nearest", "nearest-exact": "nearest-exact", "linear": "linear"}
MODES |= {"bilinear": "linear", "trilinear": "linear"}


def _whole(x: torch.Tensor, y: torch.Tensor, mode: str, factors: Any) -> torch.Tensor:
    """Takes PyTorch's result, and returns ours if it has the same values and layout. Ours goes by the sizes alone."""
    factors = factors if isinstance(factors, list | tuple) else [factors] * (x.dim() - 2)
    for factor, before, after in zip(factors, x.shape[2:], y.shape[2:], strict=True):
        known = type(factor) in (int, float) and (factor % 1 == 0 or type(before) is int)
        if factor is not None and not (known and (factor % 1 == 0 or before * factor == after)):
            return y
    sizes = [[*map(torch_private.example_of, each.shape)] for each in (x, y)]
    before, after = map(math.prod, sizes)
    pays = after <= MOST_READERS * before if y.requires_grad else after >= selection.LEAST_ELEMENTS
    # Eager PyTorch copies an input whose size stays, where a weight of zero would make NaN of an infinity.
    if not (before and sizes[0] != sizes[1] and pays and y.dtype in (*HALVES, torch.float32)):
        return y
    turns = is_channels_last(x) != is_channels_last(y)
    if turns and not (y.dim() == 5 and y.is_contiguous()):
        return y
    ours = RESAMPLE(x.to(y.dtype), y.shape[2:], mode)
    return ours.contiguous() if turns else ours  # The tracer of torch 2.11 makes each such volume contiguous.


def _interpolate(*arguments: Any, **keywords: Any) -> torch.Tensor:
    y = functional.interpolate(*arguments, **keywords)
    given = inspect.signature(functional.interpolate).bind(*arguments, **keywords).arguments
    if not (mode := MODES.get(given.get("mode", "nearest"))) or given.get("antialias"):
        return y
    factors = None if given.get("recompute_scale_factor") else given.get("scale_factor")
    return _whole(given["input"], y, "corners" if given.get("align_corners") else mode, factors)


def _upsampling(operator: Any, mode: str) -> Callable[..., torch.Tensor]:
    def upsample(x: torch.Tensor, size: Any, *rest: Any) -> torch.Tensor:
        return _whole(x, operator(x, size, *rest), "corners" if rest[:-1] == (True,) else mode, rest[-1])

    return upsample


@functools.cache
def _stand_ins() -> dict[Any, Callable[..., torch.Tensor]]:
    """Dynamo's graphs call the function, and an export's call ATen's operators."""
    kinds = itertools.product((1, 2, 3), set(MODES.values()))
    operators = ((pytorchs_call((), [1] * axes, mode)[0].overloadpacket.vec, mode) for axes, mode in kinds)
    return {functional.interpolate: _interpolate} | {each: _upsampling(each, mode) for each, mode in operators}


@contextlib.contextmanager
def kept_whole(module: fx.GraphModule) -> Iterator[None]:
    """The module is to be traced inside this."""
    targets = {node: node.target for node in module.graph.nodes if node.target in _stand_ins()}

    def call(own: Callable[[Any], Any]) -> None:
        for node, target in targets.items():
            node.target = own(target)
        if targets:
            module.recompile()
            _ = module.code  # Dynamo's graphs write it only when it is asked for.

    call(_stand_ins().__getitem__)
    try:
        yield
    finally:
        call(lambda target: target)
