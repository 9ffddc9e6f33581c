"""A NaN or an infinity reaches the results that it reaches in PyTorch, as the same value, and leaves the rest right."""

import os

import pytest
import torch
from torch import nn

import solutions
from tests.solutions.oracle import arrange, assert_close
from tests.solutions.test_chains import Block

HALF, FULL = torch.bfloat16, torch.float32


def sprinkled(tensor):
    """Both corners, and a few other places. Most results stay finite, and some meet two infinities."""
    flat = (tensor := tensor.clone()).view(-1)
    places = torch.tensor([0, len(flat) - 1, *torch.randint(len(flat), (4,))])
    flat[places] = torch.tensor([torch.inf, torch.nan, -torch.inf, torch.inf, torch.inf, torch.nan]).to(flat.dtype)
    return tensor


def merges(offer):
    return offer.layer.merge > 1


def has_zeros(offer):
    return offer.overhangs if offer.layer.role == "weight" else offer.has_zeros


def has_odd_line(offer):
    return offer.layer.role == "weight" or offer.chunks == 1


def pads_taps(offer):
    return any(cut.groups * cut.taps.size > cut.window.size for cut in offer.cuts)


def skips(offer):
    return getattr(offer, "skips", True)


def anything(offer):
    return True


# The family, which of its offers, the module, its arguments, the input's shape, its layout, its type, and TF32.
CASES = {
    "bands": ("box", anything, "Conv2d", (3, 3, 7, 1, 3, 1, 3), (2, 3, 20, 37), "first", HALF, True),
    "dilated bands": ("box", anything, "Conv3d", (2, 2, 3, 1, 1, 2, 2), (2, 2, 6, 9, 24), "first", torch.float16, True),
    "merged staged": ("staged", merges, "Conv2d", (32, 16, 3, 1, 1, 1, 4), (3, 32, 7, 9), "last", HALF, True),
    "odd line": ("staged", has_odd_line, "Conv2d", (3, 12, 3, 1, 1), (3, 3, 11, 13), "first", FULL, True),
    "padded taps": ("staged", pads_taps, "Conv2d", (16, 16, 5, 2, 2), (2, 16, 15, 19), "first", HALF, True),
    "skipped taps": ("staged", skips, "Conv2d", (64, 64, 3, 1, 6, 6), (1, 64, 9, 10), "last", HALF, True),
    "merged gather": ("gather", merges, "Conv2d", (18, 12, 3, 2, 1, 1, 6), (2, 18, 9, 8), "first", HALF, True),
    "split gather": ("gather", anything, "Conv2d", (8, 12, 3, 1, 1), (2, 8, 9, 8), "last", FULL, False),
    "split narrow": ("narrow", anything, "ConvTranspose2d", (8, 2, 4, 2, 1), (2, 8, 7, 6), "first", FULL, False),
    "folded phases": ("phased", has_zeros, "ConvTranspose3d", (8, 4, 3, 2, 1), (2, 8, 4, 5, 6), "first", HALF, True),
    "merged phases": ("phased", merges, "ConvTranspose2d", (16, 16, 3, 2, 0, 0, 4), (2, 16, 6, 5), "last", FULL, True),
    "flat": ("flat", anything, "ConvTranspose2d", (3, 10, 3, 2), (2, 3, 9, 11), "first", HALF, True),
    "pointwise": ("pointwise", anything, "Conv2d", (21, 35, 1), (3, 21, 5, 7), "first", HALF, True),
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("KERNELGAUGE_WIDEN", 1))))
@pytest.mark.parametrize("name", CASES)
def test_every_pass_keeps_them_in_their_places(name, seed, device, force, monkeypatch):
    family, where, kind, arguments, shape, layout, dtype, tf32 = CASES[name]
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", tf32)
    chosen = force(family, where=where, seed=seed)
    ours = getattr(solutions, kind)(*arguments).to(device, dtype)
    theirs = getattr(nn, kind)(*arguments).double()
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(shape).to(dtype)
    dy = torch.randn_like(theirs(x.double())).to(dtype)

    def results(layer, x, dy):
        own = {"device": layer.weight.device, "dtype": layer.weight.dtype}
        y = layer(x := arrange(x.to(**own), layout).requires_grad_())
        return y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], arrange(dy.to(**own), layout))

    for spoils_x in (True, False):
        given = (sprinkled(x), dy) if spoils_x else (x, sprinkled(dy))
        found, expected = list(results(ours, *given)), list(results(theirs, *given))
        if spoils_x == ("Transpose" in kind) and any(theirs.padding):
            # These values meet the padding in the weights' gradient, which only some of PyTorch's backends multiply.
            del found[2], expected[2]
        for actual, want in zip(found, expected, strict=True):
            assert_close(actual, want, tf32=tf32 and dtype == FULL)
        assert (result := expected[not spoils_x]).isinf().any() and result.isnan().any() and result.isfinite().any()
    assert chosen.families()[0] == family and where(chosen[0].offer)


@pytest.mark.parametrize(
    ("family", "where", "kind", "arguments", "shape", "layout"),
    [CASES[name][:6] for name in ("merged staged", "padded taps", "merged phases")],
)
def test_a_sum_that_is_taken_again_has_its_prologue(device, fusing, family, where, kind, arguments, shape, layout):
    fusing(family, where=where)
    model = Block(lambda layer, x, gate: layer(x.relu() * gate), getattr(nn, kind)(*arguments)).half()
    x, gate = sprinkled(torch.randn(shape)).half(), torch.rand(*shape[:2], *[1] * len(shape[2:])).half() + 2
    expected = model.double()(x.double(), gate.double())
    found = solutions.fuse(model.to(device, torch.float16))(arrange(x.to(device), layout), gate.to(device))
    torch.testing.assert_close(found.cpu().double(), expected, rtol=0.01, atol=0.01, equal_nan=True)
    assert "relu, mul, convolution" in solutions.report(model) and expected.isinf().any() and expected.isfinite().any()
