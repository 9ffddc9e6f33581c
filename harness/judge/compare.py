"""Compares a tensor with its expected value, in chunks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from harness.judge.chunks import chunks


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _per_chunk(measure: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> list[Any]:
    """Measures each chunk, and waits for the device only once, however many chunks there are."""
    values = [measure(*views) for _, views in chunks(*map(_real, tensors))]
    return torch.stack(values).tolist() if values else []


def _norm_and_count(part: torch.Tensor, careful: bool) -> torch.Tensor:
    wide = part.double()
    if not careful:
        return torch.stack([torch.linalg.vector_norm(wide), torch.linalg.vector_norm(wide, 0)])
    wide = wide.nan_to_num(0.0, 0.0, 0.0)
    peak = wide.abs().max().clamp(min=1.0)
    return torch.stack([peak * torch.linalg.vector_norm(wide / peak), torch.linalg.vector_norm(wide, 0)])


def scale(expected: torch.Tensor) -> float:
    """Returns the RMS of the elements that are finite and not zero."""
    for careful in (False, True):
        pairs = _per_chunk(partial(_norm_and_count, careful=careful), expected)
        if math.isfinite(norm := math.hypot(*(norm for norm, _ in pairs))):
            break
    count = sum(count for _, count in pairs)
    return norm / math.sqrt(count) if count else 0.0


def representable(expected: torch.Tensor, dtype: torch.dtype) -> bool:
    """Says whether every element is finite, and would be in `dtype`."""
    if not is_inexact(expected):
        return True
    ends = _per_chunk(lambda part: torch.stack(tuple(torch.aminmax(part))), expected)
    return all(abs(end) <= torch.finfo(dtype).max for pair in ends for end in pair)


def _excess(actual: torch.Tensor, expected: torch.Tensor, rtol: float, careful: bool) -> torch.Tensor:
    """Returns |actual - expected| - rtol * |expected|. If `careful`, equal infinities and NaNs give 0, others inf."""
    if not expected.is_floating_point():
        return (actual != expected).float()
    wide = expected if expected.itemsize >= 4 else expected.float()
    excess = (actual.to(wide.dtype) if actual.itemsize < 2 else actual).sub(wide).abs_().sub_(wide.abs(), alpha=rtol)
    if careful:
        rounded = expected.to(actual.dtype).to(wide.dtype)
        same = (actual.to(wide.dtype) == rounded) | (actual.isnan() & expected.isnan())
        excess = excess.nan_to_num_(math.inf, math.inf, math.inf).masked_fill_(same, 0)
    return excess


def needed_atol(actual: torch.Tensor, expected: torch.Tensor, rtol: float) -> float:
    """Returns the least atol at which `allclose` holds. For integers it is 1 if any differ."""
    worst = _per_chunk(lambda a, e: _excess(a, e, rtol, careful=False).max(), actual, expected)
    if not all(map(math.isfinite, worst)):
        worst = _per_chunk(lambda a, e: _excess(a, e, rtol, careful=True).max(), actual, expected)
    return max([0.0, *worst])


def describe(actual: torch.Tensor, expected: torch.Tensor, atol: float, rtol: float) -> tuple[str, bool]:
    """Says how many elements are off, how far and where, and whether any of those is not finite."""
    actual, expected = _real(actual), _real(expected)
    count, not_finite, worst, place = 0, 0, -math.inf, ()
    for origin, (a, e) in chunks(actual, expected):
        excess = _excess(a, e, rtol, careful=True)
        wrong = excess > atol
        count += int(wrong.sum())
        not_finite += int((wrong & ~a.float().isfinite()).sum())
        if (value := excess.max().item()) > worst:
            flat = int(excess.contiguous().argmax())
            index: list[int] = []
            for size, start in zip(reversed(excess.shape), reversed(origin), strict=True):
                flat, at = divmod(flat, size)
                index.insert(0, start + at)
            worst, place = value, tuple(index)  # type: ignore[assignment]
    got, wanted = float(actual[place]), float(expected[place])
    text = f"{count:,} of {actual.numel():,} elements are off"
    text += f" ({not_finite:,} are NaN or infinite, as unwritten memory is here)" if not_finite else ""
    text += f"; the worst is at {list(place)}: got {got:.7g}, expected {wanted:.7g}, off by {abs(got - wanted):.3g}"
    return text + (f" (atol {atol:.3g}, rtol {rtol:.3g})" if expected.is_floating_point() else ""), not_finite > 0
