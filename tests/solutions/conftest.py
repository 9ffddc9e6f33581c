import ctypes
import random
from dataclasses import replace

import pytest
import torch

from solutions import convolution, library
from solutions.dense import passes, plans
from solutions.depthwise import box
from solutions.kernel import Kernel
from solutions.replay import recording
from solutions.routing import compiled, rules
from solutions.stencil import run, search

SPIES = []  # A tape holds only their addresses.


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


@pytest.fixture
def launches(monkeypatch):
    """Lets small inputs and the CPU take our route, and lists the files of the kernels asked for or played."""
    files, launch = [], Kernel.__call__

    def address_of(kernel):
        def spy(*arguments):
            files.append(kernel.plan.file)
            assert not launcher(*map(ctypes.c_void_p, arguments))

        launcher = kernel._launch or kernel.build()
        # The launcher ignores the arguments that it does not take.
        SPIES.append(ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * 12)(spy))
        return ctypes.cast(SPIES[-1], ctypes.c_void_p).value

    monkeypatch.setattr(rules, "DEVICES", ("cuda", "cpu"))
    monkeypatch.setattr(rules, "LEAST_ELEMENTS", 1)
    monkeypatch.setattr(Kernel, "__call__", lambda self, *a: files.append(self.plan.file) or launch(self, *a))
    monkeypatch.setattr(recording, "address_of", address_of)
    compiled._passes.cache_clear()
    return files
