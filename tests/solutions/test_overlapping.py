"""In a CUDA graph the weights' gradients run on a second stream, and no other kernel comes in their way."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import solutions
from solutions.graph import compiling
from solutions.graph.splice import overlapping
from solutions.ops import fused
from solutions.replay.recording import tensors_in
from solutions.runtime import torch_private
from tests.solutions.oracle import arrange
from tests.solutions.test_chains import Block

pytestmark = pytest.mark.usefixtures("as_if_large", "fusing")


def gradients_of_a_network(device):
    """Returns a function that takes a step. One layer's weights are worked out, so their gradient is needed early."""

    def function(first, norm, shared, linear, x):
        y = F.silu(norm(first(x))) + x
        y = shared(shared(y).flip(2).cumsum(3)).flip(3)
        y = F.conv2d(y, y.mean((0, 2, 3))[:, None, None] * shared.weight, padding=1).roll(1, 2).sin()
        return linear(linear(y.movedim(1, -1)).flip(1)).square().mean()

    first = nn.Sequential(*(nn.Conv2d(16, 16, 1) for _ in range(3)))
    layers = first, nn.BatchNorm2d(16), nn.Conv2d(16, 16, 3, padding=1), nn.Linear(16, 16)
    model = solutions.fuse(Block(function, *layers).to(device, torch.bfloat16))
    x = arrange(torch.randn(2, 16, 6, 8).to(device, torch.bfloat16), "last").requires_grad_()
    return torch.enable_grad()(lambda: torch.autograd.grad(model(x), [x, *model.parameters()]))


def test_a_gradient_may_finish_as_late_as_it_is_awaited(monkeypatch):
    def start(call, device):
        """Its results are NaN until then, and it works them out from what its inputs have become."""

        def wait():
            with torch_private.without_dispatch_modes():
                for late, each in zip(tensors_in(call()), tensors_in(result), strict=True):
                    each.copy_(late)
            pending.pop()

        for each in tensors_in(result := call()):
            each.fill_(torch.nan)
        pending.append(call.func)
        started.append((call.func, len(pending)))
        return result, wait

    monkeypatch.setattr(compiling, "COMPILED", ("cpu",))
    step, started, pending = gradients_of_a_network("cpu"), [], []
    expected = step()
    monkeypatch.setattr(overlapping, "is_captured", lambda device: True)
    monkeypatch.setattr(overlapping, "_start", start)
    torch.testing.assert_close(step(), expected, rtol=0, atol=0)
    operators, counts = zip(*started, strict=True)
    assert set(operators) == {fused.FUSED, torch.ops.aten.mm.out} and max(counts) == overlapping.MOST_PENDING
    assert not pending


@pytest.mark.gpu
def test_a_captured_step_has_the_bits_of_a_plain_one(monkeypatch):
    started, start = [], overlapping._start
    monkeypatch.setattr(overlapping, "_start", lambda *given: started.append(1) or start(*given))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        expected = (step := gradients_of_a_network("cuda"))()
    assert not started
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        found = step()
    for _ in range(20):
        graph.replay()
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert started
