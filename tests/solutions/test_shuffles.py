"""A `pixel_shuffle` is folded into the convolution before it, which writes each pixel into its place."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import solutions
from solutions.graph import compiling
from tests.solutions.gradients import check_step
from tests.solutions.small_models import assert_alike
from tests.solutions.test_chains import Block, check
from tests.solutions.test_padding import left_of


def upsampler(function=lambda y, factor: F.leaky_relu(F.pixel_shuffle(y, factor), 0.2), factor=2, size=3, **settings):
    first = nn.Conv2d(8, 16 * factor**2, size, padding=size // 2, **settings)
    return Block(lambda first, last, x: last(function(first(x), factor)), first, nn.Conv2d(16, 8, 1))


def image():
    return torch.randn(2, 8, 5, 6)


@pytest.mark.parametrize(
    ("dtype", "layout", "settings"),
    [
        (torch.bfloat16, "last", {}),
        (torch.float32, "first", {"factor": 3, "size": 1, "bias": False}),
        (torch.float16, "last", {"function": lambda y, factor: F.pixel_shuffle(y.tanh(), factor) * 2, "stride": 2}),
    ],
)
def test_nothing_is_shuffled_in_memory(device, fusing, dtype, layout, settings):
    fusing("staged")
    report = check(model := upsampler(**settings), image(), device=device, dtype=dtype, layout=layout)
    assert report.count("cat became") == settings.get("factor", 2), report
    assert "cat" not in left_of(model) and "(a graph)" not in report


@pytest.mark.parametrize(("family", "written"), [("staged", 2), ("gather", 0)])
def test_inductor_leaves_the_rows_in_place_or_joins_them_itself(device, fusing, monkeypatch, family, written):
    monkeypatch.setattr(compiling, "COMPILED", ("cuda", "cpu"))
    fusing(family)
    assert (
        check(upsampler(), image(), device=device, dtype=torch.bfloat16, layout="last").count("cat became") == written
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_result_has_eager_pytorchs_strides_and_may_be_written_to(device, fusing, layout):
    plain = nn.Sequential(nn.Conv2d(8, 64, 1), nn.PixelShuffle(2)).to(device, memory_format=layout)
    expected = plain(x := image().to(device, memory_format=layout))
    found = solutions.fuse(plain)(x)
    assert_alike(found.add_(1), expected + 1)
    assert found.stride() == expected.stride()


@pytest.mark.parametrize(
    "model",
    [
        lambda: upsampler(lambda y, factor: F.pixel_shuffle(y, factor) * y.mean()),
        lambda: upsampler(groups=2),
        lambda: Block(lambda layer, x: F.pixel_shuffle(layer(x), 2), nn.Conv2d(8, 12, 1)),
    ],
    ids=["other_readers", "groups", "few_channels"],
)
def test_any_other_shuffle_stays_with_pytorch(device, fusing, model):
    assert "cat became" not in check(model := model(), image(), device=device, dtype=torch.bfloat16, layout="last")
    assert "pixel_shuffle" in left_of(model)


def test_the_batch_and_the_height_may_be_open(device, fusing):
    torch.compiler.reset()  # Dynamo would open the width too, if another test has given `Block` other widths.
    fusing("staged")
    plain = upsampler(size=1).to(device)
    model = torch.compile(plain, backend=compiling.backend)
    for size in ((2, 8, 4, 6), (3, 8, 5, 6), (4, 8, 3, 6)):
        assert_alike(model(x := torch.randn(size, device=device)), plain(x))
    assert solutions.report(plain).count("cat became") == 4


def test_a_training_step_folds_it_in_its_forward_pass(device, fusing):
    model = upsampler(size=1)
    assert check_step(model, image(), device, torch.bfloat16, "last", autocast=True).count("cat became") == 2
