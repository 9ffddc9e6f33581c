"""Compares a tensor with its expected value, in chunks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from harness.judge.oracle.chunks import chunks


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the values in a type that every operator takes: complex numbers as pairs, and 8-bit floats as float32."""
    if tensor.is_floating_point() and tensor.itemsize < 2:
        return tensor.float()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _per_chunk(measure: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> list[Any]:
    """Measures each chunk, and waits for the device only once, however many chunks there are."""
    values = [measure(*views) for _, views in chunks(*map(plain, tensors))]
    return torch.stack(values).tolist() if values else []


def _norm_and_count(part: torch.Tensor, careful: bool) -> torch.Tensor:
    wide = part.double()
    if not careful:
        return torch.stack([torch.linalg.vector_norm(wide), torch.linalg.vector_norm(wide, 0)])
    wide = wide.nan_to_num(0.0, 0.0, 0.0)
    peak = wide.abs().max().clamp(min=1.0)
    return torch.stack([peak * torch.linalg.vector_norm(wide / peak), torch.linalg.vector_norm(wide, 0)])


def _finite_norm_and_count(expected: torch.Tensor) -> tuple[float, float]:
    for careful in (False, True):
        pairs = _per_chunk(partial(_norm_and_count, careful=careful), expected)
        if math.isfinite(total := math.hypot(*(part for part, _ in pairs))):
            break
    return total, sum(count for _, count in pairs)


def norm(expected: torch.Tensor) -> float:
    """Returns the Euclidean norm of the elements that are finite."""
    return _finite_norm_and_count(expected)[0]


def scale(expected: torch.Tensor) -> float:
    """Returns the RMS of the elements that are finite and not zero."""
    total, count = _finite_norm_and_count(expected)
    return total / math.sqrt(count) if count else 0.0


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
    excess = actual.sub(wide).abs_().sub_(wide.abs(), alpha=rtol)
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


def off(actual: torch.Tensor, expected: torch.Tensor, atol: float, rtol: float) -> torch.Tensor:
    """Returns a mask of the elements that are outside the tolerance. Both tensors must be `plain`."""
    mask = torch.empty_like(expected, dtype=torch.bool)
    for _, (a, e, part) in chunks(actual, expected, mask):
        torch.gt(_excess(a, e, rtol, careful=True), atol, out=part)
    return mask


def describe(
    actual: torch.Tensor, expected: torch.Tensor, atol: float, rtol: float, among: torch.Tensor
) -> tuple[str, bool]:
    """Says how many of the elements in the mask `among` are off, how far and where, and whether any is not finite."""
    count, not_finite, worst, place = 0, 0, -math.inf, ()
    for origin, (a, e, counted) in chunks(actual, expected, among):
        excess = _excess(a, e, rtol, careful=True).masked_fill_(~counted, -math.inf)
        wrong = excess > atol
        count += int(wrong.count_nonzero())
        not_finite += int((wrong & ~a.isfinite()).count_nonzero())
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
