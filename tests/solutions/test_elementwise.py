"""The passes between layers run our own kernel, and long chains leave the staged kernel through trays."""

import copy
import functools
import itertools
import random
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import solutions
from solutions.geometry import last_format, machine_of
from solutions.graph.canonical import layouts
from solutions.graph.choice import alternatives, ranking, timing
from solutions.kernels.dense.staged import trays
from solutions.ops import fused
from tests.solutions.gradients import check_step
from tests.solutions.oracle import DTYPES, arrange, seeds
from tests.solutions.small_models import assert_alike, layers_in_report
from tests.solutions.test_chains import Block, Function, Operand, check

WALK = "became elementwise/walk.cu"
pytestmark = pytest.mark.usefixtures("as_if_large", "fusing")


@pytest.fixture
def bare(monkeypatch):
    """No convolution takes anything in, so that all else is left to the passes."""
    monkeypatch.setattr(ranking, "candidates", lambda *given, every=ranking.candidates: iter([[*every(*given)][-1]]))
    monkeypatch.setattr(alternatives, "rerun_seems_quicker", lambda option: False)


def passes(report):
    return [line.partition(": ")[2].partition(" became")[0] for line in report.splitlines() if WALK in line]


def stored_types(x):
    results = (result for each in fused.BLOCKS.values() for result in each.block.results())
    return {dtype for own, dtype in results if own.elements >= x.numel()}


def residual(layer, norm, last, x):
    y = F.silu(norm(layer(x)) + x)
    return last(y * y.mean(list(range(2, y.dim())), keepdim=True)), y.flatten(2).amax(2)


@seeds(4, 24)
def test_a_norm_with_a_residual_and_a_gate(device, seed, bare, monkeypatch):
    draw, axes = random.Random(seed), 1 + seed % 3
    channels, kind = draw.choice((5, 12, 24, 72, 520)), getattr(nn, f"Conv{axes}d")
    x = torch.randn(draw.randint(2, 3), channels, *(draw.randint(4, (600, 18, 6)[axes - 1]) for _ in range(axes)))
    batch, instance = (getattr(nn, f"{name}Norm{axes}d")(channels, affine=True) for name in ("Batch", "Instance"))
    layout, norms = (
        "last" if axes > 1 and seed % 2 else "first",
        (batch, instance, nn.GroupNorm(2 - channels % 2, channels)),
    )
    norm = batch if layout == "last" and channels % 8 else draw.choice(norms)  # The others would change that layout.
    model = Block(residual, kind(channels, channels, 1), norm, kind(channels, 8, 1))
    monkeypatch.setattr(layouts, "LEAST_CHANNELS", 1 << 20 if layout == "first" else 16)
    found = passes(check(model, x, device=device, dtype=DTYPES[seed // 2 % 3], layout=layout))
    assert "var_mean" in found[0] and any("mean" in each for each in found[1:]) and found[-1].endswith("mul")


@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_flat_image_far_from_zero_has_a_norm_of_zero_and_each_peak_is_found(device, layout, bare):
    def function(layer, norm, x):
        y = layer(x)
        z = F.silu(y * norm.running_var[:, None, None] + 1)
        return norm(y), (z == z.amax((2, 3), keepdim=True)).to(z.dtype)

    model = solutions.fuse(Block(function, nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)).to(device, torch.bfloat16))
    flat = arrange(torch.full((2, 8, 30, 32), 1e4, device=device, dtype=torch.bfloat16), layout)
    assert not model(flat)[0].any() and model(torch.randn_like(flat))[1].amax((2, 3)).all()
    assert any("amax" in each for each in passes(layers_in_report(model)))


def test_a_block_reads_each_tensor_as_seldom_as_its_totals_allow(device, bare):
    def function(first, norm, second, x):
        return second((norm(first(x)) + x).relu())

    model = Block(function, nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1, bias=False))
    with torch.enable_grad():
        found = passes(check_step(model, torch.randn(2, 8, 6, 8), device, torch.bfloat16, "last"))
    assert found[:2] == ["var_mean", "sub, mul, add, add, relu"]
    assert found[2:] == ["le, where, sum, sub, mul, sum", "le, where, sub, sub, mul, sub, mul"]


def test_truth_values_and_a_slice_of_channels_are_read_where_they_lie(device, bare):
    def function(layer, x, mask):
        return torch.where(mask, layer(x[:, :8]) * layer.bias[:, None, None], x[:, 8:])

    model, x = Block(function, nn.Conv2d(8, 8, 1)).to(device), arrange(torch.randn(2, 16, 5, 7, device=device), "last")
    expected = model(x, mask := x[:, :8] > 0)
    assert_alike(solutions.fuse(model)(x, mask), expected)
    assert passes(layers_in_report(model)) == ["mul, where"] and "by size: nothing" in solutions.report(model)


def test_a_new_size_needs_no_new_graph(device, bare):
    plain = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8, track_running_stats=False), nn.ReLU()).to(device)
    model = solutions.fuse(Block(lambda plain, x: plain(x), plain))
    for size in ((2, 8, 6, 8), (3, 8, 7, 9), (4, 8, 5, 12), (2, 8, 11, 5)):
        assert_alike(model(x := arrange(torch.randn(size, device=device), "last")), plain(x))
    assert len(passes(layers_in_report(model))) == 4


