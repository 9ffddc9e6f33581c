import random

import pytest
import torch

from solutions import library
from solutions.stencil import run, search


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    library.BOUND.clear()  # A test may replace a planner.


@pytest.fixture
def choose_walk(monkeypatch):
    """Replaces the planner's choice by `pick(tilings)`, so that tests reach tilings which small inputs seldom get."""

    def install(pick):
        def best(stencil):
            tiling = pick(list(search.tilings(stencil)))
            return tiling and random.Random(0).choice(list(search.walks(tiling)))

        monkeypatch.setattr(search, "best", best)
        library.BOUND.clear()
        run._kernel.cache_clear()

    yield install
    run._kernel.cache_clear()
