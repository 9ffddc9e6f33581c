"""A linear layer runs with its chain as a pointwise convolution, where the clock finds that quicker."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from solutions.graph.choice import timing
from solutions.runtime import clock, contest
from tests.solutions.gradients import check_step
from tests.solutions.test_chains import Block, check
from tests.solutions.test_contests import Clock

AS_LINEAR = "as a linear layer: "


@pytest.fixture
def cublas_takes(fusing, as_if_large, monkeypatch):
    """Sets the seconds of each of PyTorch's calls. Ours take 1."""
    monkeypatch.setattr(contest, "DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(timing, "MOST_RIVALS", 1)
    return lambda seconds: monkeypatch.setattr(clock, "cost", Clock({"": seconds}))


def mixer(depthwise, norm, expand, project, x):
    y = project(F.gelu(expand(norm(depthwise(x).permute(0, 2, 3, 1)))))
    return x + y.permute(0, 3, 1, 2) * x.mean((2, 3), keepdim=True)


def tokens(patches, norm, expand, project, x):
    y = patches(x).flatten(2).mT
    return norm(y + project(expand(y).relu()))


def rows(patches, norm, expand, project, x):
    return project(expand(norm(patches(x).movedim(1, -1)).flatten(0, 2)).tanh())


def block(function):
    layers = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16, bias=function is mixer)
    return Block(function, nn.Conv2d(16, 16, 3, padding=1, groups=16), *layers)


@pytest.mark.parametrize(
    ("function", "chains"), [(mixer, ["gelu", "mul, add"]), (tokens, ["relu", "add, var_mean"]), (rows, ["tanh"])]
)
@pytest.mark.parametrize("wins", [True, False])
def test_the_clock_decides(device, cublas_takes, function, chains, wins):
    cublas_takes(9 if wins else 0.01)
    report = check(block(function), torch.randn(2, 16, 4, 6), device=device, dtype=torch.bfloat16, layout="last")
    lines = [line.partition(AS_LINEAR)[2] for line in report.splitlines() if AS_LINEAR in line]
    starts = [f"conv, {each}" if wins else "left to PyTorch (it was timed" for each in chains]
    assert all(line.startswith(start) for line, start in zip(lines, starts, strict=True))


def test_float32_and_deterministic_mode_stay_with_cublas(device, cublas_takes, monkeypatch):
    cublas_takes(9)
    x = torch.randn(2, 16, 4, 6)
    assert AS_LINEAR not in check(block(rows), x, device=device, layout="last")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert AS_LINEAR not in check(block(rows), x, device=device, dtype=torch.bfloat16, layout="last")


def test_a_training_steps_forward_pass_takes_it_too(device, cublas_takes):
    cublas_takes(9)
    report = check_step(block(rows), torch.randn(2, 16, 4, 6), device, torch.bfloat16, "last", autocast=True)
    assert f"{AS_LINEAR}conv, tanh became" in report
