"""After a few calls, a pass is played from one tape, and does what it did before."""

import copy
import inspect
import sys
import types
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F

import solutions
from solutions.graph import building, compiling
from solutions.graph.splice import taping, watching
from solutions.ops import fused, replaying
from solutions.replay import native
from tests.solutions.gradients import step
from tests.solutions.small_models import FUSED, RUNS, Net, assert_alike, compare, image
from tests.solutions.test_chains import Block
from tests.solutions.test_inductor import shifted

CALLS = RUNS + 2
WATCHED = []


@torch.library.custom_op("kernelgauge_tests::counting", mutates_args=())
def counting(x: torch.Tensor) -> torch.Tensor:
    WATCHED[0]()
    return x.clone()


counting.register_fake(torch.empty_like)
counting.register_autograd(lambda ctx, dy: counting(dy))


@pytest.fixture(autouse=True)
def passes(fusing, as_if_large, monkeypatch):
    """Lists the passes. Each counts how often its own code has run."""

    class Counted(taping.Taped):
        def __init__(self, run, *rest):
            def counted(values):
                self.runs += 1
                return run(values)

            super().__init__(counted, *rest)
            self.runs = 0
            found.append(self)

    found = []
    monkeypatch.setattr(taping, "Taped", Counted)
    monkeypatch.setattr(compiling, "COMPILED", ("cuda", "cpu"))
    monkeypatch.setattr(replaying, "DEVICES", ("cuda", "cpu"))
    monkeypatch.setattr(building, "LEAST_REPLAYED", 1)
    torch.compiler.reset()
    return found


def network():
    def function(first, norm, second, other, head, x):
        y = other(second(F.dropout(norm(first(x)).relu(), 0.25))) + x
        return head(F.max_pool2d(y, 2).mean((2, 3)))

    layers = [each for _ in range(2) for each in (nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8))]
    return Block(function, *layers, nn.Linear(8, 3))


def test_a_played_step_has_the_bits_of_one_that_is_not(device, passes, monkeypatch):
    def steps(model):
        torch.manual_seed(1)
        with torch.enable_grad():
            return [step(model, x, torch.bfloat16) for x in inputs]

    plain = network().to(device, memory_format=torch.channels_last)
    inputs = [image(device).contiguous(memory_format=torch.channels_last) for _ in range(CALLS)]
    model = solutions.fuse(copy.deepcopy(plain))
    played = steps(model)
    assert [each.runs for each in passes] == [RUNS] * 2
    model.load_state_dict(plain.state_dict())
    for each in passes:
        each.fits = False
    torch.testing.assert_close(steps(model), played, rtol=0, atol=0, check_stride=True)
    assert [each.runs for each in passes] == [RUNS + CALLS] * 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_views_and_writes_follow_an_input_that_moves(device, passes, mode):
    def function(net, x):
        net.count += 1
        y, rest = net.block(x), x.flip(1).exp() + torch.tensor([1.0, 2.0] * 4, device=device)
        x[1].mul_(2)
        return y, y.flatten(1)[0], *rest.chunk(2, 1), x[1], x.mT, torch.cat([y, net.block(y)], 1)

    with mode():
        assert "cat became" in compare(function, device, shifted, calls=CALLS)
    assert [each.runs for each in passes] == [RUNS]


def test_inputs_that_were_one_tensor_may_become_two(device, passes):
    def run(values):
        return [values[0] - values[-1], 7]

    taped, (a, b) = taping.Taped(run, torch.empty(0, device=device).device, None), torch.randn(2, 4, device=device)
    assert native.module() and not any(taped([a] * 500)[0].any() for _ in range(2))
    torch.testing.assert_close(taped([a] * 499 + [b]), run([a, b]))
    assert taped.runs == 2


def test_each_size_that_comes_again_has_a_tape(device, passes):
    plain = Net(lambda net, x: net.block(x).flip(0) / len(x)).to(device)
    model = torch.compile(plain, backend=compiling.backend, dynamic=True)
    for size in (4, 2, 3, 2, 3, 5, 2, 3):
        assert_alike(model(x := torch.randn(size, 8, 6, 8, device=device)), plain(x))
    assert [(each.runs, len(each.tapes)) for each in passes] == [(6, 2)]


def test_a_played_backward_pass_frees_what_was_saved_as_it_goes(device, passes):
    def keep(tensor):
        saved.extend([StorageWeakRef(tensor.untyped_storage())] * (tensor.shape == x.shape))
        return tensor

    def function(layer, x):
        return layer(layer(layer(counting(x)).tanh()).tanh())

    model, x = solutions.fuse(Block(function, nn.Conv2d(8, 8, 1, bias=False)).to(device)), image(device)
    WATCHED[:], alive = [lambda: alive.append(sum(not each.expired() for each in saved))], []
    for _ in range(CALLS):
        saved = []
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            loss = model(x.requires_grad_()).sum()
        loss.backward()
    assert len(saved) > 2 and max(alive) <= 1 and [each.runs for each in passes] == [RUNS] * 2


def test_a_pass_that_reads_a_value_is_not_played(device, passes):
    def run(values):
        return [values[0] * values[0].sum().item()]

    refusals = []
    taped = taping.Taped(run, torch.empty(0, device=device).device, lambda: refusals.append(1))
    for x in torch.randn(CALLS, 4, device=device):
        torch.testing.assert_close(taped([x]), run([x]))
    assert refusals == [1]


@pytest.mark.parametrize("source", [OSError(), ["def call(self, args): torch.cuda.synchronize()"]])
def test_generated_code_that_is_lost_or_not_understood_leaves_each_block_its_tape(device, passes, source, monkeypatch):
    reader = types.SimpleNamespace(ismethod=inspect.ismethod, getsource=Mock(side_effect=source))
    monkeypatch.setattr(watching, "inspect", reader)
    monkeypatch.setattr(watching, "_is_understood", watching._is_understood.__wrapped__)
    report = compare(lambda net, x: net.block(x).flip(1), device, calls=CALLS)
    assert FUSED in report and "replays each block by itself" in report
    assert [each.runs for each in passes] == [CALLS] and all(each.replays for each in fused.BLOCKS.values())


def test_a_played_step_calls_no_python_for_pytorchs_operators_or_tritons_kernels(device, passes):
    def noting(frame, event, _):
        called.extend([frame.f_code.co_filename] * (event == "call"))

    model, x, called = solutions.fuse(network().to(device)), image(device), []
    with torch.enable_grad():
        for _ in range(RUNS):
            model(x)
        sys.setprofile(noting)
        try:
            model(x)
        finally:
            sys.setprofile(None)
    unwanted = "_ops.py", "recording.py", "triton_heuristics.py"
    assert passes[0].runs == RUNS and called and not [name for name in called if name.endswith(unwanted)]
