"""Two pointwise layers in a row run in one kernel, where the clock finds that quicker."""

import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import solutions
from solutions.geometry import last_format
from solutions.graph import compiling
from solutions.graph.choice import ranking, timing
from solutions.graph.splice import buffers
from solutions.runtime import cache, clock, contest
from tests.solutions.gradients import check_step
from tests.solutions.oracle import arrange, seeds
from tests.solutions.small_models import assert_alike
from tests.solutions.test_chains import ACROSS, SMOOTH, Block, Operand, check
from tests.solutions.test_contests import Clock
from tests.solutions.test_linear import block, mixer, tokens
from tests.solutions.test_no_compiler import missing as missing

pytestmark = pytest.mark.usefixtures("times")
PAIR = "became pointwise/pair.cu"
HALVES = torch.bfloat16, torch.float16


@pytest.fixture
def times(fusing, as_if_large, monkeypatch):
    """Each layer is quicker on our kernel than on PyTorch's, and quicker still in a pair."""
    monkeypatch.setattr(contest, "DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(timing, "MOST_RIVALS", 1)
    monkeypatch.setattr(clock, "cost", found := Clock({"": 9, "pair": 0.5}))
    return found


def mlp(function=lambda first, last, x: last(first(x).relu()), sizes=(16, 32, 16), **settings):
    return Block(function, nn.Conv2d(*sizes[:2], 1), nn.Conv2d(*sizes[1:], 1, **settings))


def paired(model, device, x=None, dtype=torch.bfloat16):
    x = torch.randn(2, 16, 4, 6) if x is None else x
    return check(model, x, device=device, dtype=dtype, layout="last").count(PAIR)


@seeds(4, 64)
def test_any_widths_and_chains(device, seed, monkeypatch):
    monkeypatch.setattr(ranking, "TIE", 0)  # The whole chain stays in the kernel, whatever the estimates say.
    draw, axes = random.Random(seed), 2 + seed % 3 // 2
    size = draw.choice((1, 3)), *(draw.randint(2, 5) for _ in range(axes - 1)), draw.randint(2, 40)
    widths = [8 * draw.randint(2, most) for most in (12, 20, 20)]
    shapes = [(size[0], width, *size[1:]) for width in widths]
    first, last = (getattr(nn, f"Conv{axes}d")(*widths[i : i + 2], 1, bias=draw.random() < 0.7) for i in (0, 1))
    before, between, after = (draw.choice(each) for each in (SMOOTH, SMOOTH, (*SMOOTH, *ACROSS)))
    scale = nn.Parameter(torch.randn(size[0], widths[0], *[1] * axes))

    def function(first, inner, last, outer, x):
        y = outer(last(inner(between(first(before(x * scale.to(x)) if seed % 2 else x)))))
        result = after(y).contiguous(memory_format=last_format(y))
        return (result, y * 2) if seed % 5 == 0 else result

    model = Block(function, first, Operand(draw, shapes[1]), last, Operand(draw, shapes[2]))
    assert paired(model, device, torch.randn(shapes[0]), HALVES[seed // 2 % 2]) == 2


@pytest.mark.parametrize("function", [mixer, tokens])
def test_linear_layers_pair_up_too(device, function):
    assert paired(block(function), device) == 2


def test_only_the_pair_is_launched_and_the_report_counts_what_it_saves(launches):
    model = solutions.fuse(mlp().bfloat16())
    model(x := arrange(torch.randn(2, 16, 4, 6).bfloat16(), "last"))
    launches.clear()
    model(x)
    assert launches == ["pointwise/pair.cu"]
    assert solutions.report(model).startswith("2 of 2 convolutions run our kernels, which were timed at 35500.000 ms")


def test_they_stay_apart_where_that_is_quicker_or_nothing_is_timed(device, times, monkeypatch):
    times["pair"] = 3
    assert not paired(mlp(), device)
    times["pair"] = 0.5
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert not paired(mlp(sizes=(16, 32, 24)), device)


@pytest.mark.parametrize(
    "model",
    [
        lambda: mlp(lambda first, last, x: (last(y := first(x).relu()), y)),
        lambda: mlp(lambda first, last, x: last(y := first(x).relu()) + y, (16, 16, 16)),
        lambda: mlp(lambda first, last, x: last(first(x).softmax(1))),
        lambda: mlp(lambda first, last, x: last(first(x).relu().mT)),
        lambda: mlp(lambda first, last, x: last(first(x).relu()).tanh().amax((2, 3))),
        lambda: mlp(padding=1),
        lambda: mlp(groups=2),
        lambda: mlp(sizes=(16, 32, 20)),
    ],
    ids=["returned", "residual", "across", "transposed", "totals", "padded", "grouped", "ragged"],
)
def test_any_other_layers_stay_apart(device, model):
    assert not paired(model(), device)


def test_padding_makes_no_nan_of_an_infinity(device):
    model, x = mlp(sizes=(24, 40, 24)), torch.rand(2, 24, 4, 6)
    x[1, 3, 2, 1] = math.inf
    for layer in model.layers:
        layer.weight.abs_()
    assert paired(model, device, x) == 2


def test_it_reads_an_unaligned_input_and_writes_a_part(device, monkeypatch):
    monkeypatch.setattr(buffers, "PLACE", None)  # A copy into the buffer would call it.
    model = mlp(lambda first, last, x: torch.cat([last(first(x[:, 1:17]).relu()), first(x[:, 1:17]).tanh()], 1))
    assert paired(model, device, torch.randn(2, 24, 4, 6)) == 2 and "cat " + PAIR in solutions.report(model)


def test_all_sizes_may_be_open(device):
    plain = mlp().to(device, torch.bfloat16)
    model = torch.compile(plain, backend=compiling.backend, dynamic=True)
    for size in ((2, 16, 4, 5), (3, 16, 5, 7)):
        assert_alike(model(x := arrange(torch.randn(size).to(device, torch.bfloat16), "last")), plain(x))
    assert solutions.report(plain).count(PAIR) == 2


@pytest.mark.filterwarnings("ignore:kernelgauge lacks")
def test_pytorch_can_stand_in_for_it(device, request):
    model, x = mlp(lambda first, last, x: x + last(F.gelu(first(x)))), torch.randn(2, 16, 4, 6)
    assert paired(model, device, x) == 2
    expected = model(x := arrange(x.to(device, torch.bfloat16), "last"))
    warned = request.getfixturevalue("missing")
    cache.CALLS.clear()
    assert_alike(model(x), expected)
    assert warned


def test_a_training_step_keeps_what_lies_between(device):
    assert PAIR not in check_step(mlp(), torch.randn(2, 16, 4, 6), device, torch.bfloat16, "last")
