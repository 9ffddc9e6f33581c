"""A sum over a stack is a part of a chain."""

import pytest
import torch
from torch import nn

from tests.solutions.gradients import check_step
from tests.solutions.test_chains import Block, check
from tests.solutions.test_padding import left_of


def merging(merge):
    def function(a, b, last, x):
        return last(merge([a(x).tanh(), x, b(x)]).flatten(2).unflatten(2, x.shape[2:]))

    return Block(function, *(nn.Conv2d(16, 16, 3, padding=1) for _ in range(3)))


@pytest.mark.parametrize(
    ("merge", "dtype", "layout"),
    [
        (lambda parts: torch.stack(parts).sum(0), torch.bfloat16, "first"),
        (lambda parts: torch.stack(parts, -1).mean(-1), torch.float32, "last"),
        (lambda parts: torch.stack(parts, 2).sum(2, keepdim=True), torch.float16, "last"),
    ],
)
def test_nothing_is_stacked(device, fusing, merge, dtype, layout):
    check(model := merging(merge), torch.randn(2, 16, 6, 8), device=device, dtype=dtype, layout=layout)
    assert "stack" not in left_of(model)


@pytest.mark.parametrize(
    "merge",
    [
        lambda parts: torch.stack(parts[:2]).sum(1),
        lambda parts: (both := torch.stack(parts)).sum(0) * both[1],
        lambda parts: torch.stack(parts).sum(0, dtype=torch.float64).to(parts[0].dtype),
    ],
)
def test_any_other_stack_stays(device, fusing, merge):
    check(model := merging(merge), torch.randn(2, 16, 6, 8), device=device)
    assert "stack" in left_of(model)


def test_a_sum_of_one_tensor_is_a_copy(device, fusing):
    model = Block(lambda layer, x: (torch.stack([x]).sum(0).add_(1), layer(x)), nn.Conv2d(16, 16, 1))
    check(model, torch.randn(2, 16, 6, 8), device=device)


def test_a_training_step_gets_its_gradients(device, fusing):
    model = merging(lambda parts: torch.stack(parts).mean(0))
    check_step(model, torch.randn(2, 16, 6, 8), device, torch.bfloat16, "last")
