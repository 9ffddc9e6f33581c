import math

import pytest
import torch

from harness.judge.oracle import chunks, compare


def test_the_worst_element_is_found_across_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 7)
    expected = torch.ones(5, 6, 7, dtype=torch.float64).permute(2, 0, 1)
    actual = expected.float().contiguous()
    actual[6, 3, 1], actual[0, 0, 0] = 4, 2
    assert compare.needed_atol(actual, expected, 0) == 3
    assert compare.scale(expected) == pytest.approx(1)
    assert compare.describe(actual, expected, 0.5, 0, compare.off(actual, expected, 0.5, 0))[0].startswith(
        "2 of 210 elements are off; the worst is at [6, 3, 1]"
    )


def test_values_that_are_not_finite_must_match():
    expected = torch.tensor([math.nan, math.inf, 1.0], dtype=torch.float64)
    assert compare.needed_atol(expected.float(), expected, 0) == 0
    assert compare.needed_atol(torch.tensor([0.0, math.inf, 1.0]), expected, 0.1) == math.inf
    assert compare.needed_atol(torch.tensor([math.nan, -math.inf, 1.0]), expected, 0.1) == math.inf
