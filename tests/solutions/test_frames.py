"""A loop over a large module gives a few graphs, and code that modules share keeps each one's sizes fixed."""

import copy
import types

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import solutions
from solutions.graph import compiling
from solutions.graph.capture import captured, frames
from tests.solutions.small_models import FUSED, Net, assert_alike


@pytest.fixture
def graphs(monkeypatch, fusing):
    """Lists the convolutions and the open sizes of each graph that has any of the first."""
    found, compiled = [], compiling.Compiler._compiled

    def spy(self, module, examples):
        if count := sum(getattr(node.target, "__name__", "").startswith("conv") for node in module.graph.nodes):
            found.append(types.SimpleNamespace(layers=count, open=len(captured.symbol_places(module.graph))))
        return compiled(self, module, examples)

    torch.compiler.reset()
    monkeypatch.setattr(compiling.Compiler, "_compiled", spy)
    monkeypatch.setattr(frames, "MOST_UNROLLED", 4)
    yield found
    torch.compiler.reset()


class Causal(nn.Module):
    """Each layer keeps its last two frames in `cache`, where a string stands for none."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv3d(16, 16, 3, padding=(0, 1, 1)) for _ in range(2))

    def forward(self, x, cache):
        for place, layer in enumerate(self.layers):
            x = x if cache[place] == "empty" else torch.cat([cache[place], x], 2)
            cache[place] = x[:, :, -2:].clone()
            x = layer(F.pad(x, (0, 0, 0, 0, 3 - x.shape[2], 0))).relu()
        return x


class Video(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = Causal()

    def forward(self, x):
        cache, made = ["empty"] * 2, []
        for frame in range(x.shape[2]):
            made.append(self.decoder(x[:, :, frame : frame + 1], cache))
        return torch.cat(made, 2)


def pair_of(model, device):
    return solutions.fuse(copy.deepcopy(model.to(device))), model


def test_a_video_of_any_length_takes_a_graph_for_each_stage_of_the_cache(device, graphs):
    model, plain = pair_of(Video(), device)
    for length in 7, 7, 9:
        x = torch.randn(1, 16, length, 4, 8, device=device)
        assert_alike(model(x), plain(x))
        if length == 7:
            assert [(each.layers, each.open) for each in graphs] == [(2, 0)] * 3
    assert len(graphs) <= 6 and FUSED in solutions.report(model)


def test_a_size_that_changes_between_calls_still_opens(device, graphs):
    model, plain = pair_of(Video(), device)
    for width in 8, 12, 10:
        x = torch.randn(1, 16, 5, 4, width, device=device)
        assert_alike(model(x), plain(x))
    assert [bool(each.open) for each in graphs] == [False] * 3 + [True] * 3


def test_a_short_loop_stays_in_one_graph(device, graphs):
    model, plain = pair_of(Video(), device)
    x = torch.randn(1, 16, 3, 4, 8, device=device)
    assert_alike(model(x), plain(x))
    assert [each.layers for each in graphs] == [6]


def test_a_loop_that_is_left_to_python_gets_its_gradients(device, graphs):
    model, plain = pair_of(Video(), device)
    x = torch.randn(1, 16, 5, 4, 8, device=device)
    with torch.enable_grad():
        assert_alike(*(torch.autograd.grad(each(x).mean(), [*each.parameters()]) for each in (model, plain)))
    assert {each.layers for each in graphs} == {2}


def test_a_graph_that_must_be_whole_is_unrolled(device, graphs):
    model, plain = pair_of(Video(), device)
    x = torch.randn(1, 16, 5, 4, 8, device=device)
    assert_alike(torch.compile(model, fullgraph=True)(x), plain(x))
    assert [each.layers for each in graphs] == [10]


def test_another_backend_traces_as_it_did(device, graphs):
    model, x, seen = solutions.fuse(Halving().to(device)), torch.randn(2, 8, 64, 64, device=device), []
    model(x)
    torch.compile(nn.Sequential(*[Halving().to(device)] * 6), backend=lambda graph, _: seen.append(graph) or graph)(x)
    assert len(seen) == 1


class Halving(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, 2, 1)

    def forward(self, x):
        return self.conv(x).relu()


class Broken(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        for block in self.blocks:
            torch._dynamo.graph_break()
            x = block(x)
        return x


def test_blocks_of_one_class_keep_their_own_sizes(device, graphs):
    model, plain = pair_of(Broken(Halving() for _ in range(4)), device)
    x = torch.randn(2, 8, 32, 32, device=device)
    assert_alike(model(x), plain(x))
    assert [each.open for each in graphs] == [0] * 4
    assert solutions.report(model).startswith("4 of 4 convolutions")


def test_one_block_on_ever_new_sizes_opens_them(device, graphs):
    model, plain = pair_of(Broken([Halving()] * 6), device)
    x = torch.randn(1, 8, 128, 128, device=device)
    assert_alike(model(x), plain(x))
    assert [bool(each.open) for each in graphs] == [False] * frames.MOST_STAGES + [True]


class Posterior:
    def __init__(self, conv):
        self.conv = conv

    def sample(self, x):
        torch._dynamo.graph_break()
        return self.conv(x).relu()


def test_an_object_that_each_call_makes_anew_opens_its_sizes_too(device, graphs):
    made = []  # No two of them then share an address.
    plain = Net(lambda net, x, posterior: posterior.sample(x)).to(device)
    model = solutions.fuse(copy.deepcopy(plain))
    for width in range(6, 11):
        x = torch.randn(2, 8, 4, width, device=device)
        made.append(Posterior(model.conv))
        assert_alike(model(x, made[-1]), plain.block(x))
    assert [bool(each.open) for each in graphs] == [False, True]
