import random
from dataclasses import replace

import pytest
import torch

import solutions
from problems.dilated_conv2d.reference import Model as Reference2d
from problems.dilated_conv3d.reference import Model as Reference3d
from solutions.ops import binding
from solutions.runtime import Copy, planner
from tests.solutions.oracle import DTYPES, LAYOUTS, arrange, assert_close, check, seeds

GEMMS = {"staged", "phased", "gather"}


def run(shape, *arguments, device="cpu", dtype=torch.float32, layout="first", **keywords):
    kinds = (solutions.Conv2d, Reference2d) if len(shape) == 4 else (solutions.Conv3d, Reference3d)
    ours, reference = (kind(shape[1], *arguments, **keywords) for kind in kinds)
    if layout == "last":
        ours.to(memory_format=torch.channels_last if len(shape) == 4 else torch.channels_last_3d)
    tf32 = dtype == torch.float32 and torch.backends.cudnn.allow_tf32
    return check(ours.to(device, dtype), reference, torch.randn(shape).to(device, dtype), layout, tf32=tf32)


def random_windows(draw, seed, axes, sizes, dilations):
    strides = (1, 2, 3)[: 1 + seed % 5 // 2]
    return ([draw.choice(values) for _ in range(axes)] for values in (sizes, strides, dilations))


@seeds(7, 28)
def test_any_arguments_on_any_tiling(device, seed, force):
    draw = random.Random(seed)
    axes = draw.choice((2, 2, 3))
    kernel, stride, dilation = random_windows(draw, seed, axes, (1, 2, 3, 3), (1, 1, 2, 4))
    padding = draw.choice(
        ["same", "valid", draw.randrange(4), [(draw.randrange(5), draw.randrange(3)) for _ in kernel]]
    )
    extents = [(k - 1) * d + draw.randint(1, 24 // axes - 3) for k, d in zip(kernel, dilation, strict=True)]
    groups = draw.choice((1, 1, 1, 2, 6))
    widths = (1, 2, 3, 8, 21, 32, 104)[: 7 if groups == 1 else 5]
    chosen = force(*GEMMS, seed=seed, older=seed % 3 == 0)
    run(
        (draw.randint(1, 3), groups * draw.choice(widths), *extents),
        *(groups * draw.choice(widths), kernel, stride, padding, dilation, groups, draw.random() < 0.5),
        device=device,
        dtype=DTYPES[seed % 4],
        layout=LAYOUTS[seed % 7],
    )
    layer = chosen[0].offer.layer
    assert len(chosen.families()) >= 2
    assert layer.depthwise or set(chosen.families()) <= (GEMMS if layer.tensor_cores else {"dense_general", "cells"})


@seeds(4, 42)
def test_any_arguments_on_any_staged_tiling(device, seed, force):
    draw = random.Random(seed)
    axes = draw.choice((2, 2, 3))
    kernel, stride, dilation = random_windows(draw, seed, axes, (1, 2, 3, 3, 4, 5)[: 13 - 3 * axes], (1, 1, 2, 5))
    padding = draw.choice(["same", "same", [(draw.randrange(7), draw.randrange(3)) for _ in kernel]])
    extents = [(k - 1) * d + draw.randint(1, 30 // axes - 6) for k, d in zip(kernel, dilation, strict=True)]
    extents[-1] += -extents[-1] % draw.choice((1, 2, 8))
    groups = draw.choice((1, 1, 1, 2, 6))
    widths = (2, 3, 4, 8, 21, 32, 88)[: 7 if groups == 1 else 5]
    chosen = force("staged", seed=seed)
    run(
        (draw.randint(1, 3), groups * draw.choice(widths), *extents),
        *(groups * draw.choice(widths), kernel, stride, padding, dilation, groups, draw.random() < 0.7),
        device=device,
        dtype=DTYPES[seed % 3],
        layout=LAYOUTS[seed % 7],
    )
    assert chosen.families("gather", "weight") == ["staged"] * 2
    assert (chosen.families("scatter") == ["staged"]) == all(w.stride == 1 for w in chosen[-1].offer.layer.windows)


@pytest.mark.parametrize(
    ("family", "columns", "dtype", "layout"),
    [
        ("staged", 96, torch.bfloat16, "last"),
        ("staged", 160, torch.float16, "last"),
        ("staged", 160, torch.float32, "first"),
        ("staged", 192, torch.bfloat16, "first"),
        ("gather", 160, torch.float32, "last"),
        ("gather", 224, torch.bfloat16, "last"),
        ("flat", 96, torch.bfloat16, "first"),
    ],
)
def test_tiles_whose_width_is_no_power_of_two(device, family, columns, dtype, layout, force):
    chosen = force(family, where=lambda offer: getattr(offer, "columns", 0) == columns)
    run((2, 16, 5, 8), columns - 8, 3, 1, 1, device=device, dtype=dtype, layout=layout)
    assert chosen[0].family.name == family and chosen[0].offer.columns == columns
    if (family, columns) == ("staged", 96):
        assert [each.offer.columns for each in chosen if each.offer.layer.role == "weight"] == [96]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_odd_rows_are_relayed_through_shared_memory(device, dtype, force):
    chosen = force("staged", seed=dtype.itemsize, where=lambda offer: getattr(offer, "relay_words", 0))
    run((2, 12, 5, 37), 21, 3, 1, 2, 2, device=device, dtype=dtype)
    assert chosen[0].offer.relay_words and chosen[-1].offer.relay_words


@pytest.mark.parametrize("family", ["gather", "staged"])
def test_taps_on_padding_are_skipped_and_the_layout_is_kept(device, family, force):
    def skips(t):
        return getattr(t, "skips", hasattr(t, "parts") or getattr(t, "reaching_share", 1) < 0.7)

    chosen = force(family, where=skips)
    y, dx, *_ = run((2, 128, 9, 10), 128, 3, 1, 7, 7, bias=False, device=device, dtype=torch.bfloat16, layout="last")
    assert y.is_contiguous(memory_format=torch.channels_last) and dx.is_contiguous(memory_format=torch.channels_last)
    assert chosen.families() == [family] * 3 and all(skips(each.offer) for each in chosen)


@seeds(2, 8)
def test_true_float32_when_tf32_is_off(device, seed, force, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    draw, chosen = random.Random(seed), force("gather", seed=seed)
    channels, filters = (2 * draw.choice((3, 8, 21, 64)) for _ in range(2))
    run((2, channels, 7, 9), filters, 3, 1 + seed % 2, "same", groups=2, device=device, layout=LAYOUTS[seed % 7])
    assert chosen.families() == ["gather"] * 3 and all(
        each.offer.layer.splits for each in chosen if each.family.name == "gather"
    )


@pytest.mark.parametrize("layout", ["first", "last"])
def test_true_float32_onto_few_channels(device, layout, force, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    chosen, layers = force("narrow"), (home.ConvTranspose3d(256, 2, 4, 2, 1) for home in (solutions, torch.nn))
    check(next(layers).to(device), next(layers), torch.rand(1, 256, 2, 4, 6, device=device), layout, backward=False)
    assert chosen.families() == ["narrow"] and chosen[0].offer.layer.splits


@seeds(2, 10)
def test_an_odd_number_of_channels_last_is_staged_without_a_copy(device, seed, force):
    def in_place(offer):
        return offer.layer.source.size[1] % 2 and (offer.layer.role == "weight" or offer.relay_words)

    draw, chosen = random.Random(seed), force("staged", seed=seed, where=in_place)
    shape = 2, draw.choice((9, 21, 35)), draw.randint(5, 12), draw.randint(5, 40)
    run(shape, draw.choice((5, 21, 45)), 3, 1, "same", device=device, dtype=DTYPES[(seed + 1) % 3], layout="last")
    assert chosen.families("gather", "weight") == ["staged"] * 2


@pytest.mark.gpu
def test_true_float32_stays_accurate_over_long_sums_of_one_sign(monkeypatch):
    """Tensor cores truncate as they add, which would leave every such sum too small."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    operands = [torch.rand(shape, device="cuda", requires_grad=True) for shape in ((8, 2048, 40, 40), (64, 2048, 3, 3))]
    wide = [each.detach().double().requires_grad_() for each in operands]
    y, expected = solutions.conv2d(*operands), torch.conv2d(*wide)
    dy = torch.rand_like(y)
    found = y, *torch.autograd.grad(y, operands, dy)
    for actual, want in zip(found, (expected, *torch.autograd.grad(expected, wide, dy.double())), strict=True):
        assert_close(actual.detach(), want.detach().cpu())


def test_gradcheck(device):
    shapes = (4, 3, 4, 4), (6, 2, 2, 1, 2), (6,)
    tensors = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(lambda *t: solutions.conv3d(*t, (1, 2, 1), 1, 2, 2), tensors, fast_mode=True)


@pytest.mark.parametrize(("wanted", "file"), [(0, "dense/general.cu"), (1, "dense/weight_general.cu")])
def test_only_the_gradient_asked_for_is_computed(wanted, file, launches):
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in ((2, 4, 6, 8), (3, 4, 3, 3), (3,))]
    tensors[wanted].requires_grad_()
    y = solutions.conv2d(*tensors)
    launches.clear()
    y.sum().backward()
    assert set(launches) == {file}
    assert_close(tensors[wanted].grad, torch.autograd.grad(torch.conv2d(*tensors).sum(), tensors[wanted])[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": 4}, "groups .* 6 filters, but is 4"),
        ({"groups": 2}, r"input of shape \(1, 4, 8, 8\) must have 8 channels"),
        ({"weight": torch.ones(6, 4, 3)}, r"weight .* \(6, 4, 3\)"),
        ({"bias": torch.ones(4)}, r"bias .* \(4,\)"),
        ({"stride": -1}, "stride .* is -1"),
    ],
)
def test_errors_name_the_argument_and_its_value(change, message):
    with pytest.raises(ValueError, match=message):
        solutions.conv2d(**{"input": torch.ones(1, 4, 8, 8), "weight": torch.ones(6, 4, 3, 3)} | change)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(("name", "kernel"), [("conv3d", 3), ("conv_transpose3d", 2)])
def test_past_two_to_the_31_elements(name, kernel, layout):
    x = arrange(torch.randn(66, 32, 64, 128, 128, device="cuda", dtype=torch.bfloat16), layout).requires_grad_()
    weight = torch.randn(32, 32, 1, kernel, kernel, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    y = getattr(solutions, name)(x, weight)
    dy = torch.zeros_like(y)
    dy[-1].normal_()
    dx, dweight = torch.autograd.grad(y, [x, weight], dy)
    wide = [tensor.detach().double().requires_grad_() for tensor in (x[-1:], weight)]
    expected = getattr(torch, name)(*wide)
    wanted = [expected, *torch.autograd.grad(expected, wide, dy[-1:].double())]
    for actual, want in zip([y[-1:], dx[-1:], dweight], wanted, strict=True):
        assert_close(actual.detach(), want.detach().cpu())


@pytest.mark.parametrize("layer", [(8, 21, 1), (2, 21, 3, 2, 1)])
def test_a_padded_copy_of_dy_goes_only_to_the_families_that_can_read_it(device, layer, chosen, monkeypatch):
    """Copies are free here, and so is any pass that reads padding."""

    def clocks(layer, offer):
        return 1 if offer.plan().general else 0.5 if layer.source.size[1] != 24 != layer.target.size[1] else 0

    monkeypatch.setattr(Copy, "clocks", lambda copy, r: 0)
    monkeypatch.setattr(
        planner,
        "_best_offers",
        lambda layer, family: [(clocks(layer, o) + (family.name in GEMMS) / 9, o) for o in [*family.offers(layer)][:1]],
    )
    run((2, layer[0], 4, 6, 8), *layer[1:], device=device, dtype=torch.bfloat16)
    assert chosen[-1].offer.layer.source.size[1] == 24 and set(chosen.families("scatter", "weight")) <= GEMMS


@seeds(6, 24)
def test_a_small_layer_reads_its_weights_as_they_lie(device, seed, force, monkeypatch):
    def on_a_large_gpu(layer, *rest):
        return forced(replace(layer, machine=layer.machine._replace(multiprocessors=132)), *rest)

    draw = random.Random(seed)
    axes, groups = draw.choice((2, 2, 3)), draw.choice((1, 1, 2))
    kernel, stride, dilation = random_windows(draw, seed, axes, (1, 2, 3, 3, 5)[: 11 - 3 * axes], (1, 1, 2))
    sources, targets = groups * (16, 24, 32, 64, 136, 128)[seed % 6], groups * draw.choice((16, 21, 40, 72))
    kind, layout = (torch.nn.Conv2d, torch.channels_last) if axes == 2 else (torch.nn.Conv3d, torch.channels_last_3d)
    layer = kind(sources, targets, kernel, stride, 2, dilation, groups).to(device, DTYPES[1 + seed % 2])
    x = torch.randn(2, sources, *[6] * axes).to(layer.weight, memory_format=layout)
    memory = x.new_empty(layer.weight.numel() + 1)[seed % 2 :]  # An odd seed's weights are not aligned.
    weight = memory.as_strided(layer.weight.shape, layer.weight.to(memory_format=layout).stride())
    chosen, forced = force("staged", seed=seed, where=lambda offer: not offer.packs), binding.bind
    monkeypatch.setattr(binding, "bind", on_a_large_gpu)
    with torch.no_grad():
        convolve = solutions.conv2d if axes == 2 else solutions.conv3d
        y = convolve(x, weight.copy_(layer.weight), layer.bias, stride, 2, dilation, groups)
        torch.testing.assert_close(y, layer.double()(x.double()).to(y.dtype), rtol=0.01, atol=0.002)
    assert not chosen[0].offer.packs and not chosen[0].offer.plan().scratch_bytes
