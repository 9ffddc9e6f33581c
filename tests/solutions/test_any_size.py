"""After two sizes, a fused model takes others with no trace and no build."""

import copy
import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import solutions
from solutions import geometry
from solutions.geometry import Arguments, Machine
from solutions.graph import building, compiling
from solutions.graph.splice import ranges
from solutions.ops import block as blocks
from solutions.ops.repertoire import Repertoire
from solutions.runtime import planner
from solutions.runtime.kernel import Kernel
from tests.solutions.oracle import DTYPES, arrange, seeds
from tests.solutions.small_models import FUSED, Net, assert_alike, layers_in_report
from tests.solutions.test_chains import Block, listed


class Watch:
    """Counts the graphs that are compiled. A kernel is built as it is launched, so a range's others cost no time."""

    def __init__(self, monkeypatch):
        self.graphs, self.prepared, self.launched = 0, set(), set()
        compile_, launch = compiling.Graph.__init__, Kernel.launch

        def count(*given):
            self.graphs += 1
            compile_(*given)

        def note(kernel, *given):
            self.launched.add(kernel.plan.source())
            launch(kernel, *given)

        monkeypatch.setattr(compiling.Graph, "__init__", count)
        monkeypatch.setattr(Kernel, "launch", note)
        monkeypatch.setattr(building, "build_available", lambda plans, progress: self.prepare(plans))
        monkeypatch.setattr(ranges, "build_available", lambda plans, progress: None)

    def prepare(self, plans):
        self.prepared.update(each.source() for each in plans)


@pytest.fixture
def watch(fusing, monkeypatch):
    torch.compiler.reset()
    return Watch(monkeypatch)


def compare(model, shapes, device, dtype=torch.float32, layout="first", wrap=solutions.fuse):
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 1.5)
    wide = copy.deepcopy(model.eval().to(device, dtype)).to("cpu", torch.float64)
    run = wrap(model)
    for shape in shapes:
        x = arrange(torch.randn(shape).to(device, dtype), layout)
        for actual, want in zip(listed(run(x)), listed(wide(x.cpu().double())), strict=True):
            error = (3e-2 if dtype == torch.bfloat16 else 4e-3) * want.abs().max().item()
            torch.testing.assert_close(actual.cpu().double(), want, rtol=0, atol=error)
    return layers_in_report(model).splitlines()[-1]


def residual(layer, norm, x):
    return (norm(y := layer(x)) + x.mean(1, True)[..., : y.shape[2], : y.shape[3]]).relu()


def pooled(layer, norm, x):
    return F.max_pool2d(norm(layer(x)).relu(), 3, 2, 1)


def normed(layer, norm, x):
    return F.silu(F.group_norm(layer(x), 2)).flip(1)


def squeezed(layer, norm, x):
    y = F.hardswish(layer(x))
    return y, y.mean((2, 3)), y.var((0, 2, 3))


def across(layer, norm, x):
    return F.layer_norm(layer(x).permute(0, 2, 3, 1), (8,)).flatten(1, 2)


def gated(layer, norm, x):
    return layer(x * x[:, :, :1, :1].sigmoid()) * x.shape[0] / x.shape[3]


def dense(*rest):
    return lambda: nn.Conv2d(8, 8, *rest)


# The family, a layer for it, the function, and what the last line of the report must have.
CASES = [
    ("staged", dense(3, 1, 1), pooled, "max_pool2d_with_indices became"),
    ("flat", dense(3), normed, "var_mean"),
    ("stencil", dense(3, 1, 1, 1, 8), across, "var_mean"),
    ("phased", lambda: nn.ConvTranspose2d(8, 8, 4, 2, 1), squeezed, "mean"),
    ("pointwise", dense(1), residual, "add, relu became"),
    ("staged", dense(3, 2, 1), gated, "mul, convolution"),
    ("box", dense(3, 1, 1, 1, 8), residual, "add, relu became"),
    ("gather", dense(3, 2), residual, "add, relu became"),
    ("stencil", dense(3, 2, 1, 1, 8), squeezed, "mean"),
    ("stencil", dense(3, 1, 1, 1, 8), pooled, "max_pool2d_with_indices became"),
    ("flat", dense(3, 1, 1), pooled, "max_pool2d_with_indices became"),
    ("staged", dense(3, 1, 2, 2), across, "var_mean"),
]


