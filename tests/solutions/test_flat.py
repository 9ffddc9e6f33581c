"""The implicit GEMM that treats a plane as one long row."""

import random

import pytest
import torch
from torch import nn

import solutions
from tests.solutions.oracle import DTYPES, LAYOUTS, arrange, assert_close, seeds


def run(kind, shape, *arguments, device, dtype, layout="first", **keywords):
    ours, theirs = (
        getattr(home, f"{kind}{len(shape) - 2}d")(shape[1], *arguments, **keywords) for home in (solutions, nn)
    )
    theirs.double().load_state_dict(ours.to(device, dtype).state_dict())
    x = torch.randn(shape).to(dtype)
    with torch.no_grad():
        assert_close(ours(arrange(x.to(device), layout)), theirs(x.double()), tf32=dtype == torch.float32)


@seeds(8, 36)
def test_any_arguments_on_any_tiling(device, seed, force):
    draw = random.Random(seed)
    axes, transposed = 1 + seed % 5 * 3 // 5, seed % 2
    sizes, strides = (1, 2, 3, 3, 4, 7)[: 8 - axes], (1, 1, 2, 2, 3, 5)[: 8 - axes]
    kernel, stride, dilation = ([draw.choice(values) for _ in range(axes)] for values in (sizes, strides, (1, 1, 2, 3)))
    padding = [draw.randrange(k) for k in kernel]
    extents = [(k - 1) * d + draw.randint(2, (500, 24, 7)[axes - 1]) for k, d in zip(kernel, dilation, strict=True)]
    groups = draw.choice((1, 1, 1, 2))
    keywords = {"dilation": dilation, "groups": groups, "bias": draw.random() < 0.7}
    keywords |= {"output_padding": [draw.randrange(step) for step in stride]} if transposed else {}
    chosen = force("flat", seed=seed)
    run(
        "ConvTranspose" if transposed else "Conv",
        (draw.randint(1, 2), groups * draw.choice((2, 3, 8, 21)), *extents),
        *(groups * draw.choice((2, 3, 16, 40)), kernel, stride, padding),
        **keywords,
        device=device,
        dtype=DTYPES[seed % 3],
        layout=draw.choice([layout for layout in LAYOUTS if not layout.endswith("last")]),
    )
    assert chosen.families() == ["flat"]


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 201), (torch.bfloat16, 13)])
def test_each_phase_along_h_can_be_an_item_whose_rows_leave_apart(device, dtype, width, force):
    chosen = force("flat", where=lambda offer: offer.rows_apart and offer.held_channels < offer.columns)
    run("ConvTranspose", (2, 3, 2600 // width // 4, width), 12, 3, 2, 1, device=device, dtype=dtype)
    assert chosen[0].offer.stretches > 1


@pytest.mark.parametrize(("held", "slices"), [(64, 2), (32, 2), (16, 1)])
def test_a_sender_drains_the_buffer_over_many_items(device, held, slices, force):
    chosen = force("flat", where=lambda offer: (offer.columns, offer.held_channels) == (64, held))
    run("ConvTranspose", (7, 2, 9, 23), 61, (3, 2), (2, 1), 1, device=device, dtype=torch.float32)
    offer = chosen[0].offer
    assert offer.slices == slices and (device == "cuda" or offer.items > offer.layer.machine.multiprocessors)


@seeds(2, 12)
def test_channels_last_whose_channels_fill_no_vector(device, seed, force):
    draw, chosen = random.Random(seed), force("flat", seed=seed, where=lambda offer: offer.rows_apart == seed % 2)
    shape = 2, draw.choice((3, 8, 21)), draw.randint(4, 20), draw.randint(4, 40)
    kind = "ConvTranspose" if seed % 4 else "Conv"
    arguments = draw.choice((3, 6, 21)), draw.randint(2, 4), draw.randint(2, 3), 1
    run(kind, shape, *arguments, device=device, dtype=DTYPES[seed % 3], layout="last")
    assert chosen.families() == ["flat"] and chosen[0].offer.target_last
