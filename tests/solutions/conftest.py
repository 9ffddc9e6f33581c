import ctypes
import functools
import itertools
import random
from dataclasses import replace

import pytest
import torch

from harness.build.journal import JOURNAL
from solutions.graph.choice import elementwise
from solutions.kernels.dense.staged import trays
from solutions.ops import binding, fused, replaying
from solutions.ops.families import FAMILIES
from solutions.replay import recording
from solutions.routing import autograd, support
from solutions.runtime import cache, clock, contest, planner, selection, store
from solutions.runtime.kernel import Kernel

SPIES = []  # A tape holds only their addresses.


@pytest.fixture(autouse=True)
def seeded(monkeypatch, tmp_path_factory):
    """A test may replace the planner, so it shares no plans with another. Nothing is timed unless it asks for that."""
    torch.manual_seed(0)
    for kept in (cache.CALLS, store.HELD, fused.BLOCKS):
        kept.clear()
    monkeypatch.setattr(store, "cache_root", functools.cache(lambda: tmp_path_factory.mktemp("store")))
    monkeypatch.setattr(contest, "DEVICES", ())


class Chosen(list):
    """The planner's choices for the passes that were bound."""

    def families(self, *roles):
        """A bias's gradient by itself is left out."""
        passes = [(each.offer.layer, each.family.name) for each in self]
        return [name for layer, name in passes if layer.wanted.weight and (not roles or layer.role in roles)]


@pytest.fixture
def chosen(monkeypatch):
    found, make = Chosen(), binding.Pass
    monkeypatch.setattr(binding, "Pass", lambda choice: found.append(choice) or make(choice))
    return found


@pytest.fixture
def force(monkeypatch, chosen):
    """Runs each pass on a random offer of the named families, so that tests reach what small inputs seldom get.

    `where` narrows the offers, and `older` plans for a GPU without wgmma. A pass that is left with no offer goes to
    the planner, so a test must assert on what this returns.
    """

    def install(*names, seed=0, where=lambda offer: True, older=False):
        def forced(layer, families=FAMILIES):
            layer = replace(layer, machine=layer.machine._replace(as_older=True)) if older else layer
            for family in draw.sample(named, len(named)):
                forms = planner.forms(layer, family)
                if found := [(o, copies) for form, copies, _ in forms for o in family.offers(form) if where(o)]:
                    offer, copies = draw.choice(found)
                    return binding.Pass(planner.Choice(0, family, draw.choice(list(offer.variants())), copies))
            return bind(layer, families)

        draw, bind, named = random.Random(seed), binding.bind, [each for each in FAMILIES if each.name in names]
        assert len(named) == len(names)
        monkeypatch.setattr(binding, "bind", forced)
        return chosen

    return install


@pytest.fixture
def fusing(monkeypatch):
    """Fuses CPU tensors too. Called with names, it gives each block a random offer of those families, or none."""

    def force(*names, seed=0, where=lambda offer: True):
        @functools.cache
        def best_offers(layer, family):
            draw = random.Random(seed)
            offers = family.offers(layer) if family.name in names else ()
            if offers := [offer for offer in offers if offer.is_usable and where(offer)]:
                return [(0, draw.choice(list(draw.choice(offers).variants())))]
            return usual(layer, family) if layer.pooling else []

        monkeypatch.setattr(planner, "_best_offers", best_offers)

    usual = planner._best_offers
    monkeypatch.setattr(JOURNAL, "supervised", True)
    with torch.no_grad():
        yield force


@pytest.fixture
def as_if_large(monkeypatch):
    """Small tensors get trays, and our kernel for the passes between layers."""
    monkeypatch.setattr(selection, "LEAST_ELEMENTS", 1)
    monkeypatch.setattr(elementwise, "LEAST_SHARE", 0)
    monkeypatch.setattr(trays, "LEAST_VALUES", 0)
    monkeypatch.setattr(planner, "_best_offers", functools.cache(planner._best_offers.__wrapped__))


@pytest.fixture
def winners(monkeypatch):
    """Sets whether our side wins each pass that is timed, in turn. A layer's fourth is both gradients in one call."""

    def install(*wins):
        # Both gradients in one call cost PyTorch what the two cost apart.
        pairs = zip(itertools.cycle(wins), itertools.cycle((1, 1, 1, 2)))
        seconds = itertools.chain.from_iterable((n * 2e-3, 1e-3 if ours else 9e-3) for ours, n in pairs)
        monkeypatch.setattr(contest, "DEVICES", ("cuda", "cpu"))
        monkeypatch.setattr(clock, "cost", lambda call, device: (call(), clock.Cost(next(seconds), 0))[-1])

    return install


@pytest.fixture
def launches(monkeypatch):
    """Lets small inputs and the CPU take our route, and lists the files of the kernels asked for or played."""
    files, launch = [], Kernel.launch

    def address_of(kernel):
        def spy(*arguments):
            files.append(kernel.plan.name)
            assert not launcher(*arguments)

        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * 4)
        launcher = ctypes.cast(kernel.build(), signature)
        SPIES.append(ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * 4)(spy))
        return ctypes.cast(SPIES[-1], ctypes.c_void_p).value

    monkeypatch.setattr(support, "DEVICES", ("cuda", "cpu"))
    monkeypatch.setattr(replaying, "DEVICES", ("cuda", "cpu"))
    monkeypatch.setattr(selection, "LEAST_ELEMENTS", 1)
    monkeypatch.setattr(Kernel, "launch", lambda self, *given: files.append(self.plan.name) or launch(self, *given))
    monkeypatch.setattr(recording, "address_of", address_of)
    autograd._settled.cache_clear()
    return files
