"""Each rewrite, forced in turn on each family or pair of them, is as right as eager PyTorch in the same type.

The inputs are those on which a second rounding of one value shows: flat, tied, offset and not finite.
"""

import copy
import functools
import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import solutions
from solutions.geometry import Summing
from solutions.graph.candidates.folding import FOLDED
from solutions.graph.choice import alternatives, ranking
from solutions.graph.rewriting import MEASURING
from solutions.ops import fused
from solutions.ops.functions import depthwise_conv3d_norm_gelu
from solutions.runtime import planner
from tests.solutions.oracle import DTYPES, arrange, seeds
from tests.solutions.small_models import layers_in_report
from tests.solutions.test_chains import Block, listed
from tests.solutions.test_not_finite import sprinkled

SPACE = {"dim": (2, 3), "keepdim": True}


def hard_inputs(shape):
    noise = torch.randn(shape)
    yield "flat", torch.full(shape, 255.0)
    yield "tied", noise[..., :2, :2].repeat(1, 1, *shape[2:])[..., : shape[2], : shape[3]]
    yield "offset", noise + 20
    yield "not finite", torch.cat([sprinkled(noise[:1]), noise[1:]])
    yield "infinite", noise.index_put(tuple(torch.tensor([[0, 0, 3, 3]]).T), torch.tensor(torch.inf))


def compare(model, shape, device, dtype, layout="first"):
    """Returns the report. Weights and inputs have few enough digits for TF32 to hold them."""
    eager = model.eval().half().to(device, dtype)
    ours, wide = solutions.fuse(copy.deepcopy(eager)), copy.deepcopy(eager).to("cpu", torch.float64)
    for name, values in hard_inputs(shape):
        x = arrange(values.half().to(device, dtype), layout)
        results = zip(listed(ours(x)), listed(eager(x)), listed(wide(x.cpu().double())), strict=True)
        for index, (actual, usual, exact) in enumerate(results):
            assert actual.dtype == usual.dtype
            actual, usual, exact = (each.cpu().double() for each in (actual, usual, exact))
            finite, message = exact.isfinite(), f"result {index} on the {name} input"
            torch.testing.assert_close(actual[~finite], exact[~finite], rtol=0, atol=0, equal_nan=True, msg=message)
            error, allowed = ((each - exact)[finite].nan_to_num(torch.inf).abs().max() for each in (actual, usual))
            assert error <= 2 * allowed + 2e-3 * exact[finite].abs().max() + 1e-6, message
    return layers_in_report(ours)


def meeting_totals(layer, x):
    z = (y := layer(x)) * 0.3
    peaks = y == y.amax(**SPACE)
    centred = (y - y.mean(**SPACE)).tanh() * 64
    return F.instance_norm(y), peaks, (z - z.amin(**SPACE)).sqrt(), centred


def whether_any(model):
    """Which of two values that nearly tie is the peak is a matter of rounding, but that there is one is not."""
    model.register_forward_hook(torch.compiler.disable(lambda _, x, y: (y[0], y[1].flatten(2).any(2), *y[2:])))
    return model


def layer_for(*families):
    if "stencil" in families:
        return nn.Conv2d(8, 8, 3, groups=8)
    return nn.Conv2d(8, 16, 3) if "phased" not in families else nn.ConvTranspose2d(8, 16, (3, 4), (1, 2), (2, 3))


@seeds(4, 24)
def test_a_stored_value_meets_its_totals(device, seed, fusing, monkeypatch):
    family = ("staged", "flat", "phased", "stencil")[seed % 4]
    fusing(family, seed=seed)
    monkeypatch.setattr(alternatives, "rerun_seems_quicker", lambda chosen: False)
    model = whether_any(Block(meeting_totals, layer_for(family)))
    report = compare(model, (2, 8, 10, 14), device, DTYPES[(seed + 1) % 3])
    assert "amax" in report.partition(" became ")[0] and family in report and MEASURING not in report


PAIRS = [
    *itertools.permutations(("staged", "flat")),
    ("staged", "staged"),
    ("phased", "flat"),
    ("stencil", "stencil"),
    ("flat", "gather"),
    ("flat", "phased"),
    ("phased", "gather"),
    ("staged", "gather"),
    ("phased", "phased"),
]


@seeds(6, 3 * len(PAIRS))
def test_a_second_run_meets_the_totals_of_the_first(device, seed, fusing, monkeypatch):
    """By itself, each run would take a random offer of its own family."""

    @functools.cache
    def best_offers(layer, family):
        draw, own = random.Random(f"{seed} {layer.fusion.stores}"), pair[layer.fusion.stores]
        if offers := [offer for offer in family.offers(layer) if offer.is_usable] if family.name in pair else []:
            return [(family.name != own, draw.choice(list(draw.choice(offers).variants())))]
        return []

    pair, blocks = PAIRS[seed % len(PAIRS)], []
    monkeypatch.setattr(planner, "_best_offers", best_offers)
    monkeypatch.setattr(ranking, "measuring_saves", lambda chosen: 1)
    monkeypatch.setattr(fused, "register", lambda *given, own=fused.register: blocks.append(given[0]) or own(*given))
    report = compare(whether_any(Block(meeting_totals, layer_for(*pair))), (2, 8, 10, 14), device, DTYPES[seed % 3])
    (order,) = {block.summing.order for block in blocks}
    assert order and len(blocks) == 2 and MEASURING in report


