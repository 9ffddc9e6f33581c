import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import solutions
from tests.solutions.oracle import DTYPES, LAYOUTS, arrange, assert_close, check, seeds


def awkward(shape):
    """Few different values, so that most windows hold a tie, and some NaN or nothing but minus infinity."""
    values = torch.tensor([-torch.inf] * 30 + [-2.0, -1.0, 0.5] * 10 + [torch.inf, torch.nan])
    return values[torch.randint(len(values), shape)]


def run(x, layout, *arguments, indices=True):
    """Runs the three kernels of the forward pass: without choices, with them, and with indices too."""
    name = f"MaxPool{x.dim() - 2}d"
    ours, theirs = (getattr(home, name)(*arguments[:4], ceil_mode=arguments[4]) for home in (solutions, nn))
    y, _ = check(ours, theirs, x, layout)
    if indices:
        torch.testing.assert_close(ours(arrange(x, layout)), y, rtol=0, atol=0, equal_nan=True)
        ours.return_indices = theirs.return_indices = True
        found, expected = ours(arrange(x, layout)), theirs(x.cpu().double())
        torch.testing.assert_close((found[0].cpu().double(), found[1].cpu()), expected, rtol=0, atol=0, equal_nan=True)


def random_layer(draw):
    axes = draw.choice((1, 2, 2, 3, 3))
    kernel = [draw.choice((1, 2, 2, 3, 3, 4, 5, 9)[: 9 - axes]) for _ in range(axes)]
    stride = draw.choice([None, 1, [draw.randint(1, 4) for _ in kernel], [draw.randint(1, 2) for _ in kernel]])
    padding, dilation = [draw.randint(0, k // 2) for k in kernel], [draw.choice((1, 1, 1, 2, 3)) for _ in kernel]
    extents = [k * d + draw.randint(0, 30 // axes) for k, d in zip(kernel, dilation, strict=True)]
    extents[-1] += -extents[-1] % draw.choice((1, 2, 4, 8))
    shape = draw.randint(1, 3), draw.choice((1, 3, 4, 8, 18)), *extents
    return shape, (kernel, stride, padding, dilation, draw.random() < 0.5)


@seeds(4, 28)
def test_any_arguments_on_any_tiling(device, seed, force):
    shape, arguments = random_layer(random.Random(seed))
    chosen = force("max_stencil", seed=seed)
    run(awkward(shape).to(device, DTYPES[seed % 4]), LAYOUTS[seed % 7], *arguments, indices=seed % 3 != 1)
    assert len(chosen) >= 2 and set(chosen.families()) == {"max_stencil"}


@seeds(30, 10)
def test_general_kernel(device, seed, force):
    shape, arguments = random_layer(random.Random(seed))
    chosen = force("max_general")
    run(awkward(shape).to(device), LAYOUTS[seed % 7], *arguments)
    assert chosen.families() == ["max_general"] * 4


def test_a_window_with_more_taps_than_16_bits_count(device):
    x = torch.zeros(1, 2, 260, 260, device=device, dtype=torch.bfloat16)
    x[0, 1, -1, -2] = 1
    run(x, "first", 260, None, 0, 1, False)


def test_a_window_that_holds_only_padding_gives_no_gradient(device):
    x = torch.ones(1, 1, 2, device=device, requires_grad=True)
    y = solutions.max_pool1d(x, 2, 1, 1, 3)
    assert y.tolist() == [[[-math.inf]]] and not torch.autograd.grad(y, x, torch.ones_like(y))[0].any()


def test_indices_have_no_gradient_and_suit_unpooling_without_a_batch_axis(device):
    x = torch.randn(2, 4, 6, device=device, dtype=torch.float64, requires_grad=True)
    found, expected = (pool(x, 2, return_indices=True) for pool in (solutions.max_pool2d, functional.max_pool2d))
    assert not found[1].requires_grad
    unpooled = [functional.max_unpool2d(*each, 2) for each in (found, expected)]
    torch.testing.assert_close(*[(each, *torch.autograd.grad(each.sum(), x)) for each in unpooled])


def test_the_third_derivative(device):
    x = torch.randn(2, 2, 4, 5, device=device, dtype=torch.float64, requires_grad=True)

    def third(pool):
        value = pool(x, 2, 1)
        for _ in range(3):
            (value,) = torch.autograd.grad(value.sin().sum(), x, create_graph=True)
        return value

    torch.testing.assert_close(third(solutions.max_pool2d), third(functional.max_pool2d))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["first", "last"])
def test_past_two_to_the_31_elements(layout):
    x = arrange(torch.randn(66, 32, 64, 128, 128, device="cuda", dtype=torch.bfloat16), layout).requires_grad_()
    wide = x[-1:].detach().double().requires_grad_()
    y, expected = solutions.max_pool3d(x, 3, 2, 1), functional.max_pool3d(wide, 3, 2, 1)
    y.backward(dy := torch.randn_like(y))
    expected.backward(dy[-1:].double())
    assert_close(y[-1:].detach(), expected.detach().cpu())
    assert_close(x.grad[-1:], wide.grad.cpu())
