import random

import pytest
import torch

import solutions
from tests.solutions.oracle import DTYPES, LAYOUTS, assert_close, check, seeds


def run(shape, *arguments, device="cpu", dtype=torch.float32, layout="first", backward=False, **keywords):
    kinds = solutions.ConvTranspose3d, torch.nn.ConvTranspose3d
    ours, reference = (kind(shape[1], *arguments, **keywords) for kind in kinds)
    tf32 = dtype == torch.float32 and torch.backends.cudnn.allow_tf32
    return check(ours.to(device, dtype), reference, torch.randn(shape).to(device, dtype), layout, backward, tf32)[0]


def random_geometry(draw):
    kernel, stride, dilation = (
        [draw.choice(values) for _ in range(3)] for values in ((1, 2, 3, 4), (1, 2, 2, 3), (1, 1, 1, 2))
    )
    padding = [draw.randint(0, k // 2) for k in kernel]
    extra = [draw.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    extents = draw.randint(2, 4), draw.randint(2, 10), draw.choice((3, 6, 8, 16, 20))
    return extents, dict(kernel_size=kernel, stride=stride, padding=padding, output_padding=extra, dilation=dilation)


@pytest.mark.parametrize(("kernel", "padding"), [(2, 0), (3, 1), (4, 1)])
def test_the_bias_gradient_rides_along(device, kernel, padding, force):
    chosen = force("staged", where=lambda offer: offer.made.bias == "big")
    options = {"device": device, "dtype": DTYPES[kernel % 3], "layout": LAYOUTS[kernel], "backward": True}
    run((2, 16, 3, 4, 8), 24, kernel, 2, padding, kernel % 2, groups=2, **options)
    assert [each.offer.made.bias for each in chosen] == ["", "big", ""]


@seeds(4, 28)
def test_any_arguments(device, seed):
    draw = random.Random(seed)
    extents, geometry = random_geometry(draw)
    groups = draw.choice((1, 1, 3))
    shape, out_channels = (
        (draw.randint(1, 2), groups * draw.choice((1, 1, 5, 24)), *extents),
        groups * draw.choice((1, 2, 9)),
    )
    options = {"device": device, "dtype": DTYPES[seed % 4], "layout": LAYOUTS[seed % 7], "backward": True}
    run(shape, out_channels, groups=groups, bias=seed % 3 > 0, **geometry, **options)


@seeds(6, 24)
def test_any_tiling_of_the_gemm_with_and_without_wgmma(device, seed, force):
    draw = random.Random(seed)
    extents, geometry = random_geometry(draw)
    chosen = force("phased", seed=seed, older=seed % 2)
    run(
        (1, draw.choice((8, 21, 40)), *extents),
        draw.choice((4, 19, 40)),
        **geometry,
        device=device,
        dtype=DTYPES[seed % 3],
    )
    assert chosen.families() == ["phased"]


@pytest.mark.parametrize(
    ("channels", "out_channels", "groups", "dtype", "family"),
    [
        (16, 8, 1, torch.bfloat16, "phased"),
        (20, 1, 1, torch.float16, "narrow"),
        (3, 6, 3, torch.bfloat16, "cells"),
        (4, 4, 1, torch.float64, "dense_general"),
    ],
)
def test_each_family(device, force, channels, out_channels, groups, dtype, family):
    chosen = force(family)
    run((2, channels, 3, 14, 28), out_channels, 4, 2, 1, groups=groups, device=device, dtype=dtype)
    assert chosen.families() == [family]


@pytest.mark.parametrize(
    ("channels", "dtype", "in_place"),
    [(8, torch.bfloat16, True), (76, torch.float32, True), (40, torch.float16, True), (20, torch.float16, False)],
)
def test_few_output_channels_read_channels_last_in_place(device, force, channels, dtype, in_place):
    chosen = force("narrow")
    run((2, channels, 3, 13, 27), 2, (3, 4, 4), 2, 1, device=device, dtype=dtype, layout="last")
    assert chosen.families() == ["narrow"] and (chosen[0].copies[0] is None) == in_place


@pytest.mark.parametrize("family", ["narrow", "cells", "pointwise"])
@pytest.mark.parametrize("layout", ["sliced", "unaligned"])
def test_small_families_also_make_a_convolutions_input_gradient(device, force, family, layout):
    chosen = force(family, where=lambda offer: offer.layer.scatters)
    arguments = {"narrow": (2, 8, 3, 2, 1), "cells": (4, 2, 3, 2, (1, 0, 2), 1, 2), "pointwise": (3, 9, 1)}[family]
    ours, reference = (kind(*arguments) for kind in (solutions.Conv3d, torch.nn.Conv3d))
    x = torch.randn(2, arguments[0], 4, 7, 10, device=device, dtype=torch.bfloat16)
    check(ours.to(device, x.dtype), reference, x, layout)
    assert chosen.families("scatter") == [family]


@pytest.mark.parametrize(("family", "kernel"), [("staged", 3), ("pointwise", 1)])
def test_at_stride_1_it_runs_the_kernels_of_a_convolution(device, force, family, kernel):
    chosen = force(family)
    run((2, 16, 3, 4, 8), 24, kernel, 1, kernel // 3, device=device, dtype=torch.bfloat16, backward=True)
    assert chosen.families() == [family] * 3


def test_true_float32_when_tf32_is_off(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    run((1, 16, 3, 4, 8), 8, 2, 2, device=device)


def test_output_size(device):
    ours = solutions.ConvTranspose3d(2, 3, 3, 2, device=device, dtype=torch.float64)
    x = torch.randn(2, 3, 3, 3, device=device, dtype=torch.float64)
    expected = torch.nn.ConvTranspose3d.forward(ours, x, [8, 7, 8])
    assert_close(ours(x, [8, 7, 8]).detach(), expected.detach().cpu())


@pytest.mark.parametrize(
    ("keywords", "shape", "message"),
    [
        ({}, (1, 3, 4, 4, 4), "must have 2 channels, but has 3"),
        ({}, (4, 4), "must have 4 or 5 dimensions"),
        ({"output_padding": 1}, (1, 2, 4, 4, 4), r"output_padding \(1, 1, 1\) must be smaller"),
        ({"padding": 3}, (1, 2, 4, 4, 4), r"padding \(3, 3, 3\) leaves no output"),
    ],
)
def test_errors_name_the_argument_and_its_value(keywords, shape, message):
    with pytest.raises(ValueError, match=message):
        solutions.ConvTranspose3d(2, 2, 2, **keywords)(torch.ones(shape))


def test_gradcheck(device):
    shapes = (1, 4, 2, 2, 3), (4, 3, 2, 1, 2), (6,)
    tensors = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(
        lambda *t: solutions.conv_transpose3d(*t, 2, 0, (0, 1, 0), 2), tensors, fast_mode=True
    )


@pytest.mark.parametrize("out_channels", [4, 8])
def test_depthwise_layers_stay_in_true_float32_in_every_pass(device, out_channels):
    ours, reference = (
        kind(4, out_channels, 3, 2, 1, groups=4) for kind in (solutions.ConvTranspose3d, torch.nn.ConvTranspose3d)
    )
    check(ours.to(device), reference, torch.randn(2, 4, 3, 4, 5, device=device), "last")
