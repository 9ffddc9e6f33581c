"""Nearest upsampling is folded into the convolution that follows it, with no sum of weights and no further rounding."""

import copy
import itertools
import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import solutions
from harness import evaluate
from solutions.geometry.upsampling import UpsampledAxis
from solutions.graph import compiling
from solutions.graph.candidates import upsampling
from solutions.graph.candidates.folding import FOLDED
from solutions.graph.choice import timing
from solutions.ops.phases import summed
from solutions.runtime import clock
from tests.solutions.gradients import check_step
from tests.solutions.oracle import DTYPES, arrange, seeds
from tests.solutions.small_models import assert_alike, layers_in_report
from tests.solutions.test_chains import Block, check
from tests.solutions.test_contests import times as times
from tests.solutions.test_no_compiler import missing as missing
from tests.solutions.test_padding import left_of

pytestmark = pytest.mark.usefixtures("as_if_large", "fusing")


@pytest.fixture
def always(monkeypatch):
    """Small layers are folded too."""
    weigh = timing.verdict_on_split
    monkeypatch.setattr(timing, "verdict_on_split", lambda *given: (weigh(*given)[0], True))


def upsampled(layer, after=lambda y: y, scale_factor=2, **settings):
    return Block(lambda layer, x: after(layer(F.interpolate(x, scale_factor=scale_factor, **settings))), layer)


def usual(**settings):
    return upsampled(nn.Conv2d(32, 16, 3, padding=1), **settings)


def image():
    return torch.randn(2, 32, 5, 6)


def test_the_phases_of_any_axis_add_up_to_its_convolution():
    for axis in itertools.starmap(UpsampledAxis, itertools.product(range(1, 6), range(1, 8), range(5), range(5))):
        x, weight = torch.randn(1, 1, 7).double(), torch.randn(1, 1, axis.taps).double()
        expected = F.conv1d(F.pad(x.repeat_interleave(axis.factor, 2), (axis.before, axis.after)), weight)
        assert min(min(axis.padding(phase)) for phase in range(axis.phases)) >= 0
        parts = [F.conv1d(F.pad(x, axis.padding(r)), weight[..., r :: axis.factor]) for r in range(axis.phases)]
        found = summed(torch.cat(parts, 1), expected.shape, [axis.phases], [axis.factor], [axis.shift])
        torch.testing.assert_close(found, expected)


