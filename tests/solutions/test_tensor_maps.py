"""The staged kernel on Hopper: tensor maps, prologues in place, and items that a cluster shares."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import solutions
from solutions.geometry import machine_of
from solutions.kernels.dense.staged import estimate
from solutions.ops import fused
from tests.solutions.oracle import DTYPES, arrange, seeds
from tests.solutions.test_chains import Block, check
from tests.solutions.test_prologue import Squeeze, before_convolution


@pytest.fixture(autouse=True)
def on_hopper(device):
    if not machine_of(torch.device(device)).has_wgmma:
        pytest.skip("only Hopper has these")


def offer_of(device):
    """Returns the tiling of the last block that has a convolution."""
    choices = [each.choice(each.block, torch.device(device)) for each in fused.BLOCKS.values()]
    return [each.offer for each in choices if each.family.name == "staged"][-1]


def random_layer(draw, sources, targets, groups=1, ranks=(2, 2, 3)):
    """Returns it in channels last, with an input."""
    axes = draw.choice(ranks)
    taps, stride, dilation = draw.choice((1, 2, 3, 3)), draw.choice((1, 1, 2)), draw.choice((1, 1, 2))
    sizes = sources * groups, targets * groups, taps, stride, draw.randint(0, 2), dilation, groups
    layer = getattr(nn, f"Conv{axes}d")(*sizes).to(
        memory_format=(torch.channels_last, torch.channels_last_3d)[axes - 2]
    )
    return layer, torch.randn(3, sources * groups, *(draw.randint(5, (16, 6)[axes - 2]) for _ in range(axes)))


@seeds(8, 32)
def test_a_map_brings_the_source(device, seed, fusing):
    draw = random.Random(seed)
    groups, sources = draw.choice(((1, 16), (1, 24), (1, 72), (1, 136), (2, 32)))
    layer, x = random_layer(draw, sources, draw.choice((5, 32, 40)), groups)
    fusing("staged", seed=seed, where=lambda offer: offer.maps)
    check(nn.Sequential(layer, nn.Tanh()), x, device=device, dtype=DTYPES[seed % 3], layout="last")
    assert offer_of(device).maps


@seeds(12, 48)
def test_a_map_brings_the_weights_as_they_lie(device, seed, fusing):
    draw = random.Random(seed)
    groups, targets = draw.choice(((1, 8), (1, 32), (1, 96), (1, 160), (2, 64)))
    layer, x = random_layer(draw, draw.choice((16, 32, 48, 128)), targets, groups)
    fusing("staged", seed=seed, where=lambda offer: offer.maps_filters)
    check(nn.Sequential(layer, nn.Tanh()), x, device=device, dtype=DTYPES[seed % 3], layout="last")
    assert offer_of(device).maps_filters and not offer_of(device).plan().scratch_bytes


@pytest.mark.parametrize("first", [nn.Identity(), nn.Hardtanh(-9, 9)], ids=["plain", "prologue"])
def test_a_map_rounds_both_factors_to_the_nearest_tf32(device, first, fusing):
    """Each result is one product, which is exact. The tensor cores alone would cut both factors short."""

    def nearest(values):
        return ((values.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    # An odd last bit rules ties out.
    x, scales = ((torch.randn(size).view(torch.int32) | 1).view(torch.float32) for size in ((2, 32, 9, 9), (32,)))
    layer = nn.Conv2d(32, 32, 1, bias=False)
    layer.weight.copy_(scales.diag()[..., None, None])
    fusing("staged", where=lambda offer: offer.maps and offer.maps_filters)
    y = solutions.fuse(nn.Sequential(first, layer).to(device))(arrange(x.to(device), "last"))
    assert offer_of(device).maps and offer_of(device).maps_filters
    assert torch.equal(y.cpu(), nearest(x) * nearest(scales)[:, None, None])


def test_a_map_reads_nothing_beside_a_slice(device, fusing):
    """What surrounds the slice in memory is NaN."""
    fusing("staged", where=lambda offer: offer.maps and offer.chunks == 4)
    model = Block(lambda layer, x: layer(x[1:, 8:32, 1:-1, 1:-1]).relu(), nn.Conv2d(24, 16, 3, padding=1))
    x = F.pad(torch.randn(2, 24, 9, 9), (1, 1, 1, 1, 8, 8, 1, 0), value=torch.nan)
    check(model, arrange(x, "last"), device=device, dtype=torch.float16, layout="last")
    assert offer_of(device).maps


@seeds(10, 40)
def test_a_prologue_runs_in_place_and_padding_stays_zero(device, seed, fusing, as_if_large):
    def function(first, layer, x):
        y = layer(F.softplus(first(x)))
        return (y, y.var((2, 3))) if seed % 2 else y

    draw = random.Random(seed)
    layer, x = random_layer(draw, channels := draw.choice((16, 40, 64, 136)), draw.choice((32, 64)))
    norm = getattr(nn, f"BatchNorm{x.dim() - 2}d")(channels).eval()
    first = (nn.GroupNorm(2, channels), Squeeze(), norm, nn.Identity(), nn.GroupNorm(4, channels))[seed % 5]
    fusing("staged", seed=seed, where=lambda offer: offer.maps)
    x += torch.randn(3, channels, *[1] * (x.dim() - 2))
    report = check(Block(function, first, layer), x, device=device, dtype=draw.choice(DTYPES[:3]), layout="last")
    assert "softplus" in before_convolution(next(line for line in report.splitlines() if "staged" in line))
    assert offer_of(device).maps


@seeds(8, 32)
def test_a_cluster_shares_an_item(device, seed, fusing, monkeypatch):
    def function(layer, x):
        y = layer(x.sigmoid() if seed % 4 == 1 else x).tanh()
        return (y, y.flatten(2).var(2), y.softmax(1), F.max_pool2d(y.flatten(3), 2))[seed % 4]

    draw, splits = random.Random(seed), (2, 4, 8)[seed % 3]
    layer, x = random_layer(draw, draw.choice((128, 136, 192)), draw.choice((16, 24, 64)))
    monkeypatch.setattr(estimate, "clusters", lambda machine, blocks: 1000)
    fusing("staged", seed=seed, where=lambda offer: offer.splits == splits)
    layout, dtype = draw.choice(("first", "last")), draw.choice(DTYPES[:3])
    check(Block(function, layer), x, device=device, dtype=dtype, layout=layout)
    assert offer_of(device).splits == splits


@seeds(6, 24)
def test_a_crew_apart_runs_a_chain_that_has_no_totals(device, seed, fusing, as_if_large):
    draw = random.Random(seed)
    layer, x = random_layer(draw, 32, draw.choice((32, 88, 144)), ranks=(2,))
    x = x[: draw.choice((1, 3))]
    fusing("staged", seed=seed, where=lambda offer: offer.apart)
    model = Block(lambda layer, x, *others: sum(others, F.gelu(layer(x))), layer)
    check(model, x, *torch.randn(seed % 3, *layer(x).shape), device=device, dtype=DTYPES[seed % 3], layout="last")
    assert offer_of(device).apart and offer_of(device).tray.queued == seed % 3
