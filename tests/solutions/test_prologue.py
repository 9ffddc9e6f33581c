"""What comes before a convolution runs on its input as that is staged."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from solutions.ops import fused
from tests.solutions.oracle import DTYPES, seeds
from tests.solutions.test_chains import Block, Function, check


class Squeeze(nn.Module):
    def forward(self, x):
        return x * x.mean(tuple(range(2, x.dim())), keepdim=True).sigmoid()


def before_convolution(report):
    """Returns the operators of the last block's prologue."""
    return report.splitlines()[-1].partition(": ")[2].partition("convolution")[0]


@seeds(10, 40)
def test_a_norm_or_a_gate_runs_on_the_input_and_padding_stays_zero(device, seed, fusing):
    draw, axes = random.Random(seed), 1 + seed % 3
    groups, own = draw.choice(((1, 3), (1, 8), (1, 20), (1, 72), (2, 6), (2, 40)))
    channels, kind = groups * own, draw.choice(("Conv", "Conv", "ConvTranspose"))
    norms = [getattr(nn, f"{name}Norm{axes}d")(channels, affine=True) for name in ("Instance", "Batch", "Batch")]
    first = (*norms[:2], norms[2].eval(), nn.GroupNorm(2 - channels % 2, channels), Squeeze())[seed % 5]
    taps, stride = draw.choice((1, 3)), draw.randint(1, 2) if kind == "Conv" else 1
    layer = getattr(nn, f"{kind}{axes}d")(channels, 16 * groups, taps, stride, taps // 2, groups=groups)
    after = draw.choice((nn.Identity(), nn.PReLU(16 * groups), Function(lambda y: y.flatten(2).var(2))))
    model = nn.Sequential(first, draw.choice((nn.LeakyReLU(), nn.SiLU(), nn.Softplus())), layer, after)
    x = torch.randn(3, channels, *(draw.randint(4, (150, 14, 7)[axes - 1]) for _ in range(axes)))
    fusing("staged", seed=seed)
    layout, shifts = draw.choice(("first", "last")), torch.randn(3, channels, *[1] * axes)
    report = check(model, x + shifts, device=device, dtype=draw.choice(DTYPES[:3]), layout=layout)
    assert "mul" in before_convolution(report)


@seeds(6, 24)
def test_a_strided_transposed_layer_runs_them_too(device, seed, fusing):
    draw, axes = random.Random(seed), 1 + seed // 2 % 3
    groups, own = draw.choice(((1, 6), (1, 20), (1, 72), (2, 6), (2, 40)))
    channels, taps = groups * own, draw.randint(2, 4)
    first = (nn.GroupNorm(2, channels), Squeeze(), nn.Identity())[seed % 3]
    layer = getattr(nn, f"ConvTranspose{axes}d")(channels, 16 * groups, taps, 2, taps // 3, groups=groups)
    model = nn.Sequential(first, draw.choice((nn.LeakyReLU(), nn.Softplus())), layer, nn.Tanh())
    x = torch.randn(3, channels, *(draw.randint(4, (150, 14, 7)[axes - 1]) for _ in range(axes)))
    fusing("phased", seed=seed)
    layout, shifts = ("first", "last")[seed % 2], torch.randn(3, channels, *[1] * axes)
    assert before_convolution(check(model, x + shifts, device=device, dtype=draw.choice(DTYPES[:3]), layout=layout))


@pytest.mark.parametrize("function", [torch.sigmoid, lambda x: x.abs().log(), lambda x: (x < 1) * x.tanh()])
def test_a_function_of_the_input_never_reaches_padding_or_spare_channels(device, function, fusing):
    fusing("staged")
    model = Block(lambda layer, x: layer(function(x)), nn.Conv1d(5, 8, 3, padding=1))
    assert before_convolution(check(model, torch.randn(2, 5, 40), device=device))


def test_a_norms_second_pass_is_left_to_the_next_convolution_beside_a_skip_connection(device, fusing, monkeypatch):
    def function(first, norm, second, x):
        """Along this axis, the concatenation stays with PyTorch."""
        return torch.cat([y := F.leaky_relu(norm(first(x))), second(y)], 3)

    fusing("staged")
    monkeypatch.setattr("solutions.graph.choice.alternatives.rerun_seems_quicker", lambda chosen: False)
    monkeypatch.setattr(fused, "register", lambda *given, own=fused.register: blocks.append(given[0]) or own(*given))
    blocks, layers = [], (nn.Conv2d(8, 8, 1), nn.InstanceNorm2d(8, affine=True), nn.Conv2d(8, 8, 3, padding=1))
    report = check(Block(function, *layers), torch.randn(2, 8, 6, 10), device=device)
    assert before_convolution(report) == "sub, mul, add, leaky_relu, "
    assert [each.fusion().prologue.registers for each in blocks if not each.prologue.is_empty] == [3]


@pytest.mark.parametrize(
    "function",
    [
        lambda layer, x, y: layer(x.tanh() * y),
        lambda layer, x, y: layer(x.tanh() * y[0, 0]),
        lambda layer, x, y: layer(x.tanh().transpose(2, 3)),
        lambda layer, x, y: layer((z := x.tanh()) * 2) + z,
    ],
)
def test_what_varies_by_position_or_is_stored_anyway_stays_outside(device, function, fusing):
    fusing("staged")
    model = Block(function, nn.Conv2d(8, 8, 3, padding=1))
    assert "tanh" not in before_convolution(check(model, *torch.randn(2, 2, 8, 6, 6), device=device))


def test_an_activation_of_a_stored_value_is_left_to_the_next_convolution(device, fusing):
    def function(first, second, x):
        return (y := first(x) + x) + second(F.leaky_relu(y))

    fusing("staged")
    model = Block(function, nn.Conv1d(8, 8, 1), nn.Conv1d(8, 8, 3, padding=1))
    first, second = check(model, torch.randn(2, 8, 40), device=device).splitlines()
    assert "convolution, add became" in first and "leaky_relu, convolution, add became" in second