@seeds(len(CASES), 3 * len(CASES))
def test_a_chain_serves_other_sizes(device, seed, fusing, watch):
    (family, layer, function, fused), draw = CASES[seed % len(CASES)], random.Random(seed)
    fusing(family, seed=seed)
    dtype = torch.bfloat16 if family == "pointwise" else DTYPES[(seed + seed // len(CASES)) % 3]
    layout = "first" if family in ("flat", "box") else draw.choice(("first", "last"))
    # In the second shape, the batch and the width are equal to the channels.
    shapes = [(3, 8, 12, 15), (8, 8, 14, 8), (draw.randint(2, 5), 8, draw.randint(7, 25), draw.randint(7, 25))]
    report = compare(Block(function, layer(), nn.BatchNorm2d(8)), shapes, device, dtype, layout)
    assert "8*x8x14*x8*" in report and family in report
    assert fused in report.partition("; left out")[0] or "once more" in report
    assert watch.graphs == 2 and watch.launched <= watch.prepared


def test_a_view_that_is_right_only_for_the_example_is_not_followed(device, watch):
    def function(layer, x):
        return layer(x).view(len(x), 8, x.shape[3], x.shape[2]).mT.amax(3)

    report = compare(Block(function, dense(1)()), [(2, 8, 3, 5), (2, 8, 4, 4), (2, 8, 6, 3)], device)
    assert "convolution became" in report and "left out: view (it joins dimensions" in report


def test_a_pad_that_changes_its_layout_keeps_the_batch_open(device, watch):
    def function(first, second, x):
        return second(F.pad(F.softplus(first(x)), (1, 0, 0, 1)))

    model = Block(function, nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3))
    compare(model, [(batch, 3, 7, 9) for batch in (2, 6, 5)], device)
    assert watch.graphs == 2


def test_an_instance_norm_with_running_statistics_takes_an_open_batch(device, watch):
    model = nn.Sequential(dense(3)(), nn.ReLU(), nn.InstanceNorm2d(8, track_running_stats=True))
    assert "on 3*x8x6x8 float32: convolution, add, relu, mul, add" in compare(
        model, [(n, 8, 6, 8) for n in (2, 3, 4)], device
    )


def resized(size):
    return lambda x: F.interpolate(x, (size(x.shape[2]), x.shape[3]))


RESIZINGS = {
    "a fractional factor": lambda x: F.interpolate(x, scale_factor=0.7, mode="bilinear"),
    "a quotient": resized(lambda n: int(n / 2)),
    "floor": resized(lambda n: math.floor(n * 1.3)),
    "round": resized(lambda n: round(n * 0.75)),
    "a root": resized(lambda n: int(n**0.5) + int(math.sqrt(3 * n))),
    "TensorFlow's padding": lambda x: F.pad(x, (0, 0, 0, math.ceil(x.shape[2] / 4) * 4 - x.shape[2] + 1)),
}


@pytest.mark.parametrize("resize", RESIZINGS.values(), ids=RESIZINGS)
def test_a_size_can_be_worked_out_in_floats(device, watch, resize):
    model = Block(lambda layer, x: layer(resize(x)).relu(), dense(3, 1, 1)())
    assert FUSED in compare(model, [(2, 8, height, 8) for height in (10, 13, 15, 11)], device)
    assert watch.graphs == 2


def test_a_size_far_out_needs_no_trace_either(device, watch):
    compare(Net(), [(2, 8, 6, 8), (3, 8, 6, 8), (15, 8, 6, 8)], device)
    assert watch.graphs == 2


def test_an_extent_of_one_gets_a_graph_of_its_own(device, watch):
    model = Block(lambda layer, x: layer(x).relu().mean((2, 3)), dense(3)())
    assert "relu, mean became" in compare(model, [(2, 8, 5, 5), (2, 8, 6, 7), (2, 8, 3, 4), (2, 8, 3, 3)], device)


def marking(model):
    def run(x):
        torch._dynamo.mark_dynamic(x, 0)
        return model(x)

    return solutions.fuse(model) and run


@pytest.mark.parametrize("wrap", [marking, lambda model: torch.compile(solutions.fuse(model), dynamic=True)])
def test_a_size_can_be_open_from_the_first_call(device, watch, wrap):
    assert FUSED in compare(Net(), [(3, 8, 6, 10), (2, 8, 6, 10), (5, 8, 6, 10)], device, wrap=wrap)
    assert watch.graphs == 1


@pytest.mark.parametrize("numbers", [(2, 3, 4, 5, 6), (0.5, 0.25, 1.5, 3.5, 0.125)])
def test_a_number_that_changes_is_traced_only_twice(device, watch, numbers, monkeypatch):
    def function(net, x, by):
        return (net.block(x) * by).flip(1) + by

    monkeypatch.setattr(compiling, "COMPILED", ("cuda", "cpu"))
    model, x = solutions.fuse(Net(function).to(device)), torch.randn(2, 8, 6, 8).to(device)
    for number in numbers:
        assert_alike(model(x, number), (Net.block(model, x) * number).flip(1) + number)
    assert watch.graphs == 2 and layers_in_report(model).count("relu, mul became") == 2


@pytest.mark.parametrize("trains", [False, True])
def test_a_chain_of_16_bits_goes_on_past_a_number_that_changes(device, watch, trains):
    def function(net, x, by):
        return (net.conv(x) * by).tanh()

    model = solutions.fuse(Net(function).to(device, torch.bfloat16))
    x = torch.randn(2, 8, 6, 8).to(device, torch.bfloat16).requires_grad_(trains)
    for number in 0.5, 0.25, 1.5:
        with torch.set_grad_enabled(trains):
            results = model(x, number), function(model, x, number)
            assert_alike(*results)
            if trains:
                assert_alike(*(torch.autograd.grad(y.sum(), x)[0] for y in results))
    assert watch.graphs == 2 and layers_in_report(model).count("convolution, mul, tanh became") == 2


def test_results_with_open_sizes_share_memory(device, watch):
    model = solutions.fuse(Net(lambda net, x: ((y := net.block(x)), y.view(len(x) * 2, -1))).to(device))
    for batch in (2, 3, 5):
        y, view = model(torch.randn(batch, 8, 6, 8, device=device))
        assert view.data_ptr() == y.data_ptr() and torch.equal(view, y.view(batch * 2, -1))
    assert watch.graphs == 2


def test_inductor_takes_the_rest_with_its_sizes_open_and_finds_it_in_its_cache(device, watch, monkeypatch):
    monkeypatch.setattr(compiling, "COMPILED", ("cuda", "cpu"))
    counters = torch._dynamo.utils.counters
    for _ in range(2):
        counters.clear()
        model = Block(normed, dense(3)(), nn.Identity())
        compare(model, [(2, 8, 6, 8), (3, 8, 6, 8), (5, 8, 6, 8)], device)
    assert (watch.graphs, counters["inductor"]["fxgraph_cache_hit"]) == (4, 2)


def test_turning_tf32_off_is_obeyed(device, watch, monkeypatch):
    model, x = solutions.fuse(Net().to(device)), torch.randn(2, 8, 6, 8, device=device)
    model(x)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.testing.assert_close(model(x), Net.block(model, x), rtol=1e-5, atol=1e-5)


def test_a_size_just_past_a_full_wave_takes_the_tiling_of_the_next_larger_one(monkeypatch):
    def on(samples):
        x, y, weights = (
            geometry.dense(size, True) for size in ((samples, 512, 14, 14), (samples, 512, 7, 7), (512, 512, 3, 3))
        )
        return blocks.Block(Arguments("dense", (), (2, 2), (1, 1), (1, 1)), torch.bfloat16, x, weights, y, y)

    monkeypatch.setattr(blocks, "machine_of", lambda device: Machine((9, 0), 132, 227 << 10))
    repertoire, cpu = Repertoire(on(16)), torch.device("cpu")
    for block in (on(16), on(32)):
        repertoire.add(block, planner.estimates(block.layer(cpu), block.families)[0].pick)
    smaller, larger = repertoire.picks.values()
    assert smaller != larger == planner.pick_of(repertoire.choice(on(17), cpu))