@seeds(6, 36)
def test_trays(device, seed, fusing, monkeypatch):
    apart = seed % 2 and machine_of(torch.device(device)).has_wgmma  # Only Hopper can trade registers.
    draw, axes, crew = random.Random(seed), 2 + (seed % 5 == 4), trays.Crew(1 + apart)
    usual = trays.crews_for
    monkeypatch.setattr(trays, "crews_for", lambda layer: (crew,) if any(usual(layer)) else usual(layer))
    monkeypatch.setattr(ranking, "measuring_saves", lambda option: seed % 4 // 2 * (DTYPES[seed % 3] == torch.float32))
    fusing("staged", seed=seed)
    groups, filters = draw.choice((1, 1, 2)), draw.choice((24, 32, 64, 88, 144))
    layer = getattr(nn, f"Conv{axes}d")(
        16 * groups, filters * groups, draw.randint(1, 3), draw.choice((1, 1, 2)), groups=groups
    )
    x = torch.randn(draw.randint(2, 3), 16 * groups, *(draw.randint(7, (30, 9)[axes - 2]) for _ in range(axes)))
    shape = layer(x).shape
    residual = Operand(draw, shape)
    residual.tensor.data = arrange(torch.randn(shape), "last")
    by_sample = Function(lambda y: (y, y.tanh(), y.flatten(2).sum(2), y.flatten(2).amin(2)))
    last = by_sample if seed % 6 in (1, 2) else getattr(nn, f"BatchNorm{axes}d")(shape[1], 0.1)
    arranged = Function(lambda y: y.contiguous(memory_format=last_format(y)))  # A CPU gives a volume in channels first.
    model = nn.Sequential(layer, arranged, *draw.choice([[], [residual, nn.SiLU()]]), last)
    check(model, x, device=device, dtype=DTYPES[seed % 3], layout="last")
    first = next(iter(fused.BLOCKS.values()))
    assert first.choice(first.block, torch.device(device)).offer.crew == crew


@seeds(4, 24)
def test_a_crew_that_works_apart_queues_its_operands(device, seed, fusing, monkeypatch):
    def function(layer, x, *others):
        y = functools.reduce(lambda y, other: y.tanh() + other, others, layer(x))
        return y, *torch.var_mean(y, dims), y.sum(dims), (y * others[0]).sum(dims)

    if not machine_of(torch.device(device)).has_wgmma:
        pytest.skip("only Hopper can trade registers")
    usual, draw, dims = trays.crews_for, random.Random(seed), (0, 2, 3)[seed % 2 :]
    monkeypatch.setattr(trays, "crews_for", lambda layer: (trays.Crew.APART,) if any(usual(layer)) else usual(layer))
    fusing("staged", seed=seed)
    layer = nn.Conv2d(16, draw.choice((32, 88, 144, 264)), draw.randint(1, 3))
    x = torch.randn(draw.randint(2, 3), 16, draw.randint(9, 30), draw.randint(9, 30))
    others = torch.randn(1 + seed % 3, *layer(x).shape)
    check(Block(function, layer), x, *others, device=device, dtype=DTYPES[seed // 2 % 3], layout="last")
    first = next(iter(fused.BLOCKS.values()))
    assert first.choice(first.block, torch.device(device)).offer.tray.queued == len(others)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_the_gradients_of_a_linear_layers_activation_and_bias_share_a_pass(device, approximate):
    def function(layer, first, second, x):
        return second(F.gelu(first(layer(x).permute(0, 2, 3, 1)), approximate=approximate))

    model = Block(function, nn.Conv2d(8, 8, 1), nn.Linear(8, 24), nn.Linear(24, 8))
    with torch.enable_grad():
        report = check_step(model, torch.randn(2, 8, 6, 8), device, torch.bfloat16, "last")
    assert "gelu_backward, sum" in passes(report)


def test_a_group_norm_on_a_concatenation_stores_no_copy_and_nothing_in_float32(device):
    def function(first, norm, second, shortcut, x):
        y = torch.cat([first(x), x.tanh()], 1)
        return second(F.silu(norm(y))) + shortcut(y.contiguous())

    def keep(tensor):
        saved.extend([tensor] * (tensor.shape == (2, 32, 6, 8)))
        return tensor

    layers = nn.Conv2d(16, 16, 1), nn.GroupNorm(4, 32), nn.Conv2d(32, 16, 1), nn.Conv2d(32, 16, 1)
    model, x, saved = Block(function, *layers), torch.randn(2, 16, 6, 8), []
    with torch.enable_grad():
        report = check_step(model, x, device, torch.bfloat16, "last")
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            model(arrange(x.to(device, torch.bfloat16), "last").requires_grad_())
    assert saved and not any(torch.equal(*pair) for pair in itertools.combinations(saved, 2))
    assert stored_types(x) == {torch.bfloat16} and any(each.endswith("sub, sub") for each in passes(report))


@pytest.mark.parametrize("activation", [F.silu, F.relu])
def test_a_gradient_is_stored_in_16_bits_where_its_norm_works_in_float32(device, activation, monkeypatch):
    """Autocast does this to a group norm on a GPU."""

    def function(first, second, x):
        wide = first(x).to(torch.promote_types(x.dtype, torch.float32))
        return second(activation(F.group_norm(wide, 4)).to(x.dtype))

    monkeypatch.setattr(ranking, "TIE", 0)
    model, x = Block(function, nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 1)), torch.randn(2, 16, 6, 8)
    report = check_step(model, x, device, torch.bfloat16, "last")
    assert re.search("input's gradient.*: convolution, .*sum, sum became", report), report
    assert stored_types(x) == {torch.bfloat16}


def test_a_layer_of_16_bits_can_still_run_twice_for_its_statistics(device, monkeypatch):
    monkeypatch.setattr(ranking, "measuring_saves", lambda option: 1)
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.ReLU())
    assert "once more" in check(model, torch.randn(2, 8, 9, 9), device=device, dtype=torch.bfloat16, layout="last")


def test_a_relu_behind_a_norm_takes_its_mask_from_what_the_norm_has_saved(device):
    model = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1, bias=False))
    with torch.enable_grad():
        check_step(model, torch.randn(2, 8, 6, 8), device, torch.bfloat16, "last")
    (fusion,) = {each.block.fusion() for each in fused.BLOCKS.values() if len(each.block.first.totals) == 2}
    assert fusion.streams == 1 and fusion.joins_samples


