"""Runs a block with PyTorch's own operators, step by step, where its kernel is missing."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from solutions.epilogue.chain import ACROSS, WORDS, Chain
from solutions.epilogue.totals import group_of
from solutions.geometry import Layout
from solutions.kernels.elementwise.resampling import PHASES
from solutions.ops import phases, resampling, stand_ins
from solutions.ops.block import Block, Pool, as_rows
from solutions.ops.elementwise import Elementwise
from solutions.ops.pair import Pair
from solutions.ops.weight_gradient import WeightAndBiasGradient, WeightGradient

REDUCTIONS: dict[str, Callable[..., Tensor]] = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}
NEUTRAL = {"sum": 0, "max": -math.inf, "min": math.inf}
# Any other operation has the name of a function of `torch` or of `torch.nn.functional`.
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    "normal_cdf": torch.special.ndtr,
    "as_float32": Tensor.float,
    "as_bfloat16": Tensor.bfloat16,
    "as_float16": Tensor.half,
    WORDS: lambda *words: torch.cat(torch.broadcast_tensors(*words), 1),
}


def _steps(chain: Chain, value: Tensor, operands: Iterator[Tensor], words: Sequence[Tensor] = ()) -> list[Tensor]:
    """Each result is float32, and broadcasts to samples by channels by positions."""
    rows, found = value.flatten(2).float(), list[Tensor]()
    given = [next(operands).as_strided(*each.layout[:2]) for each in chain.operands]
    for name, inputs, number in chain.steps:
        own = [found[index] for index in inputs]
        if name in ("value", "operand"):
            result = rows if name == "value" else given[int(number)]
        elif name == "word":
            result = words[int(number)]
        elif name in ("constant", "inside"):
            result = rows.new_full((), number if name == "constant" else 1, dtype=torch.float64)
        elif name in ACROSS:
            result = REDUCTIONS[ACROSS[name]](own[0].expand_as(rows), 1, keepdim=True)
        else:
            result = (FUNCTIONS.get(name) or getattr(torch, name, None) or getattr(functional, name))(*own)
        found.append(result.to(torch.float32, copy=name == "operand"))  # A result may be written over that.
    return found


def _kept(chain: Chain, value: Tensor, operands: Iterator[Tensor]) -> Tensor:
    return _steps(chain, value, operands)[chain.results[0]].expand_as(value.flatten(2)).reshape(value.shape)


def _pooled(y: Tensor, pool: Pool) -> Tensor:
    y = stand_ins.covered(y, pool.windows, NEUTRAL[pool.kind])
    for dim, w in enumerate(pool.windows, 2):
        y = REDUCTIONS[pool.kind](y.unfold(dim, w.span + 1, w.stride)[..., :: w.dilation], -1)
    return y


def _words(values: Tensor, kind: str, dims: tuple[int, ...]) -> Tensor:
    if kind != "moments":
        return REDUCTIONS[kind](values, dims, keepdim=True)
    variance, mean = torch.var_mean(values, dims, correction=0, keepdim=True)
    count = math.prod(values.shape[dim] for dim in dims)
    return torch.cat([torch.full_like(mean, count), mean, variance * count], 2)


def _products(block: Block, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not isinstance(block, WeightGradient):
        wide = next((each.dtype for step, each in block.first.outputs if not step), x.dtype)  # As a phase's sums are.
        wide = torch.float64 if block.summing.exact else wide  # In float32, PyTorch might use TF32.
        return stand_ins.layer(block.arguments, *(t if t is None else t.to(wide) for t in (x, weight, bias)))
    windows, settings = stand_ins.settings_of(block.arguments, x.shape, block.target.size)
    transposed, dy = block.arguments.kind == "transposed", weight
    sides = (stand_ins.covered(dy, windows), x) if transposed else (dy, stand_ins.covered(x, windows))
    return torch.ops.aten.convolution_backward(*sides, block.target.empty(x), None, *settings, [False, True, False])[1]


def by_pytorch(block: Block, x: Tensor, weight: Tensor, bias: Any, *further: Tensor) -> list[Tensor]:
    """Takes and returns what the block's launcher does."""
    pairs = zip(further, block.given, strict=False)
    operands = (t if Layout.of(t).has_strides_of(traced) else traced.empty(t).copy_(t) for t, traced in pairs)
    with torch.autocast(x.device.type, enabled=False):
        if block.arguments.kind == PHASES:
            y = phases.summed(x, block.target.size, *block.arguments[1:4])
        elif isinstance(block, resampling.Resampling):
            y = resampling.by_pytorch(x.float(), block.target.size[2:], block.arguments.kind)
        elif isinstance(block, Elementwise):
            y = x.new_zeros(()).expand(as_rows(block.target).size)
        else:
            y = _products(block, _kept(block.prologue, x, operands).to(block.dtype), weight, bias)
        if isinstance(block, Pair):
            hidden = _kept(block.first, y, operands).to(block.dtype).flatten(2)
            y = (further[block.second_weights].flatten(1) @ hidden).reshape(block.target.size)
        elif block.pool:
            y = _pooled(_kept(block.first, y, operands), block.pool)
        chain, steps, size = block.last, _steps(block.last, y, operands), y.flatten(2).shape
        found = [steps[chain.kept].expand(size).reshape(block.target.size)] if chain.kept is not None else []
        found += [steps[step] for step, _ in chain.outputs]
        if isinstance(block, WeightAndBiasGradient):
            found.append(weight.sum([0, *range(2, weight.dim())]))
        for step, kind in chain.totals:
            across, dims = chain.is_across(step), (0, 2) if block.joins_samples else (2,)
            found.append(steps[step].mT if across else _words(steps[step].expand(size), kind, dims))
        if block.finish.outputs:
            joined, group = torch.cat(found[-len(chain.totals) :], 2), group_of(block.finish, size[1]) or size[1]
            words = joined.unflatten(1, (-1, group)).transpose(1, 2).unbind(3)
            steps = _steps(block.finish, words[0], operands, words)
            found[-len(chain.totals) :] = (steps[step] for step, _ in block.finish.outputs)
    made = (x.new_empty_strided(layout.size, layout.stride, dtype=dtype) for layout, dtype in block.results())
    return [result.copy_(values) for result, values in zip(further[len(block.given) :] or made, found, strict=True)]
