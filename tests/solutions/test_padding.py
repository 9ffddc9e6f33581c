"""Zeros around a convolution's input become its windows' padding, in all three passes."""

import random
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import solutions
from solutions.ops import fused
from tests.solutions.gradients import check_step
from tests.solutions.oracle import DTYPES, seeds
from tests.solutions.test_chains import Block, check


def left_of(model):
    return solutions.report(model).splitlines()[1]


@seeds(4, 36)
def test_any_padding_with_zeros_is_never_stored(device, seed, fusing):
    draw, family = random.Random(seed), ("staged", "stencil", "flat", "gather")[seed % 4]
    axes, groups = draw.randint(1, 3), 8 if family == "stencil" else 1
    layer = getattr(nn, f"Conv{axes}d")(8, 8, draw.randint(1, 3), draw.randint(1, 2), draw.randint(0, 1), groups=groups)
    amounts = [3, 0, *(draw.randint(0, 4) for _ in range(2 * draw.randint(0, axes - 1)))]
    x = torch.randn(2, 8, *(draw.randint(5, (200, 16, 7)[axes - 1]) for _ in range(axes)))
    model = Block(lambda layer, x: layer(F.pad(x, amounts))[..., 1:].tanh(), layer)
    fusing(family, seed=seed)
    layout = "first" if family == "flat" else draw.choice(("first", "last"))
    report = check(model, x, device=device, dtype=DTYPES[seed // 4 % 3], layout=layout)
    assert "constant_pad_nd, convolution, slice, tanh became" in report and "pad" not in left_of(model)


def test_the_zeros_stay_zeros_behind_a_prologue(device, fusing):
    fusing("staged")
    model = Block(lambda layer, x: layer(F.pad(F.pad(x.sigmoid(), (1, 1)), (0, 0, 2, 0))), nn.Conv2d(8, 8, 3))
    assert "sigmoid, constant_pad_nd, convolution became" in check(model, torch.randn(2, 8, 6, 8), device=device)


def test_pytorchs_convolution_takes_an_even_padding(device, fusing):
    fusing()
    model = Block(lambda layer, x: layer(F.pad(x, (2, 2, 1, 1))), nn.Conv2d(8, 8, 3, padding=(1, 0)))
    assert "left to PyTorch" in check(model, torch.randn(2, 8, 6, 8), device=device) and "pad" not in left_of(model)


@pytest.mark.parametrize(
    ("layer", "pad"),
    [
        (nn.Conv1d(8, 8, 3), lambda x: F.pad(x, (2, 0), value=1.5)),
        (nn.Conv1d(8, 8, 3), lambda x: F.pad(x, (2, -1))),
        (nn.Conv1d(8, 8, 3), lambda x: F.pad(x, (-2, -1))),
        (nn.Conv1d(8, 8, 3), lambda x: F.pad(x[:, 1:], (2, 0, 0, 1))),
        (nn.Conv1d(8, 8, 3), lambda x: F.pad(x[..., :0], (40, 1))),
        (nn.ConvTranspose1d(8, 8, 3), lambda x: F.pad(x, (1, 1))),
    ],
)
def test_any_other_padding_keeps_its_values(device, fusing, layer, pad):
    fusing()
    check(Block(lambda layer, x: layer(pad(x)), layer), torch.randn(2, 8, 40), device=device)


def video(pad):
    return Block(lambda first, last, x: last(pad(first(x).relu())), nn.Conv3d(8, 16, 1), nn.Conv3d(16, 8, (3, 1, 1)))


def repeated(y):
    return torch.cat([y[:, :, :1].repeat(1, 1, 2, 1, 1), y, y[:, :, -1:].repeat(1, 1, 1, 1, 1)], 2)


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    ("pad", "left"),
    [
        (lambda y: F.pad(y, (1, 1, 1, 1, 2, 0), "replicate"), ["pad"]),
        (lambda y: F.pad(y, (1, 1, 1, 1, 1, 1), "reflect"), ["pad"]),
        (lambda y: F.pad(y, (0,) * 6, "replicate"), []),
        (repeated, []),
    ],
    ids=["replicated", "reflected", "by_nothing", "repeated"],
)
def test_a_volume_that_is_padded_from_its_edges_stays_in_channels_last(device, fusing, as_if_large, pad, left, layout):
    report = check(model := video(pad), torch.randn(1, 8, 8, 4, 6), device=device, dtype=torch.bfloat16, layout=layout)
    (last,) = (each.block for each in fused.BLOCKS.values() if each.block.weight.size == (8, 16, 3, 1, 1))
    assert last.source.channels_last and re.findall("pad|repeat", left_of(model)) == left
    assert ("relu, cat became" in report) == (pad is repeated)


@pytest.mark.parametrize("pad", [repeated, lambda y: F.pad(y, (0, 0, 1, 1, 2, 0), "replicate")])
def test_such_a_volume_has_the_right_gradients(device, fusing, pad):
    check_step(video(pad), torch.randn(1, 8, 8, 4, 6), device, torch.bfloat16, "last")


@pytest.mark.parametrize("amounts", [(1, 1, 1, 1), (2, 0, 0, 1)])
def test_no_pass_of_a_training_step_pads(device, fusing, amounts):
    fusing("staged")
    model = Block(lambda layer, x: layer(F.pad(x.tanh(), amounts)), nn.Conv2d(16, 16, 3))
    report = check_step(model, torch.randn(2, 16, 6, 8), device, torch.bfloat16, "last", autocast=True)
    assert report.count("became") == 3 and "slice" in report and "pad" not in left_of(model)