@seeds(4, 48)
def test_any_factors_taps_and_padding_are_folded(device, always, seed):
    draw, axes = random.Random(seed), seed % 3 + 1
    factors = [*(draw.randint(1, 2) for _ in range(axes - 1)), draw.randint(2, 3 + (axes == 1) - (axes == 3))]
    taps, padding = ([draw.randint(*own) for _ in factors] for own in ((1, 4), (0, 2)))
    layer = getattr(nn, f"Conv{axes}d")(32, draw.choice((8, 16)), taps, 1, padding, bias=seed % 4 > 0)
    more = [draw.randint(0, 2) * (seed % 2) for _ in range(2 * axes)]
    mode = draw.choice(("nearest", "nearest-exact"))
    model = Block(lambda layer, x: layer(F.pad(F.interpolate(x, None, factors, mode), more)).tanh(), layer)
    x, layout = torch.randn(2, 32, *(draw.randint(4, 6) for _ in factors)), draw.choice(("first", "last")[:axes])
    report = check(model, x, device=device, dtype=DTYPES[(seed + seed // 3) % 3], layout=layout)
    assert report.count(FOLDED) == math.prod(map(min, factors, taps)) and "tanh became elementwise" in report


@pytest.mark.parametrize("compiles", [False, True])
def test_a_norm_takes_its_moments_from_the_sum_and_nothing_is_copied(device, always, monkeypatch, compiles):
    monkeypatch.setattr(compiling, "COMPILED", ("cuda", "cpu")[: 1 + compiles])
    model = usual(after=lambda y: F.group_norm(y, 4))
    report = check(model, image(), device=device, dtype=torch.bfloat16, layout="last")
    assert report.count("cat became") == 4 and "sum_of_phases, add, var_mean became" in report
    assert solutions.report(model).startswith("1 of 1 convolutions") and "cat" not in left_of(model)


def test_a_change_of_layout_at_its_end_does_not_cost_the_sum_its_chain(device, always):
    """On a GPU, a group norm makes its input contiguous."""
    model = usual(after=lambda y: F.group_norm(y.tanh().contiguous(), 4))
    report = check(model, image(), device=device, dtype=torch.bfloat16, layout="last")
    assert "sum_of_phases, add, tanh, var_mean became" in report


def test_no_square_is_stored_for_a_norm_across_channels(device, always):
    report = check(usual(after=F.normalize), image(), device=device, dtype=torch.bfloat16, layout="last")
    assert "sum_of_phases, add became" in report


def assert_cancels_exactly(device):
    """The filters add up to zero, and the inputs are whole numbers far from it. Rounded sums would be far off."""
    layer = nn.Conv2d(32, 16, 3, bias=False)
    layer.weight.copy_(torch.randint(-255, 256, layer.weight.shape))
    layer.weight[:, 16:] = -layer.weight[:, :16].flip(2, 3).roll(1, 2)
    x = torch.full((2, 32, 5, 6), 200.0) + (torch.rand(2, 32, 5, 6) < 0.01)
    expected = (model := upsampled(layer)).double()(x.double())
    found = solutions.fuse(model.to(device, torch.bfloat16))(arrange(x.to(device, torch.bfloat16), "last"))
    assert torch.equal(found.cpu(), expected.bfloat16()) and FOLDED in solutions.report(model)


def test_taps_that_cancel_do_so_exactly(device, always):
    assert_cancels_exactly(device)


@pytest.mark.filterwarnings("ignore:kernelgauge lacks")
def test_they_do_so_where_pytorch_stands_in_too(device, always, missing):
    assert_cancels_exactly(device)
    assert missing


def test_an_infinity_reaches_only_the_windows_that_hold_it(device, always):
    (x := image())[0, 3, 2, 0] = math.inf
    assert FOLDED in check(usual(), x, device=device, dtype=torch.bfloat16, layout="last")


def test_the_channels_are_cut_where_their_sums_would_need_more_memory_than_any_layer(device, always):
    model = upsampled(nn.Conv2d(32, 32, 3, padding=1))
    report = check(model, image(), device=device, dtype=torch.bfloat16, layout="last")
    assert report.count(FOLDED) == 8 and report.count("sum_of_phases, add, cat became") == 2


def test_casts_around_the_upsampling_cost_nothing(device, always):
    model = Block(lambda layer, x: layer(F.interpolate(x.float(), None, 2).type_as(x)), nn.Conv2d(32, 16, 3, 1, 1))
    assert FOLDED in check(model, image(), device=device, dtype=torch.bfloat16, layout="last")
    assert "resample" not in layers_in_report(model) and "float" not in left_of(model)


@pytest.mark.parametrize(
    "model",
    [
        lambda: usual(mode="bilinear"),
        lambda: Block(lambda layer, x: layer(F.interpolate(x, (10, 9))), nn.Conv2d(32, 16, 1)),
        lambda: upsampled(nn.Conv2d(32, 16, 1, 2)),
        lambda: upsampled(nn.Conv2d(32, 16, (1, 2), dilation=3)),
        lambda: upsampled(nn.Conv2d(32, 16, 1, groups=2)),
        lambda: upsampled(nn.ConvTranspose2d(32, 16, 1)),
        lambda: upsampled(nn.Conv2d(32, 3, 1)),
    ],
    ids=["linear", "uneven", "strided", "dilated", "grouped", "transposed", "few_channels"],
)
def test_any_other_layer_reads_the_upsampled_input(device, always, model):
    assert FOLDED not in check(model(), image(), device=device, dtype=torch.bfloat16, layout="last")


def test_all_sizes_may_be_open(device, always):
    plain = upsampled(nn.Conv2d(32, 16, (3, 1), padding=(1, 0))).to(device, torch.bfloat16)
    model = torch.compile(plain, backend=compiling.backend, dynamic=True)
    for size in ((2, 32, 4, 5), (3, 32, 5, 7)):
        x = arrange(torch.randn(size).to(device, torch.bfloat16), "last")
        assert_alike(model(x), plain(x))
    assert solutions.report(plain).count(FOLDED) == 2


def test_a_sequence_is_folded_only_where_pytorch_finds_the_same_cells(device, always, monkeypatch):
    for factor, mode in itertools.product(range(2, upsampling.MOST_FACTOR + 1), upsampling.NEAREST):
        small = torch.arange(upsampling.MOST_EXTENT // factor, device=device)[None, None].float()
        assert torch.equal(F.interpolate(small, None, factor, mode), small.repeat_interleave(factor, 2))
    plain, x = upsampled(nn.Conv1d(32, 8, 1)).to(device), torch.randn(2, 32, 6, device=device)
    assert_alike(torch.compile(plain, backend=compiling.backend, dynamic=True)(x), plain(x))
    assert FOLDED not in solutions.report(plain)
    monkeypatch.setattr(upsampling, "MOST_EXTENT", 11)
    assert FOLDED not in check(plain, x, device=device)


def test_a_training_step_folds_it_in_its_forward_pass(device, always):
    assert check_step(usual(), image(), device, torch.bfloat16, "last", autocast=True).count(FOLDED) == 4


def test_the_harness_judges_it_and_marks_its_record(device):
    reference = """import torch
from torch import nn

class Model(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Upsample(scale_factor=2), nn.Conv2d(32, 16, 1))

get_inputs, get_init_inputs = lambda: [torch.randn(2, 32, 5, 6)], list
"""
    solution = f"""{reference}
import solutions
from solutions.graph.choice import timing

weigh, timing.selection.LEAST_ELEMENTS = timing.verdict_on_split, 1
timing.verdict_on_split = lambda *given: (weigh(*given)[0], True)

class ModelNew(Model):
    def __init__(self):
        super().__init__()
        solutions.fuse(self)
"""
    (record,) = evaluate(reference, solution, device=device, timing=False, sandbox=False)
    assert (record.status, record.flags) == ("correct", ["folded"]), record.message


@pytest.mark.parametrize(("seconds", "folds", "bias"), [(0.1, True, True), (0.4, False, True), (0.1, True, False)])
def test_the_clock_decides(times, monkeypatch, seconds, folds, bias):
    """A convolution of the large input takes 1 s, each of the four phases takes `seconds`, and all else is free."""

    def cost(call, device):
        is_small = call.args[0].shape == image().shape
        return clock.Cost(0 if call.args[0].dtype == torch.float32 else seconds if is_small else 1, 0)

    monkeypatch.setattr(timing, "MOST_RIVALS", 1)
    monkeypatch.setattr(clock, "cost", cost)
    model = solutions.fuse(copy.deepcopy(plain := upsampled(nn.Conv2d(32, 16, 3, padding=1, bias=bias)).bfloat16()))
    assert_alike(model(x := arrange(image().bfloat16(), "last")), plain(x))
    assert (FOLDED in solutions.report(model)) == folds
