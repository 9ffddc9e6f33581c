"""Compares a layer, in any layout, with its reference in float64."""

import os

import pytest
import torch

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
LAYOUTS = ("first", "last", "first", "last", "sliced", "sliced_last", "unaligned")


def seeds(on_cpu, on_gpu):
    """(device, seed) pairs. KERNELGAUGE_WIDEN multiplies their number."""
    widen = int(os.environ.get("KERNELGAUGE_WIDEN", 1))
    gpu = [pytest.param("cuda", 1000 + seed, marks=pytest.mark.gpu) for seed in range(on_gpu * widen)]
    return pytest.mark.parametrize(("device", "seed"), [("cpu", seed) for seed in range(on_cpu * widen)] + gpu)


def arrange(tensor, layout):
    """The same values. What surrounds them in memory is NaN."""
    last = layout.endswith("last")
    moved = tensor.movedim(1, -1) if last else tensor
    if layout.startswith("sliced"):
        room = moved.new_full([2 * moved.shape[0], *(n + 4 for n in moved.shape[1:])], torch.nan)
        place = room[(slice(None, None, 2), *(slice(2, -2),) * (moved.dim() - 1))]
    else:
        skip = layout == "unaligned"
        place = moved.new_full([moved.numel() + skip], torch.nan)[int(skip) :].view(moved.shape)
    place.copy_(moved)
    return place.movedim(-1, 1) if last else place


def assert_close(actual, expected, tf32=False):
    """Within the rounding of the result, and of a sum kept in float32 or better."""
    assert actual.shape == expected.shape
    finite = expected[expected.isfinite()]
    scale = finite.abs().max().item() if finite.numel() else 0
    summing = 2e-3 if tf32 else 1e-13 if actual.dtype == torch.float64 else 1e-5
    info = torch.finfo(actual.dtype)
    atol = summing * scale + info.tiny * info.eps
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=info.eps, atol=atol, equal_nan=True)


def check(ours, reference, x, layout="first", backward=True, tf32=False):
    """`ours` has the device and type of `x`. Returns its output and gradients."""
    reference.double().load_state_dict(ours.state_dict())
    wide = x.detach().cpu().double().requires_grad_()
    x = arrange(x, layout).requires_grad_(backward)
    y, expected = ours(x), reference(wide)
    assert y.dtype == x.dtype
    assert_close(y.detach(), expected.detach(), tf32)
    if not backward:
        return [y]
    dy = arrange(torch.randn_like(y), layout)
    gradients = torch.autograd.grad(y, [x, *ours.parameters()], dy, retain_graph=True)
    wanted = torch.autograd.grad(expected, [wide, *reference.parameters()], dy.cpu().double())
    repeated = torch.autograd.grad(y, [x, *ours.parameters()], dy)
    for gradient, want, again in zip(gradients, wanted, repeated, strict=True):
        assert_close(gradient, want, tf32)
        torch.testing.assert_close(again, gradient, rtol=0, atol=0, equal_nan=True)
    return [y, *gradients]