def test_a_convolution_runs_once_where_no_kernel_can_repeat_its_sums(device, fusing, monkeypatch):
    fusing("staged")
    monkeypatch.setattr(ranking, "measuring_saves", lambda chosen: 1)
    monkeypatch.setattr(alternatives, "summing_of", lambda node: Summing(exact=True))
    report = compare(whether_any(Block(meeting_totals, layer_for())), (2, 8, 10, 14), device, torch.float32)
    assert report.count("convolution") == 1 and "staged" in report


@seeds(2, 12)
def test_a_norm_on_its_way_into_the_next_convolution(device, seed, fusing, monkeypatch):
    fusing(family := ("staged", "stencil", "phased")[seed % 3], seed=seed)
    monkeypatch.setattr(alternatives, "rerun_seems_quicker", lambda chosen: False)
    first, second = layer_for(family), layer_for(family)
    second = type(second)(first.out_channels, 8, 3, first.stride, groups=first.groups, bias=False)
    norm = nn.InstanceNorm2d(first.out_channels, affine=True)
    norm.weight.data.uniform_(0.5, 1.5)
    report = compare(nn.Sequential(first, norm, second), (2, 8, 10, 14), device, DTYPES[(seed + 1) % 3])
    assert "sub, mul, add, convolution became" in report


@seeds(2, 9)
def test_a_value_meets_its_reductions_across_channels(device, seed, fusing):
    def function(layer, x):
        z = layer(x) * 0.3
        return (low := z.amin(1, keepdim=True)), (z == z.amax(1, keepdim=True)).any(1), (z - low).sqrt()

    fusing(family := ("staged", "gather", "flat")[seed % 3], seed=seed)
    layer = nn.Conv2d(8, 300 if seed % 2 else 16, 1)
    report = compare(Block(function, layer), (2, 8, 5, 6), device, DTYPES[(seed + 1) % 3])
    assert "amin" in report.partition(" became ")[0] and family in report


AVERAGES = nn.AdaptiveAvgPool2d(1), nn.AvgPool2d(3), nn.AdaptiveAvgPool2d((1, None))


@seeds(4, 18)
def test_folded_taps_that_cancel(device, seed, fusing, monkeypatch):
    """Edge filters, filters of one sign, and random ones."""
    layer = nn.Conv2d(8, 8, 3, groups=2 if seed % 4 == 3 else 1)
    layer.weight.data[:3] = torch.tensor([1.0, 2, 1])[:, None] * torch.tensor([1.0, 0, -1])
    layer.weight.data[3:5].abs_()
    layer.weight.data[5] -= layer.weight.data[5].mean()
    layer.bias.data.zero_()
    # TF32 would round a mean along one axis, where these inputs let it hold the values themselves.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", seed % 3 != 2)
    monkeypatch.setattr(ranking, "bare_clocks", lambda *arguments: -1)
    fusing(*[("staged", "flat")[seed % 2]] * (seed > 3), "gather", seed=seed)
    model = Block(lambda layer, x: AVERAGES[seed % 3](layer(x)).split([3, 5], 1), layer)
    assert FOLDED in compare(model, (2, 8, 11, 14), device, DTYPES[(seed // 2 + 1) % 3])


@pytest.mark.parametrize("divisor", [None, 1])
@pytest.mark.parametrize("size", [2, 16])
def test_an_average_that_overhangs_is_not_folded(device, size, divisor, fusing, monkeypatch):
    monkeypatch.setattr(ranking, "bare_clocks", lambda *arguments: -1)
    fusing("gather")
    pool = nn.AvgPool2d(size, ceil_mode=True, divisor_override=divisor)
    model = Block(lambda layer, x: pool(layer(x) + 1), nn.Conv2d(8, 8, 3))
    assert FOLDED not in compare(model, (2, 8, 11, 15), device, torch.float32)


@seeds(3, 12)
def test_pools_and_slices(device, seed, fusing):
    def function(layer, x):
        y = layer(x)
        return (F.max_pool2d(y, 3, 2, 1), F.glu(y, 1), (y[..., 1:] - y[..., :-1]).tanh() * 64)[seed % 3]

    fusing(family := ("staged", "flat", "stencil")[seed // 3 % 3], seed=seed)
    assert family in compare(Block(function, layer_for(family)), (2, 8, 10, 14), device, DTYPES[(seed + 1) % 3])


def test_the_depthwise_norm_of_a_flat_volume_is_its_shift(device):
    weight, ones = torch.randn(4, 1, 3, 3, 3).to(device, torch.bfloat16), torch.ones(4).to(device, torch.bfloat16)
    x = torch.full((2, 4, 5, 6, 7), 255.0).to(weight)
    y = depthwise_conv3d_norm_gelu(x, weight, ones, ones)
    assert (y == F.gelu(ones[0])).all()
