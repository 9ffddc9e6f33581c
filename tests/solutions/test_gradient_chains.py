"""Every gradient of random chains of layers is as close to float64 as eager PyTorch's, and repeats bit for bit."""

import random

import pytest
import torch
from torch import nn

from solutions.graph.choice import ranking
from tests.solutions.gradients import check_step
from tests.solutions.oracle import DTYPES, seeds
from tests.solutions.test_chains import Block, Function, Operand

ACTIVATIONS = (
    *(nn.ReLU, nn.LeakyReLU, nn.SiLU, nn.GELU, nn.Mish, nn.Tanh, nn.Sigmoid, nn.ELU, nn.Softplus, nn.PReLU),
    *(nn.Hardswish, nn.Hardsigmoid, nn.ReLU6, nn.LogSigmoid, lambda: nn.GELU("tanh"), lambda: nn.Softmax(1)),
)


def across_channels(norm):
    return Block(lambda norm, x: norm(x.movedim(1, -1)).movedim(-1, 1), norm)


def random_norm(draw, axes, channels):
    batch, instance = (getattr(nn, f"{name}Norm{axes}d") for name in ("Batch", "Instance"))
    norm = draw.choice(
        [
            *(batch(channels), batch(channels), batch(channels).eval()),
            instance(channels, affine=True, track_running_stats=draw.random() < 0.5),
            nn.GroupNorm(4, channels),
            *(across_channels(kind(channels, 1e-5)) for kind in (nn.LayerNorm, nn.RMSNorm)),
            nn.Identity(),
        ]
    )
    for each in norm.parameters():
        each.data.uniform_(0.5, 1.5)
    return norm


def random_layer(draw, axes, sources, targets):
    kind, size = draw.choice(("dense", "dense", "pointwise", "depthwise", "transposed")), draw.choice((2, 3, 3, 4))
    settings = {"stride": draw.choice((1, 1, 2)), "padding": size // 2, "bias": draw.random() < 0.5}
    if kind == "transposed":
        extra = draw.randrange(settings["stride"])
        return getattr(nn, f"ConvTranspose{axes}d")(sources, targets, size, output_padding=extra, **settings)
    layer = getattr(nn, f"Conv{axes}d")
    if kind == "pointwise":
        return layer(sources, targets, 1, **settings | {"padding": 0})
    if kind == "depthwise":
        return layer(sources, sources, size, groups=sources, **settings)
    return layer(sources, targets, size, groups=draw.choice((1, 1, 2)), **settings)


def gate(x):
    return x * x.mean(list(range(2, x.dim())), keepdim=True).sigmoid()


def random_model(draw, x):
    axes, model = x.dim() - 2, nn.Sequential()
    for _ in range(draw.choice((2, 2, 3))):
        layer = random_layer(draw, axes, x.shape[1], draw.choice((8, 16, 24)))
        part = nn.Sequential(layer, random_norm(draw, axes, layer.out_channels), draw.choice(ACTIVATIONS)())
        shape = layer(x).shape
        pool = getattr(nn, f"{draw.choice(('Max', 'Avg'))}Pool{axes}d")(2) if min(shape[2:]) > 5 else nn.Identity()
        model.append(Block(lambda part, x: x + part(x), part) if shape == x.shape else part)
        model.append(draw.choice((nn.Identity(), nn.Identity(), Function(gate), Operand(draw, shape), pool)))
        x = model[-1](torch.empty(shape))
    return model


@pytest.fixture
def recomputing(monkeypatch):
    """Small layers would seldom get a prologue in both kernels by their estimates."""
    monkeypatch.setattr(ranking, "_pass_clocks", lambda layer, nbytes: 1e9)


@seeds(5, 36)
def test_random_chains(fusing, device, seed, request):
    draw, axes = random.Random(seed), (2, 1, 2, 3)[seed % 4]
    torch.manual_seed(seed)
    if seed % 2:
        request.getfixturevalue("recomputing")
    if seed % 5 < 3:
        request.getfixturevalue("as_if_large")
    x = torch.randn(
        draw.randint(2, 3),
        draw.choice((8, 16)),
        *(draw.randint(*(20, 60, 9, 14, 6, 8)[2 * axes - 2 :][:2]) for _ in range(axes)),
    )
    dtype, layout = DTYPES[seed % 3], draw.choice(("first", "last"))
    autocast = dtype != torch.float32 and draw.random() < 0.6
    report = check_step(random_model(draw, x), x, device, dtype, layout, autocast)
    assert any("gradient) on" in line and "became" in line for line in report.splitlines())
