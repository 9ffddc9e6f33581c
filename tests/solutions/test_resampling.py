"""Nearest and linear interpolation run our kernel with what follows them, and so do their gradients."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import solutions
from solutions.graph import compiling
from solutions.graph.exporting import program
from solutions.ops.resampling import RESAMPLE
from tests.solutions.gradients import check_step
from tests.solutions.oracle import DTYPES, arrange, seeds
from tests.solutions.small_models import layers_in_report
from tests.solutions.test_chains import Block, check, identity
from tests.solutions.test_padding import left_of

pytestmark = pytest.mark.usefixtures("as_if_large", "fusing")
LINEAR = "linear", "bilinear", "trilinear"


def random_call(seed):
    """Returns an input and the arguments of `interpolate`."""
    draw, axes = random.Random(seed), seed % 3 + 1
    x = torch.randn(2, draw.choice((16, 24, 19)), *(draw.randint(1, 6) for _ in range(axes - 1)), draw.randint(2, 9))
    mode = ("nearest", LINEAR[axes - 1], "nearest-exact", LINEAR[axes - 1])[seed % 4]
    sizes = {
        "size": [
            *(draw.randint(1, 9) for _ in range(axes - 1)),
            draw.choice([n for n in range(2, 13) if n != x.shape[-1]]),
        ]
    }
    corners = {"align_corners": True} if seed % 4 == 3 else {}
    return x, {"mode": mode, **corners, **draw.choice((sizes, sizes, {"scale_factor": draw.choice((2, 3.0))}))}


@seeds(8, 72)
def test_any_interpolation_and_its_gradient_are_pytorchs(device, seed):
    x, given = random_call(seed)
    model = Block(lambda layer, x: F.interpolate(layer(x), **given), identity(x.shape[1], x.dim() - 2))
    model, found = model.requires_grad_(False), []
    # On a GPU, eager PyTorch may use TF32, and gives the gradient of a tie to another cell than its forward pass took.
    for run, place in (model.forward, "cpu"), (lambda x: solutions.fuse(model.to(device))(x), device):
        x = arrange(x.detach().to(place), "first" if seed % 5 == 0 else "last").requires_grad_()
        with torch.enable_grad():
            y = run(x)
        found.append((y, *torch.autograd.grad(y, x, y.detach().cos())))
    torch.testing.assert_close(*found, rtol=1e-5, atol=2e-5, check_device=False)
    assert "resample" in layers_in_report(model)


@seeds(3, 24)
def test_a_chain_and_its_totals_follow_it(device, seed):
    x, given = random_call(3 * seed + 1 + seed % 2)
    other = arrange(torch.randn(F.interpolate(x, **given).shape), "last")
    model = Block(lambda x, other: (y := (F.interpolate(x, **given) + other).relu(), y.flatten(2).amax(2)))
    assert "resample, add, relu, amax became" in check(
        model, x, other, device=device, dtype=DTYPES[seed % 3], layout="last"
    )


def test_a_value_that_meets_its_maximum_has_one_rounding(device):
    model = Block(lambda x: (y := F.interpolate(x, scale_factor=3, mode="bilinear")) == y.amax((2, 3), keepdim=True))
    x = arrange(torch.randn(2, 16, 4, 5).to(device, torch.bfloat16), "last")
    assert solutions.fuse(model)(x).flatten(2).any(2).all() and "amax became" in layers_in_report(model)


def decoder(first, down, last, x):
    skip = first(x).relu()
    return last(torch.cat([F.interpolate(down(skip), scale_factor=2, mode="bilinear"), skip], 1))


def u_net():
    return Block(decoder, nn.Conv2d(16, 16, 3, 1, 1), nn.Conv2d(16, 16, 3, 2, 1), nn.Conv2d(32, 16, 3, 1, 1))


def test_it_writes_a_part_of_a_concatenation(device):
    report = check(model := u_net(), torch.randn(2, 16, 8, 8), device=device, dtype=torch.bfloat16, layout="last")
    assert "resample, cat became" in report and "nothing" in left_of(model)


def test_a_training_step_repeats_bit_for_bit(device):
    assert check_step(u_net(), torch.randn(2, 16, 8, 8), device, torch.bfloat16, autocast=True).count("resample") == 2


def test_an_open_size_needs_no_further_graph(device):
    plain = Block(lambda x, like: F.interpolate(x, like.shape[2:], mode="bilinear") + like)
    model = torch.compile(plain, backend=compiling.backend, dynamic=True)
    for sizes in ((5, 6), (9, 11)), ((7, 4), (10, 13)):
        given = [arrange(torch.randn(3, 16, *size, device=device), "last") for size in sizes]
        torch.testing.assert_close(model(*given), plain(*given))


@pytest.mark.parametrize(
    "given",
    [
        {"scale_factor": 1.7},
        {"scale_factor": 1.7, "mode": "bilinear"},
        {"scale_factor": 1.7, "mode": "bilinear", "recompute_scale_factor": True},
        {"scale_factor": (0.5, 1.5), "mode": "bilinear"},
        {"size": 3, "mode": "bilinear", "antialias": True},
        {"size": 9, "mode": "bicubic"},
    ],
)
@pytest.mark.parametrize("layout", ["first", "last"])
def test_any_other_call_keeps_its_values_and_strides(device, given, layout):
    x = arrange(torch.randn(2, 16, 4, 6, device=device), layout)
    found = solutions.fuse(Block(lambda x: F.interpolate(x, **given)))(x)
    torch.testing.assert_close(found, F.interpolate(x, **given), check_stride=True)


def test_an_unchanged_size_is_left_to_pytorch(device):
    model = solutions.fuse(Block(lambda x: F.interpolate(x, (4, 6), mode="bilinear")))
    torch.testing.assert_close(model(x := arrange(torch.randn(2, 16, 4, 6, device=device), "last")), x)
    assert "resample" not in solutions.report(model)


@pytest.mark.parametrize("given", [{"mode": "nearest"}, {"mode": "bilinear", "align_corners": True}])
def test_an_export_keeps_it_whole_too(given):
    model, x = nn.Upsample(scale_factor=2, **given), torch.randn(2, 16, 4, 6)
    traced, _ = program.traced(model, (x,), {}, None, fuses=True)
    assert len(traced.graph.find_nodes(op="call_function", target=RESAMPLE)) == 1
    torch.testing.assert_close(traced.module()(x), model(x))


def test_an_export_takes_a_sequence_that_is_stretched_to_an_open_length():
    def stretched(x):
        return F.interpolate(x[..., :2].exp(), x.shape[2:])

    x, length = torch.randn(2, 16, 8), torch.export.Dim("length", min=8, max=32)
    traced, _ = program.traced(Block(stretched), (x,), {}, [({2: length},)], fuses=True)
    torch.testing.assert_close(traced.module()(x := torch.randn(2, 16, 11)), stretched(x))
