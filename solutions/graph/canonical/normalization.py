"""Breaks up batch and group norms that take their own statistics, and their gradients.

What varies by channel alone is joined first, and both passes do that in the same steps. So a chain takes few
instructions for each value, and few registers for each channel.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from solutions.graph.nodes.editing import aten


def _wide(tensor: Any) -> Any:
    return None if tensor is None else tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _along(x: Any, vector: Any) -> Any:
    """Takes a value for each channel, or for each sample and channel."""
    return vector.reshape(*vector.shape, *[1] * (x.dim() - 2))


def _times(vector: Any, weight: Any) -> Any:
    return vector if weight is None else vector * _wide(weight)


def _normalized(x: Any, mean: Any, rstd: Any, weight: Any, bias: Any) -> Any:
    y = (_wide(x) - _along(x, mean)) * _along(x, _times(rstd, weight))
    return (y if bias is None else y + _along(x, _wide(bias))).to(x.dtype)


def _sums(dy: Any, x: Any, mean: Any, rstd: Any, dims: list[int]) -> tuple[Any, ...]:
    """Returns the gradient and the centred input, and the sums of the gradient and of its product with the norm."""
    dy, centred = _wide(dy), _wide(x) - _along(x, mean)
    return dy, centred, dy.sum(dims), (dy * centred).sum(dims) * rstd


def _wanted(gradients: Sequence[Any], x: Any, weight: Any, mask: Sequence[bool]) -> tuple[Any, ...]:
    dtypes = x.dtype, *[(x if weight is None else weight).dtype] * 2
    return tuple(each.to(dtype) if want else None for each, dtype, want in zip(gradients, dtypes, mask, strict=True))


def _batch_norm(x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    """The operator may have running statistics, and then returns their new values too."""
    *running, training, momentum, eps = rest
    if not training:
        return NotImplemented
    variance, mean = torch.var_mean(_wide(x), [0, *range(2, x.dim())], correction=0)
    rstd, count = torch.rsqrt(variance + eps), x.numel() // x.shape[1]
    found = (mean, variance * (count / (count - 1))) if running else ()
    updated = ((momentum * new + (1 - momentum) * old).to(old.dtype) for old, new in zip(running, found, strict=True))
    saved = (each.to(x.dtype) if x.device.type == "cpu" else each for each in (mean, rstd))
    return _normalized(x, mean, rstd, weight, bias), *saved, *updated


def _batch_norm_backward(dy: Any, x: Any, weight: Any, *rest: Any) -> Any:
    _, _, mean, rstd, training, _, mask = rest
    if not training:
        return NotImplemented
    mean, rstd, share = _wide(mean), _wide(rstd), 1 / (x.numel() // x.shape[1])
    dy, centred, plain, weighted = _sums(dy, x, mean, rstd, [0, *range(2, x.dim())])
    dx = dy - _along(x, plain * share) - centred * _along(x, weighted * share * rstd)
    return _wanted((dx * _along(x, _times(rstd, weight)), weighted, plain), x, weight, mask)


def _by_channel(x: Any, of_groups: Any) -> Any:
    (samples, groups), channels = of_groups.shape, x.shape[1]
    return _wide(of_groups).unsqueeze(2).expand(samples, groups, channels // groups).reshape(samples, channels)


def _group_norm(x: Any, weight: Any, bias: Any, samples: int, channels: int, _: int, groups: int, eps: float) -> Any:
    grouped = _wide(x).reshape(samples, groups, channels // groups, *x.shape[2:])
    variance, mean = torch.var_mean(grouped, [*range(2, grouped.dim())], correction=0)
    rstd = torch.rsqrt(variance + eps)
    y = _normalized(x, _by_channel(x, mean), _by_channel(x, rstd), weight, bias)
    return y, mean.to(x.dtype), rstd.to(x.dtype)


def _group_norm_backward(dy: Any, x: Any, mean: Any, rstd: Any, weight: Any, *rest: Any) -> Any:
    samples, channels, positions, groups, mask = rest
    mean, rstd = _by_channel(x, mean), _by_channel(x, rstd)
    dy, centred, plain, weighted = _sums(dy, x, mean, rstd, [*range(2, x.dim())])

    def average(sums: Any) -> Any:
        of_groups = _times(sums, weight).reshape(samples, groups, channels // groups).sum(2)
        return _by_channel(x, of_groups * (1 / (positions * (channels // groups)))) * rstd

    dx = dy * _along(x, _times(rstd, weight)) - centred * _along(x, average(weighted) * rstd)
    return _wanted((dx - _along(x, average(plain)), weighted.sum(0), plain.sum(0)), x, weight, mask)


def _or_else(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    """Ours takes an input that has axes of space, and more than one value in each channel."""

    @functools.wraps(ours)
    def decompose(first: Any, *arguments: Any) -> Any:
        count = math.prod(size if isinstance(size, int) else 2 for size in (first.shape[0], *first.shape[2:]))
        plain = first.dim() > 2 and count > 1 and first.shape[1] != 0
        found = ours(first, *arguments) if plain else NotImplemented
        return theirs(first, *arguments) if found is NotImplemented else found

    return decompose


def decompositions(theirs: dict[Any, Any]) -> dict[Any, Any]:
    """Takes PyTorch's, for the calls that ours leave."""
    ours = {
        aten._native_batch_norm_legit.no_stats: _batch_norm,
        aten._native_batch_norm_legit_functional.default: _batch_norm,
        aten.native_batch_norm_backward.default: _batch_norm_backward,
        aten.native_group_norm.default: _group_norm,
        aten.native_group_norm_backward.default: _group_norm_backward,
    }
    return {operator: _or_else(each, theirs[operator]) for operator, each in ours.items()}  # type: ignore[arg-type]
