import math
import random

import pytest
import torch

import solutions
from tests.solutions.oracle import DTYPES, LAYOUTS, arrange, assert_close, check, seeds


def run(x, layout, *arguments):
    return check(solutions.AvgPool3d(*arguments), torch.nn.AvgPool3d(*arguments), x, layout)


def random_layer(draw):
    kernel = [draw.choice((1, 2, 2, 3, 3, 4, 5, 9)) for _ in range(3)]
    stride = draw.choice([None, 1, [draw.randint(1, 4) for _ in kernel], [draw.randint(1, 2) for _ in kernel]])
    padding = [draw.randint(0, k // 2) for k in kernel]
    extents = [k + draw.randint(0, 10) for k in kernel]
    extents[-1] += -extents[-1] % draw.choice((1, 2, 4, 8))
    counting = draw.random() < 0.5, draw.random() < 0.5, draw.choice((None, None, None, 7, -2))
    return (draw.randint(1, 3), draw.choice((1, 3, 4, 8, 18)), *extents), (kernel, stride, padding, *counting)


@seeds(7, 48)
def test_any_arguments_on_any_tiling(device, seed, force):
    draw = random.Random(seed)
    shape, arguments = random_layer(draw)
    while math.prod(arguments[0]) > 100 and arguments[1] != 1:  # So large a strided window fits no registers.
        shape, arguments = random_layer(draw)
    chosen = force("pool_stencil", seed=seed)
    run(torch.randn(shape).to(device, DTYPES[seed % 4]), LAYOUTS[seed % 7], *arguments)
    assert chosen.families() == ["pool_stencil"] * 2


@seeds(5, 20)
def test_any_arguments_on_whole_images(device, seed, force):
    shape, arguments = random_layer(random.Random(seed))
    chosen = force("images", seed=seed)
    run(torch.randn(shape).to(device, DTYPES[seed % 4]), LAYOUTS[seed % 2], *arguments)
    assert chosen.families() == ["images"] * 2


@seeds(3, 12)
def test_any_gradient_of_narrow_images_as_a_broadcast(device, seed, force):
    shape, arguments = random_layer(random.Random(seed))
    chosen = force("broadcast")
    run(torch.randn(shape).to(device, DTYPES[seed % 4]), "first", *arguments)
    assert chosen.families("scatter") == ["broadcast"]


@seeds(30, 10)
def test_general_kernel(device, seed, force):
    shape, arguments = random_layer(random.Random(seed))
    chosen = force("pool_general")
    run(torch.randn(shape, device=device), LAYOUTS[seed % 7], *arguments)
    assert chosen.families() == ["pool_general"] * 2


@pytest.mark.parametrize(
    ("shape", "kernel", "layout", "dtype"),
    [
        ((5, 9, 8, 7, 7), (8, 7, 7), "first", torch.bfloat16),
        ((3, 5, 4, 7, 7), (1, 7, 7), "first", torch.float32),
        ((3, 72, 6, 7, 7), (6, 7, 7), "last", torch.float32),
        ((1, 2, 20, 21, 23), (20, 21, 23), "unaligned", torch.float64),
    ],
)
def test_windows_that_cover_whole_axes(device, shape, kernel, layout, dtype, force):
    chosen = force("runs")
    run(torch.randn(shape).to(device, dtype), layout, kernel, 1)
    assert chosen.families() == ["runs"] * 2


@pytest.mark.parametrize("layout", ["first", "last"])
def test_layout_is_kept_and_non_finite_values_stay_in_their_windows(device, layout):
    x = torch.randn(1, 4, 9, 10, 16, device=device)
    x[0, 0, 0, 0, 0], x[0, 2, 4, 5, 6], x[0, 3, 2, 3, 9] = torch.nan, torch.inf, 1e4
    y, dx = run(x, layout, 5, 1, 2)
    assert (y.isnan().sum(), y.isinf().sum()) == (27, 125)
    memory_format = torch.channels_last_3d if layout == "last" else torch.contiguous_format
    assert y.is_contiguous(memory_format=memory_format) and dx.is_contiguous(memory_format=memory_format)


def test_gradcheck_without_a_batch_axis(device):
    x = torch.randn(2, 4, 5, 6, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: solutions.avg_pool3d(x, 3, 2, 1, True, False), [x])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel_size": 0}, "kernel_size .* is 0"),
        ({"kernel_size": (2, 2)}, r"kernel_size .* is \(2, 2\)"),
        ({"kernel_size": 5}, r"kernel_size \(5, 5, 5\) is larger"),
        ({"stride": -1}, "stride .* is -1"),
        ({"padding": 2}, r"padding \(2, 2, 2\) must be at most half"),
        ({"divisor_override": 0}, "divisor_override .* is 0"),
    ],
)
def test_errors_name_the_argument_and_its_value(change, message):
    with pytest.raises(ValueError, match=message):
        solutions.avg_pool3d(torch.ones(1, 1, 4, 4, 4), **{"kernel_size": 2} | change)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("arguments", [(3, 2, 1), ((1, 128, 128),)])
def test_past_two_to_the_31_elements(arguments, layout):
    x = arrange(torch.randn(66, 32, 64, 128, 128, device="cuda", dtype=torch.bfloat16), layout).requires_grad_()
    wide = x[-1:].detach().double().requires_grad_()
    y, expected = solutions.avg_pool3d(x, *arguments), torch.nn.functional.avg_pool3d(wide, *arguments)
    y.backward(dy := torch.randn_like(y))
    expected.backward(dy[-1:].double())
    assert_close(y[-1:].detach(), expected.detach().cpu())
    assert_close(x.grad[-1:], wide.grad.cpu())
