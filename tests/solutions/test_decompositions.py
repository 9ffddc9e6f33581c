"""A step fuses however the model spells it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.solutions.test_chains import Block, check


def report_of(function, device, axes=2, size=(12, 20), **form):
    model = Block(lambda layer, x: function(layer(x).tanh()), getattr(nn, f"Conv{axes}d")(6, 6, 3, padding=1, groups=6))
    return check(model, torch.randn(2, 6, *size), device=device, **form)


@pytest.mark.parametrize(
    "function",
    [
        lambda y: (y.std(1), *torch.std_mean(y, (2, 3), correction=0)),
        lambda y: (*y.aminmax(dim=1), y.max(), y.min(), y.log().nansum((2, 3))),
        lambda y: F.normalize(y, dim=1),
        lambda y: F.adaptive_max_pool2d(y, (4, 10)),
    ],
)
def test_composite_operators_join_the_chain(device, function, fusing):
    fusing("stencil")
    report = report_of(function, device, error=1e-5)
    assert " became depthwise/stencil.cu" in report and "left out" not in report and "\n" not in report


@pytest.mark.parametrize(
    ("function", "is_mish"),
    [
        (lambda y: y * F.softplus(y).tanh(), True),
        (lambda y: F.softplus(y).tanh() * y, True),
        (lambda y: y * F.softplus(y, beta=2).tanh(), False),
        (lambda y: y * F.softplus(y, threshold=0).tanh(), False),
        (lambda y: y * F.softplus(-y).tanh(), False),
    ],
)
def test_mish_that_is_spelled_out_is_one_step(device, function, is_mish, fusing):
    fusing("stencil")
    assert ("tanh, mish became" in report_of(function, device, error=1e-5)) == is_mish


@pytest.mark.parametrize(
    ("size", "pool", "name"),
    [
        ((50,), nn.AdaptiveMaxPool1d(1), "amax"),
        ((3, 5, 7), nn.AdaptiveMaxPool3d(1), "amax"),
        ((12, 20), nn.MaxPool2d((12, 20), 1), "amax"),
        ((12, 20), nn.AvgPool2d((12, 20)), "mean"),
    ],
)
def test_a_pool_over_all_of_space_is_a_total(device, size, pool, name, fusing):
    fusing("stencil")
    report = report_of(pool, device, len(size), size, layout="last", error=1e-5)
    assert report.endswith(f"tanh, {name} became depthwise/stencil.cu and epilogue/totals.cu")


@pytest.mark.parametrize(
    "function",
    [
        lambda y: F.adaptive_max_pool2d(y, (5, 10)),
        lambda y: F.adaptive_max_pool2d(y, 1, return_indices=True),
        lambda y: F.avg_pool2d(y, (12, 20), divisor_override=7),
        lambda y: F.avg_pool2d(y, (12, 20), padding=1),
        lambda y: F.adaptive_max_pool3d(y, (3, 2, 2)),
        lambda y: F.prelu(y[:, :1].expand_as(y), y[0, :, 0, 0]),
        lambda y: y.amax(1, keepdim=True).expand_as(y) + 1,
        lambda y: y[0, 0, 0, 0].double().expand_as(y) * y,
    ],
)
def test_what_only_looks_alike_keeps_its_meaning(device, function, fusing):
    fusing("stencil")
    assert "convolution, tanh" in report_of(function, device, layout="last", error=1e-5)
