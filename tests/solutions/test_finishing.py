"""The kernel that joins a block's totals also runs the small steps that follow them."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import solutions
from solutions.epilogue import totals
from solutions.graph import rewriting
from solutions.graph.nodes.editing import name_of
from solutions.graph.splice import buffers
from solutions.ops import fused
from solutions.runtime import selection
from tests.solutions.gradients import check_step
from tests.solutions.oracle import arrange
from tests.solutions.small_models import traits
from tests.solutions.test_chains import Block, check
from tests.solutions.test_no_compiler import missing as missing


@pytest.fixture(autouse=True)
def images_are_large(as_if_large, fusing, launches, monkeypatch):
    """The totals stay small, as they are in a network."""
    monkeypatch.setattr(selection, "LEAST_ELEMENTS", 256)


@pytest.fixture
def rewritten(monkeypatch):
    """Lists each pass's blocks, with the names of the operators that its graph then has."""
    found, rewrite = [], rewriting.rewrite

    def spy(graph, *rest):
        found.append(((own := rewrite(graph, *rest)).blocks, [name_of(node) for node in graph.nodes]))
        return own

    monkeypatch.setattr(rewriting, "rewrite", spy)
    return found


def finishes(rewritten):
    return [each.block.finish for blocks, _ in rewritten for each in blocks if each.block.last.totals]


def normed(groups, channels):
    layers = nn.Conv2d(8, channels, 1), nn.GroupNorm(groups, channels), nn.SiLU(), nn.Conv2d(channels, 8, 1)
    return nn.Sequential(*layers)


def test_totals_of_one_kind_are_joined_in_one_launch(device, launches):
    def function(layer, x):
        return (y := layer(x)).sum((2, 3)), y.amax((2, 3)), y.sin().sum((2, 3)), y.abs().sum((2, 3))

    check(Block(function, nn.Conv2d(8, 8, 1)), torch.randn(2, 8, 6, 8), device=device)
    assert launches.count("epilogue/totals.cu") == 2 * 2  # In each of two calls.


@pytest.mark.parametrize("norm", [nn.BatchNorm2d(8), nn.InstanceNorm2d(8, affine=True)], ids=["batch", "instance"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_kernel_that_joins_a_norms_totals_makes_its_vectors(device, norm, dtype, rewritten):
    layers = nn.Conv2d(8, 8, 1, bias=False), copy.deepcopy(norm), nn.ReLU(), nn.Conv2d(8, 8, 1, bias=False)
    with torch.enable_grad():
        check_step(nn.Sequential(*layers), torch.randn(2, 8, 6, 8), device, dtype, "last")
    forward, backward = finishes(rewritten)
    assert "rsqrt" in {step.operation for step in forward.steps} and len(backward.outputs) >= 2
    assert len(forward.operands) == 1 + 2 * norm.track_running_stats


@pytest.mark.parametrize(
    "function",
    [
        lambda mean, bias: (mean > 0, (mean * bias).t(), mean.t().contiguous()),
        lambda mean, bias: ((own := mean.exp()), own.view(-1), own.clone()),
    ],
    ids=["types and layouts", "shared memory"],
)
def test_what_a_finish_returns_is_as_in_eager_pytorch(device, function):
    plain = Block(lambda layer, x: function(layer(x).exp().mean((2, 3)), layer.bias), nn.Conv2d(8, 8, 1)).to(device)
    found, expected = solutions.fuse(copy.deepcopy(plain))(x := torch.randn(2, 8, 6, 8, device=device)), plain(x)
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-2, check_stride=True)
    assert traits(found) == traits(expected) and any(each.block.finish.outputs for each in fused.BLOCKS.values())


def test_a_finish_waits_for_nothing_that_needs_its_own_block(device):
    def function(first, second, x):
        y = first(x)
        return second(y * (y.mean((2, 3), keepdim=True) + second(y).mean((2, 3), keepdim=True)))

    check(Block(function, nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)), torch.randn(2, 8, 6, 8), device=device)
    assert any(each.block.finish.operands for each in fused.BLOCKS.values())


@pytest.mark.parametrize(
    "samples, groups, channels, dtype, layout",
    [(2, 4, 40, torch.bfloat16, "last"), (1, 1, 8, torch.float32, "first")],
)
def test_a_group_norm_leaves_no_small_step_in_its_way(device, samples, groups, channels, dtype, layout, rewritten):
    check_step(normed(groups, channels), torch.randn(samples, 8, 6, 8), device, dtype, layout)
    assert [each.reduces_channels for each in finishes(rewritten)] == [True, True]
    (_, forward), (_, backward) = rewritten
    assert not {"amax", "mean", "sum", "rsqrt"} & {*forward} and "mean" not in backward


