import random
from dataclasses import replace

import pytest
import torch

from solutions import convolution, library
from solutions.dense import passes, plans
from solutions.depthwise import box
from solutions.stencil import run, search


def unbind():
    library.BOUND.clear()
    convolution.BOUND.clear()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    unbind()  # A test may replace a planner.


@pytest.fixture
def choose_walk(monkeypatch):
    """Replaces the planner's choice by `pick(tilings)`, so that tests reach tilings which small inputs seldom get."""

    def install(pick):
        def best(stencil):
            tiling = pick(list(search.tilings(stencil)))
            return tiling and random.Random(0).choice(list(search.walks(tiling)))

        monkeypatch.setattr(search, "best", best)
        monkeypatch.setattr(box, "best", lambda stencil: None)
        unbind()
        run._kernel.cache_clear()

    yield install
    run._kernel.cache_clear()


@pytest.fixture
def choose_tiling(monkeypatch):
    """Replaces the dense planner's choice by `pick(tilings)`, planned for a GPU without wgmma if `older`."""

    def install(pick, older=False):
        def choose(layer, role, source, target, bias=""):
            layer = replace(layer, machine=replace(layer.machine, capability=(8, 0))) if older else layer
            found = list(plans.choices(layer, role, source, target, bias))
            tiling = found and pick([choice.tiling for choice in found])
            return next((c for c in found if c.tiling is tiling), plans.Choice(0, None, source, target))

        monkeypatch.setattr(plans, "choose", choose)
        monkeypatch.setattr(passes, "_shared_form", lambda layer, transposed, dy, *rest: dy)
        unbind()
        passes._pass.cache_clear()

    yield install
    passes._pass.cache_clear()