def test_a_result_that_is_also_saved_is_stored_once(device, bare):
    model = Block(lambda layer, norm, x: (norm(layer(x)) + x).relu(), nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))
    with torch.enable_grad():
        check_step(model, torch.randn(2, 8, 6, 8), device, torch.bfloat16, "last")
    chains = [each.block.first for each in fused.BLOCKS.values()]
    assert {len(each.outputs) for each in chains if any(step.operation == "maximum" for step in each.steps)} == {1}


def test_a_result_of_a_pass_may_be_written_to_before_the_backward_pass(device, bare):
    plain = Block(lambda layer, x: layer(x) * layer.bias[:, None, None], nn.Conv2d(8, 8, 1)).to(device)
    model, x = solutions.fuse(copy.deepcopy(plain)), torch.randn(2, 8, 6, 8, device=device)
    with torch.enable_grad():
        assert_alike(*(torch.autograd.grad(each(x).tanh_().sum(), [*each.parameters()]) for each in (model, plain)))
    assert "mul" in passes(layers_in_report(model))


def test_a_chain_of_a_thousand_steps_is_left_to_pytorch(device, bare):
    def function(layer, x):
        return functools.reduce(lambda y, _: y.neg(), range(1100), layer(x) * layer.bias[:, None, None])

    assert not passes(check(Block(function, nn.Conv2d(8, 8, 1)), torch.randn(2, 8, 6, 8), device=device))


