"""`accelerate` takes layers that make their own weights or have their own `forward`, and runs their code once."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize

import solutions
from solutions.runtime import selection


class Causal(nn.Conv1d):
    def forward(self, signal, scale=1):
        return super().forward(F.pad(signal, (2, 0))) * scale


class Standardized(nn.Conv1d):
    def forward(self, x):
        weight = F.layer_norm(self.weight, self.weight.shape[1:])
        return F.conv1d(x, weight, bias=self.bias, padding="same", groups=self.groups)


class Doubling(nn.ConvTranspose1d):
    def forward(self, x):
        return super().forward(x, [2 * x.shape[-1] + 2]).tanh()


def depthwise(kind=nn.Conv1d, **settings):
    return kind(4, 4, 3, groups=4, **settings)


LAYERS = {
    "causal": lambda: depthwise(Causal),
    "standardized": lambda: depthwise(Standardized),
    "doubling": lambda: depthwise(Doubling, stride=2),
    "weight norm": lambda: parametrizations.weight_norm(depthwise(padding=2, padding_mode="reflect")),
    "spectral norm": lambda: parametrizations.spectral_norm(depthwise()),
    "both": lambda: parametrizations.weight_norm(depthwise(Causal)),
}


def pair(name, device):
    plain = LAYERS[name]().to(device, torch.float64)
    return copy.deepcopy(plain), plain, torch.randn(2, 4, 9, dtype=torch.float64, device=device, requires_grad=True)


def step(layer, x):
    y = layer(x)
    return y, torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()]), list(layer.buffers())


@pytest.mark.parametrize("how", ["at first sight", "with examples", "compiled"])
@pytest.mark.parametrize("name", LAYERS)
def test_it_moves_and_gives_the_same_results(name, how, device, launches, winners):
    layer, plain, x = pair(name, device)
    winners(*[True] * 4)
    torch.compiler.reset()
    solutions.accelerate(layer, x if how == "with examples" else None)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if how == "compiled" else layer
    for _ in range(2):
        launches.clear()
        torch.testing.assert_close(step(run, x), step(plain, x))
        assert "depthwise/weight_stencil.cu" in launches and "depthwise/stencil.cu" in launches
        assert solutions.report(layer).startswith("0 of 1" if how == "compiled" else "1 of 1")
    kinds = map(parametrize.type_before_parametrizations, (solutions.restore(layer), plain))
    assert next(kinds) is next(kinds)


def test_a_call_that_stays_with_pytorch_makes_the_weights_once(launches, monkeypatch):
    monkeypatch.setattr(selection, "LEAST_ELEMENTS", 1000)
    layer, plain, x = pair("spectral norm", "cpu")
    torch.testing.assert_close(step(solutions.accelerate(layer), x), step(plain, x), rtol=0, atol=0)
    assert not launches


def test_a_parametrization_can_be_removed_and_its_layer_stays_routed(launches):
    layer, plain, x = pair("weight norm", "cpu")
    parametrize.remove_parametrizations(solutions.accelerate(layer), "weight")
    torch.testing.assert_close(layer(x), plain(x))
    assert launches and type(solutions.restore(layer)) is nn.Conv1d


def test_a_pool_with_its_own_forward_stays(launches):
    class Halved(nn.AvgPool1d):
        def forward(self, x):
            return super().forward(x) / 2

    layer = solutions.accelerate(Halved(2))
    assert (layer(torch.ones(1, 1, 4)) == 0.5).all() and not launches and "its own forward" in solutions.report(layer)


def test_a_subclass_keeps_its_arguments_and_pytorchs_errors(launches):
    layer, plain, x = pair("causal", "cpu")
    torch.testing.assert_close(solutions.accelerate(layer)(signal=x, scale=3), plain(x) * 3)
    with pytest.raises(RuntimeError, match="channels"):
        layer(x[:, :1])
    assert launches and not torch.overrides.has_torch_function((x,))


def test_torch_fx_still_traces_through_a_subclass(launches):
    layer, plain, x = pair("causal", "cpu")
    traced = torch.fx.symbolic_trace(nn.Sequential(solutions.accelerate(layer)))
    assert torch.equal(traced(x), plain(x)) and not launches


def test_the_report_takes_one_number_for_a_kernel_size(launches):
    layer, _, x = pair("weight norm", "cpu")
    layer.kernel_size = 3
    solutions.accelerate(layer)(x)
    assert solutions.report(layer).startswith("1 of 1")
