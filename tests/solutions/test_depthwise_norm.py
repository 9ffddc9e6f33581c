import random

import pytest
import torch
from torch.nn import functional

from solutions.ops.functions import depthwise_conv3d_norm_gelu
from solutions.runtime import planner
from tests.solutions.oracle import DTYPES, LAYOUTS, arrange, seeds


def compare(x, kernel, multiplier=1, layout="first", **geometry):
    channels = x.shape[1] * multiplier
    weight, scale, offset = (torch.randn(shape).to(x) for shape in ((channels, 1, *kernel), channels, channels))
    y = depthwise_conv3d_norm_gelu(arrange(x, layout), weight, scale, offset, **geometry)
    x, weight, scale, offset = (tensor.cpu().double() for tensor in (x, weight, scale, offset))
    convolved = functional.conv3d(x, weight, torch.randn(channels).double(), groups=x.shape[1], **geometry)
    expected = functional.gelu(functional.group_norm(convolved, channels, scale, offset))
    # The convolution is rounded to the type before the norm, so its mean takes some of the digits.
    lost = (convolved.abs().amax((2, 3, 4)) / convolved.std((2, 3, 4)) * scale.abs()).max().item()
    eps = torch.finfo(y.dtype).eps * (1 if y.dtype.itemsize == 2 else 20)
    torch.testing.assert_close(y.cpu().double(), expected, rtol=eps, atol=eps * lost)


@seeds(8, 16)
def test_any_arguments_on_any_tiling(device, seed, monkeypatch, launches):
    draw = random.Random(seed)
    monkeypatch.setattr(planner, "cheapest", lambda _, offers: (0, draw.choice([*draw.choice([*offers]).variants()])))
    kernel = [draw.choice((1, 3, 3, 5)) for _ in range(3)]
    shape = draw.randint(1, 3), draw.choice((1, 3, 8)), draw.choice((1, 7)), draw.randint(6, 12), draw.choice((9, 16))
    x = torch.randn(shape).to(device, DTYPES[seed % 4])
    geometry = {"stride": draw.choice((1, 1, 2)), "padding": [k // 2 for k in kernel]}
    compare(x, kernel, draw.choice((1, 1, 2)), LAYOUTS[seed % 7], **geometry)
    assert launches == ["depthwise/norm_stencil.cu"]


def test_a_large_mean_does_not_cancel_the_variance(device):
    compare(torch.randn(2, 2, 9, 20, 24, device=device) + 2000, (1, 1, 1))


def test_a_filter_that_fits_no_stencil(device):
    compare(torch.randn(2, 2, 3, 4, 40, device=device), (1, 1, 3), stride=(1, 1, 17))


def test_backward_is_refused():
    x, ones = torch.randn(1, 1, 2, 2, 2, requires_grad=True), torch.ones(1)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        depthwise_conv3d_norm_gelu(x, ones.view(1, 1, 1, 1, 1), ones, ones).sum().backward()