@pytest.fixture
def options(monkeypatch):
    """Lists all that have been ranked for any layer."""
    found, verdict_on = [], timing.verdict_on
    monkeypatch.setattr(timing, "verdict_on", lambda *given: found.extend(given[1]) or verdict_on(*given))
    return found


def test_a_layer_keeps_the_change_of_layout_that_follows_it_even_if_a_pass_could_take_its_totals(options):
    model = Block(lambda layer, norm, x: norm(layer(x).contiguous()), nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8))
    check(model, x := torch.randn(2, 8, 6, 8), device="cpu", dtype=torch.bfloat16, layout="last")
    moved = {each.candidate.block.target.channels_last: sum(each.passes) for each in options if each.passes}
    assert moved[False] == 2 * x.numel() and moved[True] > 4 * moved[False]


@pytest.mark.parametrize(("layout", "passes"), [("first", 2), ("last", 1)])
def test_a_chain_that_is_left_before_a_pool_costs_a_further_pass_in_channels_first(layout, passes, options):
    model = Block(lambda layer, x: F.max_pool2d(layer(x).tanh(), 2), nn.Conv2d(8, 8, 1))
    check(model, torch.randn(2, 8, 6, 8), device="cpu", dtype=torch.bfloat16, layout=layout)
    left = {(len(each.candidate.nodes), len(each.passes)) for each in options if not each.candidate.block.pool}
    assert left == {(1, passes), (2, 1)}


@pytest.mark.parametrize(
    "function",
    [
        lambda layer, x, mask: (layer(x), (mask * 2).tanh().sum((0, 2, 3))),
        lambda layer, x, mask: layer(x).amax(1, keepdim=True).mean((2, 3)),
    ],
    ids=["one channel", "across one channel"],
)
def test_a_total_over_space_of_what_does_not_vary_by_channel(device, function):
    x, mask = torch.randn(2, 16, 8, 64), torch.randn(2, 1, 8, 64)
    assert "totals.cu" in check(Block(function, nn.Conv2d(16, 1, 3, padding=1)), x, mask, device=device)


def test_a_pass_adds_the_bias_of_a_layer_that_stays_with_pytorch(device, monkeypatch):
    monkeypatch.setattr(timing, "verdict_on", lambda *given, on=timing.verdict_on: on(*given)._replace(option=None))
    model = Block(lambda layer, norm, x: norm(layer(x) + x), nn.Conv2d(16, 16, 1), nn.GroupNorm(2, 16))
    report = check(model, torch.randn(2, 16, 6, 8), device=device, dtype=torch.bfloat16, layout="last")
    assert "left to PyTorch" in report and passes(report)[0] == "add, add, var_mean"