def test_a_group_norm_of_many_partial_results_at_any_batch_size(device, rewritten, launches, monkeypatch):
    monkeypatch.setattr(totals, "LEAST_OWN_PARTS", 1)
    monkeypatch.setattr(totals, "THREADS", 8)
    model = solutions.fuse(copy.deepcopy(plain := normed(3, 24).to(device)))
    for samples in 2, 3:
        torch._dynamo.mark_dynamic(x := arrange(torch.randn(samples, 8, 24, 24, device=device) + 5, "last"), 0)
        torch.testing.assert_close(model(x), plain(x), rtol=0, atol=1e-2)
    assert launches.count(totals.FILE) == 2 * 2 and finishes(rewritten)[0].reduces_channels


def test_pytorch_stands_in_for_the_finish_of_a_group_norm(device, rewritten, missing):
    check_step(normed(4, 40), torch.randn(2, 8, 6, 8), device, torch.bfloat16, "last")
    assert [each.reduces_channels for each in finishes(rewritten)] == [True, True] and missing


def test_a_group_norm_of_a_constant_is_zero(device, rewritten):
    model = normed(2, 24)[:2].to(device)
    model[0].bias.fill_(1000.1)
    assert not solutions.fuse(model)(torch.zeros(2, 8, 6, 8, device=device)).any()
    assert finishes(rewritten)[0].reduces_channels


GROUPED = {
    "a softmax and a variance": (True, lambda g, bias: (g.softmax(2) * bias.view(4, 6), g.var(2) * bias[:4])),
    "two dimensions": (True, lambda g, bias: (g.view(2, 4, 2, 3).amin((2, 3)).t(), g.sum(1), g * bias[:6])),
    "two sizes of group": (True, lambda g, bias: (g.amax(2), g.view(2, 2, 12).amax(2), g.view(2, 8, 3).amax(2))),
    "a total and its copies": (True, lambda g, bias: ((s := g.sum(2)), s[..., None].expand(2, 4, 6).reshape(2, 24))),
    "an expanded result": (True, lambda g, bias: (g.sum(2, keepdim=True).expand(2, 4, 6),)),
    "channels that lie apart": (False, lambda g, bias: (g.amax(1).exp(),)),
}


@pytest.mark.parametrize("name", GROUPED)
def test_any_reduction_of_adjacent_channels_joins_a_finish(device, name, rewritten):
    joins, function = GROUPED[name]
    layer = nn.Conv2d(8, 24, 1)
    plain = Block(lambda layer, x: function(F.silu(layer(x)).mean((2, 3)).view(2, 4, 6), layer.bias), layer).to(device)
    found, expected = solutions.fuse(copy.deepcopy(plain))(x := torch.randn(2, 8, 6, 8, device=device)), plain(x)
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-3, check_stride=True)
    assert traits(found) == traits(expected) and [each.reduces_channels for each in finishes(rewritten)] == [joins]


def test_groups_keep_their_order_in_a_concatenation(device):
    def function(layer, last, x):
        groups = F.silu(layer(x)).mean((2, 3)).view(2, 8, 8)
        return last(torch.cat([groups.softmax(2), groups - groups.amax(2, keepdim=True)], 1))

    check(Block(function, nn.Conv2d(8, 64, 1), nn.Conv1d(16, 8, 1)), torch.randn(2, 8, 6, 8), device=device)
    assert any(each.block.finish.reduces_channels for each in fused.BLOCKS.values())


def test_a_block_with_a_finish_still_writes_its_part_in_place(device, rewritten, monkeypatch):
    def function(first, norm, second, last, x):
        skip = first(x)
        return last(torch.cat([second(F.silu(norm(skip))), skip], 1))

    monkeypatch.setattr(buffers, "PLACE", None)  # A copy into the buffer would call it.
    layers = nn.Conv2d(8, 16, 1), nn.GroupNorm(4, 16), nn.Conv2d(16, 16, 1), nn.Conv2d(32, 8, 1)
    report = check(
        Block(function, *layers), torch.randn(2, 8, 6, 8), device=device, dtype=torch.bfloat16, layout="last"
    )
    assert "var_mean, cat became" in report and finishes(rewritten)[0].reduces_channels


def test_a_global_pool_in_channels_last_leaves_no_small_step_before_its_gate(device, rewritten):
    def function(first, gate, last, x):
        y = first(x)
        return last(y * gate(nn.functional.adaptive_avg_pool2d(y, 1)).sigmoid())

    model = Block(function, *(nn.Conv2d(16, 16, 1) for _ in range(3)))
    check(model, torch.randn(2, 16, 6, 8), device=device, dtype=torch.bfloat16, layout="last")
    assert [bool(each.outputs) for each in finishes(rewritten)] == [True]
