"""Layers of one and two axes, adaptive pools and padding modes are forms of the one layer."""

import random

import pytest
import torch
from torch import nn

import solutions
from solutions.ops.functions import depthwise_conv3d_norm_gelu
from solutions.runtime.kernel import kernels_of
from tests.solutions.oracle import DTYPES, LAYOUTS, check, seeds


def run(name, shape, *arguments, device, dtype=torch.float64, layout="first", **keywords):
    ours, theirs = (getattr(home, name)(*arguments, **keywords) for home in (solutions, nn))
    x = torch.randn(shape).to(device, dtype)
    return check(ours.to(device, dtype), theirs, x, layout, tf32=dtype == torch.float32 and "Conv" in name)


@seeds(3, 24)
def test_any_convolution_of_a_sequence_or_transposed_one_of_an_image(device, seed):
    draw = random.Random(seed)
    name = ("Conv1d", "ConvTranspose1d", "ConvTranspose2d")[seed % 3]
    axes = int(name[-2])
    kernel, stride, dilation = ([draw.choice(c) for _ in range(axes)] for c in ((1, 3, 4, 7), (1, 2, 5), (1, 1, 3)))
    groups, (inputs, filters) = draw.choice((1, 1, 4)), (draw.choice((1, 3, 16, 21)) for _ in range(2))
    extents = [k * d + draw.randint(1, 300 // axes**5) for k, d in zip(kernel, dilation, strict=True)]
    keywords = {"output_padding": [draw.randrange(step) for step in stride]} if "Transpose" in name else {}
    run(
        *(name, (draw.randint(1, 3), groups * inputs, *extents), groups * inputs, groups * filters, kernel, stride),
        **{"padding": [draw.randrange(k) for k in kernel], "dilation": dilation, "groups": groups, **keywords},
        device=device,
        dtype=DTYPES[seed % 4],
        layout=LAYOUTS[seed % 7],
    )


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize(
    ("kernel", "filters", "groups", "families"),
    [(3, 24, 24, {"stencil", "box"}), (1, 144, 1, {"pointwise", "staged", "flat"})],
)
def test_a_convolution_reaches_the_depthwise_and_pointwise_kernels(axes, kernel, filters, groups, families, chosen):
    module = getattr(solutions, f"Conv{axes}d")(24, filters, kernel, groups=groups, dtype=torch.bfloat16)
    kernels_of(lambda: module(torch.empty(8, 24, *[round(4096 ** (1 / axes))] * axes, dtype=torch.bfloat16)))
    assert chosen.families()[0] in families


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    ("name", "shape", "padding", "layout"),
    [
        ("Conv1d", (2, 9), "same", "first"),
        ("Conv2d", (2, 2, 5, 6), (2, 1), "last"),
        ("Conv3d", (1, 2, 4, 5, 6), (1, 0, 2), "first"),
    ],
)
def test_padding_modes(name, shape, padding, layout, mode, device):
    y, *_ = run(name, shape, 2, 3, 4, padding=padding, padding_mode=mode, device=device, layout=layout)
    assert y.is_contiguous() == (layout == "first")


def test_padding_that_is_wider_than_its_mode_allows_is_named():
    with pytest.raises(ValueError, match=r"padding \(4, 4\) is too wide for padding_mode 'reflect'"):
        solutions.Conv1d(1, 1, 3, padding=4, padding_mode="reflect")(torch.ones(1, 1, 4))


@pytest.mark.parametrize(
    ("name", "shape", "arguments"),
    [
        ("AvgPool1d", (2, 3, 37), (4, 3, 2, True, False)),
        ("AvgPool1d", (3, 37), (5,)),
        ("AvgPool2d", (2, 3, 9, 11), ((3, 2), 2, 1, True, True, 5)),
        ("AdaptiveAvgPool1d", (2, 3, 12), (4,)),
        ("AdaptiveAvgPool2d", (2, 3, 7, 7), (1,)),
        ("AdaptiveAvgPool2d", (3, 5, 7), ((None, 9),)),
        ("AdaptiveAvgPool3d", (0, 3, 4, 5, 7), (3,)),
    ],
)
def test_average_pools(name, shape, arguments, device):
    run(name, shape, *arguments, device=device)


@seeds(8, 20)
@pytest.mark.parametrize("family", ["images", "pool_general"])
def test_any_adaptive_pool(family, device, seed, force):
    draw, chosen = random.Random(seed), force(family, seed=seed)
    axes = 1 + seed % 3
    extents, sizes = ([draw.randint(least, 36 // axes) for _ in range(axes)] for least in (2, 1))
    shape = draw.randint(1, 5), draw.choice((1, 3, 8, 50)), *extents
    dtype = DTYPES[seed % 4] if family == "images" else torch.float32
    run(f"AdaptiveAvgPool{axes}d", shape, sizes, device=device, dtype=dtype, layout=LAYOUTS[seed % 2])
    assert chosen.families() == [family] * 2


@pytest.mark.parametrize(("extents", "sizes"), [((14, 11), (3, 4)), ((5, 4, 3), (3, 7, 5))])
def test_the_gradient_of_uneven_windows_as_a_broadcast(device, force, extents, sizes):
    chosen = force("broadcast")
    run(f"AdaptiveAvgPool{len(sizes)}d", (3, 7, *extents), sizes, device=device, dtype=torch.bfloat16, layout="first")
    assert chosen.families("scatter") == ["broadcast"]


X, WEIGHT = torch.ones(1, 2, 8), torch.ones(2, 2, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: solutions.conv1d([1.0], WEIGHT), "input must be a tensor, but is of type list"),
        (lambda: solutions.conv1d(X, None), "weight must be a tensor"),
        (lambda: solutions.conv1d(X, WEIGHT, 1.0), "bias must be a tensor"),
        (lambda: solutions.conv1d(X.to_sparse(), WEIGHT), "input must be a dense tensor"),
        (lambda: solutions.conv1d(X, WEIGHT.to_sparse()), "weight must be a dense tensor"),
        (lambda: solutions.avg_pool1d(X.to_sparse(), 2), "input must be a dense tensor"),
        (lambda: solutions.max_pool1d(X.to_sparse(), 2), "input must be a dense tensor"),
        (lambda: solutions.depthwise_conv2d(X, 1, [2], weight_format="hwcm"), "weight must be a tensor"),
        (lambda: depthwise_conv3d_norm_gelu(X[None], WEIGHT, None, 1), "norm_weight must be a tensor"),
        (lambda: solutions.conv1d(X.long(), WEIGHT.long()), "input must be float32"),
        (lambda: solutions.conv1d(X, WEIGHT, stride=2**63), "stride must be"),
        (lambda: solutions.conv1d(X, WEIGHT, stride=1.5), "stride must be"),
        (lambda: solutions.conv1d(X, WEIGHT, padding="full"), "padding must be"),
        (lambda: solutions.conv1d(X, WEIGHT, padding=2**62), "padding"),
        (lambda: solutions.conv1d(X, WEIGHT, dilation=None), "dilation must be"),
        (lambda: solutions.conv1d(X, WEIGHT, groups="1"), "groups must be"),
        (lambda: solutions.conv1d(X, WEIGHT, out=[]), "out must be a tensor"),
        (lambda: solutions.conv_transpose1d(X, WEIGHT, stride=2**62), "stride"),
        (lambda: solutions.conv_transpose1d(X, WEIGHT, output_padding=1), "output_padding"),
        (lambda: solutions.ConvTranspose1d(2, 2, 3)(X, output_size=10), "output_size must be"),
        (lambda: solutions.avg_pool1d(X, "2"), "kernel_size must be"),
        (lambda: solutions.avg_pool1d(X, 2, ceil_mode="no"), "ceil_mode must be"),
        (lambda: solutions.avg_pool2d(X, 1, divisor_override=0.5), "divisor_override must be"),
        (lambda: solutions.adaptive_avg_pool1d(X, -1), "output_size must be"),
        (lambda: solutions.adaptive_avg_pool3d(X, 1), "input must have 4 or 5 dimensions"),
        (lambda: solutions.max_pool1d(X, 2, padding=2), "padding .* at most half"),
        (lambda: solutions.max_pool1d(X, 3, dilation=4), "kernel_size"),
        (lambda: solutions.max_pool1d(X, 2, return_indices=True, out=X), "out cannot be used with return_indices"),
    ],
)
def test_a_bad_argument_is_a_value_error_that_names_it(call, message):
    with pytest.raises(ValueError, match=message):
        call()
