"""A depthwise layer's stencil runs pools, reductions across channels, and what comes before it."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.solutions.oracle import DTYPES, seeds
from tests.solutions.test_chains import ACROSS, Block, Function, check
from tests.solutions.test_prologue import Squeeze

WINDOWS = (2, 2, 0), (3, 2, 1), (3, 2, 0), (3, 3, 0), (2, 1, 1), (1, 2, 0), (3, 1, 1)


def random_layer(draw, channels):
    """Returns a depthwise layer and an input for it."""
    axes, transposed = draw.randint(1, 3), draw.random() < 0.3
    stride, dilation = draw.choice(((1, 1), (1, 1), (2, 1), (1, 2)))
    taps = [draw.choice((1, 2, 3, 3, 5)[: 7 - axes]) for _ in range(axes)]
    kind, filters = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d"), channels
    filters *= 1 if transposed else draw.choice((1, 1, 2))
    layer = kind(channels, filters, taps, stride, draw.randint(0, 1), groups=channels, dilation=dilation)
    return layer, torch.randn(2, channels, *(draw.randint(14, (300, 30, 15)[axes - 1]) for _ in range(axes)))


def is_one_stencil(report):
    return (
        "\n" not in report
        and report.partition(" became ")[2].removesuffix(" and epilogue/totals.cu") == "depthwise/stencil.cu"
    )


def check_stencil(model, *inputs, seed, device, fusing):
    fusing("stencil", seed=seed)
    dtype = DTYPES[seed // 2 % 3]
    error = 1e-5 if dtype == torch.float32 else None
    report = check(model, *inputs, device=device, dtype=dtype, layout=("first", "last")[seed % 2], error=error)
    assert is_one_stencil(report), report
    return report


@seeds(10, 42)
def test_any_windows_are_pooled(device, seed, fusing):
    def function(layer, x, residual, gate):
        pooled = pool((layer(x) + residual).tanh() - 2) * gate
        return (pooled, pooled.flatten(2).var(2), pooled.softmax(1))[: 1 + seed % 3]

    draw = random.Random(seed)
    layer, x = random_layer(draw, draw.choice((3, 8)))
    kind, y = getattr(nn, f"{draw.choice(('Max', 'Avg'))}Pool{x.dim() - 2}d"), layer(x)
    pool = kind(*WINDOWS[seed % 7], ceil_mode=draw.random() < 0.3)
    inputs = x, torch.randn_like(y), torch.randn_like(pool(y))
    assert "_pool" in check_stencil(Block(function, layer), *inputs, seed=seed, device=device, fusing=fusing)


@seeds(3, 12)
def test_windows_may_be_dilated(device, seed, fusing):
    draw = random.Random(seed)
    layer, x = random_layer(draw, 4)
    window = [[draw.choice(each) for _ in x.shape[2:]] for each in ((2, 2, 3), (2, 3), (0, 1), (1, 2, 2))]
    pool = getattr(nn, f"MaxPool{x.dim() - 2}d")(*window, ceil_mode=seed % 3 == 0)
    check_stencil(nn.Sequential(layer, nn.Tanh(), pool), x, seed=seed, device=device, fusing=fusing)


@pytest.mark.parametrize(
    ("seed", "function"),
    enumerate([lambda y: y.amax(2), lambda y: y.mean(3), lambda y: F.max_pool2d(y, (5, 2), (3, 4), (2, 0))]),
)
def test_windows_may_be_large_or_cover_an_axis(device, seed, function, fusing):
    model = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.Tanh(), Function(function))
    check_stencil(model, torch.randn(2, 4, 70, 18), seed=seed, device=device, fusing=fusing)


@seeds(2, 8)
def test_channels_last_are_stored_as_channels_first_in_vectors(device, seed, fusing):
    model = Block(lambda layer, x: layer(x).tanh().contiguous(), nn.Conv2d(8, 8, 3, padding=1, groups=8))
    check_stencil(model, torch.randn(2, 8, 9, 24), seed=2 * seed + 1, device=device, fusing=fusing)


@seeds(8, 30)
def test_the_block_reduces_across_channels(device, seed, fusing):
    draw = random.Random(seed)
    layer, x = random_layer(draw, draw.choice((2, 7, 24) if seed % 4 else (50, 300)))
    ends = *ACROSS, lambda y: y.logsumexp(1), lambda y: (y, y.amin(1)), lambda y: y.softmax(1).flatten(2).amax(2)
    model = nn.Sequential(layer, nn.SiLU(), Function(ends[seed % 7]))
    check_stencil(model, x[:, :, :14], seed=seed, device=device, fusing=fusing)


@seeds(6, 24)
def test_a_norm_or_a_gate_runs_on_the_input_and_padding_stays_zero(device, seed, fusing):
    draw = random.Random(seed)
    layer, x = random_layer(draw, channels := draw.choice((4, 6, 16)))
    first = nn.GroupNorm(2, channels), Squeeze(), nn.Identity()
    model = nn.Sequential(first[seed % 3], draw.choice((nn.LeakyReLU(), nn.Sigmoid())), layer)
    report = check_stencil(model, x, seed=seed, device=device, fusing=fusing)
    assert ", convolution became" in report
