"""The pools of a training step run our operators, and get eager PyTorch's gradients where its compiler's are wrong."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import solutions
from solutions.graph import building, compiling
from tests.solutions.gradients import check_step, step
from tests.solutions.oracle import DTYPES, seeds
from tests.solutions.small_models import layers_in_report
from tests.solutions.test_chains import Block, identity
from tests.solutions.test_no_compiler import missing as missing

pytestmark = pytest.mark.usefixtures("fusing")


def around(pool):
    return Block(lambda layer, x: pool(layer(x)), identity(16, 2).requires_grad_(False))


def assert_eagers(model, fused, x, device):
    found, expected = step(fused, x.to(device)), step(model, x)
    torch.testing.assert_close([*found.values()], [*expected.values()], check_device=False)


@seeds(2, 24)
def test_any_pool_has_its_gradient(device, seed):
    draw, axes, kind = random.Random(seed), seed % 3 + 1, ("Max", "Avg")[seed % 2]
    pool = getattr(nn, f"{kind}Pool{axes}d")(3, draw.choice((1, 2)), draw.randint(0, 1), ceil_mode=draw.random() < 0.5)
    model = nn.Sequential(getattr(nn, f"Conv{axes}d")(16, 16, 1), pool)
    x, layout = torch.randn(2, 16, *[draw.randint(5, 8) for _ in range(axes)]), draw.choice(("first", "last"))
    assert "_backward became pool/" in check_step(model, x, device, DTYPES[seed // 2 % 3], layout)


@pytest.mark.parametrize(
    "pool",
    [
        nn.AvgPool2d(3, 2, ceil_mode=True),
        nn.AvgPool2d(7, 1, 3),
        lambda y: F.avg_pool2d(y[0], 3, 2, ceil_mode=True),
    ],
    ids=["overhanging", "large", "no batch"],
)
def test_what_the_compiler_gets_wrong_runs_our_operator_at_any_size(device, pool, monkeypatch):
    monkeypatch.setattr(building, "_compiled", watched(left := []))
    model = around(pool)
    fused = torch.compile(copy.deepcopy(model).to(device), backend=compiling.backend, dynamic=True)
    for size in (8, 10), (9, 8):
        with torch.enable_grad():
            assert_eagers(model, fused, torch.randn(2, 16, *size), device)
    assert left and torch.ops.aten.avg_pool2d_backward.default not in left


@pytest.mark.parametrize(
    "pool",
    [
        nn.AvgPool2d(3, 2, ceil_mode=True),
        nn.AvgPool2d(7, 1, 3),
        lambda x: F.avg_pool2d(x, (5, 7), padding=(0, 2)),
        nn.LPPool2d(2, 3, 2, ceil_mode=True),
    ],
    ids=["overhanging", "large", "keywords", "of powers"],
)
def test_a_step_that_we_do_not_take_keeps_that_from_the_compiler(device, pool, monkeypatch):
    monkeypatch.setattr(compiling, "COMPILED", ("cuda", "cpu"))
    fused = solutions.fuse(copy.deepcopy(model := Block(pool)))
    with torch.enable_grad():
        assert_eagers(model, fused, torch.randn(2, 16, 8, 8), device)
    assert "left to eager PyTorch (it needs gradients, and has no convolution" in layers_in_report(fused)


@pytest.mark.filterwarnings("ignore:kernelgauge lacks")
def test_a_step_whose_kernel_for_that_is_missing_keeps_it_from_the_compiler_too(device, missing, monkeypatch):
    monkeypatch.setattr(compiling, "COMPILED", ("cuda", "cpu"))
    fused = solutions.fuse(copy.deepcopy(model := around(nn.AvgPool2d(2, ceil_mode=True))).to(device))
    with torch.enable_grad():
        assert_eagers(model, fused, torch.randn(2, 16, 7, 8), device)
    assert "left to eager PyTorch (we have no kernel for one of its pools" in layers_in_report(fused)


def watched(left, compiled=building._compiled):
    return lambda module, *rest: left.extend(node.target for node in module.graph.nodes) or compiled(module, *rest)


@pytest.mark.parametrize(
    "pool",
    [
        lambda y: (found := F.max_pool2d(y, 3, 2, return_indices=True))[0] * found[1],
        lambda y: y * (y == F.max_pool2d(y, 3, 1, 1)),
        lambda y: (most := F.max_pool2d(y, 3, 1, 1)) + (y == most),
        lambda y: F.max_pool2d(y[0], 3, 2),
    ],
    ids=["indices", "no gradient", "meets", "no batch"],
)
def test_another_max_pool_stays_with_pytorch(device, pool):
    model, x = Block(lambda layer, x: pool(layer(x)), nn.Conv2d(16, 16, 1)), torch.randn(2, 16, 6, 6)
    assert "_backward became pool/" not in check_step(model, x, device)
